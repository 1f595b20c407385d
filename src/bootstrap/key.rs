//! Secrets, and what is derived from them.

use std::hash::Hasher;

use ccl_core::Result;
use ccl_socket::system_error;
use siphasher::sip128::{Hasher128, SipHasher24};

/// A key for SipHash-2-4, which serves as both message authentication and key derivation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key(pub [u8; 16]);

impl Key {
    /// For hashing what is no secret.
    pub const PUBLIC: Self = Self([0; 16]);

    pub fn random() -> Result<Self> {
        random().map(Self)
    }

    /// A key that reveals nothing of this one. `purpose` keeps different uses apart.
    pub fn derive<T: AsRef<[u8]>>(&self, purpose: &str, parts: &[T]) -> Self {
        let mut hasher = SipHasher24::new_with_key(&self.0);
        for part in [purpose.as_bytes()].into_iter().chain(parts.iter().map(T::as_ref)) {
            hasher.write(&(part.len() as u64).to_le_bytes());
            hasher.write(part);
        }
        Self(hasher.finish128().as_bytes())
    }

    /// Compares in a time that does not depend on where the bytes differ.
    pub fn is(&self, bytes: &[u8]) -> bool {
        bytes
            .try_into()
            .is_ok_and(|bytes| u128::from_ne_bytes(bytes) == u128::from_ne_bytes(self.0))
    }
}

pub(super) fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| {
        system_error("get random bytes", std::io::Error::other(error.to_string()))
    })?;
    Ok(bytes)
}
