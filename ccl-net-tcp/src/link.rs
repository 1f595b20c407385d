//! One link: its connections, with its send and receive buffers.

use std::io::{self, ErrorKind as IoKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::ptr::NonNull;

use ccl_core::transport::Arrival;
use ccl_core::{Error, ErrorKind, Result, Signature};
use ccl_socket::tcp::{LinkKey, edge_triggered};
use nix::sys::epoll::Epoll;

use crate::connections::Connections;
use crate::frame::Header;
use crate::inbox::Inbox;
use crate::outbox::{Borrowed, Outbox};
use crate::repair::Repair;
use crate::socket;

/// A payload up to this long fits any initial congestion window, so an idle link sends it at once.
const IMMEDIATE_PAYLOAD: usize = 8 << 10;

#[derive(Default)]
pub(crate) struct Link {
    peer: usize,
    channel: u8,
    connections: Connections,
    inbox: Inbox,
    outbox: Outbox,
    /// Ends sending at once, and receiving when all that has arrived has been delivered.
    failure: Option<Error>,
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
    pub repair: Repair,
    /// The peer's, which a broken socket no longer gives.
    address: Option<SocketAddr>,
}

impl Link {
    pub fn new((peer, channel): LinkKey) -> Self {
        Self { peer, channel, is_transmitted: true, ..Self::default() }
    }

    pub fn key(&self) -> LinkKey {
        (self.peer, self.channel)
    }

    /// The present connection, unless there is none yet or it has broken.
    pub fn stream(&self) -> Option<&TcpStream> {
        self.connections.working()
    }

    pub fn peer_ip(&self) -> Option<IpAddr> {
        self.address.map(|address| address.ip())
    }

    /// Takes a connection. After a link's first, what may have been lost is sent again.
    pub fn open(&mut self, stream: TcpStream, is_first: bool) {
        self.outbox.trim(self.connections.last());
        let start = (!is_first).then(|| self.outbox.rewind());
        (self.is_transmitted, self.is_draining) = (self.outbox.is_empty(), false);
        self.address = stream.peer_addr().ok().or(self.address);
        self.repair.is_dialling = false;
        if !self.connections.add(stream, start) {
            self.fail(self.keeps_breaking());
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error.with_peer(self.peer));
        self.outbox.abandon();
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether it has lost its connection, and nothing has been done about that yet.
    #[inline]
    pub fn needs_repair(&self) -> bool {
        self.connections.error().is_some() && !self.repair.is_dialling && !self.has_failed()
    }

    /// The error from receiving, after which no new connection is of use.
    pub fn receive_error(&self) -> Option<&Error> {
        self.receive_error.as_ref()
    }

    /// Whether it needs [`advance`](Self::advance), even if no call uses it.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.outbox.waiting() > 0 || self.connections.may_repeat() && !self.has_failed()
    }

    /// Sends what waits for room in the kernel, and skips what has come twice. Returns whether
    /// anything has moved.
    pub fn advance(&mut self) -> bool {
        let before = self.outbox.waiting();
        self.push();
        let has_skipped = self.connections.may_repeat() && self.connections.skip_repeated();
        has_skipped || self.outbox.waiting() < before
    }

    /// How many bytes are known to have reached the peer's host.
    pub fn acknowledged(&self) -> u64 {
        self.outbox.acknowledged()
    }

    pub fn received(&self) -> u64 {
        self.connections.position()
    }

    /// Whether it has bytes that may not have arrived.
    pub fn is_sending(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Frees what is no longer needed, and finds a break that no call on this link would find.
    /// Returns whether there will be more of that to do.
    pub fn tidy(&mut self) -> bool {
        self.connections.prune();
        self.outbox.trim(self.connections.last());
        if let Some(stream) = self.connections.working().filter(|_| self.is_sending()) {
            self.connections.note(socket::probe(stream));
        }
        self.is_sending() || self.connections.is_changing()
    }

    #[inline]
    fn push(&mut self) {
        if self.outbox.waiting() > 0 {
            self.push_backlog();
        }
    }

    #[inline(never)]
    fn push_backlog(&mut self) {
        self.write();
    }

    /// Inlined into a send, as the returns that follow a system call are mispredicted.
    #[inline(always)]
    fn write(&mut self) {
        if let Some(stream) = self.connections.working() {
            let pushed = self.outbox.push(stream);
            self.connections.note(pushed);
        }
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// How many messages the peer had not released when it sent its latest.
    #[inline]
    fn unreleased(&self) -> usize {
        self.sent.wrapping_sub(self.inbox.released_by_peer) as usize
    }

    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Option<NonNull<u8>>> {
        self.check()?;
        self.push();
        self.outbox.trim_released(self.unreleased());
        Ok(self.outbox.reserve(self.connections.last(), len))
    }

    #[inline]
    pub fn slot(&self) -> *const u8 {
        self.outbox.slot()
    }

    /// A `borrowed` payload is in use until [`flush`](Self::flush) says yes, or the link fails.
    #[inline(always)]
    pub fn send(&mut self, signature: Signature, len: usize, borrowed: Option<Borrowed>) {
        if self.has_failed() {
            return;
        }
        if let (true, Some(stream)) = (self.is_draining, self.connections.last()) {
            socket::report_drained(stream, false);
            self.is_draining = false;
        }
        // This spares the usual small message a second system call in `flush`.
        self.is_transmitted &= self.unreleased() == 0 && len <= IMMEDIATE_PAYLOAD;
        self.sent = self.sent.wrapping_add(1);
        self.outbox.add(Header { signature, len: len as u32, seen: self.inbox.released }, borrowed);
        self.write();
    }

    /// Where the latest message ends.
    pub fn end(&self) -> u64 {
        self.outbox.end()
    }

    /// Stops using the payload of the message that ends at `end`.
    pub fn return_payload(&mut self, end: u64) {
        self.outbox.trim_released(self.unreleased());
        self.outbox.trim(self.connections.last());
        self.outbox.return_one(end);
    }

    /// Whether [`receive`](Self::receive) is sure to find nothing, not even an error.
    pub fn has_nothing(&mut self) -> bool {
        let has_ended = self.has_failed() || self.receive_error.is_some();
        !has_ended && self.inbox.is_empty() && self.connections.has_nothing()
    }

    /// Having handed the bytes to the kernel is not enough. If this process exits with input
    /// unread, or more comes afterwards, the kernel resets the connection and drops them.
    #[inline(always)]
    pub fn flush(&mut self, sleep: &Epoll) -> Result<bool> {
        self.check()?;
        self.push();
        if self.outbox.waiting() > 0 {
            return Ok(false);
        }
        let is_broken = self.connections.error().is_some();
        self.outbox.trim_released(self.unreleased());
        if self.outbox.has_borrowed() || is_broken {
            self.outbox.trim(self.connections.last());
        }
        let is_flushed = self.outbox.is_empty() || !is_broken && self.has_transmitted(sleep);
        if is_flushed && self.outbox.has_borrowed() {
            self.outbox.return_all();
        }
        Ok(is_flushed)
    }

    #[inline(always)]
    fn has_transmitted(&mut self, sleep: &Epoll) -> bool {
        let Some(stream) = self.connections.last() else { return false };
        self.is_transmitted = self.is_transmitted || !socket::has_unsent(stream);
        if self.is_transmitted {
            return true;
        }
        let mut alive = socket::probe(stream);
        if !std::mem::replace(&mut self.is_draining, true) {
            socket::report_drained(stream, true);
            // The kernel signals the new low-water mark only once the socket has been polled.
            alive = alive.and_then(|()| Ok(sleep.modify(stream, &mut edge_triggered(0))?));
        }
        self.connections.note(alive);
        false
    }

    #[inline(always)]
    pub fn receive(&mut self, target: Option<&mut [u8]>) -> Result<Option<Arrival>> {
        if let Some(error) = &self.receive_error {
            return Err(error.clone());
        }
        let arrived = match self.connections.last() {
            Some(_) => self.inbox.receive(&mut self.connections, target),
            None => Err(IoKind::WouldBlock.into()),
        };
        let error = match arrived {
            Ok((Header { signature, len, .. }, data)) => {
                return Ok(Some(Arrival { signature, data, len: len as usize }));
            }
            Err(error) if error.kind() != IoKind::WouldBlock => self.ended(&error),
            Err(_) => match &self.failure {
                Some(failure) => failure.clone(),
                None => return Ok(None),
            },
        };
        Err(self.receive_error.insert(error).clone())
    }

    #[inline]
    pub fn release(&mut self) {
        self.inbox.release();
    }

    pub fn prepare_to_close(&self) {
        self.connections.discard_input();
    }

    /// Names both ends, since other ranks are told too.
    pub fn describe(&self) -> String {
        let at = self.address.map(|it| format!(" at {it}")).unwrap_or_default();
        format!("the TCP connection between this rank and rank {}{at}", self.peer)
    }

    /// Why the present connection has broken, if it has.
    pub fn cause(&self) -> Option<&io::Error> {
        self.connections.error()
    }

    pub fn keeps_breaking(&self) -> Error {
        let cause = self.cause().map(|cause| format!(": {cause}")).unwrap_or_default();
        let problem = format_args!("{} keeps breaking{cause}", self.describe());
        let remedy = "check the network between the two hosts, with its firewalls and MTU";
        Error::new(ErrorKind::PeerLost, problem, remedy)
    }

    #[cold]
    fn ended(&self, error: &io::Error) -> Error {
        let (peer, connection) = (self.peer, self.describe());
        let error = match error.kind() {
            IoKind::InvalidData => Error::new(
                ErrorKind::Protocol,
                format_args!("rank {peer} broke the protocol of {connection}: {error}"),
                "use the same version of ccl on all ranks, and no TCP proxy between them",
            ),
            _ => Error::new(
                ErrorKind::PeerLost,
                format_args!("{connection} was closed by rank {peer}"),
                "see its output for why it ended",
            ),
        };
        error.with_peer(peer)
    }
}
