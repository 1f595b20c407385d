//! Dials a link again when its connection has broken or stalled.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind};
use ccl_socket::tcp::{ConnectError, LinkManager};

use crate::link::Link;

/// A connection that lasts this long with nothing to send was a good one.
const LASTING: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// Fewer breaks in a row never end a link, however far apart they are.
const TOLERATED_BREAKS: u32 = 8;

#[derive(Default)]
pub(crate) struct Repair {
    /// The peer's, best first. It is empty until this end uses the link.
    pub addresses: Vec<SocketAddr>,
    pub is_dialling: bool,
    run: Option<Run>,
}

/// Breaks between which no byte got through.
struct Run {
    first: Instant,
    last: Instant,
    breaks: u32,
    bytes: u64,
}

/// Dials after a break, or fails a link whose connections never carry anything.
pub(crate) fn after_break(link: &mut Link, manager: &mut LinkManager) -> io::Result<()> {
    link.tidy();
    let (now, bytes) = (Instant::now(), link.acknowledged() + link.received());
    let is_sending = link.is_sending();
    let goes_on = |run: &Run| run.bytes == bytes && (is_sending || now < run.last + LASTING);
    let earlier = link.repair.run.take().filter(goes_on);
    let (first, breaks) = earlier.map_or((now, 0), |run| (run.first, run.breaks + 1));
    link.repair.run = Some(Run { first, last: now, breaks, bytes });
    if let Some(error) = link.receive_error() {
        link.fail(error.clone());
    } else if breaks >= TOLERATED_BREAKS && (now - first) / 2 > manager.peer_timeout() {
        link.fail(link.keeps_breaking());
    } else {
        if let Some(cause) = link.cause() {
            log::debug!("tcp: {} broke: {cause}", link.describe());
        }
        let pause = Duration::from_millis((1 << breaks.min(16)) - 1).min(LONGEST_PAUSE);
        return dial(link, manager, pause);
    }
    Ok(())
}

/// Dials beside a connection that has stalled, at other addresses first.
pub(crate) fn after_stall(link: &mut Link, manager: &mut LinkManager) -> io::Result<()> {
    let stalled = link.peer_ip();
    link.repair.addresses.sort_by_key(|address| Some(address.ip()) == stalled);
    dial(link, manager, Duration::ZERO)
}

/// Handles a dial that has given up. A connection that has only stalled may still recover.
pub(crate) fn after_failed_dial(link: &mut Link, tried: &ConnectError) {
    link.repair.is_dialling = false;
    if link.stream().is_none() {
        link.fail(unreachable(link, tried));
    }
}

pub(crate) fn unreachable(link: &Link, tried: &ConnectError) -> Error {
    let (peer, connection) = (link.key().0, link.describe());
    let problem = match link.cause() {
        None => format!("rank {peer} cannot be reached over TCP ({tried}) from this rank"),
        Some(cause) => format!("{connection} broke ({cause}), and cannot be made again ({tried})"),
    };
    Error::new(ErrorKind::PeerLost, problem, tried.obstacle().remedy())
}

fn dial(link: &mut Link, manager: &mut LinkManager, pause: Duration) -> io::Result<()> {
    if link.repair.addresses.is_empty() {
        return Ok(());
    }
    link.repair.is_dialling = true;
    manager.reconnect(link.key(), &link.repair.addresses, link.peer_ip(), pause)
}
