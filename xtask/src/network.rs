//! Tests of transports, most of them on hosts that are network namespaces.

use anyhow::Result;

use crate::shell::{Run, command};
use crate::test::Outcome;
use crate::{cargo, install};

/// Runs `cargo test ARGUMENTS` if this process can make hosts.
pub fn with_hosts(arguments: &[&str]) -> Result<Outcome> {
    if !command("unshare").args(["--net", "true"]).succeeds() {
        return Ok(Outcome::Skipped("only root can make network namespaces".into()));
    }
    install::apt(&["iproute2"])?;
    cargo::test(arguments)
}

pub fn test() -> Result<Outcome> {
    with_hosts(&["--test", "network", "--", "--ignored", "--skip", "scale::"])
}

/// It has the machine to itself, or it would starve the other tests.
pub fn scale() -> Result<Outcome> {
    with_hosts(&["--test", "network", "--", "--ignored", "--nocapture", "scale::"])
}
