//! Lets a job's own user see what its ranks are doing.
//!
//! Each rank listens on an abstract Unix socket, which leaves nothing behind. Anyone can connect
//! to such a socket or take its name, so both ends ask the kernel who the other is.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, process};

use ccl_core::Result;
use ccl_socket::{CloseOnFork, system_error};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, connect, getsockopt, send, socket,
};
use nix::unistd::geteuid;

use crate::bootstrap::net::ConnectionPool;

const MAX_CLIENTS: usize = 16;
/// A rank that runs answers within a second.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: u64 = 1 << 20;

fn prefix() -> String {
    format!("ccl-status/{}/", geteuid())
}

fn is_own_user(stream: &UnixStream) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

pub struct StatusListener {
    listener: CloseOnFork<UnixListener>,
    heading: String,
    clients: Vec<CloseOnFork<UnixStream>>,
}

impl StatusListener {
    /// Returns `None` where the system refuses, since a job can run without it.
    pub fn open(
        communicator: u32,
        (rank, size): (usize, usize),
        pool: &ConnectionPool,
    ) -> Option<Self> {
        let name = format!("{}{communicator:08x}/{rank}/{}", prefix(), process::id());
        let address = SocketAddr::from_abstract_name(name).ok()?;
        let listener = CloseOnFork::new(UnixListener::bind_addr(&address).ok()?);
        listener
            .set_nonblocking(true)
            .and_then(|()| pool.watch_status_listener(&*listener))
            .ok()?;
        let plural = if size == 1 { "" } else { "s" };
        let heading = format!("communicator {communicator:08x}, {size} rank{plural}\n");
        Some(Self { listener, heading, clients: Vec::new() })
    }

    /// Accepts clients, and returns whether an answer must now be prepared.
    pub fn admit(&mut self) -> bool {
        let was_empty = self.clients.is_empty();
        while let Ok((stream, _)) = self.listener.accept() {
            if is_own_user(&stream) && self.clients.len() < MAX_CLIENTS {
                self.clients.push(CloseOnFork::new(stream));
            }
        }
        was_empty && !self.clients.is_empty()
    }

    /// The text is short enough for a socket's buffer.
    pub fn answer(&mut self, text: &str) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        for client in self.clients.drain(..) {
            _ = send(client.as_raw_fd(), [&self.heading, text].concat().as_bytes(), flags);
        }
    }
}

/// Describes each communicator of this user that has a rank on this host, or in process `process`.
/// This serves `ccl status`; the text is for people, and may change.
#[doc(hidden)]
pub fn running_communicators(process: Option<u32>) -> Result<Vec<String>> {
    const SOCKETS: &str = "/proc/net/unix";
    // The kernel may pass over an entry while other sockets come and go.
    let readings: io::Result<Vec<_>> = (0..3).map(|_| fs::read(SOCKETS)).collect();
    let sockets = readings.map_err(|e| system_error(format_args!("read {SOCKETS}"), e))?.concat();
    let (sockets, prefix) = (String::from_utf8_lossy(&sockets), prefix());
    let mut communicators = BTreeMap::<&str, BTreeMap<usize, (&str, u32)>>::new();
    for name in sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1)) {
        let parts: Vec<_> = name.strip_prefix(&prefix).unwrap_or_default().split('/').collect();
        if let [communicator, rank, id] = parts[..]
            && let (Ok(rank), Ok(id)) = (rank.parse(), id.parse())
        {
            communicators.entry(communicator).or_default().insert(rank, (name, id));
        }
    }
    communicators
        .retain(|_, ranks| ranks.values().any(|(_, id)| process.is_none_or(|it| it == *id)));
    let describe = |(communicator, ranks): (&str, BTreeMap<usize, (&str, u32)>)| {
        let mut silence = None;
        for (name, id) in ranks.into_values().take(4) {
            match query(name) {
                Ok(text) if !text.is_empty() => return Some(text),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => silence = Some(id),
                _ => {}
            }
        }
        silence.map(|id| format!("communicator {communicator}\n  pid {id} does not answer\n"))
    };
    Ok(communicators.into_iter().filter_map(describe).collect())
}

fn query(name: &str) -> io::Result<String> {
    // A frozen rank's accept backlog may be full.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    if !is_own_user(&stream) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let mut text = String::new();
    stream.take(LONGEST_ANSWER).read_to_string(&mut text)?;
    // Host names come from peers, and must not send escape sequences to the terminal.
    Ok(text.replace(|c: char| c.is_control() && c != '\n', "?"))
}
