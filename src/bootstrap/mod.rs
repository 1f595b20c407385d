//! A set of ranks that have met, and the control channel that keeps them in touch.

mod alarm;
mod builder;
mod calls;
mod child;
mod connecting;
mod contact;
mod door;
mod fork;
mod gather;
mod hub;
mod interfaces;
mod key;
mod launcher;
mod node;
mod own_exchange;
mod place;
mod rendezvous;
mod root;
mod service;
mod socket;
mod state;
mod status;
mod system;
#[cfg(test)]
mod tests;
mod unique_id;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use builder::{Builder, Canceller};
use ccl_core::control::Table;
use ccl_core::transport::Identity;
use ccl_core::{Error, ErrorKind, Exchange, Health, Journal, Result};
pub use child::Child;
use child::Family;
pub use connecting::Connecting;
use door::Door;
use key::Key;
use node::Node;
use place::Place;
use state::State;
use status::StatusPort;
pub use status::running_communicators;
pub use unique_id::UniqueId;

use crate::Settings;
use crate::sys::{LocalAddress, this_thread};

/// How long a rank that failed in set-up stays to pass on the reason.
const FAREWELL: Duration = Duration::from_millis(300);

/// What a rank brings to a job.
#[derive(Clone)]
struct Setup {
    settings: Settings,
    addresses: Vec<LocalAddress>,
    host: [u8; 16],
    health: Arc<Health>,
    /// Where the job first met, if it can meet there again to grow.
    home: Option<Place>,
}

impl Setup {
    fn new(settings: Settings, health: Arc<Health>) -> Result<Self> {
        settings.check()?;
        let addresses = interfaces::local_addresses(&settings)?;
        Ok(Self {
            addresses,
            host: system::host_identity(&settings)?,
            settings,
            health,
            home: None,
        })
    }

    fn door(&self, key: Key) -> Result<Door> {
        Door::open(key, &self.addresses)
    }

    /// A job that answers its peers, but is of no use until [`Job::form`] has succeeded.
    fn start(&self, door: Door, rank: usize, size: usize) -> Result<Job> {
        Ok(Job {
            setup: self.clone(),
            identity: Identity::new(rank, size, self.host, [0; 16]),
            key: door.key,
            node: Node::start(door, (rank, size), self)?,
            journal: Arc::new(Journal::new(size)),
            family: Family::default(),
            is_revoked: AtomicBool::new(false),
            process: std::process::id(),
        })
    }
}

/// One rank's membership of a communicator. Dropping it says goodbye, and waits for nobody.
pub(crate) struct Job {
    setup: Setup,
    identity: Identity,
    /// Shared with the job's children. Their secrets differ because their cards do.
    key: Key,
    node: Arc<Node>,
    journal: Arc<Journal>,
    family: Family,
    is_revoked: AtomicBool,
    process: u32,
}

impl Job {
    #[inline]
    pub fn rank(&self) -> usize {
        self.identity.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.identity.size
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn settings(&self) -> &Settings {
        &self.setup.settings
    }

    /// Whatever is recorded here reaches all ranks, and their failures arrive here.
    pub fn health(&self) -> &Arc<Health> {
        &self.setup.health
    }

    /// Where transports should listen, best first.
    pub fn addresses(&self) -> &[LocalAddress] {
        &self.setup.addresses
    }

    /// For one thread at a time, in the same order on all ranks.
    pub fn exchange(&self) -> impl Exchange {
        self
    }

    /// Fails the communicator on all ranks, and returns the failure that stands.
    ///
    /// A peer that a transport reports as lost may only have reacted to another rank's failure.
    /// This finds out, which takes under a second.
    pub fn fail(&self, error: Error) -> Error {
        self.node.fail(error)
    }

    /// [`fail`](Self::fail), for a thread that may outlive the job.
    pub fn reporter(&self) -> impl Fn(Error) + Send + 'static {
        let node = Arc::downgrade(&self.node);
        move |error| drop(node.upgrade().map(|node| node.fail(error)))
    }

    /// Ends the work of all ranks, and leaves the job able to make children.
    pub fn revoke(&self) {
        self.is_revoked.store(true, Ordering::Relaxed);
        self.node.act(|state| state.member.revoke());
    }

    /// Fails the communicator on all ranks, and cancels the children that are being made.
    pub fn abort(&self) {
        let (rank, remedy) = (self.rank(), "make a new communicator");
        let problem = format_args!("rank {rank} aborted the communicator");
        let error = Error::new(ErrorKind::Aborted, problem, remedy).with_peer(rank);
        self.health().fail(error.clone());
        self.family.cancel(&error);
        self.node.act(|_| ());
    }

    /// For each rank, its number in the communicator that this one was split or shrunk from.
    pub fn parent_ranks(&self) -> &[usize] {
        &self.family.parent_ranks
    }

    /// Runs the rest of a communicator's set-up, and tells the other ranks if that fails.
    pub fn connect<T>(&self, connect: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let parts = connect(self).map_err(|error| self.fail(error).on_rank(self.rank()))?;
        alarm::install(self);
        Ok(parts)
    }

    /// Connects the overlay and waits for all ranks. `cards` is the directory, unless a peer has
    /// supplied it.
    fn form(&mut self, cards: Option<Table>) -> Result<()> {
        self.journal.set_caller(this_thread());
        self.identity.secret = self.node.act(|state| {
            cards.into_iter().for_each(|cards| state.member.set_directory(cards));
            let secret =
                self.key.derive("secret", state.member.directory().map_or(&[][..], |it| it));
            let [a, b, c, d, ..] = secret.derive::<&[u8]>("name", &[]).0;
            let name = u32::from_le_bytes([a, b, c, d]);
            state.member.watch(self.journal.clone(), name, system::label());
            state.status = StatusPort::open(name, (self.rank(), self.size()), &state.hub);
            secret.0
        });
        let formed = self.settings().agree(&mut self.exchange());
        self.node.act(|state| state.setting_up = false);
        formed.inspect_err(|_| self.pass_on_failure())
    }

    /// Stays a moment, since some ranks may be unable to hear of the failure from anyone else.
    fn pass_on_failure(&self) {
        self.node.wait(Instant::now() + FAREWELL, |State { member, .. }| {
            (member.failure().is_none() || member.has_told_everyone()).then_some(())
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // A forked child has a copy of the job, but is not the rank.
        if self.process == std::process::id() {
            self.node.leave();
        } else {
            std::mem::forget(self.node.clone());
        }
    }
}
