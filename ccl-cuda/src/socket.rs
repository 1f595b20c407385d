//! Notes and descriptors between the ranks of an island, over abstract Unix sockets.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::{Identity, Ticket};
use ccl_core::{Exchange, Result};
use nix::errno::Errno;
use nix::sys::socket::{self as sys, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag};

use crate::driver::system_error;

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);
/// The channel in our tickets. No transport has that many.
const CHANNEL: u8 = u8::MAX;

/// One packet on a socket.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    pub kind: u64,
    /// The buffer that the note is about.
    pub share: u64,
    pub values: [u64; 2],
    pub blob: [u8; 64],
}

impl Note {
    /// Has a ticket in its blob.
    const HELLO: u64 = 1;
    /// Comes with the sender's arena.
    pub const ARENA: u64 = 2;
    /// Comes with the next piece of a buffer. The values are its size and the whole buffer's.
    pub const PIECE: u64 = 3;
    /// Has the handle of a `cudaMalloc` buffer in its blob.
    pub const HANDLE: u64 = 4;
    /// The first value is the sender's entry in the buffer's addresses.
    pub const MAPPED: u64 = 5;
    /// Asks the receiver to unmap the buffer.
    pub const FORGET: u64 = 6;

    pub fn new(kind: u64, share: u64, values: [u64; 2]) -> Self {
        Self { kind, share, values, blob: [0; 64] }
    }
}

/// A connection to one rank. No call blocks.
pub struct Socket(pub OwnedFd);

impl Socket {
    fn open() -> nix::Result<Self> {
        sys::socket(sys::AddressFamily::Unix, sys::SockType::SeqPacket, FLAGS, None).map(Self)
    }

    pub fn send(&self, note: &Note, attached: Option<&OwnedFd>) -> nix::Result<()> {
        let raw = attached.map(AsRawFd::as_raw_fd);
        let rights = raw.as_ref().map(|raw| ControlMessage::ScmRights(std::slice::from_ref(raw)));
        let (bytes, flags) = ([IoSlice::new(bytemuck::bytes_of(note))], MsgFlags::MSG_NOSIGNAL);
        sys::sendmsg::<()>(self.0.as_raw_fd(), &bytes, rights.as_slice(), flags, None).map(drop)
    }

    /// Fails with `EAGAIN` if no note is waiting, and otherwise once the peer has gone.
    pub fn receive(&self) -> nix::Result<(Note, Option<OwnedFd>)> {
        let mut note = Note::zeroed();
        // As many as Linux passes at once, so that none stays open without an owner.
        let mut control = nix::cmsg_space!([RawFd; 253]);
        let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut note))];
        let (raw, flags) = (self.0.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
        let packet = sys::recvmsg::<()>(raw, &mut bytes, Some(&mut control), flags)?;
        let rights = packet.cmsgs().into_iter().flatten().flat_map(|message| match message {
            ControlMessageOwned::ScmRights(descriptors) => descriptors,
            _ => Vec::new(),
        });
        // SAFETY: the descriptors have just arrived, so nothing else owns them.
        let attached = rights.map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }).reduce(|it, _| it);
        if packet.bytes == size_of::<Note>() { Ok((note, attached)) } else { Err(Errno::EPIPE) }
    }
}

/// Where the higher ranks of an island find this one.
pub struct Listener(Socket);

impl Listener {
    pub fn new(identity: &Identity) -> Result<Self> {
        let listen = || {
            let socket = Socket::open()?;
            sys::bind(socket.0.as_raw_fd(), &address(identity, identity.rank)?)?;
            sys::listen(&socket.0, sys::Backlog::MAXCONN).map(|()| Self(socket))
        };
        listen().map_err(system_error("listen for the ranks on this host"))
    }

    /// Connects to each of `neighbours`, which are all listening. All ranks call this together.
    pub fn connect(
        self,
        identity: &Identity,
        neighbours: &[usize],
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<Socket>> {
        let dial = |&peer: &usize| {
            let (socket, mut hello) = (Socket::open()?, Note::new(Note::HELLO, 0, [0; 2]));
            let ticket = identity.ticket(peer, CHANNEL);
            hello.blob[..size_of::<Ticket>()].copy_from_slice(bytemuck::bytes_of(&ticket));
            sys::connect(socket.0.as_raw_fd(), &address(identity, peer)?)?;
            socket.send(&hello, None).map(|()| Some(socket))
        };
        let dial_lower = |peer: &usize| if *peer < identity.rank { dial(peer) } else { Ok(None) };
        let failed = system_error("connect to the ranks on this host");
        let sockets: nix::Result<Vec<_>> = neighbours.iter().map(dial_lower).collect();
        let mut sockets = sockets.map_err(&failed)?;
        // After this every peer's hello is waiting, so a stranger cannot hold anything up.
        exchange.all_gather(&[])?;
        while sockets.iter().any(Option::is_none) {
            let raw = sys::accept4(self.0.0.as_raw_fd(), FLAGS).map_err(&failed)?;
            // SAFETY: the descriptor is new.
            let socket = Socket(unsafe { OwnedFd::from_raw_fd(raw) });
            let Ok((hello, _)) = socket.receive() else { continue };
            let ticket = bytemuck::pod_read_unaligned(&hello.blob[..size_of::<Ticket>()]);
            if let Some((peer, CHANNEL)) = identity.admit(&ticket)
                && let Ok(index) = neighbours.binary_search(&peer)
            {
                sockets[index].get_or_insert(socket);
            }
        }
        Ok(sockets.into_iter().flatten().collect())
    }
}

/// A name that only the job's ranks can foresee: the rank's ticket to itself, which opens nothing.
fn address(identity: &Identity, rank: usize) -> nix::Result<sys::UnixAddr> {
    let owner = Identity::new(rank, identity.size, identity.host, identity.secret);
    let ticket = owner.ticket(rank, CHANNEL);
    sys::UnixAddr::new_abstract(&[b"ccl-gpu-", bytemuck::bytes_of(&ticket)].concat())
}
