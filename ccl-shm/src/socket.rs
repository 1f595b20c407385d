//! Notes and descriptors between ranks, over abstract Unix sockets.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::Ticket;
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag,
    SockType, UnixAddr,
};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// One packet on a socket.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    pub kind: u64,
    pub number: u64,
    pub ticket: Ticket,
}

impl Note {
    /// The first note on a socket, and the only one with a ticket.
    pub const HELLO: u64 = 1;
    /// Comes with the ring of channel `number`.
    pub const RING: u64 = 2;
    /// Comes with the memory of shared buffer `number`.
    pub const REGION: u64 = 3;
    /// Shared buffer `number` has been freed.
    pub const FORGET: u64 = 4;
    /// Only wakes the receiver.
    pub const DOORBELL: u64 = 5;

    pub fn new(kind: u64, number: u64) -> Self {
        Self { kind, number, ticket: Ticket::zeroed() }
    }
}

pub enum Received {
    Note(Note, Option<OwnedFd>),
    Nothing,
    /// The other end has closed the socket, or does not speak in notes.
    Closed,
}

pub fn open() -> nix::Result<OwnedFd> {
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)
}

pub fn listen(name: &[u8]) -> nix::Result<OwnedFd> {
    let listener = open()?;
    socket::bind(listener.as_raw_fd(), &UnixAddr::new_abstract(name)?)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener)
}

/// Succeeds as soon as the connection is in the listener's backlog.
pub fn dial(socket: &OwnedFd, name: &[u8]) -> nix::Result<()> {
    socket::connect(socket.as_raw_fd(), &UnixAddr::new_abstract(name)?)
}

pub fn accept(listener: &OwnedFd) -> nix::Result<Option<OwnedFd>> {
    match socket::accept4(listener.as_raw_fd(), FLAGS) {
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(raw) => Ok(Some(unsafe { OwnedFd::from_raw_fd(raw) })),
        Err(Errno::EAGAIN) => Ok(None),
        Err(errno) => Err(errno),
    }
}

/// The process at the other end, or 0 if it is in a PID namespace that this one cannot see.
pub fn peer_pid(socket: &OwnedFd) -> i32 {
    socket::getsockopt(socket, socket::sockopt::PeerCredentials).map_or(0, |peer| peer.pid())
}

pub fn send(socket: &OwnedFd, note: &Note, attached: Option<&OwnedFd>) -> nix::Result<()> {
    let descriptor = attached.map(AsRawFd::as_raw_fd);
    let rights = attached.map(|_| ControlMessage::ScmRights(descriptor.as_slice()));
    let bytes = [IoSlice::new(bytemuck::bytes_of(note))];
    let flags = MsgFlags::MSG_NOSIGNAL;
    socket::sendmsg::<()>(socket.as_raw_fd(), &bytes, rights.as_slice(), flags, None).map(drop)
}

pub fn receive(socket: &OwnedFd) -> nix::Result<Received> {
    /// The most that Linux passes in one packet. With less room, a stranger's would leak.
    const MAX_DESCRIPTORS: usize = 253;
    let mut note = Note::zeroed();
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut note))];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let packet =
        match socket::recvmsg::<()>(socket.as_raw_fd(), &mut bytes, Some(&mut control), flags) {
            Ok(packet) => packet,
            Err(Errno::EAGAIN) => return Ok(Received::Nothing),
            Err(Errno::ECONNRESET) => return Ok(Received::Closed),
            Err(errno) => return Err(errno),
        };
    let mut attached = None;
    // There is room for all of them, so they are cut short only if they could not be opened.
    for message in packet.cmsgs().map_err(|_| Errno::EMFILE)? {
        if let ControlMessageOwned::ScmRights(descriptors) = message {
            for raw in descriptors {
                // SAFETY: the descriptor has just been received, so nothing else owns it.
                attached = Some(unsafe { OwnedFd::from_raw_fd(raw) });
            }
        }
    }
    let is_note = packet.bytes == size_of::<Note>();
    Ok(if is_note { Received::Note(note, attached) } else { Received::Closed })
}
