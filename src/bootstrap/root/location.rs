//! The ways to say where the root is.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ccl_core::control::Table;
use ccl_core::{Error, Result};

use super::file;
use super::fixed::FixedRoot;
use super::hosted::HostedRoot;
use super::unique_id::UniqueId;
use crate::bootstrap::net::Contact;
use crate::sys::lock;

/// How ranks find the root.
#[derive(Clone, Debug)]
pub enum RootLocation {
    Ids(Vec<UniqueId>),
    /// A root that closes once no rank of this process can need it.
    Own(Arc<HostedRoot>),
    /// Rank 0's root, as the launcher has passed it on.
    Passed(Contact),
    Address(FixedRoot),
    /// Rank 0 writes its root's contact there.
    File(PathBuf),
    /// There is no root.
    Exchange(UserExchange),
}

impl RootLocation {
    /// Whether a process that starts later can find a root here.
    pub fn is_reusable(&self) -> bool {
        matches!(self, Self::File(_) | Self::Address(_))
    }

    /// Whether any rank could open a root here, whichever host it is on.
    pub fn suits_every_rank(&self) -> bool {
        match self {
            Self::Address(fixed) => fixed.is_loopback(),
            other => other.is_reusable(),
        }
    }

    /// False once the file of `root` has been removed, or has been taken by another root.
    pub fn leads_to(&self, root: &Contact) -> bool {
        !matches!(self, Self::File(path) if file::has_lost(path, root))
    }

    /// For number `index` of a process's ranks. Only the first may host a root.
    pub fn for_thread(&self, index: usize) -> Self {
        let mut location = self.clone();
        if let Self::Address(FixedRoot { is_host: Some(is_host), .. }) = &mut location {
            *is_host &= index == 0;
        }
        location
    }
}

type AllGather = Box<dyn FnOnce(&[u8]) -> Result<Table> + Send>;

/// An all-gather that the application supplies, for one use.
#[derive(Clone)]
pub struct UserExchange(Arc<Mutex<Option<AllGather>>>);

impl UserExchange {
    pub fn new(all_gather: impl FnOnce(&[u8]) -> Result<Table> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(all_gather)))))
    }

    pub fn take(&self) -> Result<AllGather> {
        lock(&self.0).take().ok_or_else(|| {
            Error::invalid("one exchange was given to several ranks", "give each rank its own")
        })
    }
}

impl std::fmt::Debug for UserExchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}
