//! Looks now and then at links that are opening or have data under way.
//!
//! A path that drops only large packets, or only some ports, still carries the control channel's
//! heartbeats. Nothing else would notice it before TCP gives up, after a quarter of an hour.

use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind};
use ccl_socket::tcp::{Delivery, LinkManager};

use crate::link::Link;
use crate::repair;

pub(crate) const INTERVAL: Duration = Duration::from_secs(1);
/// Longer than a lost SYN delays a connection.
const SLOW_OPENING: Duration = Duration::from_secs(4);
/// After this many in a row, which take over a second, another connection is tried.
const RETRANSMISSIONS: u8 = 3;
/// Congestion seldom causes so long a stall.
const LASTING_STALL: Duration = Duration::from_secs(2);

pub(crate) enum Finding {
    /// The link needs no more watching.
    Quiet,
    Busy,
    /// Another connection may do better.
    Stalled,
    Failed(Error),
}

/// A time without progress, which may span several connections.
struct Stall {
    since: Instant,
    acknowledged: u64,
    /// Whether the last look saw no retransmission, as with a new connection or a slow reader.
    was_calm: bool,
}

pub(crate) struct Watch {
    /// When the link was last seen with a connection, or else when the watch began.
    connected: Instant,
    stall: Option<Stall>,
    has_warned: bool,
}

impl Watch {
    pub fn new() -> Self {
        Self { connected: Instant::now(), stall: None, has_warned: false }
    }

    pub fn look(&mut self, link: &mut Link, manager: &LinkManager) -> Finding {
        if link.has_failed() {
            return Finding::Quiet;
        }
        let (is_busy, acknowledged) = (link.tidy(), link.acknowledged());
        let Some(stream) = link.stream() else { return self.look_at_opening(link, manager) };
        self.connected = Instant::now();
        self.stall.take_if(|stall| stall.acknowledged != acknowledged);
        // An end with no data has only a new connection's start under way. If that goes unanswered,
        // the stall is the sender's, whose error names the cause.
        let delivery = if link.is_sending() { Delivery::of(stream) } else { Delivery::Complete };
        let Delivery::Stalled(stall) = delivery else {
            self.stall.take_if(|stall| std::mem::replace(&mut stall.was_calm, true));
            return if is_busy { Finding::Busy } else { Finding::Quiet };
        };
        let since = self.stall.as_ref().map_or_else(Instant::now, |stall| stall.since);
        self.stall = Some(Stall { since, acknowledged, was_calm: false });
        // Time counts too, since the kernel seldom probes a window that has long been full.
        let is_lasting = since.elapsed() >= LASTING_STALL;
        if stall.retransmissions < RETRANSMISSIONS && !is_lasting {
            return Finding::Busy;
        }
        if is_lasting {
            let peer = link.key().0;
            let problem =
                format_args!("data from this rank does not reach rank {peer} over TCP ({stall})");
            let error = Error::new(ErrorKind::PeerLost, problem, stall.obstacle().remedy());
            // By then the control channel has reported a host that is down, with a better message.
            if since.elapsed() / 2 > manager.peer_timeout() {
                return Finding::Failed(error);
            }
            self.warn(&error);
        }
        Finding::Stalled
    }

    fn look_at_opening(&mut self, link: &Link, manager: &LinkManager) -> Finding {
        let Some(tried) = manager.report(link.key()) else { return Finding::Quiet };
        if !tried.was_accepted() && self.connected.elapsed() > SLOW_OPENING {
            self.warn(&repair::unreachable(link, &tried));
        }
        Finding::Busy
    }

    fn warn(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("so far, {error}");
        }
    }
}
