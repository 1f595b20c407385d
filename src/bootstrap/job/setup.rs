//! What a rank knows before it joins a job.

use std::sync::Arc;

use ccl_core::{Error, Health, MAX_RANKS, Result};
use ccl_socket::tcp::Key;

use crate::Settings;
use crate::bootstrap::lobby::Attendance;
use crate::bootstrap::net::{Addresses, BootstrapListener};
use crate::bootstrap::root::RootLocation;
use crate::bootstrap::runtime::system;
use crate::sys::warn_once;

#[derive(Clone)]
pub struct Setup {
    pub settings: Settings,
    pub addresses: Addresses,
    pub host: [u8; 16],
    pub health: Arc<Health>,
    /// The file or address of the job's first rendezvous, which `grow` can use again.
    pub reusable_root: Option<RootLocation>,
    /// Set in an elastic job.
    pub attendance: Option<Arc<Attendance>>,
}

impl Setup {
    pub fn new(settings: Settings, health: Arc<Health>) -> Result<Self> {
        settings.provenance.warnings.iter().for_each(|warning| warn_once(warning));
        settings.check()?;
        let addresses = Addresses::new(&settings)?;
        let host = system::host_identity(&settings)?;
        Ok(Self { settings, addresses, host, health, reusable_root: None, attendance: None })
    }

    pub fn listen(&self, key: Key) -> Result<BootstrapListener> {
        BootstrapListener::open(key, &self.addresses.for_control(), self.settings.ports())
    }
}

/// Makes a failure of `from` fail `to` too, for as long as both exist.
pub fn forward_failure(from: &Health, to: &Arc<Health>) {
    let to = Arc::downgrade(to);
    from.on_failure(move |error| _ = to.upgrade().map(|to| to.fail(error.clone())));
}

pub fn check_position(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        let remedy = format_args!("ask for 1 to {MAX_RANKS} ranks");
        Err(Error::invalid(format_args!("a job cannot have {size} ranks"), remedy))
    } else if rank >= size {
        let problem = format_args!("rank {rank} is not one of the {size} ranks");
        Err(Error::invalid(problem, format_args!("number them from 0 to {}", size - 1)))
    } else {
        Ok(())
    }
}
