//! A rendezvous point: a listener that answers check-ins from a [`Roster`].

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use ccl_core::control::Roster;
use ccl_core::{Error, Result};
use nix::sys::epoll::Epoll;

use super::hub::{Event, Hub};
use super::key::{Key, random};
use super::service::{self, Task, lock};

/// How long a root outlives a failed attempt, for ranks that try again with the same id.
const SECOND_CHANCE: Duration = Duration::from_secs(5);

/// It closes by itself soon after all ranks have met, or when none has called for `patience`.
pub(super) struct Root {
    epoll: Arc<Epoll>,
    key: Key,
    patience: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    hub: Hub,
    roster: Roster,
    expiry: Instant,
}

impl Root {
    /// The inner error is the failure to listen, which some callers can work round.
    pub fn open(
        key: Key,
        addresses: &[SocketAddr],
        patience: Duration,
    ) -> Result<io::Result<(Arc<Self>, Vec<SocketAddr>)>> {
        let mut hub = Hub::new(key)?;
        let bound = match hub.listen(addresses) {
            Ok(bound) => bound,
            Err(cause) => return Ok(Err(cause)),
        };
        let (epoll, roster) = (hub.epoll(), Roster::new(u128::from_ne_bytes(random()?)));
        let state = Mutex::new(State { hub, roster, expiry: Instant::now() + patience });
        let root = Arc::new(Self { epoll, key, patience, state, changed: Condvar::new() });
        service::start(root.clone())?;
        Ok(Ok((root, bound)))
    }

    /// Fails the attempt, and waits up to `limit` for the ranks that have checked in to hear why.
    pub fn fail(&self, error: &Error, limit: Duration) {
        let mut state = lock(&self.state);
        state.roster.fail(error.clone());
        drop(self.changed.wait_timeout_while(state, limit, |s| !s.roster.has_told_everyone()));
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.hub.close_all();
        state.expiry = Instant::now();
        drop(state);
        service::wake();
    }
}

impl Task for Root {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn all_have_met(&self, key: Key) {
        // Where ranks meet at one address again and again, the next root has the same key.
        if key == self.key && lock(&self.state).roster.is_complete() {
            self.close();
        }
    }

    fn turn(&self) -> Option<Instant> {
        let (events, is_idle) = {
            let hub = &mut lock(&self.state).hub;
            let was_idle = !hub.has_connections();
            (hub.poll(), was_idle && !hub.has_connections())
        };
        for event in &events {
            // With callers of its own, it gets descriptors back when they have been answered.
            if is_idle && let Event::Starved(error) = event {
                service::tasks().iter().for_each(|task| task.root_is_starved(self.key, error));
            }
        }
        let State { hub, roster, expiry } = &mut *lock(&self.state);
        for event in events {
            if let Event::Frame(line, request) = event {
                let answer = roster.answer(&request);
                hub.send(line, &answer);
                let limit = match roster.is_abandoned() {
                    true => SECOND_CHANCE,
                    false if roster.is_complete() => roster.retention(),
                    false => self.patience,
                };
                *expiry = Instant::now() + self.patience.min(limit);
                self.changed.notify_all();
            }
        }
        // A long list may still be on its way out.
        let expiry = &(*expiry + if hub.is_flushed() { Duration::ZERO } else { self.patience });
        if *expiry <= Instant::now() {
            hub.close_all();
            return None;
        }
        Some(hub.deadline().map_or(*expiry, |deadline| deadline.min(*expiry)))
    }
}
