//! Non-blocking sockets.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};

const PROBES: u32 = 4;

pub fn interest(socket: &impl AsRawFd, to_write: bool) -> EpollEvent {
    let writable = if to_write { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
    EpollEvent::new(EpollFlags::EPOLLIN | writable, socket.as_raw_fd() as u64)
}

/// The connection fails once the peer's host has not answered for about twice `patience`, in
/// seconds. Nothing else watches a rank that has said goodbye, whose last data may be cut off.
pub fn start_connecting(to: SocketAddr, patience: u32) -> io::Result<TcpStream> {
    let family = if to.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let stream = TcpStream::from(socket::socket(family, SockType::Stream, flags, None)?);
    stream.set_nodelay(true)?;
    socket::setsockopt(&stream, sockopt::TcpKeepIdle, &patience)?;
    socket::setsockopt(&stream, sockopt::TcpKeepInterval, &patience.div_ceil(PROBES))?;
    socket::setsockopt(&stream, sockopt::TcpKeepCount, &PROBES)?;
    socket::setsockopt(&stream, sockopt::KeepAlive, &true)?;
    match socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(to)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(stream),
        Err(errno) => Err(errno.into()),
    }
}

/// Like `read`, but the end of the stream is an error.
pub fn read_some(stream: &mut TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    match stream.read(buffer)? {
        0 => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        count => Ok(count),
    }
}

pub fn is_out_of_files(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error().map(Errno::from_raw), Some(Errno::EMFILE | Errno::ENFILE))
}
