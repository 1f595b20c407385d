//! Accepts connections, and bounds what unauthenticated ones can hold.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::Epoll;

use super::handshake::{Handshake, Incoming, Stage};
use super::key::Key;
use super::limits::{
    ACCEPT_RETRY_DELAY, HANDSHAKE_TIMEOUT, MAX_ACCEPTS, MAX_UNAUTHENTICATED, MAX_UNCONFIRMED,
};
use super::socket::{self, edge_triggered};
use crate::CloseOnFork;

/// The epoll token of all listening sockets and of their connections' handshakes.
pub(super) const TOKEN: u64 = u64::MAX;

/// The errors of `accept` that concern only the connection that it would have returned.
const CONNECTION_ERRORS: [Errno; 8] = {
    use Errno::*;
    [ECONNABORTED, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET, EPERM, EPROTO]
};

pub(super) struct Listener {
    pub key: Key,
    /// The stage at which a connection counts as authenticated.
    goal: Stage,
    sockets: Vec<CloseOnFork<TcpListener>>,
    /// Oldest first.
    handshakes: Vec<Handshake>,
    /// Set while connections may be left in the backlog, which epoll will not report again.
    retry_at: Option<Instant>,
}

impl Listener {
    pub fn new(key: Key, goal: Stage) -> Self {
        Self { key, goal, sockets: Vec::new(), handshakes: Vec::new(), retry_at: None }
    }

    pub fn add(
        &mut self,
        socket: CloseOnFork<TcpListener>,
        epoll: &Epoll,
    ) -> io::Result<SocketAddr> {
        epoll.add(&socket, edge_triggered(TOKEN))?;
        let bound = socket.local_addr()?;
        self.sockets.push(socket);
        Ok(bound)
    }

    pub fn inherit_on_fork(&mut self) {
        self.sockets.iter_mut().for_each(CloseOnFork::inherit);
    }

    pub fn close(&mut self) {
        *self = Self::new(self.key, self.goal);
    }

    pub fn is_idle(&self) -> bool {
        self.handshakes.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let expiry = self.handshakes.first().map(|oldest| oldest.started + HANDSHAKE_TIMEOUT);
        expiry.into_iter().chain(self.retry_at).min()
    }

    /// Advances the handshakes and accepts. It fails if the process lacks the descriptors or the
    /// memory for a waiting connection.
    pub fn poll(&mut self, epoll: &Epoll) -> nix::Result<Vec<Incoming>> {
        let mut done = Vec::new();
        for handshake in std::mem::take(&mut self.handshakes) {
            self.advance(handshake, epoll, &mut done);
        }
        self.retry_at = None;
        let mut failure = None;
        for index in 0..self.sockets.len() {
            let is_drained = self.accept(index, epoll, &mut done);
            if is_drained != Ok(true) {
                self.retry_at = Some(Instant::now() + ACCEPT_RETRY_DELAY);
            }
            failure = failure.or(is_drained.err());
        }
        // Dealing with those that are done may free a descriptor before the retry.
        failure.filter(|_| done.is_empty()).map_or(Ok(done), Err)
    }

    /// Returns whether the backlog is now empty.
    fn accept(
        &mut self,
        index: usize,
        epoll: &Epoll,
        done: &mut Vec<Incoming>,
    ) -> nix::Result<bool> {
        for _ in 0..MAX_ACCEPTS {
            if self.count(Stage::Welcome) >= MAX_UNCONFIRMED {
                break;
            }
            match socket::accept(&self.sockets[index]) {
                Ok(stream) => {
                    epoll.add(&stream, edge_triggered(TOKEN))?;
                    self.advance(Handshake::listener(stream, self.key)?, epoll, done);
                    if self.count(Stage::Start) > MAX_UNAUTHENTICATED {
                        self.evict();
                    }
                }
                Err(Errno::EAGAIN) => return Ok(true),
                Err(cause) if CONNECTION_ERRORS.contains(&cause) => {}
                Err(cause) => self.evict().ok_or(cause)?,
            }
        }
        Ok(false)
    }

    fn advance(&mut self, mut handshake: Handshake, epoll: &Epoll, done: &mut Vec<Incoming>) {
        match handshake.run(self.goal) {
            Ok(()) => {
                _ = epoll.delete(&handshake.stream);
                done.push(Incoming(handshake));
            }
            Err(Errno::EAGAIN) if handshake.started.elapsed() < HANDSHAKE_TIMEOUT => {
                self.handshakes.push(handshake);
            }
            Err(_) => {
                let from = handshake.stream.peer_addr().ok();
                log::debug!("tcp: dropped an unauthenticated connection from {from:?}");
            }
        }
    }

    fn count(&self, stage: Stage) -> usize {
        self.handshakes.iter().filter(|handshake| handshake.stage == stage).count()
    }

    /// Closes the oldest connection that has sent no valid hello, if there is one.
    fn evict(&mut self) -> Option<()> {
        let oldest = self.handshakes.iter().position(|it| it.stage == Stage::Start)?;
        self.handshakes.remove(oldest);
        Some(())
    }
}
