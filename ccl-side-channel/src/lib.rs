//! An out-of-band TCP channel for transports, such as verbs, whose fabric can neither exchange
//! connection parameters nor detect that a peer has exited.
//!
//! Two ranks share one authenticated connection, which either of them opens on first use.

#![forbid(unsafe_code)]

mod listeners;

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bytemuck::Pod;
use ccl_core::Error;
use ccl_core::plugin::Setup;
use ccl_socket::tcp::limits::MAX_ADDRESSES;
use ccl_socket::tcp::{
    FramedStream, LinkError, LinkManager, Opened, Ports, PortsExhausted, set_tcp_option,
};
use nix::libc::TCP_USER_TIMEOUT;

pub use crate::listeners::Listeners;

/// The remedy for a failure of [`SideChannel::new`], if a setting is its cause.
#[doc(hidden)]
pub fn remedy_for(cause: &io::Error) -> Option<&'static str> {
    PortsExhausted::caused(cause).then_some(PortsExhausted::REMEDY)
}

/// The most reads from one peer in one poll, so that a peer that never pauses cannot stall a rank.
const MAX_READS: usize = 4;

/// What a side channel has to report of a peer.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<Frame> {
    /// It sent this frame.
    #[doc(alias = "Received")]
    Said(usize, Frame),
    /// It has left or cannot be reached. This may be reported more than once.
    #[doc(alias = "Disconnected")]
    Gone(usize, Error),
}

/// One rank's connections, which carry frames of one size. No method blocks.
#[doc(alias = "out-of-band", alias = "OOB")]
pub struct SideChannel<Frame> {
    process: u32,
    manager: LinkManager,
    addresses: Vec<SocketAddr>,
    /// How long a frame may stay unacknowledged. Keepalive covers only an idle connection.
    ack_timeout_ms: i32,
    /// `None` for a peer that is gone.
    peers: HashMap<usize, Option<FramedStream>>,
    events: Vec<Event<Frame>>,
}

impl<Frame: Pod> SideChannel<Frame> {
    /// Listens on those of the setup's addresses that work.
    pub fn new(setup: &Setup) -> io::Result<Self> {
        let mut manager = LinkManager::new(setup.identity(), "side channel")?;
        let seconds = setup.setting("CCL_PEER_TIMEOUT").and_then(|text| text.parse().ok());
        let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let timeout = timeout.unwrap_or(Duration::MAX);
        manager.set_peer_timeout(timeout);
        manager.refuse_reconnects();
        manager.set_ports(Ports::from_settings(|name| setup.setting(name)));
        let results = setup.listen().iter().take(MAX_ADDRESSES).map(|&ip| manager.listen(ip));
        let (working, failed): (Vec<_>, _) = results.partition(Result::is_ok);
        // A full range of ports must not hide a network from the peers.
        let is_fatal = |cause: &io::Error| working.is_empty() || PortsExhausted::caused(cause);
        match failed.into_iter().filter_map(Result::err).find(is_fatal) {
            Some(cause) => return Err(cause),
            None if working.is_empty() => return Err(ErrorKind::AddrNotAvailable.into()),
            None => {}
        }
        Ok(Self {
            process: std::process::id(),
            manager,
            addresses: working.into_iter().flatten().collect(),
            ack_timeout_ms: (2 * timeout.as_millis()).max(5000).try_into().unwrap_or(i32::MAX),
            peers: HashMap::new(),
            events: Vec::new(),
        })
    }

    /// Where peers can connect to this rank.
    pub fn listeners(&self) -> io::Result<Listeners> {
        Ok(Listeners(self.addresses.clone()))
    }

    /// Whether this process is a forked child of the one that made the channel. A child's copy of a
    /// transport must leave the parent's links alone.
    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    /// Connects to `peer`, unless either end has done so.
    #[doc(alias = "connect")]
    pub fn call(&mut self, peer: usize, listeners: &Listeners) -> io::Result<()> {
        self.peers.entry(peer).or_insert_with(|| Some(FramedStream::default()));
        self.manager.connect((peer, 0), &listeners.0)?;
        self.adopt_connections()
    }

