//! One link: a socket, with its send and receive buffers.

use std::io::{self, ErrorKind as IoKind};
use std::net::{SocketAddr, TcpStream};
use std::ptr::NonNull;

use ccl_core::transport::Arrival;
use ccl_core::{Error, ErrorKind, Result, Signature};
use ccl_socket::tcp::{LinkKey, edge_triggered};
use nix::sys::epoll::Epoll;

use crate::frame::Header;
use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::socket;

/// A payload up to this long fits any initial congestion window, so an idle link sends it at once.
const IMMEDIATE_PAYLOAD: usize = 8 << 10;

#[derive(Default)]
pub(crate) struct Link {
    peer: usize,
    channel: u8,
    /// `None` until the link is open.
    stream: Option<TcpStream>,
    inbox: Inbox,
    outbox: Outbox,
    /// The directions fail separately, so that what a peer sent before it left is still delivered.
    send_error: Option<Error>,
    receive_error: Option<Error>,
    /// How many messages have been sent, wrapping.
    sent: u32,
    /// Whether everything handed to the kernel is known to have left this host.
    is_transmitted: bool,
    /// Whether the socket is set to report when that is so.
    is_draining: bool,
    /// Whether this link is in the transport's backlog.
    pub is_listed: bool,
    /// Whether the transport is watching it for a stall.
    pub is_watched: bool,
    /// The stall that it is in, which is the cause if the kernel gives up first.
    pub suspicion: Option<Error>,
    /// The peer's, which a broken socket no longer gives.
    address: Option<SocketAddr>,
}

impl Link {
    pub fn new((peer, channel): LinkKey) -> Self {
        let mut link = Self::default();
        (link.peer, link.channel, link.is_transmitted) = (peer, channel, true);
        link
    }

    pub fn key(&self) -> LinkKey {
        (self.peer, self.channel)
    }

    pub fn stream(&self) -> Option<&TcpStream> {
        self.stream.as_ref()
    }

    pub fn open(&mut self, stream: TcpStream) {
        self.address = stream.peer_addr().ok();
        self.stream = Some(stream);
    }

    pub fn fail(&mut self, error: Error) {
        self.send_error = Some(error.with_peer(self.peer));
        self.receive_error.clone_from(&self.send_error);
    }

    /// How many messages wait for room in the kernel. After a send error, none does.
    #[inline]
    pub fn waiting(&self) -> usize {
        if self.send_error.is_some() { 0 } else { self.outbox.waiting() }
    }

    /// Whether it is open, and has more for the kernel.
    pub fn is_sending(&self) -> bool {
        self.stream.is_some() && self.waiting() > 0
    }

    #[inline]
    pub fn push(&mut self) -> Result<()> {
        if let Some(error) = &self.send_error {
            return Err(error.clone());
        }
        let pushed = self.stream.as_ref().map_or(Ok(()), |stream| self.outbox.push(stream));
        self.note(pushed)
    }

    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Option<NonNull<u8>>> {
        self.push()?;
        Ok(self.outbox.reserve(len))
    }

    #[inline]
    pub fn slot(&self) -> *const u8 {
        self.outbox.slot()
    }

    #[inline]
    pub fn send(
        &mut self,
        signature: Signature,
        len: usize,
        borrowed: Option<&[u8]>,
    ) -> Result<()> {
        if let (true, Some(stream)) = (self.is_draining, &self.stream) {
            socket::report_drained(stream, false);
            self.is_draining = false;
        }
        // This spares the usual small message a second system call in `flush`.
        self.is_transmitted = self.sent == self.inbox.released_by_peer && len <= IMMEDIATE_PAYLOAD;
        self.sent = self.sent.wrapping_add(1);
        let header = Header { signature, len: len as u32, seen: self.inbox.released };
        let sent = self.outbox.send(self.stream.as_ref(), header, borrowed);
        self.note(sent)
    }

    /// Having handed the bytes to the kernel is not enough. If this process exits with input
    /// unread, or more comes afterwards, the kernel resets the connection and drops them.
    #[inline]
    pub fn flush(&mut self, sleep: &Epoll) -> Result<bool> {
        self.push()?;
        let Some(stream) = self.stream.as_ref().filter(|_| self.outbox.waiting() == 0) else {
            return Ok(self.outbox.waiting() == 0);
        };
        self.is_transmitted = self.is_transmitted
            || self.sent == self.inbox.released_by_peer
            || !socket::has_unsent(stream);
        if self.is_transmitted {
            return Ok(true);
        }
        // An empty send fails if the connection has broken.
        let mut alive = socket::send(stream, &[], &[]).map(drop);
        if !std::mem::replace(&mut self.is_draining, true) {
            socket::report_drained(stream, true);
            // The kernel signals the new low-water mark only once the socket has been polled.
            alive = alive.and_then(|()| Ok(sleep.modify(stream, &mut edge_triggered(0))?));
        }
        self.note(alive).map(|()| false)
    }

    #[inline]
    pub fn receive(&mut self, target: Option<&mut [u8]>) -> Result<Option<Arrival>> {
        if let Some(error) = &self.receive_error {
            return Err(error.clone());
        }
        let Some(stream) = &self.stream else { return Ok(None) };
        match self.inbox.receive(stream, target) {
            Ok((Header { signature, len, .. }, data)) => {
                Ok(Some(Arrival { signature, data, len: len as usize }))
            }
            Err(error) if error.kind() == IoKind::WouldBlock => Ok(None),
            Err(error) => {
                let error = self.broken(&error);
                Err(self.receive_error.insert(error).clone())
            }
        }
    }

    #[inline]
    pub fn release(&mut self) {
        self.inbox.release();
    }

    /// Records a send error, which all later sends return.
    #[inline]
    fn note(&mut self, outcome: io::Result<()>) -> Result<()> {
        outcome.map_err(|error| {
            let error = self.broken(&error);
            self.send_error.insert(error).clone()
        })
    }

    pub fn prepare_to_close(&self) {
        self.stream.iter().for_each(socket::discard_input);
    }

    #[cold]
    fn broken(&self, error: &io::Error) -> Error {
        let (peer, at) =
            (self.peer, self.address.map(|it| format!(" at {it}")).unwrap_or_default());
        let error = match error.kind() {
            IoKind::InvalidData => Error::new(
                ErrorKind::Protocol,
                format_args!("rank {peer} broke the TCP transport's protocol: {error}"),
                "use the same version of ccl on all ranks",
            ),
            IoKind::UnexpectedEof | IoKind::ConnectionReset | IoKind::BrokenPipe => Error::new(
                ErrorKind::PeerLost,
                format_args!("rank {peer} closed its TCP connection"),
                "see its output for why it ended",
            ),
            _ => self.suspicion.clone().unwrap_or_else(|| {
                Error::new(
                    ErrorKind::PeerLost,
                    format_args!("the TCP connection to rank {peer}{at} broke: {error}"),
                    "check the network between the two hosts, with its firewalls and MTU",
                )
            }),
        };
        error.with_peer(peer)
    }
}
