//! Holds the Rust API and the C interface to the release that `tests/compatibility` records.

mod headers;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::bare::BareCrate;
use crate::shell::{Run, command, root, target};
use crate::suite::Outcome;
use crate::{c_interface, cargo};

const RELEASED_HEADERS: &str = "tests/compatibility/c/include";

/// Each shared library, and the file that lists its released exports.
const LIBRARIES: [(&str, &str); 2] =
    [("libnccl.so", "libnccl.exports"), ("libccl_ib_plugin.so", "libccl-ib.exports")];

/// Type-checks the crate that uses the whole released API, with no feature and with all.
pub fn rust_api() -> Result<Outcome> {
    let feature_sets = ["", "all"];
    let api = BareCrate::new(root().join("tests/compatibility/api"))?;
    for features in feature_sets {
        api.cargo("check", features)?.run().context("the released Rust API is broken")?;
    }
    Ok(Outcome::Ran { passed: feature_sets.len(), failed: 0 })
}

pub fn c_abi() -> Result<Outcome> {
    let current = headers::declarations(&["ccl-ffi/include", "ccl-core/include"])?;
    let changed = headers::changed(&headers::declarations(&[RELEASED_HEADERS])?, &current);
    ensure!(changed.is_empty(), "the headers no longer declare:\n{}", changed.join("\n"));

    let built = cargo::build_all()?;
    for (library, list) in LIBRARIES {
        let exports = c_interface::exports(&built.join(library))?;
        let released = fs::read_to_string(root().join("tests/compatibility/c").join(list))?;
        let missing: Vec<_> = released.lines().filter(|name| !exports.contains(*name)).collect();
        ensure!(missing.is_empty(), "{library} no longer exports {}", missing.join(", "));
    }
    run_released_client(&built)?;
    Ok(Outcome::Ran { passed: 2 + LIBRARIES.len(), failed: 0 })
}

/// Runs a program that was compiled with the released headers on today's library.
fn run_released_client(built: &Path) -> Result<()> {
    let (library, client) =
        (c_interface::link_by_soname()?, target("c-interface")?.join("released"));
    let mut cc = command("cc");
    cc.args(["-Wall", "-Werror", "-I", RELEASED_HEADERS, "tests/compatibility/c/client.c"]);
    cc.arg(library).arg("-Wl,-rpath,$ORIGIN,--disable-new-dtags").arg("-o").arg(&client).run()?;
    command(built.join("ccl")).args(["run", "-n", "2"]).arg(client).env_remove("CCL_DEVICE").run()
}
