//! Lets a job's own user see what its ranks are doing.
//!
//! Each rank listens on an abstract Unix socket, which leaves nothing behind. Anyone can connect
//! to such a socket or take its name, so both ends ask the kernel who the other is. The rank greets,
//! the client sends a [`Topic`] and closes its side, and the rank sends a [`Survey`] and closes too.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process;
use std::time::{Duration, Instant};

use ccl_core::control::{Member, PROTOCOL_VERSION, Survey, Topic};
use ccl_socket::CloseOnFork;
use nix::errno::Errno;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{MsgFlags, getsockopt, send};
use nix::unistd::geteuid;

use crate::bootstrap::net::ConnectionPool;

const MAX_CLIENTS: usize = 16;
const LONGEST_QUESTION: usize = 64;
/// How long a client may keep its place without sending or reading anything.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn prefix() -> String {
    format!("ccl-status/{}/", geteuid())
}

pub(super) fn greeting() -> String {
    format!("ccl status, protocol {PROTOCOL_VERSION}\n")
}

pub(super) fn is_own_user(stream: &UnixStream) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

enum Phase {
    Asking(Vec<u8>),
    Waiting,
    /// The answer, and how much of it has been sent.
    Reading(Vec<u8>, usize),
}

struct Client {
    stream: CloseOnFork<UnixStream>,
    phase: Phase,
    last_active: Instant,
}

impl Client {
    fn send(&self, bytes: &[u8]) -> nix::Result<usize> {
        send(self.stream.as_raw_fd(), bytes, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)
    }

    /// Reads or writes until it would block. Returns whether to keep the client.
    fn serve(&mut self, ask: impl FnOnce(Topic)) -> bool {
        if let Phase::Asking(question) = &mut self.phase {
            let room = (LONGEST_QUESTION - question.len()) as u64;
            match (&*self.stream).take(room).read_to_end(question) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(_) if Topic::decode(question).map(ask).is_some() => self.phase = Phase::Waiting,
                _ => return false,
            }
        }
        while let Phase::Reading(answer, sent) = &self.phase {
            match self.send(&answer[*sent..]) {
                Ok(more) if sent + more < answer.len() => {
                    if let Phase::Reading(_, sent) = &mut self.phase {
                        *sent += more;
                    }
                    self.last_active = Instant::now();
                }
                Err(Errno::EAGAIN) => break,
                _ => return false,
            }
        }
        matches!(self.phase, Phase::Waiting) || self.last_active.elapsed() < CLIENT_TIMEOUT
    }
}

pub struct StatusListener {
    listener: CloseOnFork<UnixListener>,
    admitted: u64,
    clients: BTreeMap<u64, Client>,
}

impl StatusListener {
    /// Returns `None` where the system refuses, since a job can run without it.
    pub fn open(communicator: u32, rank: usize, pool: &ConnectionPool) -> Option<Self> {
        let name = format!("{}{communicator:08x}/{rank}/{}", prefix(), process::id());
        let address = SocketAddr::from_abstract_name(name).ok()?;
        let listener = CloseOnFork::new(UnixListener::bind_addr(&address).ok()?);
        listener
            .set_nonblocking(true)
            .and_then(|()| pool.watch_status_listener(&*listener))
            .ok()?;
        Some(Self { listener, admitted: 0, clients: BTreeMap::new() })
    }

    /// Accepts clients, and passes their questions on to `member`.
    pub fn admit(&mut self, pool: &ConnectionPool, member: &mut Member) {
        while let Ok((stream, _)) = self.listener.accept() {
            let is_welcome = is_own_user(&stream) && self.clients.len() < MAX_CLIENTS;
            let watch = || pool.watch_status_listener(&stream);
            if is_welcome && stream.set_nonblocking(true).and_then(|()| watch()).is_ok() {
                let (stream, phase) = (CloseOnFork::new(stream), Phase::Asking(Vec::new()));
                let client = Client { stream, phase, last_active: Instant::now() };
                _ = client.send(greeting().as_bytes());
                self.admitted += 1;
                self.clients.insert(self.admitted, client);
            }
        }
        self.clients.retain(|id, client| client.serve(|topic| member.start_survey(*id, topic)));
    }

    /// Starts to send the answers that `member` has, and drops the clients that have gone quiet.
    pub fn answer(&mut self, member: &mut Member) {
        while let Some((id, survey)) = member.take_survey() {
            if let Some(client) = self.clients.get_mut(&id) {
                client.phase = Phase::Reading(Survey::encode(&survey), 0);
                client.last_active = Instant::now();
            }
        }
        self.clients.retain(|_, client| match client.phase {
            Phase::Asking(_) => client.last_active.elapsed() < CLIENT_TIMEOUT,
            _ => client.serve(drop),
        });
    }
}
