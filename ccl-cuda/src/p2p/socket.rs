//! Connects the ranks of a host, and defines the packets with which they pass memory.

use std::os::fd::OwnedFd;

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::{Identity, Ticket};
use ccl_core::{Exchange, Result};
use ccl_socket::system_error;
use ccl_socket::unix::{self, Received, Socket};
use nix::errno::Errno;

use crate::driver::HostMemory;

/// The channel in our tickets. No transport has that many.
const CHANNEL: u8 = u8::MAX;

/// One packet on a socket.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Packet {
    pub kind: u64,
    /// The buffer that the packet is about.
    pub buffer: u64,
    pub values: [u64; 2],
    pub blob: [u8; 64],
}

impl Packet {
    /// Has a ticket in its blob.
    const HANDSHAKE: u64 = 1;
    /// Comes with a symmetric buffer of the sender's. The first value is 1 if that is host memory.
    pub const SYMMETRIC_BUFFER: u64 = 2;
    /// Comes with the next piece of a buffer. The values are its size and the whole buffer's.
    pub const PIECE: u64 = 3;
    /// Has the handle of a `cudaMalloc` buffer in its blob.
    pub const HANDLE: u64 = 4;
    /// The first value is the sender's entry in the buffer's addresses.
    pub const MAPPED: u64 = 5;
    /// Asks the receiver to unmap the buffer.
    pub const UNMAP: u64 = 6;
    /// Comes with a file of host memory.
    const FILE: u64 = 7;
    /// Comes with the next piece of a window, whose size is the first value.
    pub const WINDOW_PIECE: u64 = 8;
    /// Follows a window's pieces. The values are its length, and its offset in them.
    pub const WINDOW: u64 = 9;
    /// The same for `cudaMalloc` memory, whose handle is in the blob.
    pub const WINDOW_HANDLE: u64 = 10;
    /// The same within a context. The values are its length and its address.
    pub const WINDOW_ADDRESS: u64 = 11;
    /// The sender has deregistered the window.
    pub const WINDOW_END: u64 = 12;

    pub fn new(kind: u64, buffer: u64, values: [u64; 2]) -> Self {
        Self { kind, buffer, values, blob: [0; 64] }
    }
}

/// Where the higher ranks of a host find this one.
pub struct Listener(unix::Listener);

impl Listener {
    pub fn new(identity: &Identity) -> Result<Self> {
        let listener = unix::Listener::bind(&address(identity, identity.rank));
        listener.map(Self).map_err(|cause| system_error("listen for the ranks on this host", cause))
    }

    /// Connects to each of `local_peers`, which are all listening. All ranks call this together.
    pub fn connect(
        self,
        identity: &Identity,
        local_peers: &[usize],
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<Socket>> {
        let dial = |&peer: &usize| {
            let (socket, mut handshake) =
                (Socket::new()?, Packet::new(Packet::HANDSHAKE, 0, [0; 2]));
            let ticket = identity.ticket(peer, CHANNEL);
            handshake.blob[..size_of::<Ticket>()].copy_from_slice(bytemuck::bytes_of(&ticket));
            socket.connect(&address(identity, peer))?;
            socket.send(&handshake, None).map(|()| Some(socket))
        };
        let dial_lower = |peer: &usize| if *peer < identity.rank { dial(peer) } else { Ok(None) };
        let failed = |cause| system_error("connect to the ranks on this host", cause);
        let sockets: nix::Result<Vec<_>> = local_peers.iter().map(dial_lower).collect();
        let mut sockets = sockets.map_err(failed)?;
        // After this every peer's handshake is waiting, so no other connection can delay set-up.
        exchange.all_gather(&[])?;
        while sockets.iter().any(Option::is_none) {
            let socket = self.0.accept().and_then(|it| it.ok_or(Errno::EAGAIN)).map_err(failed)?;
            let Ok(Received::Message(handshake, _)) = socket.receive::<Packet>() else { continue };
            let ticket = bytemuck::pod_read_unaligned(&handshake.blob[..size_of::<Ticket>()]);
            if let Some((peer, CHANNEL)) = identity.admit(&ticket)
                && let Ok(index) = local_peers.binary_search(&peer)
            {
                sockets[index].get_or_insert(socket);
            }
        }
        Ok(sockets.into_iter().flatten().collect())
    }
}

/// Gives all ranks of a job on one host the same file of `bytes` zeros. All call this together.
pub fn share_file(
    bytes: usize,
    sockets: &[(usize, Socket)],
    exchange: &mut dyn Exchange,
) -> Result<Option<OwnedFd>> {
    let failed = |cause| system_error("pass memory to a peer", cause);
    let own = (exchange.rank() == 0).then(|| HostMemory::file(bytes)).transpose()?;
    for (_, socket) in sockets.iter().filter(|_| own.is_some()) {
        socket.send(&Packet::new(Packet::FILE, 0, [0; 2]), own.as_ref()).map_err(failed)?;
    }
    exchange.all_gather(&[])?;
    let Some((_, first)) = sockets.iter().find(|(rank, _)| *rank == 0) else { return Ok(own) };
    match first.receive::<Packet>().map_err(failed)? {
        Received::Message(_, attached) => attached.map_err(failed),
        Received::Nothing | Received::Closed => Ok(None),
    }
}

/// A name that only the job's ranks can predict: the rank's ticket to itself, which authenticates nothing.
fn address(identity: &Identity, rank: usize) -> Vec<u8> {
    let owner = Identity::new(rank, identity.size, identity.host, identity.secret);
    let ticket = owner.ticket(rank, CHANNEL);
    [b"ccl-gpu-", bytemuck::bytes_of(&ticket)].concat()
}
