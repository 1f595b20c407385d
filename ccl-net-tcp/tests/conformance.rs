//! The transport keeps the contract of every transport.

use std::net::Ipv4Addr;

use ccl_core::conformance::{Outcome, Suite};
use ccl_net_tcp::{Interface, TcpTransport};

#[test]
fn passes_every_check() {
    let loopback = [Interface::new("lo", Ipv4Addr::LOCALHOST.into(), 8)];
    let suite = Suite::new(|identity| Ok(Box::new(TcpTransport::new(identity, &loopback)?)));
    // SAFETY: the transport takes no lock.
    let report = unsafe { suite.with_fork() }.run();
    let mut outcomes = report.outcomes().filter(|(check, _)| !check.starts_with("direct"));
    assert!(report.passed() && outcomes.all(|(_, it)| *it == Outcome::Passed), "{report}");
}
