//! What a rank keeps for one peer, and the frames that it sends to it.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::time::Duration;

use super::super::member::Member;
use super::super::wire::{Wire, wire_enum};
use super::Sockets;
use super::lifeline::Lifeline;

pub(super) enum Frame {
    /// Starts a connection. After `earlier_dials`, the connection replaces those before it.
    Greeting { rank: usize, earlier_dials: u64, peer_info: Vec<u8> },
    /// Message `number`, from a rank that has `received` that many.
    Message { number: u64, received: u64, bytes: Vec<u8> },
    /// The sender closes the link.
    Last { bytes: Vec<u8> },
    /// Starts a lifeline.
    Lifeline { rank: usize },
    /// The sender closes this connection, and lives on.
    Unused,
}

wire_enum!(Frame {
    0 => Greeting { rank, earlier_dials, peer_info },
    1 => Message { number, received, bytes },
    2 => Last { bytes },
    3 => Lifeline { rank },
    4 => Unused {},
});

#[derive(Debug, Default)]
pub(super) struct Session {
    /// From the peer's greeting, for a rank that has no directory yet.
    pub peer_info: Vec<u8>,
    /// The first is used for sending.
    pub open: Vec<u64>,
    /// Whether a connection has ever opened, so that the peer may have counted messages.
    pub has_opened: bool,
    /// The oldest dial, which may only be slow, and the newest, which is not backing off.
    pub dials: Vec<u64>,
    pub lifeline: Lifeline,
    /// Whether the peer has been refused without having ended, and has not been reached since.
    pub is_blocked: bool,
    /// When a dial first failed for a cause that may be the network, since the peer was reached.
    pub cut_off_at: Option<Duration>,
    pub earlier_dials: u64,
    pub last_dial: Duration,
    /// The least time between two dials, which grows until the peer is heard.
    pub pause: Duration,
    /// Each with the time when it was first sent.
    pub unacknowledged: VecDeque<(Duration, Vec<u8>)>,
    pub acknowledged: u64,
    pub received: u64,
    pub heard: Duration,
    /// The peer is known to have heard from this rank at this time or later.
    pub confirmed: Duration,
    /// Whether the session outlasts this rank's leaving, and the frame that then ends it.
    pub lingers: bool,
    pub last: Option<Vec<u8>>,
}

impl Session {
    pub fn transmit(&self, first: usize, sockets: &mut dyn Sockets) {
        let Some(&connection) = self.open.first() else { return };
        for (index, (_, bytes)) in self.unacknowledged.iter().enumerate().skip(first) {
            let (number, received) = (self.acknowledged + index as u64, self.received);
            let frame = Frame::Message { number, received, bytes: bytes.clone() };
            sockets.send(connection, &frame.to_bytes());
        }
        self.last.iter().for_each(|last| sockets.send(connection, last));
    }

    pub fn acknowledge(&mut self, count: u64) {
        while self.acknowledged < count
            && let Some((sent, _)) = self.unacknowledged.pop_front()
        {
            (self.acknowledged, self.confirmed) = (self.acknowledged + 1, sent);
        }
    }

    /// The end that has dialled the session dials its lifeline too.
    pub fn next_lifeline(&self, is_remote: bool) -> Option<Duration> {
        let is_wanted = is_remote && self.earlier_dials > 0 && self.last.is_none();
        (is_wanted && !self.open.is_empty() && self.lifeline.is_missing())
            .then_some(self.lifeline.next_dial)
    }

    pub fn peer_info<'a>(&'a self, peer: usize, member: &'a Member) -> &'a [u8] {
        member.directory().map_or(&self.peer_info, |all| &all[peer])
    }

    pub fn next_dial(&self, member: &Member) -> Duration {
        let limits = member.limits();
        if self.open.is_empty() && self.dials.is_empty() {
            return self.last_dial + self.pause;
        }
        // TCP doubles its wait after each loss, so it may stay quiet long after an outage.
        (self.heard + limits.overdue()).max(self.last_dial + limits.dial_interval())
    }
}
