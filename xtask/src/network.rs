//! Tests of transports, most of them on hosts that are network namespaces.

use anyhow::Result;

use crate::shell::{Run, command};
use crate::suite::Outcome;
use crate::{cargo, install};

/// Installs what hosts need, or gives a suite's outcome if this process cannot make any.
pub fn prepare_hosts() -> Result<Option<Outcome>> {
    if !command("unshare").args(["--net", "true"]).succeeds() {
        return Ok(Some(Outcome::Skipped("only root can make network namespaces".into())));
    }
    install::apt(&["iproute2"]).map(|()| None)
}

/// Runs `cargo test ARGUMENTS` if this process can make hosts.
pub fn with_hosts(arguments: &[&str]) -> Result<Outcome> {
    prepare_hosts()?.map_or_else(|| cargo::test(arguments), Ok)
}

pub fn test() -> Result<Outcome> {
    with_hosts(&["--test", "network", "--test", "failures", "--", "--ignored", "--skip", "scale::"])
}

/// It has the machine to itself, or it would starve the other tests.
pub fn scale() -> Result<Outcome> {
    with_hosts(&["--test", "network", "--", "--ignored", "--nocapture", "scale::"])
}
