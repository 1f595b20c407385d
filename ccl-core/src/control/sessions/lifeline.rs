//! Tells a peer's death from a firewall that answers every packet with a reset.
//!
//! Such a firewall breaks connections and refuses new ones, as a dead rank's host does. But it never
//! closes one in order. A dying process does, unless it has left input unread there. So ranks on
//! different hosts keep a *lifeline*: a second connection, on which nothing is sent
//! but the reason why a rank that lives on closes it.

use alloc::vec::Vec;
use core::time::Duration;

/// By then the peer has read the greeting on a lifeline.
const SETTLING_TIME: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct Lifeline {
    /// The one that this end has dialled, and the one that it has accepted.
    pub ours: Option<u64>,
    pub theirs: Option<u64>,
    /// Set until `ours` has opened.
    pub is_dialling: bool,
    pub next_dial: Duration,
    first_opened: Option<Duration>,
    /// Whether the peer has closed its connections in order, and made none since.
    pub has_ended: bool,
}

impl Lifeline {
    pub fn connections(&self) -> Vec<u64> {
        self.ours.into_iter().chain(self.theirs).collect()
    }

    pub fn open_connections(&self) -> Vec<u64> {
        self.ours.filter(|_| !self.is_dialling).into_iter().chain(self.theirs).collect()
    }

    pub fn is_missing(&self) -> bool {
        self.ours.is_none() && self.theirs.is_none()
    }

    pub fn note_opened(&mut self, now: Duration) {
        self.first_opened.get_or_insert(now);
        self.has_ended = false;
    }

    /// Returns whether `connection` was a lifeline.
    pub fn remove(&mut self, connection: u64) -> bool {
        let is_it = |other: &mut u64| *other == connection;
        self.ours.take_if(is_it).or(self.theirs.take_if(is_it)).is_some()
    }

    /// Whether the peer's death would have shown as an orderly end.
    pub fn is_reliable(&self, now: Duration) -> bool {
        self.first_opened.is_some_and(|time| now >= time + SETTLING_TIME)
    }
}
