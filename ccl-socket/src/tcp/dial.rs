//! The rounds in which one link is dialled, so that it opens even across an outage.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::diagnosis::ConnectError;
use super::limits::{DIAL_ROUND, LONGEST_DIAL_PAUSE, MAX_REJECTED_ROUNDS};

const FIRST_PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Dial {
    pub addresses: Vec<SocketAddr>,
    /// Where the peer has been reached before.
    pub known: Option<IpAddr>,
    /// 0 in the first round for a link's first connection. Each later round has a higher number.
    pub generation: u32,
    /// When the present round or pause ends.
    pub due: Instant,
    /// Why the last round failed.
    pub error: Option<ConnectError>,
    /// When the last round failed, or the peer's host last answered.
    counted_until: Instant,
    waited: Duration,
    pause: Duration,
    rejected_rounds: u32,
}

impl Dial {
    pub fn new(addresses: &[SocketAddr], generation: u32, due: Instant) -> Self {
        Self {
            addresses: addresses.into(),
            known: None,
            generation,
            due,
            error: None,
            counted_until: due,
            waited: Duration::ZERO,
            pause: FIRST_PAUSE,
            rejected_rounds: 0,
        }
    }

    /// Lets the round go on, since the peer's host has answered and the peer is only busy.
    pub fn extend(&mut self, now: Instant) {
        (self.due, self.counted_until, self.waited) = (now + DIAL_ROUND, now, Duration::ZERO);
    }

    /// Plans the next round, or gives `error` back if there is to be none.
    pub fn retry(&mut self, error: ConnectError, peer_timeout: Duration) -> Option<ConnectError> {
        let now = Instant::now();
        // Time in which this rank did not try says nothing about the network.
        let tried = now - std::mem::replace(&mut self.counted_until, now);
        self.waited += tried.min(DIAL_ROUND + LONGEST_DIAL_PAUSE);
        let is_rejected = error.is_gone() && !error.was_refused();
        self.rejected_rounds = if is_rejected { self.rejected_rounds + 1 } else { 0 };
        // By then the control channel has reported a host that is down, with a better message.
        let patience = peer_timeout.saturating_add(peer_timeout / 4 + DIAL_ROUND);
        let is_gone =
            error.was_refused() && error.is_local() || self.rejected_rounds >= MAX_REJECTED_ROUNDS;
        if is_gone || self.waited > patience {
            return Some(error);
        }
        // The peer may have accepted a hello whose connection then broke.
        self.generation = self.generation.saturating_add(1);
        (self.due, self.error) = (now + self.pause, Some(error));
        self.pause = (2 * self.pause).min(LONGEST_DIAL_PAUSE);
        None
    }
}
