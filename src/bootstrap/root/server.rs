//! The bootstrap root: a listener that answers check-ins from a [`Roster`].

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use ccl_core::control::{Lobby, LobbyMessage, Roster};
use ccl_core::{Error, Result};
use ccl_socket::system_error;
use ccl_socket::tcp::{Key, random};
use nix::sys::epoll::Epoll;

use crate::Settings;
use crate::bootstrap::net::{Addresses, ConnectionPool, Contact, Event, any_port};
use crate::bootstrap::runtime::clock;
use crate::bootstrap::runtime::control_thread::{self, Task};
use crate::sys::lock;

/// How long a root outlives a failed attempt, for ranks that try again with the same id.
const RETRY_WINDOW: Duration = Duration::from_secs(5);

/// It closes by itself soon after all ranks have checked in, or after `idle_timeout` without one.
/// With a lobby, it stays open until it is closed.
pub struct Root {
    epoll: Arc<Epoll>,
    key: Key,
    idle_timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    pool: ConnectionPool,
    roster: Roster,
    expiry: Instant,
    is_closed: bool,
    lobby: Option<Lobby>,
    is_run_by_member: bool,
}

impl State {
    /// Passes on the events that are the lobby's, and returns the others.
    fn serve_lobby(&mut self, mut events: Vec<Event>) -> Vec<Event> {
        let Self { pool, roster, lobby, .. } = self;
        events.retain(|event| {
            match (event, &mut *lobby) {
                (Event::Frame(id, frame), None) if LobbyMessage::is_marked(frame) => {
                    pool.close(*id)
                }
                (Event::Frame(id, frame), Some(lobby)) if LobbyMessage::is_marked(frame) => {
                    lobby.receive(*id, frame, clock());
                }
                (Event::Closed(id, _), Some(lobby)) => lobby.closed(*id),
                _ => return true,
            }
            false
        });
        let Some(lobby) = lobby else { return events };
        for (id, message) in lobby.take_outputs(clock()) {
            match message {
                Some(message) => pool.send(id, &message.encode()),
                None => pool.close(id),
            }
        }
        if lobby.is_running() {
            roster.clear();
        }
        events
    }
}

impl Root {
    /// Listens on up to `count` of this host's addresses, with a new secret.
    pub fn open_anywhere(settings: &Settings, count: usize) -> Result<(Arc<Self>, Contact)> {
        let (key, addresses) = (Key::random()?, any_port(&Addresses::new(settings)?.best(count)));
        let opened = Self::open(key, &addresses, settings)?;
        let (root, addresses) = opened.map_err(|cause| system_error("listen", cause))?;
        Ok((root, Contact { token: key.0, addresses }))
    }

    /// The inner error is the failure to listen, which some callers can work around.
    pub fn open(
        key: Key,
        addresses: &[SocketAddr],
        settings: &Settings,
    ) -> Result<io::Result<(Arc<Self>, Vec<SocketAddr>)>> {
        let (mut pool, idle_timeout) = (ConnectionPool::new(key)?, settings.setup_timeout());
        let bound = match pool.listen(addresses, settings.ports()) {
            Ok(bound) => bound,
            Err(cause) => return Ok(Err(cause)),
        };
        let (epoll, roster) = (pool.epoll(), Roster::new(u128::from_ne_bytes(random()?)));
        let expiry = Instant::now() + idle_timeout;
        let (is_closed, lobby, is_run_by_member) = Default::default();
        let state = Mutex::new(State { pool, roster, expiry, is_closed, lobby, is_run_by_member });
        let root = Arc::new(Self { epoll, key, idle_timeout, state, changed: Condvar::new() });
        control_thread::start(root.clone())?;
        Ok(Ok((root, bound)))
    }

    /// Fails the attempt, and waits up to `limit` for the ranks that have checked in to hear why.
    pub fn fail(&self, error: &Error, limit: Duration) {
        let mut state = lock(&self.state);
        state.roster.fail(error.clone());
        drop(self.changed.wait_timeout_while(state, limit, |s| !s.roster.has_told_everyone()));
    }

    /// Makes this the root of an elastic job.
    pub fn open_lobby(&self, settings: &Settings) {
        lock(&self.state).lobby = Some(Lobby::new(settings.peer_timeout));
    }

    /// Takes note that this process is in the job, and no longer waits to be.
    pub fn set_run_by_member(&self) {
        lock(&self.state).is_run_by_member = true;
    }

    /// Tells those in the lobby that a member is leaving in order, so the job may be over.
    pub fn announce_closing(&self) {
        let mut state = lock(&self.state);
        if state.is_run_by_member {
            state.lobby.iter_mut().for_each(Lobby::close);
            state.serve_lobby(Vec::new());
        }
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.pool.close_all();
        state.is_closed = true;
        drop(state);
        control_thread::wake();
    }
}

impl Task for Root {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn exit(&self) {
        self.announce_closing();
    }

    fn job_formed(&self, key: Key) {
        let is_done = |state: &State| state.roster.is_complete() && state.lobby.is_none();
        // A later job at the same address has the same key, and its root must stay open.
        if key == self.key && is_done(&lock(&self.state)) {
            self.close();
        }
    }

    fn poll(&self) -> Option<Instant> {
        let (events, is_idle) = {
            let pool = &mut lock(&self.state).pool;
            let was_idle = !pool.has_connections();
            (pool.poll(), was_idle && !pool.has_connections())
        };
        for event in &events {
            // A root with open connections gets descriptors back once it has answered them.
            if is_idle && let Event::OutOfFiles(error) = event {
                control_thread::tasks()
                    .iter()
                    .for_each(|task| task.root_is_out_of_files(self.key, error));
            }
        }
        let mut state = lock(&self.state);
        // A check-in that was read just before the close must not keep the root alive.
        if state.is_closed {
            return None;
        }
        let events = state.serve_lobby(events);
        let State { pool, roster, expiry, lobby, .. } = &mut *state;
        let is_running = lobby.as_ref().is_some_and(Lobby::is_running);
        for event in events {
            if let Event::Frame(id, request) = event {
                let answer =
                    if is_running { roster.turn_away(&request) } else { roster.answer(&request) };
                pool.send(id, &answer);
                let limit = match roster.is_abandoned() {
                    true => RETRY_WINDOW,
                    false if roster.is_complete() => roster.retention(),
                    false => self.idle_timeout,
                };
                *expiry = Instant::now() + self.idle_timeout.min(limit);
                self.changed.notify_all();
            }
        }
        if lobby.is_some() {
            *expiry = Instant::now() + self.idle_timeout;
        }
        // A long answer may not have been written yet.
        let expiry =
            &(*expiry + if pool.is_flushed() { Duration::ZERO } else { self.idle_timeout });
        if *expiry <= Instant::now() {
            pool.close_all();
            return None;
        }
        Some(pool.deadline().map_or(*expiry, |deadline| deadline.min(*expiry)))
    }
}
