//! Tests of transports, most of them on hosts that are network namespaces.

use anyhow::Result;

use crate::shell::{Run, command};
use crate::suite::Outcome;
use crate::{cargo, install};

/// Installs what network namespaces need. Returns a skip if this process may not create them.
pub fn prepare_hosts() -> Result<Option<Outcome>> {
    if !command("unshare").args(["--net", "true"]).succeeds() {
        return Ok(Some(Outcome::Skipped("only root can make network namespaces".into())));
    }
    install::apt(&["iproute2", "nftables"]).map(|()| None)
}

/// Runs `cargo test ARGUMENTS` if this process can make hosts.
pub fn with_hosts(arguments: &[&str]) -> Result<Outcome> {
    prepare_hosts()?.map_or_else(|| cargo::test(arguments), Ok)
}

pub fn test() -> Result<Outcome> {
    with_hosts(&["--test", "network", "--test", "failures", "--", "--ignored", "--skip", "scale::"])
}

/// A suite of its own, since its 256 processes would starve tests that ran beside it.
pub fn scale() -> Result<Outcome> {
    with_hosts(&["--test", "network", "--", "--ignored", "--nocapture", "scale::"])
}
