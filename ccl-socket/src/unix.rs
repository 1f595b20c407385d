//! Fixed-size messages and file descriptors between the processes of one host.
//!
//! The sockets are `SOCK_SEQPACKET`, and their names are abstract: nothing appears in a file
//! system, and any process in the same network namespace can connect. So the caller has to
//! authenticate its peers. No call blocks or raises `SIGPIPE`, and no descriptor survives `exec`.

use std::io::IoSlice;
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bytemuck::Pod;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr,
};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// A socket that accepts connections. It is readable while one is waiting.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Listens on the abstract address `name`.
    pub fn bind(name: &[u8]) -> nix::Result<Self> {
        let Socket(socket) = Socket::new()?;
        socket::bind(socket.as_raw_fd(), &UnixAddr::new_abstract(name)?)?;
        socket::listen(&socket, Backlog::MAXCONN)?;
        Ok(Self(socket))
    }

    /// The next connection, if one is waiting.
    pub fn accept(&self) -> nix::Result<Option<Socket>> {
        match socket::accept4(self.0.as_raw_fd(), FLAGS) {
            // SAFETY: the descriptor is new, so nothing else owns it.
            Ok(raw) => Ok(Some(Socket(unsafe { OwnedFd::from_raw_fd(raw) }))),
            Err(Errno::EAGAIN) => Ok(None),
            Err(errno) => Err(errno),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What [`Socket::receive`] found.
#[derive(Debug)]
pub enum Received<T> {
    /// A message, and the descriptor that was sent with it. That is `Err(EMFILE)` if the kernel
    /// dropped it because of the limit on open files. The socket stays usable.
    Message(T, nix::Result<Option<OwnedFd>>),
    /// No message is waiting.
    Nothing,
    /// The peer has closed the socket. A packet of the wrong size, or with several descriptors,
    /// counts as that too.
    Closed,
}

/// One end of a connection.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    /// A socket that is not connected yet.
    pub fn new() -> nix::Result<Self> {
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None).map(Self)
    }

    /// Connects to the [`Listener`] on `name`. Messages can be sent at once, before it accepts.
    /// Fails with `EAGAIN` while its backlog is full, and can then be called again.
    pub fn connect(&self, name: &[u8]) -> nix::Result<()> {
        socket::connect(self.0.as_raw_fd(), &UnixAddr::new_abstract(name)?)
    }

    /// The process at the other end, or 0 if it is in a PID namespace that this one cannot see.
    pub fn peer_pid(&self) -> i32 {
        socket::getsockopt(&self.0, socket::sockopt::PeerCredentials).map_or(0, |peer| peer.pid())
    }

    /// Sends `message` whole, with a duplicate of `attached`. Fails with `EAGAIN` while the peer's
    /// queue is full, and with `ETOOMANYREFS` while this user has too many descriptors in transit.
    pub fn send<T: Pod>(&self, message: &T, attached: Option<&OwnedFd>) -> nix::Result<()> {
        let descriptor = attached.map(AsRawFd::as_raw_fd);
        let rights = attached.map(|_| ControlMessage::ScmRights(descriptor.as_slice()));
        let bytes = [IoSlice::new(bytemuck::bytes_of(message))];
        let flags = MsgFlags::MSG_NOSIGNAL;
        socket::sendmsg::<()>(self.0.as_raw_fd(), &bytes, rights.as_slice(), flags, None).map(drop)
    }

    /// Takes the next message.
    pub fn receive<T: Pod>(&self) -> nix::Result<Received<T>> {
        const { assert!(size_of::<T>() > 0, "an empty packet looks like a closed socket") };
        let mut message = T::zeroed();
        let (len, flags, attached) = match self.recvmsg(bytemuck::bytes_of_mut(&mut message)) {
            Ok(packet) => packet,
            Err(Errno::EAGAIN) => return Ok(Received::Nothing),
            Err(Errno::ECONNRESET) => return Ok(Received::Closed),
            Err(errno) => return Err(errno),
        };
        if len != size_of::<T>() || flags.contains(MsgFlags::MSG_TRUNC) {
            return Ok(Received::Closed);
        }
        Ok(match (flags.contains(MsgFlags::MSG_CTRUNC), attached) {
            (false, attached) => Received::Message(message, Ok(attached)),
            // There was room for one descriptor, so the kernel could not open it.
            (true, None) => Received::Message(message, Err(Errno::EMFILE)),
            (true, Some(_)) => Received::Closed,
        })
    }

    /// Reads a packet into `bytes`, and returns its length, flags and first descriptor. The kernel
    /// closes any others. nix's `recvmsg` hides, and so leaks, the descriptors of a truncated list.
    fn recvmsg(&self, bytes: &mut [u8]) -> nix::Result<(usize, MsgFlags, Option<OwnedFd>)> {
        #[repr(C)]
        struct Rights {
            header: libc::cmsghdr,
            descriptor: RawFd,
        }
        /// Leaves out the padding, where a second descriptor would fit.
        const RIGHTS_LEN: usize = offset_of!(Rights, descriptor) + size_of::<RawFd>();

        let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: both hold only integers and raw pointers.
        let (mut packet, mut rights): (libc::msghdr, Rights) = unsafe { zeroed() };
        (packet.msg_iov, packet.msg_iovlen) = (&raw mut vector, 1);
        (packet.msg_control, packet.msg_controllen) = ((&raw mut rights).cast(), RIGHTS_LEN as _);
        // SAFETY: `packet` points to `bytes` and `rights`, and claims no more than their sizes.
        let len = unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut packet, libc::MSG_CMSG_CLOEXEC) };
        let len = Errno::result(len)? as usize;

        let Rights { header, descriptor } = rights;
        let is_attached = (header.cmsg_level, header.cmsg_type, header.cmsg_len)
            == (libc::SOL_SOCKET, libc::SCM_RIGHTS, RIGHTS_LEN as _);
        // SAFETY: the kernel has just opened the descriptor, so nothing else owns it.
        let attached = is_attached.then(|| unsafe { OwnedFd::from_raw_fd(descriptor) });
        Ok((len, MsgFlags::from_bits_truncate(packet.msg_flags), attached))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
