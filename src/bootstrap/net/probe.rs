//! Finds out over which network a root can be reached.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Instant;

use ccl_core::{Health, Result};
use ccl_socket::system_error;
use ccl_socket::tcp::{ConnectError, ConnectionManager, Connector, Event, Key};
use nix::poll::{PollFd, PollFlags, poll};

use super::contact::Contact;

/// How soon a cancellation is noticed, and the next address tried.
const POLL_MILLISECONDS: u8 = 20;

/// Connects to `root`, and gives the addresses of this end and of that one.
pub fn probe(
    root: &Contact,
    deadline: Instant,
    health: &Health,
) -> Result<Result<(IpAddr, IpAddr), ConnectError>> {
    let (key, failed) = (Key(root.token), |cause| system_error("connect to the root", cause));
    let mut manager = ConnectionManager::new(key).map_err(failed)?;
    manager.connect(0, Connector::new(key, &root.addresses));
    loop {
        match manager.poll().pop() {
            Some(Event::Connected(_, stream)) => {
                let ends = stream.local_addr().ok().zip(stream.peer_addr().ok());
                return Ok(ends
                    .map(|(ours, theirs)| (ours.ip(), theirs.ip()))
                    .ok_or_else(Default::default));
            }
            Some(Event::Unreachable(_, error)) => return Ok(Err(error)),
            Some(Event::OutOfFiles(_, cause)) => return Err(failed(cause.into())),
            _ if Instant::now() >= deadline => {
                return Ok(Err(manager.report(0).unwrap_or_default()));
            }
            _ => health.check()?,
        }
        let descriptor = manager.epoll().0.as_fd();
        _ = poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], POLL_MILLISECONDS);
    }
}
