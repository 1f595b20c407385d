//! The handshake by which both ends of a connection prove a key without revealing it.
//!
//! | Message | From | Bytes |
//! |---|---|---|
//! | hello | connector | its nonce, and a MAC of that nonce |
//! | welcome | listener | its nonce, and a MAC of both nonces |
//! | confirm | connector | another MAC of both nonces |
//!
//! Nonces and MACs have 16 bytes each. A client without the key has 32 bytes read and is sent
//! nothing. The confirmation defeats a replayed hello. Links skip it, since each of their hellos counts once,
//! so a listener need not wait for a connector that has left its call.
//!
//! These bytes are the same in every release: ranks of different releases must get far enough to
//! compare protocol versions.

use std::os::fd::AsRawFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use super::key::{Key, nonce};
use super::socket::Stream;

/// The last message that has been sent or received.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Start,
    Hello,
    Welcome,
    Confirm,
}

pub(super) struct Handshake {
    pub stream: Stream,
    pub stage: Stage,
    pub started: Instant,
    is_connector: bool,
    key: Key,
    /// The connector's and the listener's.
    nonces: [[u8; 16]; 2],
    buffer: [u8; 32],
    received: usize,
}

impl Handshake {
    /// `label` replaces the first bytes of the nonce, where the hello's MAC covers it.
    pub fn connector(stream: Stream, key: Key, label: &[u8]) -> nix::Result<Self> {
        let mut this = Self { is_connector: true, ..Self::listener(stream, key)? };
        this.nonces[0][..label.len()].copy_from_slice(label);
        Ok(this)
    }

    pub fn listener(stream: Stream, key: Key) -> nix::Result<Self> {
        let (stage, started, nonces) = (Stage::Start, Instant::now(), [nonce()?; 2]);
        let (buffer, received) = Default::default();
        Ok(Self { stream, stage, started, is_connector: false, key, nonces, buffer, received })
    }

    /// Advances to `goal`, and reads nothing beyond it. It fails with `EAGAIN` if it must wait,
    /// `EKEYREJECTED` on a wrong MAC, and `ESHUTDOWN` if the other end has closed.
    pub fn run(&mut self, goal: Stage) -> nix::Result<()> {
        let fd = self.stream.as_raw_fd();
        while self.stage < goal {
            // Which nonces the MAC covers, and which of them the message carries.
            let (next, name, covered, carried) = match self.stage {
                Stage::Start => (Stage::Hello, "hello", ..1, 0..1),
                Stage::Hello => (Stage::Welcome, "welcome", ..2, 1..2),
                _ => (Stage::Confirm, "confirm", ..2, 0..0),
            };
            if self.is_connector == (next != Stage::Welcome) {
                let mac = self.key.derive(name, &self.nonces[covered]);
                let message = [self.nonces[carried].as_flattened(), &mac.0].concat();
                // A new socket takes so short a message whole or not at all.
                if send(fd, &message, MsgFlags::MSG_NOSIGNAL)? < message.len() {
                    return Err(Errno::ENOBUFS);
                }
            } else {
                let message = &mut self.buffer[..16 * carried.len() + 16];
                while self.received < message.len() {
                    match recv(fd, &mut message[self.received..], MsgFlags::empty())? {
                        0 => return Err(Errno::ESHUTDOWN),
                        len => self.received += len,
                    }
                }
                self.received = 0;
                let (nonce, mac) = message.split_at(message.len() - 16);
                self.nonces[carried].as_flattened_mut().copy_from_slice(nonce);
                if !self.key.derive(name, &self.nonces[covered]).matches(mac) {
                    return Err(Errno::EKEYREJECTED);
                }
            }
            self.stage = next;
        }
        Ok(())
    }
}

/// An authenticated connection from a peer. Dropping it refuses the connection.
pub struct Incoming(pub(super) Handshake);

impl Incoming {
    /// Takes the connection, and sends the welcome if that is still owed.
    pub fn accept(mut self) -> Stream {
        // If this fails the peer is gone, which the first use of the stream will report.
        _ = self.0.run(Stage::Welcome);
        self.0.stream
    }

    /// Sends the welcome, and returns whether the connection was still there.
    pub(super) fn welcome(&mut self) -> bool {
        self.0.run(Stage::Welcome).is_ok()
    }

    /// Whether the connection has ended. A connector sends nothing while it awaits the welcome.
    pub(super) fn has_ended(&self) -> bool {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        recv(self.0.stream.as_raw_fd(), &mut [0], flags) != Err(Errno::EAGAIN)
    }

    /// The connector's nonce, which starts with its label.
    pub(super) fn label(&self) -> [u8; 16] {
        self.0.nonces[0]
    }
}
