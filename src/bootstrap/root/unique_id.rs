//! The unique id: the root's addresses and the job's secret, in 128 bytes.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use ccl_core::{Error, Result};

use super::fixed::FixedRoot;
use super::server::Root;
use crate::Settings;
use crate::bootstrap::net::{Contact, USUALLY_LISTED};

/// Between attempts to resolve a name.
const LOOKUP_PAUSE: Duration = Duration::from_millis(250);
const MAGIC: [u8; 3] = *b"ccl";

/// Who listens at an id's addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RootOwner {
    /// The process that created the id, from its creation.
    Creator = 1,
    /// Rank 0, once it joins.
    RankZero = 2,
}

/// The root address and the secret of one communicator: NCCL's `ncclUniqueId`.
///
/// One process creates it, passes it to every rank by its own means, and stays alive until all have
/// joined. It is valid until one communicator has been formed, until nobody has used it for the
/// set-up timeout, or until five seconds after all who used it have failed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "ncclUniqueId")]
pub struct UniqueId([u8; Self::BYTES]);

impl UniqueId {
    /// The size of an id.
    pub const BYTES: usize = 128;

    /// Starts to listen in this process, as the environment's settings say.
    #[doc(alias = "ncclGetUniqueId")]
    pub fn new() -> Result<Self> {
        Self::with_settings(&Settings::from_env()?)
    }

    /// Starts to listen in this process. With [`Settings::comm_id`], every process gets the same id
    /// instead, and rank 0 listens when it joins. This then waits for that name to resolve.
    pub fn with_settings(settings: &Settings) -> Result<Self> {
        let Some(fixed) = FixedRoot::of_comm_id(settings, "") else {
            let (_, contact) = Root::open_anywhere(settings, USUALLY_LISTED)?;
            return Ok(Self::pack(RootOwner::Creator, &contact));
        };
        let deadline = Instant::now() + settings.setup_timeout();
        loop {
            match fixed.resolve(settings)? {
                Err(_) if Instant::now() < deadline => thread::sleep(LOOKUP_PAUSE),
                contact => return Ok(Self::pack(RootOwner::RankZero, &contact?)),
            }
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

    pub(in crate::bootstrap) fn unpack(&self) -> Result<(RootOwner, Contact)> {
        let owner = [RootOwner::Creator, RootOwner::RankZero]
            .into_iter()
            .find(|&owner| self.0[..3] == MAGIC && self.0[3] == owner as u8);
        owner.zip(Contact::decode(&self.0[4..])).ok_or_else(|| {
            Error::invalid(
                "the unique id was not made by ccl",
                "pass every rank all 128 bytes of one id, and use ccl on all of them",
            )
        })
    }

    fn pack(owner: RootOwner, contact: &Contact) -> Self {
        let used = pack(owner, contact);
        let mut bytes = [0; Self::BYTES];
        bytes[..used.len()].copy_from_slice(&used);
        Self(bytes)
    }
}

fn pack(owner: RootOwner, contact: &Contact) -> Vec<u8> {
    [&MAGIC[..], &[owner as u8], &contact.encode()].concat()
}

/// For files and launchers: an id's bytes in hexadecimal, with room for more addresses.
impl Contact {
    pub fn to_text(&self) -> String {
        pack(RootOwner::Creator, self).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let text = text.trim();
        let byte = |at: usize| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
        let bytes = (0..text.len()).step_by(2).map(byte).collect::<Option<Vec<_>>>()?;
        Self::decode(bytes.strip_prefix(&MAGIC)?.strip_prefix(&[RootOwner::Creator as u8])?)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = self.unpack().map(|(_, contact)| contact.addresses);
        f.debug_tuple("UniqueId").field(&addresses.unwrap_or_default()).finish()
    }
}
