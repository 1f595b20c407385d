//! What to say when ranks do not meet.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use ccl_core::control::Diagnosis;
use ccl_core::{Error, ErrorKind};
use ccl_socket::tcp::{ConnectError, Obstacle};

use crate::bootstrap::net::Contact;
use crate::bootstrap::root::FixedRoot;

/// An error names no more of a root's addresses than this.
const MAX_NAMED: usize = 4;

/// Why the root was not found.
pub(super) struct NoRoot {
    pub reason: String,
    /// Set where something other than a late rank 0 is the likely cause.
    pub remedy: Option<&'static str>,
}

/// A fixed address, as it resolved on this host.
pub(super) struct Named {
    pub fixed: FixedRoot,
    pub contact: Contact,
}

impl NoRoot {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), remedy: None }
    }

    pub fn unreachable(tried: &ConnectError) -> Self {
        let obstacle = Some(tried.obstacle());
        let obstacle =
            obstacle.filter(|it| ![Obstacle::NoListener, Obstacle::OwnAddress].contains(it));
        Self { reason: tried.to_string(), remedy: obstacle.map(Obstacle::remedy) }
    }

    /// For a root that has not come by the timeout.
    pub fn timeout(&self, named: Option<&Named>) -> Error {
        let is_elected = named.is_some_and(|named| named.fixed.is_host.is_some());
        let host = if is_elected {
            "the first task of the first node, normally rank 0,"
        } else {
            "rank 0"
        };
        let mut problem = format!("{host} did not join ({})", self.reason);
        let mut remedy = self.remedy.map(String::from).unwrap_or(
            "check that it was started with the same root and secret, that no other process has \
             taken this rank and that no firewall rejects that port, or raise CCL_SETUP_TIMEOUT"
                .into(),
        );
        if let Some(Named { fixed, .. }) = named.filter(|it| are_loopback(&it.contact.addresses)) {
            let FixedRoot { source, address, .. } = fixed;
            problem +=
                &format!(", and {source} is {address:?}, which leads to this host's loopback");
            remedy = format!("if it is on another host, give its address there; else {remedy}");
        }
        Error::new(ErrorKind::Timeout, problem, remedy).with_peer(0)
    }

    /// For a root that was there, and has not answered for `timeout`.
    pub fn silent(&self, timeout: Duration) -> Error {
        let seconds = timeout.as_secs_f64();
        let error = root_lost(format_args!(
            "the root (normally rank 0) has been silent for {seconds} s in set-up \
             (CCL_PEER_TIMEOUT): it is frozen or cut off"
        ));
        Diagnosis { detail: self.reason.clone(), remedy: self.remedy }.explain(&error)
    }

    /// For a root that should have been listening already.
    pub fn creator_lost(&self) -> Error {
        Error::new(
            ErrorKind::PeerLost,
            format_args!("the process that made the unique id is not listening ({})", self.reason),
            self.remedy.unwrap_or(
                "keep it running until all ranks have joined, use each id for one communicator, \
                 and check that NCCL_SOCKET_IFNAME names an interface with a usable address",
            ),
        )
    }
}

/// Adds to the timeout of a rank that hosts the root where the others could have found it.
pub(super) fn with_listeners(error: &Error, root: &Contact, named: Option<&Named>) -> Error {
    let shown: Vec<_> = root.addresses.iter().take(MAX_NAMED).map(|it| it.to_string()).collect();
    let more = if root.addresses.len() > MAX_NAMED { " and others" } else { "" };
    let (problem, listeners) = (error.problem(), shown.join(", ") + more);
    let is_here = |it: &&Named| it.contact.addresses.iter().any(|it| root.addresses.contains(it));
    let (problem, remedy) = match (named, are_loopback(&root.addresses)) {
        (None, true) => return error.clone(),
        (Some(Named { fixed: FixedRoot { source, address, .. }, .. }), true) => (
            format!(
                "{problem}, and the root listens on loopback only ({listeners}), with {source} at {address:?}"
            ),
            "for ranks on other hosts, give this one an address that they can reach, or set \
             NCCL_SOCKET_IFNAME to an interface with a usable address; else",
        ),
        (Some(Named { fixed: FixedRoot { source, address, .. }, .. }), _)
            if named.filter(is_here).is_none() =>
        {
            (
                format!(
                    "{problem}, and {source} is {address:?}, but the root is on another host ({listeners})"
                ),
                "unless that address is forwarded here, name the host of rank 0; else",
            )
        }
        _ => (format!("{problem} at {listeners}"), "let firewalls pass that port, and"),
    };
    let explained = Error::new(error.kind(), problem, format_args!("{remedy} {}", error.remedy()));
    error.peer().into_iter().fold(explained, Error::with_peer)
}

fn are_loopback(addresses: &[SocketAddr]) -> bool {
    addresses.iter().all(|address| address.ip().is_loopback())
}

pub(super) fn job_is_running() -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        "an elastic job is running at this root",
        "join it with Builder::elastic, or give this job a root of its own",
    )
}

pub(super) fn root_lost(problem: impl Display) -> Error {
    let remedy = "find the cause in that process's output, and try again";
    Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(0)
}
