//! The system calls on sockets. None blocks or raises SIGPIPE, and no socket survives an exec.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sys::epoll::{EpollEvent, EpollFlags};
use nix::sys::socket::{
    self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, SockaddrStorage, sockopt,
};

/// The kernel keeps a connection that says nothing to itself for about this many seconds.
const SILENT_SECONDS: c_int = 30;
/// An address that does not answer is given up after this many repeats, which take about 30 s.
const SYN_RETRIES: c_int = 4;

fn open(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    Ok(socket::socket(family, SockType::Stream, flags, None)?)
}

/// Every option set here only tunes, so one that a sandbox lacks is done without.
fn tune<T: ?Sized>(socket: impl AsFd, option: c_int, value: &T) {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(value) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which is the size of `value`.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, (&raw const *value).cast(), len) };
}

pub(crate) fn listen(ip: IpAddr) -> io::Result<TcpListener> {
    let address = SocketAddr::new(ip, 0);
    let listener = open(address)?;
    tune(&listener, libc::TCP_NODELAY, &1);
    tune(&listener, libc::TCP_DEFER_ACCEPT, &SILENT_SECONDS);
    socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(address))?;
    socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener.into())
}

pub(crate) fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    let (stream, _) = listener.accept()?;
    stream.set_nonblocking(true)?;
    Ok(stream)
}

/// Starts to connect. Until that has ended, [`send`] takes nothing.
pub(crate) fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = open(address)?;
    tune(&stream, libc::TCP_NODELAY, &1);
    tune(&stream, libc::TCP_SYNCNT, &SYN_RETRIES);
    match socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(address)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(stream.into()),
        Err(errno) => Err(errno.into()),
    }
}

/// Makes the socket fail once the peer's host has not answered for longer than `patience`.
pub(crate) fn keep_alive(stream: &TcpStream, patience: Duration) {
    const PROBES: c_int = 5;
    const LONGEST_INTERVAL: u64 = 32_767;
    let interval = (patience.as_secs() / (PROBES as u64 - 1) + 1).min(LONGEST_INTERVAL) as c_int;
    tune(stream, libc::TCP_KEEPIDLE, &interval);
    tune(stream, libc::TCP_KEEPINTVL, &interval);
    tune(stream, libc::TCP_KEEPCNT, &PROBES);
    let _ = socket::setsockopt(stream, sockopt::KeepAlive, &true);
}

/// Nothing is congested between two ranks on one host, so a pacing default such as BBR only delays.
pub(crate) fn unpace_within_host(stream: &TcpStream) {
    if let (Ok(ours), Ok(theirs)) = (stream.local_addr(), stream.peer_addr())
        && (ours.ip() == theirs.ip() || theirs.ip().is_loopback())
    {
        tune(stream, libc::TCP_CONGESTION, b"reno");
    }
}

/// Sends as much of `first` and then `second` as the kernel has room for, which may be nothing.
#[inline]
pub(crate) fn send(stream: &TcpStream, first: &[u8], second: &[u8]) -> io::Result<usize> {
    let (fd, flags) = (stream.as_raw_fd(), MsgFlags::MSG_NOSIGNAL);
    let sent = match second {
        [] => socket::send(fd, first, flags),
        _ => socket::sendmsg::<()>(fd, &[first, second].map(IoSlice::new), &[], flags, None),
    };
    match sent {
        Err(Errno::EAGAIN) => Ok(0),
        sent => Ok(sent?),
    }
}

/// Whether the kernel still holds bytes that it has not yet put on the wire.
pub(crate) fn has_unsent(stream: &TcpStream) -> bool {
    let mut unsent: c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut unsent) };
    unsent > 0
}

/// While this is on, the socket counts as writable only when it has nothing unsent.
pub(crate) fn report_drained(stream: &TcpStream, on: bool) {
    tune(stream, libc::TCP_NOTSENT_LOWAT, &c_int::from(on));
}

/// Closing a socket with unread input resets it, which also stops our own lost packets from being
/// sent again.
pub(crate) fn discard_input(stream: &TcpStream) {
    // SAFETY: with MSG_TRUNC, TCP drops the bytes and writes none.
    unsafe { libc::recv(stream.as_raw_fd(), std::ptr::null_mut(), 1 << 30, libc::MSG_TRUNC) };
}

/// Asks epoll to report each change of a socket once.
pub(crate) fn edges(token: u64) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET, token)
}

pub(crate) fn is_out_of_files(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}

/// Whether an error from [`accept`] concerns only the connection that it would have returned.
pub(crate) fn is_the_connections(error: &io::Error) -> bool {
    use libc::{EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET, EPERM, EPROTO};
    let network = [EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET, EPERM, EPROTO];
    error.raw_os_error().is_some_and(|code| code == libc::ECONNABORTED || network.contains(&code))
}
