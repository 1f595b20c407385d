//! The two kinds of link, and the connection that both are built on.

mod connection;
mod direct;
mod handshake;
mod request;
mod ring;

use std::io;

use ccl_core::transport::LinkId;
use ccl_core::{Error, Result};

use crate::verbs::Completion;
pub use connection::{Connection, Route};
pub use direct::{DirectLink, MAX_DIRECT_MESSAGE};
pub use handshake::Handshake;
use request::Request;
pub use ring::{RINGS_BYTES, RingLink};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Ring,
    Direct,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each call an indirection")]
pub enum Link {
    Ring(RingLink),
    Direct(DirectLink),
}

/// The link that a completion belongs to.
pub fn owner(completion: &Completion) -> LinkId {
    Request::of(completion).link()
}

impl LinkKind {
    /// The most completions that one link can have waiting.
    pub const fn completions(self) -> usize {
        match self {
            Self::Ring => Connection::completions(ring::QUEUES),
            Self::Direct => Connection::completions(direct::QUEUES),
        }
    }
}

impl Link {
    #[inline]
    pub fn ring(&mut self) -> Result<&mut RingLink> {
        if let Self::Ring(link) = self { Ok(link) } else { Err(wrong_kind()) }
    }

    #[inline]
    pub fn direct(&mut self) -> Result<&mut DirectLink> {
        if let Self::Direct(link) = self { Ok(link) } else { Err(wrong_kind()) }
    }

    pub fn connection(&mut self) -> &mut Connection {
        match self {
            Self::Ring(link) => &mut link.connection,
            Self::Direct(link) => &mut link.connection,
        }
    }

    /// Handles a handshake message, and returns the reply.
    pub fn on_handshake(&mut self, handshake: Handshake) -> Option<Handshake> {
        let reply = self.connection().on_handshake(handshake);
        self.after_handshake();
        reply
    }

    /// Tries again to connect, and returns the message for the peer.
    pub fn retry(&mut self) -> Option<Handshake> {
        let reply = self.connection().retry();
        self.after_handshake();
        reply
    }

    fn after_handshake(&mut self) {
        match self {
            Self::Ring(link) => link.send_credit_update(),
            Self::Direct(link) => link.send_offers(),
        }
        if self.connection().must_close() {
            self.close();
        }
    }

    pub fn complete(&mut self, completion: &Completion) {
        match self {
            Self::Ring(link) => link.complete(completion),
            Self::Direct(link) => link.complete(completion),
        }
    }

    /// Whether the peer's NIC has acknowledged all messages that we sent.
    pub fn is_drained(&self) -> bool {
        match self {
            Self::Ring(link) => link.is_drained(),
            Self::Direct(link) => link.is_drained(),
        }
    }

    /// Ends all traffic with the peer. Messages that have arrived can still be received.
    pub fn close(&mut self) {
        match self {
            Self::Ring(link) => link.close(),
            Self::Direct(link) => link.connection.close(),
        }
    }

    /// Ends the NIC's access to the caller's memory.
    pub fn cancel(&mut self) {
        self.close();
        self.connection().close_loopback();
    }
}

fn not_connected() -> io::Error {
    io::ErrorKind::NotConnected.into()
}

#[cold]
fn wrong_kind() -> Error {
    Error::invalid(
        "a verbs link was given to a method for the other kind of link",
        "use post_send, post_receive and their tests on direct links, and only there",
    )
}