    /// Sends `frame` to a peer that [`call`](Self::call) has named, or queues it.
    #[doc(alias = "send")]
    pub fn say(&mut self, peer: usize, frame: Frame) -> io::Result<()> {
        if let Some(Some(connection)) = self.peers.get_mut(&peer) {
            connection.send(bytemuck::bytes_of(&frame));
        }
        Ok(())
    }

    /// Whether [`poll`](Self::poll) has events that do not make the descriptor readable.
    #[doc(alias = "has_events")]
    pub fn has_news(&self) -> bool {
        !self.events.is_empty()
    }

    /// Serves the sockets that are ready, and says what has happened.
    pub fn poll(&mut self) -> io::Result<Vec<Event<Frame>>> {
        self.manager.poll()?.into_iter().try_for_each(|peer| self.serve(peer as usize))?;
        self.adopt_connections()?;
        Ok(std::mem::take(&mut self.events))
    }

    fn adopt_connections(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        for ((peer, _), outcome) in self.manager.take_outcomes() {
            match outcome {
                Ok(Opened { stream, .. }) => {
                    set_tcp_option(&stream, TCP_USER_TIMEOUT, &self.ack_timeout_ms);
                    result = result.and(self.manager.watch(&stream, peer as u64));
                    self.peers.entry(peer).or_default().get_or_insert_default().open(stream);
                    result = result.and(self.serve(peer));
                }
                Err(LinkError::Unreachable(tried)) => {
                    let problem =
                        format_args!("has left or cannot be reached ({tried}) from this rank");
                    self.lose_with(peer, problem, tried.obstacle().remedy());
                }
                Err(LinkError::OutOfFiles(cause)) => result = Err(cause.into()),
            }
        }
        result
    }

    /// Writes and reads what a connection allows.
    fn serve(&mut self, peer: usize) -> io::Result<()> {
        let Some(Some(connection)) = self.peers.get_mut(&peer) else { return Ok(()) };
        connection.flush();
        let mut frames = Vec::new();
        let mut reads = (0..MAX_READS).map(|_| connection.receive(size_of::<Frame>(), &mut frames));
        let end = reads.find(|read| !matches!(read, Ok(true)));
        if let (None, Some(stream)) = (&end, connection.stream()) {
            self.manager.watch(stream, peer as u64)?;
        }
        for frame in frames {
            let Ok(frame) = bytemuck::try_pod_read_unaligned(&frame) else {
                self.lose(peer, "sent a frame of the wrong size");
                return Ok(());
            };
            self.events.push(Event::Said(peer, frame));
        }
        match end {
            Some(Err(cause)) if cause.kind() == ErrorKind::InvalidData => {
                self.lose(peer, "sent a frame of the wrong size");
            }
            Some(Err(_)) => self
                .lose(peer, "has left or died, or the side channel between it and this rank broke"),
            _ => {}
        }
        Ok(())
    }

    fn lose(&mut self, peer: usize, what_happened: impl Display) {
        let remedy = "see that rank's own output; if it runs, set NCCL_SOCKET_IFNAME to an \
                      interface that all hosts can reach";
        self.lose_with(peer, what_happened, remedy);
    }

    fn lose_with(&mut self, peer: usize, what_happened: impl Display, remedy: &str) {
        let problem = format_args!("rank {peer} {what_happened}");
        let error = Error::new(ccl_core::ErrorKind::PeerLost, problem, remedy).with_peer(peer);
        self.peers.insert(peer, None);
        self.events.push(Event::Gone(peer, error));
    }
}

/// The descriptor is readable when [`SideChannel::poll`] has work.
impl<Frame> AsFd for SideChannel<Frame> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.manager.as_fd()
    }
}

#[cfg(test)]
mod tests;
