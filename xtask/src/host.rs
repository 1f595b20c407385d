//! Tests of host collectives that need more than a plain process has.

use anyhow::Result;

use crate::cargo;
use crate::shell::{Run, command};
use crate::suite::Outcome;

pub fn containers() -> Result<Outcome> {
    if !command("unshare").args(["--map-root-user", "--mount", "true"]).succeeds() {
        return Ok(Outcome::Skipped("user and mount namespaces are not allowed here".into()));
    }
    cargo::test(&["--test", "host", "--", "--ignored", "confined::"])
}

pub fn huge_pages() -> Result<Outcome> {
    cargo::test(&["--lib", "--", "--ignored", "buffer_map::"])
}

pub fn huge() -> Result<Outcome> {
    cargo::test(&["--test", "host", "--", "--ignored", "huge::"])
}
