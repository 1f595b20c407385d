//! A member's timeouts, and the intervals that follow from them.

use core::time::Duration;

const HEARTBEATS_PER_TIMEOUT: u32 = 10;
const LONGEST_DIAL_INTERVAL: Duration = Duration::from_millis(500);
/// Time for a dial, and for the kernel's next ARP request, which comes once a second.
const LONGEST_RECONNECTION: Duration = Duration::from_millis(1500);

/// A member's timeouts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The longest freeze or outage that a peer is sure to survive.
    pub peer_timeout: Duration,
    /// How long a call waits before the ranks that are late for it are named in a warning.
    pub late_warning: Duration,
    /// How long any wait may last. The member itself times only calls on streams.
    pub timeout: Option<Duration>,
    /// How long a step of set-up may last, where that is not `timeout`.
    pub setup_timeout: Option<Duration>,
}

impl Limits {
    /// Gives up on a peer after `peer_timeout` of silence, and warns of a late one after a minute.
    pub fn new(peer_timeout: Duration) -> Self {
        let late_warning = Duration::from_secs(60);
        Self { peer_timeout, late_warning, timeout: None, setup_timeout: None }
    }

    pub(super) fn heartbeat_interval(&self) -> Duration {
        self.peer_timeout / HEARTBEATS_PER_TIMEOUT
    }

    /// The silence after which a peer is lost. It starts up to a heartbeat before an outage, and
    /// lasts until a connection has been made after it.
    pub(in crate::control) fn longest_silence(&self) -> Duration {
        let reconnection = (self.peer_timeout / 4).min(LONGEST_RECONNECTION);
        self.peer_timeout + self.heartbeat_interval() + reconnection
    }

    /// The silence after which a peer is dialled again, though its connection is open.
    pub(in crate::control) fn overdue(&self) -> Duration {
        3 * self.heartbeat_interval()
    }

    pub(in crate::control) fn dial_interval(&self) -> Duration {
        self.heartbeat_interval().min(LONGEST_DIAL_INTERVAL)
    }
}
