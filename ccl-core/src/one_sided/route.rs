//! The link to one peer, from its first message to its last.
//!
//! A target always has a receive waiting, and some networks suffer if a connection is closed with
//! one. So the end that leaves sends a closing message, and the other answers with its own.

use core::{ptr, slice};

use super::header::{Header, closing};
use crate::transport::Borrow;
use crate::transport::link::Link;
use crate::transport::router::Router;
use crate::types::{Error, ErrorKind, Result, Signature};

/// Short enough that the target copies one message while the origin copies the next.
const MAX_MESSAGE: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sending {
    Open,
    /// The closing message is next.
    Closing,
    Closed,
}

pub(super) struct Route {
    link: Link,
    pub max_message: usize,
    /// How often anything has moved on it.
    pub moves: u64,
    sending: Sending,
    is_flushed: bool,
    end: Option<Error>,
}

impl Route {
    /// `limit` is the longest message of the link's transport.
    pub fn new(link: Link, limit: usize) -> Self {
        let max_message = limit.clamp(1, MAX_MESSAGE);
        Self { link, max_message, moves: 0, sending: Sending::Open, is_flushed: true, end: None }
    }

    /// Why nothing more can arrive.
    pub fn end(&self) -> Option<&Error> {
        self.end.as_ref()
    }

    pub fn is_flushed(&self) -> bool {
        self.is_flushed
    }

    pub fn close(&mut self) {
        self.sending = self.sending.max(Sending::Closing);
    }

    pub fn is_closed(&self) -> bool {
        self.end.is_some() && self.sending == Sending::Closed && self.is_flushed
    }

    /// Sends a message, unless the link is full or closing.
    pub fn send(&mut self, router: &mut Router, header: Header, data: &[u8]) -> Result<bool> {
        self.end.clone().map_or(Ok(()), Err)?;
        Ok(self.sending == Sending::Open && self.transmit(router, header.encode(), data)?)
    }

    fn transmit(&mut self, router: &mut Router, header: Signature, data: &[u8]) -> Result<bool> {
        let (id, transport) = (self.link.id, router.transport(self.link));
        let (mut start, len) = (data.as_ptr(), data.len());
        let Some(slot) = transport.reserve(id, len)? else { return Ok(false) };
        if len == 0 || transport.borrows(id, start, len) != Borrow::Briefly {
            // SAFETY: the slot is the transport's own memory, and was reserved for `len` bytes.
            unsafe { ptr::copy_nonoverlapping(start, slot.as_ptr(), len) };
            start = slot.as_ptr();
        }
        self.is_flushed = false;
        // SAFETY: the payload is the slot, or is borrowed only during this call.
        unsafe { transport.send(id, header, start, len) }.map(|()| true)
    }

    /// Flushes, and passes one message to `land`. Returns whether anything has happened.
    ///
    /// A lost peer is no error here. It may leave whenever it likes, and the control channel
    /// reports a death.
    pub fn advance(
        &mut self,
        router: &mut Router,
        land: impl FnOnce(Header, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        let before = (self.sending, self.is_flushed);
        match self.finish_sending(router) {
            // What the peer sent before it left must still be received.
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                self.is_flushed = true;
                if self.sending == Sending::Closing {
                    self.sending = Sending::Closed;
                }
            }
            outcome => outcome?,
        }
        let has_received = self.end.is_none() && self.receive(router, land)?;
        Ok(has_received || before != (self.sending, self.is_flushed))
    }

    fn finish_sending(&mut self, router: &mut Router) -> Result<()> {
        if self.sending == Sending::Closing && self.transmit(router, closing(), &[])? {
            self.sending = Sending::Closed;
        }
        self.is_flushed = self.is_flushed || router.transport(self.link).flush(self.link.id)?;
        Ok(())
    }

    fn receive(
        &mut self,
        router: &mut Router,
        land: impl FnOnce(Header, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        let (Link { id, peer, .. }, transport) = (self.link, router.transport(self.link));
        let peer = peer as usize;
        // SAFETY: there is no target.
        let arrival = match unsafe { transport.receive(id, None) } {
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                (self.end, self.sending, self.is_flushed) = (Some(error), Sending::Closed, true);
                return Ok(true);
            }
            Ok(None) => return Ok(false),
            Ok(Some(arrival)) => arrival,
            Err(error) => return Err(error),
        };
        if arrival.signature == closing() {
            let problem = format_args!("rank {peer} has left the job");
            let error =
                Error::new(ErrorKind::PeerLost, problem, "keep it until its calls are done");
            self.end = Some(error.with_peer(peer));
            self.close();
        } else {
            let data = match arrival.len {
                0 => &[],
                // SAFETY: a payload is readable until it is released. It is only copied.
                len => unsafe { slice::from_raw_parts(arrival.data, len) },
            };
            let header = Header::decode(arrival.signature);
            land(header.ok_or_else(|| Error::garbled(peer, "a put"))?, data)?;
        }
        transport.release(id).map(|()| true)
    }
}
