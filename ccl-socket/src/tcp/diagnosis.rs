//! Why a connection does not open or does not move, and what is likely to be in its way.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::{fmt, io};

use nix::errno::Errno;

use super::socket;

/// An error names no more addresses than this.
const MAX_NAMED: usize = 6;
/// IPv4 carries a segment of this many bytes over any link.
pub const ALWAYS_FITTING_BYTES: usize = 536;

/// The likely cause of a failure to connect. Where addresses differ, the first of these counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// Large packets are lost, though small ones have passed.
    Mtu,
    /// The host answers, and no process of this job does.
    NoListener,
    /// Packets are dropped or rejected.
    Firewall,
    /// This host has no address on the peer's network, and no route to it.
    NoRoute,
    /// The address leads back to this host.
    OwnAddress,
}

impl Obstacle {
    const ALL: [Self; 5] =
        [Self::Mtu, Self::NoListener, Self::Firewall, Self::NoRoute, Self::OwnAddress];

    /// The remedy of an error, which names the cause.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Mtu => {
                "unless the network has gone down, lower the interface's MTU to what every switch \
                 and tunnel on the path carries: small packets passed, and large ones do not"
            }
            Self::NoListener => {
                "check that the other process still runs with the same root and secret, and that no \
                 firewall rejects that port"
            }
            Self::Firewall => {
                "if that host is up, a firewall is the likely cause: allow TCP between the hosts, \
                 or open some ports and set CCL_PORT_RANGE to them"
            }
            Self::NoRoute => {
                "check that each host has an interface with a usable address, and that \
                 NCCL_SOCKET_IFNAME names a shared network: this host has no route there"
            }
            Self::OwnAddress => {
                "check that the other process still runs; if it is on another host, that address \
                 does not lead there, so give both an interface with a usable address and name it \
                 in NCCL_SOCKET_IFNAME"
            }
        }
    }

    /// The obstacle that an error's `remedy` is for, on whichever rank the error began.
    pub fn of_remedy(remedy: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|obstacle| remedy.contains(obstacle.remedy()))
    }

    fn of(address: SocketAddr, cause: Errno) -> Self {
        use Errno::*;
        match cause {
            ENETUNREACH | ENETDOWN | EADDRNOTAVAIL | EAFNOSUPPORT => Self::NoRoute,
            _ if is_rejection(cause) || matches!(cause, ECONNREFUSED | EINPROGRESS) => {
                if is_own(address) { Self::OwnAddress } else { Self::NoListener }
            }
            _ => Self::Firewall,
        }
    }
}

/// Why each of a peer's addresses failed. `EINPROGRESS` stands for a handshake with no answer.
#[derive(Clone, Debug, Default)]
pub struct ConnectError {
    pub(super) causes: Vec<(SocketAddr, Errno)>,
    /// The address that is surest to lead to the peer's host. Others may lead anywhere, as does
    /// that of a container bridge, which every host has.
    pub(super) surest: Option<SocketAddr>,
}

impl ConnectError {
    /// Records a failure of a connection that was made by other means.
    pub fn add(&mut self, address: SocketAddr, cause: &io::Error) {
        self.causes.push((address, cause.raw_os_error().map_or(Errno::ETIMEDOUT, Errno::from_raw)));
    }

    /// Whether the peer's host answered that nothing listens there, or a firewall did so for it.
    pub fn was_refused(&self) -> bool {
        self.cause_at_host() == Some(Errno::ECONNREFUSED)
    }

    /// The same, or that what listens there now does not have the key.
    pub fn is_gone(&self) -> bool {
        use Errno::*;
        matches!(self.cause_at_host(), Some(ECONNREFUSED | ESHUTDOWN | EKEYREJECTED))
    }

    /// Whether the peer is on this host, so that no firewall on the way can have answered for it.
    pub fn is_local(&self) -> bool {
        self.surest.is_some_and(is_own)
    }

    fn cause_at_host(&self) -> Option<Errno> {
        let surest = self.causes.iter().find(|(address, _)| Some(*address) == self.surest);
        surest.map(|(_, cause)| *cause)
    }

    /// Whether the peer's host has accepted a connection, on which its process has yet to answer.
    pub fn was_accepted(&self) -> bool {
        self.causes.iter().any(|&(_, cause)| cause == Errno::EINPROGRESS)
    }

    /// The likely cause.
    pub fn obstacle(&self) -> Obstacle {
        let obstacles = self.causes.iter().map(|&(address, cause)| Obstacle::of(address, cause));
        obstacles.min().unwrap_or(Obstacle::NoRoute)
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut failures = self.causes.clone();
        failures.sort_by_cached_key(|&(address, cause)| Obstacle::of(address, cause));
        for (index, &(address, cause)) in failures.iter().take(MAX_NAMED).enumerate() {
            write!(f, "{}{address}: {}", if index == 0 { "" } else { ", " }, describe(cause))?;
        }
        match failures.len().saturating_sub(MAX_NAMED) {
            0 => Ok(()),
            more => write!(f, ", and {more} more"),
        }
    }
}

/// Whether `address` leads back to this host.
pub(super) fn is_own(address: SocketAddr) -> bool {
    UdpSocket::bind((address.ip(), 0)).is_ok()
}

/// Whether something accepted the connection, and then failed the handshake.
pub(super) fn is_rejection(cause: Errno) -> bool {
    matches!(cause, Errno::ECONNRESET | Errno::EPIPE | Errno::ESHUTDOWN | Errno::EKEYREJECTED)
}

pub(super) fn describe(cause: Errno) -> &'static str {
    match cause {
        _ if is_rejection(cause) => "answered by another program, job or secret",
        Errno::ETIMEDOUT => "no answer",
        Errno::EREMOTE => "rejected on the way",
        Errno::EINPROGRESS => "connected, but the process does not answer",
        _ => cause.desc(),
    }
}

/// What has become of the bytes that were written to an open connection.
pub enum Delivery {
    /// The peer's host has acknowledged all of them.
    Complete,
    /// They are on their way, or wait for the peer to read.
    Pending,
    /// The kernel keeps sending the oldest again.
    Stalled(Stall),
}

/// Bytes that the peer's host does not acknowledge.
pub struct Stall {
    /// How often in a row they have been sent again.
    pub retransmissions: u8,
    peer: SocketAddr,
    bytes: usize,
    mtu: u32,
}

impl Delivery {
    /// Asks the kernel. Where it does not say, there is nothing to watch.
    pub fn of(stream: &TcpStream) -> Self {
        let (Some((info, bytes @ 1..)), Ok(peer)) =
            (socket::send_state(stream), stream.peer_addr())
        else {
            return Self::Complete;
        };
        // Where this host itself drops a packet, the kernel counts its attempts as window probes.
        // A peer that is only slow to read answers those, which resets the count.
        match info.tcpi_retransmits.max(info.tcpi_probes) {
            0 => Self::Pending,
            retransmissions => {
                Self::Stalled(Stall { retransmissions, peer, bytes, mtu: info.tcpi_pmtu })
            }
        }
    }
}

impl Stall {
    /// Whether it has lasted for two seconds or more, which congestion seldom causes.
    pub fn is_lasting(&self) -> bool {
        self.retransmissions >= 4
    }

    /// The likely cause.
    pub fn obstacle(&self) -> Obstacle {
        if self.bytes > ALWAYS_FITTING_BYTES { Obstacle::Mtu } else { Obstacle::Firewall }
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, bytes, mtu, .. } = self;
        write!(f, "{peer}: connected, but {bytes} bytes in packets of up to {mtu} get no answer")
    }
}
