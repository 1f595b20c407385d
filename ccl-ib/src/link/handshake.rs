//! Connects a link's queue pair to the peer's.
//!
//! Each end announces its pair, connects to the other's, and says that it is ready. Nothing is
//! written before both are: the peer may be arbitrarily late, and a NIC gives up after a few
//! retries. With ECE one end connects first, and the other takes the options that it has accepted.

use std::io;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::Connection;
use crate::verbs::Ece;

/// The pause after a failure to resolve the peer's address grows by this much, up to a limit.
const RETRY_STEP: Duration = Duration::from_millis(100);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A link's handshake message, which travels over the side channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Handshake {
    pub channel: u8,
    /// 0 announces the queue pair and ring below; 1 says that the sender's pair can now receive.
    pub(super) ready: u8,
    /// A [`LinkKind`].
    pub(super) kind: u16,
    pub(super) queue_pair: u32,
    /// Both ends' values, combined, give the initial packet sequence number.
    pub(super) nonce: u32,
    /// Both are 0 for a direct link.
    pub(super) ring_key: u32,
    pub(super) ring_address: u64,
    /// What the sender offers, or once it is ready, what it has accepted.
    pub(super) ece: Ece,
}

/// How far this end has come.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Announced,
    /// On RoCE the kernel resolves the peer's address as the pair connects, and a lost ARP reply
    /// makes that time out.
    Retrying {
        started: Instant,
        failures: u32,
        due: Instant,
        with_ece: bool,
    },
    Connected,
}

impl Connection {
    /// Handles a handshake message, and returns the reply.
    pub(super) fn on_handshake(&mut self, handshake: Handshake) -> Option<Handshake> {
        let vendor = self.announcement.ece.vendor;
        let has_ece = vendor != 0 && vendor == handshake.ece.vendor;
        let take_ece = |this: &Self| this.pair().and_then(|pair| pair.set_ece(handshake.ece));
        match (handshake.ready, self.peer, self.stage) {
            (0, None, _) if handshake.kind != self.announcement.kind => {
                self.record_violation("opened a link of another kind");
            }
            (0, None, _) => {
                self.peer = Some(handshake);
                if !has_ece || self.route.chooses_ece {
                    // The link works without ECE, if the NIC refuses the options.
                    return self.connect(has_ece && take_ece(self).is_ok());
                }
            }
            (1, Some(_), Stage::Announced) => {
                self.peer_ready = true;
                if has_ece {
                    self.record("take the ECE options that the peer has accepted", take_ece(self));
                }
                return self.connect(false);
            }
            (1, Some(_), _) => self.peer_ready = true,
            _ => self.record_violation("opened a link out of turn"),
        }
        None
    }

    /// When to call [`retry`](Self::retry), if that is needed.
    pub fn retry_due(&self) -> Option<Instant> {
        let Stage::Retrying { due, .. } = self.stage else { return None };
        (!self.is_closing()).then_some(due)
    }

    /// Tries again to connect, and returns the message for the peer.
    pub(super) fn retry(&mut self) -> Option<Handshake> {
        let Stage::Retrying { with_ece, .. } = self.stage else { return None };
        self.connect(with_ece)
    }

    /// `with_ece` says that the peer waits to hear which options this end accepts.
    fn connect(&mut self, with_ece: bool) -> Option<Handshake> {
        let peer = self.peer.filter(|_| self.failure().is_none())?;
        let (started, failures) = match self.stage {
            Stage::Retrying { started, failures, .. } => (started, failures + 1),
            _ => (Instant::now(), 1),
        };
        // A random initial sequence number rejects packets meant for an earlier queue pair of the
        // same number.
        let start = (self.announcement.nonce ^ peer.nonce) & 0xff_ffff;
        let connected = self.pair().and_then(|pair| {
            pair.connect(&self.route.path, peer.queue_pair, start)?;
            Ok(if with_ece { pair.ece() } else { Ece::default() })
        });
        match connected {
            Ok(ece) => {
                self.stage = Stage::Connected;
                let channel = self.route.channel;
                return Some(Handshake { channel, ready: 1, ece, ..Handshake::default() });
            }
            Err(cause) if cause.kind() != io::ErrorKind::TimedOut => {
                self.record("connect its queue pair", Err(cause));
            }
            // A rank that was busy elsewhere has used up the time, but not the attempts.
            Err(_) if failures > 3 && started.elapsed() > self.route.peer_timeout => {
                self.record_fault(format_args!(
                    "the peer's address did not resolve in {failures} attempts (CCL_PEER_TIMEOUT)"
                ));
            }
            Err(_) => {
                let due = Instant::now() + LONGEST_RETRY_PAUSE.min(RETRY_STEP * failures);
                self.stage = Stage::Retrying { started, failures, due, with_ece };
            }
        }
        None
    }
}
