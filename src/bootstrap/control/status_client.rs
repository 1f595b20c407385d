//! Finds the user's communicators on this host, and asks their ranks.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ccl_core::control::{Survey, Topic};
use ccl_core::{MAX_RANKS, Result};
use ccl_socket::system_error;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, connect, send, socket,
};

use super::status::{greeting, is_own_user, prefix};

/// A rank that runs answers within a second.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: u64 = 1 << 30;
const MAX_TRIED: usize = 4;

/// A communicator with a rank on this host. This serves `ccl status` and `ccl trace`, and may change.
#[doc(hidden)]
pub struct RunningCommunicator {
    /// The number that all its ranks share.
    pub id: u32,
    /// The socket and the process of each rank here.
    ranks: Vec<(String, u32)>,
}

impl RunningCommunicator {
    /// Those of this user that have a rank on this host, or in process `process`.
    pub fn all(process: Option<u32>) -> Result<Vec<Self>> {
        const SOCKETS: &str = "/proc/net/unix";
        // The kernel may pass over an entry while other sockets come and go.
        let readings: io::Result<Vec<_>> = (0..3).map(|_| fs::read(SOCKETS)).collect();
        let sockets = readings.map_err(|e| system_error(format_args!("read {SOCKETS}"), e))?;
        let (sockets, prefix) = (sockets.concat(), prefix());
        let sockets = String::from_utf8_lossy(&sockets);
        let mut communicators = BTreeMap::<u32, BTreeMap<usize, (String, u32)>>::new();
        for name in sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1)) {
            let parts: Vec<_> = name.strip_prefix(&prefix).unwrap_or_default().split('/').collect();
            if let [id, rank, pid] = parts[..]
                && let (Ok(id), Ok(rank), Ok(pid)) =
                    (u32::from_str_radix(id, 16), rank.parse(), pid.parse())
            {
                communicators.entry(id).or_default().insert(rank, (name.into(), pid));
            }
        }
        communicators
            .retain(|_, ranks| ranks.values().any(|(_, id)| process.is_none_or(|it| it == *id)));
        let running =
            |(id, ranks): (u32, BTreeMap<_, _>)| Self { id, ranks: ranks.into_values().collect() };
        Ok(communicators.into_iter().map(running).collect())
    }

    /// Has one of the ranks here ask all. The error says why none did, unless they are gone.
    pub fn ask(&mut self, topic: Topic) -> Result<Survey, Option<String>> {
        let mut reason = None;
        for _ in 0..self.ranks.len().min(MAX_TRIED) {
            let (name, pid) = &self.ranks[0];
            let what = match query(name, topic).map_err(|cause| cause.kind()) {
                Ok(survey) => return Ok(survey),
                Err(io::ErrorKind::WouldBlock) => Some("does not answer"),
                Err(io::ErrorKind::Unsupported) => Some("runs another release of ccl"),
                Err(_) => None,
            };
            reason = what.map(|what| format!("pid {pid} {what}")).or(reason);
            // Later questions go to the rank that answers.
            self.ranks.rotate_left(1);
        }
        Err(reason)
    }
}

fn query(name: &str, topic: Topic) -> io::Result<Survey> {
    // A frozen rank's accept backlog may be full.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    if !is_own_user(&stream) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let mut greeted = vec![0; greeting().len()];
    (&stream).read_exact(&mut greeted)?;
    if greeted != greeting().as_bytes() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    send(stream.as_raw_fd(), &topic.encode(), MsgFlags::MSG_NOSIGNAL)?;
    stream.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    stream.take(LONGEST_ANSWER).read_to_end(&mut answer)?;
    let survey = Survey::decode(&answer).filter(|survey| survey.size <= MAX_RANKS);
    survey.ok_or(io::ErrorKind::InvalidData.into())
}
