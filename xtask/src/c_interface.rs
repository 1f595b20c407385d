//! The suites that test `libnccl.so.2` from C.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::cargo::{count_tests, workspace};
use crate::shell::{Run, command, root, target};
use crate::test::Outcome;

const WARNINGS: [&str; 4] = ["-Wall", "-Wextra", "-Werror", "-Iccl-ffi/include"];

pub fn on_host() -> Result<Outcome> {
    let folder = build()?;
    check_headers()?;
    check_exports(&folder.join("libnccl.so.2"))?;
    count_tests(command(folder.join("tests")).env("CCL_DEVICE", "cpu"))
}

/// The folder that holds the library under its real name, and the test program.
fn build() -> Result<PathBuf> {
    // With the tests selected, dependencies have the features that the other suites build.
    workspace("build")?.args(["--lib", "--tests"]).run()?;
    let folder = target("c-interface")?;
    let library = folder.join("libnccl.so.2");
    if !library.is_symlink() {
        symlink("../debug/libnccl.so", &library)?;
    }
    let mut sources = Vec::new();
    for entry in fs::read_dir(root().join("ccl-ffi/tests"))? {
        sources.extend(Some(entry?.path()).filter(|path| path.extension() == Some("c".as_ref())));
    }
    sources.sort();
    let compiler = |output: &str| {
        let mut compiler = command("cc");
        compiler.args(WARNINGS).args(["-std=gnu2x", "-o"]).arg(folder.join(output));
        compiler
    };
    let linking = ["-pthread", "-ldl", "-Wl,-rpath,$ORIGIN,--disable-new-dtags,-z,now"];
    compiler("tests").args(sources).arg(library).args(linking).run()?;
    compiler("profiler.so")
        .args(["-shared", "-fPIC", "ccl-ffi/tests/profiler/profiler.c"])
        .run()?;
    Ok(folder)
}

/// The headers serve old C and C++ too.
fn check_headers() -> Result<()> {
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        let checks = ["-pedantic", "-fsyntax-only", "ccl-ffi/include/ccl.h"];
        command("cc").args(WARNINGS).args(language).args(checks).run()?;
    }
    Ok(())
}

/// The library exports all that the headers declare, each of NCCL's calls twice, and no other kind
/// of name.
fn check_exports(library: &Path) -> Result<()> {
    let table = command("nm").args(["--dynamic", "--defined-only"]).arg(library).read()?;
    let exports: BTreeSet<_> = table.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    for name in &exports {
        let has_twin = name.starts_with("nccl") && exports.contains(&*format!("p{name}"));
        ensure!(
            has_twin || name.starts_with("pnccl") || name.starts_with("ccl"),
            "{name} is exported"
        );
    }
    for header in ["nccl.h", "ccl.h"] {
        for line in fs::read_to_string(root().join("ccl-ffi/include").join(header))?.lines() {
            let types = ["ncclResult_t ", "const char* ", "void "];
            let declared = types.iter().find_map(|kind| line.strip_prefix(kind)?.split_once('('));
            if let Some((name, _)) = declared {
                ensure!(exports.contains(name), "{header} declares {name}, which is not exported");
            }
        }
    }
    Ok(())
}
