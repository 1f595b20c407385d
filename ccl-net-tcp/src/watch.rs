//! Looks now and then at links that are opening or have data under way.
//!
//! A path that drops only large packets, or only some ports, still carries the control channel's
//! heartbeats. Nothing else would notice it before TCP gives up, after a quarter of an hour.

use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::tcp::{ConnectError, Delivery, LinkKey, LinkManager};

use crate::link::Link;

pub(crate) const INTERVAL: Duration = Duration::from_secs(1);
/// Longer than a lost SYN delays a connection.
const SLOW_OPENING: Duration = Duration::from_secs(4);

pub(crate) struct Watch {
    key: LinkKey,
    started: Instant,
    /// When the present run of retransmissions was first seen, and its length at the last look.
    stall: Option<(Instant, u8)>,
    has_warned: bool,
}

impl Watch {
    pub fn new(key: LinkKey) -> Self {
        Self { key, started: Instant::now(), stall: None, has_warned: false }
    }

    /// Returns whether the link still needs watching, or its failure.
    pub fn look(&mut self, link: &mut Link, manager: &LinkManager) -> Result<bool> {
        link.suspicion = None;
        let Some(stream) = link.stream() else { return Ok(self.look_at_opening(manager)) };
        let stall = match Delivery::of(stream) {
            Delivery::Stalled(stall) => stall,
            delivery => {
                self.stall = None;
                return Ok(matches!(delivery, Delivery::Pending));
            }
        };
        let run = self.stall.filter(|&(_, earlier)| earlier <= stall.retransmissions);
        let since = run.map_or_else(Instant::now, |(since, _)| since);
        self.stall = Some((since, stall.retransmissions));
        let problem = format_args!("data does not reach rank {} over TCP ({stall})", self.key.0);
        let error = Error::new(ErrorKind::PeerLost, problem, stall.obstacle().remedy());
        // By then the control channel has reported a host that is down, with a better message.
        if stall.is_lasting() && since.elapsed() / 2 > manager.peer_timeout() {
            return Err(error);
        } else if stall.is_lasting() {
            self.warn(&error);
            link.suspicion = Some(error);
        }
        Ok(true)
    }

    fn look_at_opening(&mut self, manager: &LinkManager) -> bool {
        let Some(tried) = manager.report(self.key).filter(|it| !it.was_accepted()) else {
            return false;
        };
        if self.started.elapsed() > SLOW_OPENING {
            self.warn(&unreachable(self.key.0, &tried));
        }
        !self.has_warned
    }

    fn warn(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("so far, {error}");
        }
    }
}

pub(crate) fn unreachable(peer: usize, tried: &ConnectError) -> Error {
    let problem = format_args!("rank {peer} cannot be reached over TCP ({tried})");
    Error::new(ErrorKind::PeerLost, problem, tried.obstacle().remedy())
}
