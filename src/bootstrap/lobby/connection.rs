//! A blocking connection to a lobby, with heartbeats.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ccl_core::Result;
use ccl_core::control::LobbyMessage;
use ccl_socket::tcp::Key;
use nix::poll::{PollFd, PollFlags, poll};

use crate::Settings;
use crate::bootstrap::net::{ConnectionId, ConnectionPool, Contact, Event};

/// A root that says nothing for so long is looked for again. That is harmless if it was only slow.
pub const SILENCE: Duration = Duration::from_secs(3);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How soon the caller can look at its deadline, and the next address is tried.
const POLL_MILLISECONDS: u8 = 50;

/// How a connection has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// No root with this key listens there.
    Refused,
    Closed,
    Silent,
}

pub struct LobbyConnection {
    pool: ConnectionPool,
    id: ConnectionId,
    inbox: VecDeque<Result<LobbyMessage, Loss>>,
    heard: Instant,
    heartbeat_interval: Duration,
    next_heartbeat: Instant,
}

impl LobbyConnection {
    pub fn open(root: &Contact, settings: &Settings, first: &LobbyMessage) -> Result<Self> {
        let mut pool = ConnectionPool::new(Key(root.token))?;
        let id = pool.connect(Key(root.token), &root.addresses);
        pool.send(id, &first.encode());
        let (heard, inbox) = (Instant::now(), VecDeque::new());
        let heartbeat_interval = HEARTBEAT_INTERVAL.min(settings.peer_timeout / 10);
        let next_heartbeat = heard + heartbeat_interval;
        Ok(Self { pool, id, inbox, heard, heartbeat_interval, next_heartbeat })
    }

    pub fn send(&mut self, message: &LobbyMessage) {
        self.pool.send(self.id, &message.encode());
    }

    /// Waits briefly for the next message.
    pub fn receive(&mut self) -> Result<Option<LobbyMessage>, Loss> {
        self.read();
        if self.inbox.is_empty() {
            let epoll = self.pool.epoll();
            _ = poll(&mut [PollFd::new(epoll.0.as_fd(), PollFlags::POLLIN)], POLL_MILLISECONDS);
            self.read();
        }
        let now = Instant::now();
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat_interval;
            self.send(&LobbyMessage::Heartbeat);
        }
        let silence = (now > self.heard + SILENCE).then_some(Err(Loss::Silent));
        self.inbox.pop_front().or(silence).transpose()
    }

    fn read(&mut self) {
        for event in self.pool.poll() {
            self.inbox.push_back(match event {
                Event::Frame(_, frame) => LobbyMessage::decode(&frame).ok_or(Loss::Closed),
                Event::Closed(..) => Err(Loss::Closed),
                Event::Unreachable(_, tried) if tried.is_gone() => Err(Loss::Refused),
                Event::Unreachable(..) => Err(Loss::Silent),
                _ => continue,
            });
            self.heard = Instant::now();
        }
    }
}
