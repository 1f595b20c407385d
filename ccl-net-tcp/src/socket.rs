//! The system calls on a link's open socket. None blocks or raises SIGPIPE.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use ccl_socket::tcp::set_tcp_option;
use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sys::socket::{self, MsgFlags};

/// Nothing is congested between two ranks on one host, so a pacing default such as BBR only delays.
pub(crate) fn disable_pacing_within_host(stream: &TcpStream) {
    if let (Ok(ours), Ok(theirs)) = (stream.local_addr(), stream.peer_addr())
        && (ours.ip() == theirs.ip() || theirs.ip().is_loopback())
    {
        set_tcp_option(stream, libc::TCP_CONGESTION, b"reno");
    }
}

/// The kernel doubles its wait between the probes of a full window, up to two minutes. A call would
/// wait that long if an outage lost the news that the window has opened. Linux 6.15 has a limit.
pub(crate) fn limit_backoff(stream: &TcpStream) {
    const TCP_RTO_MAX_MS: c_int = 44;
    const LONGEST_WAIT_MS: c_int = 4000;
    set_tcp_option(stream, TCP_RTO_MAX_MS, &LONGEST_WAIT_MS);
}

/// Sends as much of `first` and then `second` as the kernel has room for, which may be nothing.
#[inline(always)]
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

/// How many of the bytes that the kernel has taken are not acknowledged, even after a reset.
pub(crate) fn unacknowledged(stream: &TcpStream) -> u64 {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes.max(0) as u64
}

/// An empty send, which fails if the connection has broken.
pub(crate) fn probe(stream: &TcpStream) -> io::Result<()> {
    send(stream, &[], &[]).map(drop)
}

/// While this is on, the socket counts as writable only when it has nothing unsent.
pub(crate) fn report_drained(stream: &TcpStream, on: bool) {
    set_tcp_option(stream, libc::TCP_NOTSENT_LOWAT, &c_int::from(on));
}

/// Drops up to `len` bytes of input, and returns how many there were.
pub(crate) fn discard(stream: &TcpStream, len: u64) -> io::Result<usize> {
    let (fd, len) = (stream.as_raw_fd(), len.min(1 << 30) as usize);
    // SAFETY: with MSG_TRUNC, TCP drops the bytes and writes none.
    let dropped = unsafe { libc::recv(fd, std::ptr::null_mut(), len, libc::MSG_TRUNC) };
    Ok(Errno::result(dropped)? as usize)
}
