//! The system calls that make and tune sockets. None blocks, and no socket survives an exec.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{EpollEvent, EpollFlags};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt,
};

use super::limits::{HANDSHAKE_TIMEOUT, KEEPALIVE_PROBES, SILENT_HANDSHAKE, SYN_RETRIES};
use crate::CloseOnFork;

/// A non-blocking connection with `TCP_NODELAY`.
pub type Stream = CloseOnFork<TcpStream>;

/// Sets an option that only tunes, and ignores the failure in a sandbox that lacks it.
pub fn set_tcp_option<T: ?Sized>(socket: impl AsFd, option: c_int, value: &T) {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(value) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which is the size of `value`.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, (&raw const *value).cast(), len) };
}

/// The kernel's figures for a connection, and the bytes of it that are not acknowledged.
pub(super) fn send_state(stream: &TcpStream) -> Option<(libc::tcp_info, usize)> {
    let (fd, mut queued) = (stream.as_raw_fd(), 0 as c_int);
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct holds only integers. The kernel writes at most `len` bytes of it, and the
    // request writes one `int`.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let target = (&raw mut info).cast();
        let is_known = libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, target, &mut len)
            == 0
            && libc::ioctl(fd, libc::TIOCOUTQ, &raw mut queued) == 0;
        is_known.then_some((info, queued as usize))
    }
}

/// Asks epoll to report each change of a socket once.
pub fn edge_triggered(token: u64) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET, token)
}

pub(super) fn listen(address: SocketAddr) -> io::Result<CloseOnFork<TcpListener>> {
    let listener = CloseOnFork::new(TcpListener::bind(address)?);
    listener.set_nonblocking(true)?;
    set_tcp_option(&listener, libc::TCP_DEFER_ACCEPT, &(HANDSHAKE_TIMEOUT.as_secs() as c_int));
    socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener)
}

/// Fails with `EAGAIN` if no connection is waiting.
pub(super) fn accept(listener: &TcpListener) -> nix::Result<Stream> {
    let errno = |error: io::Error| Errno::try_from(error).unwrap_or(Errno::EIO);
    // Without a free descriptor, the call fails even when the backlog is empty.
    let is_empty = || {
        poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(0)
    };
    let stream = match listener.accept().map_err(errno) {
        Err(Errno::EMFILE | Errno::ENFILE) if is_empty() => return Err(Errno::EAGAIN),
        accepted => CloseOnFork::new(accepted?.0),
    };
    stream.set_nonblocking(true).map_err(errno)?;
    set_tcp_option(&stream, libc::TCP_NODELAY, &1);
    Ok(stream)
}

/// Starts to connect. Until that has ended, sending fails with `EAGAIN`.
pub(super) fn connect(address: SocketAddr, peer_timeout: Duration) -> nix::Result<Stream> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let stream = Stream::new(socket::socket(family, SockType::Stream, flags, None)?.into());
    // The kernel doubles its wait from 1 s, so n retries take 2^(n + 1) - 1 seconds.
    let retries = peer_timeout.as_secs().max(1).ilog2();
    let retries = retries.clamp(*SYN_RETRIES.start(), *SYN_RETRIES.end());
    set_tcp_option(&stream, libc::TCP_SYNCNT, &retries);
    set_tcp_option(&stream, libc::TCP_NODELAY, &1);
    match socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(address)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(stream),
        Err(cause) => Err(cause),
    }
}

/// Whether an ICMP message ended the attempt to connect. A host refuses with a reset, so that is a
/// firewall, though the error is the same.
pub(super) fn was_rejected_by_icmp(stream: &Stream) -> bool {
    socket::recv(stream.as_raw_fd(), &mut [], socket::MsgFlags::MSG_ERRQUEUE).is_ok()
}

/// Makes a socket that awaits a welcome fail soon after the peer's host goes silent on it.
pub(super) fn probe_handshake(stream: &Stream) {
    probe(stream, 1, SILENT_HANDSHAKE);
}

/// Makes an idle socket fail once the peer's host has been silent for longer than `peer_timeout`.
pub(super) fn keep_alive(stream: &Stream, peer_timeout: Duration) {
    const LONGEST_INTERVAL: u64 = 32_767;
    let interval = (peer_timeout.as_secs() / (KEEPALIVE_PROBES - 1) + 1).min(LONGEST_INTERVAL);
    probe(stream, interval as c_int, Duration::ZERO);
}

/// A `timeout` other than zero replaces the count of probes, and bounds retransmissions too.
fn probe(stream: &Stream, interval_seconds: c_int, timeout: Duration) {
    set_tcp_option(stream, libc::TCP_KEEPIDLE, &interval_seconds);
    set_tcp_option(stream, libc::TCP_KEEPINTVL, &interval_seconds);
    set_tcp_option(stream, libc::TCP_KEEPCNT, &(KEEPALIVE_PROBES as c_int));
    set_tcp_option(stream, libc::TCP_USER_TIMEOUT, &(timeout.as_millis() as c_int));
    _ = socket::setsockopt(stream, sockopt::KeepAlive, &true);
}
