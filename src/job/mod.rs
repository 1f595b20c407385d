//! A set of ranks that have met, and the control channel that keeps them in touch.

mod builder;
mod calls;
mod contact;
mod fork;
mod hub;
mod interfaces;
mod key;
mod launcher;
mod node;
mod place;
mod rendezvous;
mod root;
mod service;
mod socket;
mod system;
#[cfg(test)]
mod tests;
mod unique_id;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use builder::{Builder, Canceller};
pub(crate) use calls::this_thread;
use ccl_core::control::{Limits, Table};
use ccl_core::transport::Identity;
use ccl_core::{Error, ErrorKind, Exchange, Health, Journal, Result};
pub(crate) use interfaces::LocalAddress;
use key::Key;
use node::{Door, Node};
pub use unique_id::UniqueId;

use crate::Settings;

/// How long a rank that failed in set-up stays to pass on the reason.
const FAREWELL: Duration = Duration::from_millis(500);

/// What a rank brings to a job.
#[derive(Clone)]
struct Setup {
    settings: Settings,
    addresses: Vec<LocalAddress>,
    host: [u8; 16],
    health: Arc<Health>,
}

impl Setup {
    fn new(settings: Settings, health: Arc<Health>) -> Result<Self> {
        settings.check()?;
        let addresses = interfaces::local_addresses(&settings)?;
        Ok(Self { addresses, host: system::host_identity(&settings)?, settings, health })
    }

    fn door(&self, key: Key) -> Result<Door> {
        Door::open(key, &self.addresses)
    }

    /// A job that answers its peers, but is of no use until [`Job::form`] has succeeded.
    fn start(&self, door: Door, rank: usize, size: usize) -> Result<Job> {
        let (key, limits) = (door.key, Limits::new(self.settings.peer_timeout));
        let node = Node::start(door, (rank, size), limits, &self.addresses, self.health.clone())?;
        let identity = Identity::new(rank, size, self.host, [0; 16]);
        let journal = Arc::new(Journal::new(size));
        Ok(Job { setup: self.clone(), identity, key, node, journal, process: std::process::id() })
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
    process: u32,
}

impl Job {
    pub fn rank(&self) -> usize {
        self.identity.rank
    }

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
    /// This finds out, which takes under half a second.
    pub fn fail(&self, error: Error) -> Error {
        self.node.fail(error)
    }

    /// The job of the ranks that pass the same `color`, ordered by `key` and then by rank.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        let setup = Setup { health: Arc::default(), ..self.setup.clone() };
        let Some(color) = color.map(u32::to_be_bytes) else {
            return self.gather(Vec::new()).map(|_| None);
        };
        let door = setup.door(self.key).map_err(|error| self.fail(error))?;
        // Big-endian with the sign bit flipped, so that keys sort as bytes.
        let order = (key ^ i64::MIN).to_be_bytes();
        let all = self.gather([&color[..], &order, &door.card].concat())?;
        let mut members: Vec<_> = all
            .iter()
            .filter_map(|all| all.strip_prefix(&color)?.split_first_chunk::<8>())
            .collect();
        members.sort_by_key(|(order, _)| *order);
        let cards: Table = members.iter().map(|(_, card)| card.to_vec()).collect();
        let rank = cards.iter().take_while(|card| **card != door.card).count();
        let mut child = setup.start(door, rank, cards.len())?;
        child.form(Some(cards)).map(|()| Some(child))
    }

    /// Connects the overlay and waits for all ranks. `cards` is the directory, unless a peer has
    /// supplied it.
    fn form(&mut self, cards: Option<Table>) -> Result<()> {
        self.identity.secret = self.node.act(|state| {
            cards.into_iter().for_each(|cards| state.member.set_directory(cards));
            self.key.derive("secret", state.member.directory().map_or(&[][..], |cards| cards)).0
        });
        let formed = self.settings().agree(&mut self.exchange());
        if formed.is_err() {
            let deadline = Instant::now() + FAREWELL;
            self.node.wait(deadline, |state| state.member.has_told_everyone().then_some(()));
        }
        self.node.act(|state| state.setting_up = false);
        formed
    }

    fn gather(&self, mine: Vec<u8>) -> Result<Table> {
        self.health().check()?;
        let limit = self.settings().setup_timeout();
        self.node.act(|state| state.member.start_gather(mine));
        let mut table = None;
        // This rank may exit as soon as it returns, so its part must have left by then.
        let finished = self.node.wait_healthy(Instant::now() + limit, |state| {
            table = table.take().or_else(|| state.member.take_gathered());
            (table.is_some() && state.hub.is_flushed()).then_some(())
        });
        if let Some(table) = table {
            return Ok(table);
        }
        finished?;
        let peer = self.node.act(|state| state.member.awaited()).unwrap_or(self.rank());
        let seconds = limit.as_secs_f64();
        let problem = format_args!("rank {peer} did not take part in set-up within {seconds} s");
        let remedy = "make the same calls on every rank, or raise CCL_TIMEOUT";
        Err(self.fail(Error::new(ErrorKind::Timeout, problem, remedy).with_peer(peer)))
    }
}

impl Exchange for &Job {
    fn rank(&self) -> usize {
        self.identity.rank
    }

    fn size(&self) -> usize {
        self.identity.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Table> {
        self.gather(mine.to_vec())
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
