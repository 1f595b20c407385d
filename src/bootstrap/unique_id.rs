//! The 128 bytes that lead every rank to a job.

use std::fmt;
use std::sync::Arc;

use ccl_core::{Error, Result};
use ccl_socket::system_error;

use super::contact::Contact;
use super::door::any_port;
use super::interfaces::local_addresses;
use super::key::Key;
use super::place::fixed_contact;
use super::root::Root;
use crate::Settings;

const MAGIC: [u8; 3] = *b"ccl";

/// Who listens at an id's addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Listener {
    /// The process that made the id, from then on.
    Maker = 1,
    /// Rank 0, once it joins.
    RankZero = 2,
}

/// Where the ranks of one communicator meet, and their secret: NCCL's `ncclUniqueId`.
///
/// One process makes it, hands it to every rank by its own means, and stays alive until they have
/// met. It serves until one communicator has been formed, until nobody has used it for the set-up
/// timeout, or until five seconds after all who used it have failed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; Self::BYTES]);

impl UniqueId {
    /// The size of an id.
    pub const BYTES: usize = 128;

    /// Starts to listen in this process, as the environment's settings say.
    pub fn new() -> Result<Self> {
        Self::with_settings(&Settings::from_env()?)
    }

    /// Starts to listen in this process. With [`Settings::comm_id`], every process gets the same id
    /// instead, and rank 0 listens when it joins.
    pub fn with_settings(settings: &Settings) -> Result<Self> {
        match &settings.comm_id {
            Some(address) => {
                let contact = fixed_contact(address, "NCCL_COMM_ID", "", settings)?;
                Ok(Self::pack(Listener::RankZero, &contact))
            }
            None => Self::open(settings).map(|(id, _)| id),
        }
    }

    /// The bytes of an id that came from [`UniqueId::to_bytes`]. They are checked on joining.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }

    /// The bytes to hand to the other ranks. Whoever has them can join the job.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        self.0
    }

    pub(super) fn open(settings: &Settings) -> Result<(Self, Arc<Root>)> {
        let (key, addresses) = (Key::random()?, any_port(&local_addresses(settings)?));
        let (root, addresses) = Root::open(key, &addresses, settings.setup_timeout())?
            .map_err(|cause| system_error("listen", cause))?;
        Ok((Self::pack(Listener::Maker, &Contact { token: key.0, addresses }), root))
    }

    pub(super) fn to_hex(self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub(super) fn from_hex(text: &str) -> Option<Self> {
        let text = text.trim();
        let byte = |at: usize| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
        let bytes: Option<Vec<_>> = (0..text.len()).step_by(2).map(byte).collect();
        bytes?.try_into().ok().map(Self)
    }

    pub(super) fn unpack(&self) -> Result<(Listener, Contact)> {
        let listener = [Listener::Maker, Listener::RankZero]
            .into_iter()
            .find(|&listener| self.0[..3] == MAGIC && self.0[3] == listener as u8);
        listener.zip(Contact::decode(&self.0[4..])).ok_or_else(|| {
            Error::invalid(
                "the unique id was not made by ccl",
                "pass every rank all 128 bytes of one id, and use ccl on all of them",
            )
        })
    }

    fn pack(listener: Listener, contact: &Contact) -> Self {
        let used = [&MAGIC[..], &[listener as u8], &contact.encode()].concat();
        let mut bytes = [0; Self::BYTES];
        bytes[..used.len()].copy_from_slice(&used);
        Self(bytes)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = self.unpack().map(|(_, contact)| contact.addresses);
        f.debug_tuple("UniqueId").field(&addresses.unwrap_or_default()).finish()
    }
}
