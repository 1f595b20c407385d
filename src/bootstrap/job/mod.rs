//! One rank's membership of a communicator, from the end of rendezvous until it leaves.

mod calls;
mod children;
mod gather;
mod peers;
mod report;
mod setup;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ccl_core::control::Table;
use ccl_core::transport::Identity;
use ccl_core::{Error, ErrorKind, Exchange, Health, Journal, Result};
use ccl_socket::tcp::Key;

use self::children::Children;
pub(crate) use self::peers::Peers;
pub use self::setup::{Setup, check_position, forward_failure};
use crate::Settings;
use crate::bootstrap::control::{ControlChannel, State, StatusListener};
use crate::bootstrap::net::{Addresses, BootstrapListener};
use crate::bootstrap::runtime::system;
use crate::sys::{monotonic_nanoseconds, this_thread};

/// How long a rank that failed in set-up stays to tell its peers why.
const FAILURE_LINGER: Duration = Duration::from_millis(300);

/// Dropping it tells the peers that this rank leaves, and waits for none of them.
pub(crate) struct Job {
    pub(super) setup: Setup,
    identity: Identity,
    /// Shared with the job's children. Their secrets differ because their peer info does.
    pub(super) key: Key,
    pub(super) control: Arc<ControlChannel>,
    journal: Arc<Journal>,
    pub(super) parent_ranks: Vec<usize>,
    pub(super) children: Children,
    is_set_up: AtomicBool,
    is_revoked: AtomicBool,
    process: u32,
}

impl Job {
    /// A job that answers its peers, but cannot be used until [`Job::form`] has succeeded.
    pub(super) fn start(
        setup: Setup,
        listener: BootstrapListener,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let Setup { settings, addresses, health, .. } = &setup;
        Ok(Self {
            identity: Identity::new(rank, size, setup.host, [0; 16]),
            key: listener.key,
            control: ControlChannel::start(
                listener,
                (rank, size),
                settings,
                addresses,
                health.clone(),
            )?,
            setup,
            journal: Arc::new(Journal::new(size)),
            parent_ranks: Vec::new(),
            children: Children::default(),
            is_set_up: AtomicBool::new(false),
            is_revoked: AtomicBool::new(false),
            process: std::process::id(),
        })
    }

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

    /// A number that all ranks share, and that no other communicator has.
    pub fn hash(&self) -> u64 {
        let derived = Key(self.identity.secret).derive::<&[u8]>("hash", &[]);
        bytemuck::pod_read_unaligned(&derived.0[..size_of::<u64>()])
    }

    pub fn settings(&self) -> &Settings {
        &self.setup.settings
    }

    /// The async error state. A failure recorded here reaches all ranks, and theirs arrive here.
    pub fn health(&self) -> &Arc<Health> {
        &self.setup.health
    }

    /// Where transports may listen.
    pub fn addresses(&self) -> &Addresses {
        &self.setup.addresses
    }

    /// For one thread at a time, in the same order on all ranks.
    pub fn exchange(&self) -> impl Exchange {
        self
    }

    /// Fails the communicator on all ranks, and returns its first failure.
    ///
    /// A peer that a transport reports as lost may only have reacted to another rank's failure.
    /// This looks for the root cause, which takes under a second.
    pub fn fail(&self, error: Error) -> Error {
        self.control.fail(error)
    }

    /// [`fail`](Self::fail), for a thread that may outlive the job.
    pub fn reporter(&self) -> impl Fn(Error) + Send + 'static {
        let control = Arc::downgrade(&self.control);
        move |error| drop(control.upgrade().map(|control| control.fail(error)))
    }

    /// Has the control thread run `work` a few times a second, and soon again whenever it returns
    /// `true`, until this rank leaves. It must not block.
    pub fn set_maintenance(&self, work: impl Fn() -> bool + Send + 'static) {
        self.control.set_maintenance(Box::new(work));
    }

    /// Ends the work of all ranks, and leaves the job able to make children.
    pub fn revoke(&self) {
        self.is_revoked.store(true, Ordering::Relaxed);
        self.control.act(|state| state.member.revoke());
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Relaxed)
    }

    /// Fails the communicator on all ranks, and cancels the children that are being made.
    pub fn abort(&self) {
        let (rank, remedy) = (self.rank(), "make a new communicator");
        let problem = format_args!("rank {rank} aborted the communicator");
        let error = Error::new(ErrorKind::Aborted, problem, remedy).with_peer(rank);
        self.health().fail(error.clone());
        self.children.cancel(&error);
        self.control.act(|_| ());
    }

    /// For each rank, its number in the communicator that this one was split or shrunk from.
    pub fn parent_ranks(&self) -> &[usize] {
        &self.parent_ranks
    }

    /// How many processes wait to be admitted, as far as this rank knows.
    #[inline]
    pub fn waiting_ranks(&self) -> usize {
        self.setup.attendance.as_ref().map_or(0, |attendance| attendance.waiting())
    }

    /// Runs the rest of a communicator's set-up, and tells the other ranks if that fails.
    pub fn connect<T>(&self, connect: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let parts = connect(self).map_err(|error| self.fail(error).on_rank(self.rank()))?;
        self.is_set_up.store(true, Ordering::Relaxed);
        report::install(self);
        self.setup.attendance.iter().for_each(|attendance| attendance.set_rank(self.rank()));
        Ok(parts)
    }

    /// Connects the overlay and waits for all ranks. `peer_infos` is the directory, unless a peer
    /// has supplied it.
    pub(super) fn form(&mut self, peer_infos: Option<Table>) -> Result<()> {
        self.journal.set_caller(this_thread());
        self.meter().set_clock(monotonic_nanoseconds);
        let rank = self.rank();
        self.identity.secret = self.control.act(|state| {
            peer_infos.into_iter().for_each(|peer_infos| state.member.set_directory(peer_infos));
            let directory = state.member.directory().map_or(&[][..], |it| it);
            self.setup.addresses.learn(directory);
            let secret = self.key.derive("secret", directory);
            let [a, b, c, d, ..] = secret.derive::<&[u8]>("name", &[]).0;
            let name = u32::from_le_bytes([a, b, c, d]);
            state.member.watch(self.journal.clone(), name, system::label());
            state.status = StatusListener::open(name, rank, &state.pool);
            secret.0
        });
        let formed = self.settings().agree(&mut self.exchange());
        self.control.act(|state| state.setting_up = false);
        formed.inspect_err(|_| self.linger_after_failure())
    }

    /// Waits briefly, since this may be the only rank that can tell some peers of the failure.
    pub(super) fn linger_after_failure(&self) {
        self.control.wait(Instant::now() + FAILURE_LINGER, |State { member, .. }| {
            (member.failure().is_none() || member.has_told_everyone()).then_some(())
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // A forked child has a copy of the job, but is not the rank.
        if self.process == std::process::id() {
            self.control.leave();
        } else {
            std::mem::forget(self.control.clone());
        }
    }
}
