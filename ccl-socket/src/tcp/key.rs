//! Secrets, and what is derived from them.

use std::hash::Hasher;

use ccl_core::Result;
use nix::errno::Errno;
use siphasher::sip128::{Hasher128, SipHasher24};

use crate::system_error;

/// A key for SipHash-2-4, which serves as both message authentication and key derivation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// For hashing data that is not secret.
    pub const PUBLIC: Self = Self([0; 16]);

    /// A new secret.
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

    /// Compares in constant time.
    pub(super) fn matches(&self, bytes: &[u8]) -> bool {
        bytes
            .try_into()
            .is_ok_and(|bytes| u128::from_ne_bytes(bytes) == u128::from_ne_bytes(self.0))
    }
}

/// Random bytes from the kernel.
pub fn random() -> Result<[u8; 16]> {
    nonce().map_err(|cause| system_error("get random bytes", cause))
}

pub(super) fn nonce() -> nix::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    let filled = getrandom::fill(&mut bytes);
    filled.map(|()| bytes).map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw))
}
