//! The suites that test `libnccl.so.2` from C and from its clients in Python.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::cargo::{cargo, count_tests, workspace};
use crate::mps::Mps;
use crate::shell::{Run, command, root, target};
use crate::suite::Outcome;
use crate::{gpu, install};

const NCCL_WHEEL: &str = "nvidia-nccl-cu12==2.32.7";
const DEVICE_API_RELEASES: [&str; 5] = ["2.28.9", "2.29.7", "2.30.7", "2.31.2", "2.32.7"];
const WARNINGS: [&str; 4] = ["-Wall", "-Wextra", "-Werror", "-Iccl-ffi/include"];

pub fn on_host() -> Result<Outcome> {
    let folder = build()?;
    check_headers()?;
    check_exports(&folder.join("libnccl.so.2"))?;
    count_tests(command(folder.join("tests")).env("CCL_DEVICE", "cpu"))
}

pub fn on_emulated_gpu() -> Result<Outcome> {
    let mut tests = command(build()?.join("tests"));
    count_tests(tests.env_remove("CCL_DEVICE").env("LD_LIBRARY_PATH", gpu::emulated_driver()?))
}

/// Runs without MPS, whose server may not survive the tests that kill a rank.
pub fn on_gpu() -> Result<Outcome> {
    count_tests(command(build()?.join("tests")).env_remove("CCL_DEVICE"))
}

pub fn pytorch() -> Result<Outcome> {
    let python = install::pip("ccl-peers/pytorch", &["torch==2.11.*", "numpy"])?.join("bin/python");
    let mut compare = command(python);
    compare.arg("ccl-ffi/tests/pytorch/compare.py");
    compare.arg("--ccl").arg(release_library()?).arg("--nccl").arg(install_nccl()?);
    count_tests(Mps::start()?.serve(&mut compare))
}

pub fn jax() -> Result<Outcome> {
    python_client("jax", "jax[cuda13]==0.11.*")
}

pub fn cupy() -> Result<Outcome> {
    python_client("cupy", "cupy-cuda13x[ctk]==14.*")
}

fn python_client(name: &str, package: &str) -> Result<Outcome> {
    let folder = install::pip(&format!("ccl-peers/{name}"), &[package])?;
    let mut run = command(folder.join("bin/python"));
    run.args(["ccl-ffi/tests/python/run.py", "--clients", name, "--ccl"]).arg(release_library()?);
    count_tests(Mps::start()?.serve(&mut run))
}

/// Compiles a program's own kernels against each release's headers, and runs them on ccl.
pub fn device_api() -> Result<Outcome> {
    let folder = target("device-api")?;
    fs::copy(release_library()?, folder.join("libnccl.so.2"))?;
    for release in DEVICE_API_RELEASES {
        let wheel = format!("nvidia-nccl-cu12=={release}");
        let installed = install::pip(&format!("ccl-peers/nccl-{release}"), &["--no-deps", &wheel])?;
        let mut nvcc = command(install::nvcc()?);
        nvcc.args(["-std=c++17", "-arch=native", "ccl-ffi/tests/device/kernels.cu", "-I"]);
        nvcc.arg(install::site_packages(&installed)?.join("nvidia/nccl/include"));
        nvcc.arg("-L").arg(&folder).args(["-l:libnccl.so.2", "-o"]).arg(folder.join(release));
        nvcc.run()?;
        command(folder.join(release)).env("LD_LIBRARY_PATH", &folder).run()?;
    }
    Ok(Outcome::Ran { passed: DEVICE_API_RELEASES.len(), failed: 0 })
}

/// Builds the library for timing.
pub fn release_library() -> Result<PathBuf> {
    cargo("build")?.args(["--release", "--package", "ccl-ffi", "--features", "cuda"]).run()?;
    Ok(target("release")?.join("libnccl.so"))
}

/// NVIDIA's library, in a version whose ranks can share a GPU.
pub fn install_nccl() -> Result<PathBuf> {
    let folder = install::pip("ccl-peers/nccl", &["--no-deps", NCCL_WHEEL])?;
    Ok(install::site_packages(&folder)?.join("nvidia/nccl/lib/libnccl.so.2"))
}

/// The folder that holds the library under its real name, and the test program.
fn build() -> Result<PathBuf> {
    // With the tests selected, dependencies have the features that the other suites build.
    workspace("build")?.args(["--lib", "--tests"]).run()?;
    let folder = target("c-interface")?;
    let library = link_by_soname()?;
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

/// A link to the test build of the library, under the name that the loader looks for.
pub fn link_by_soname() -> Result<PathBuf> {
    let library = target("c-interface")?.join("libnccl.so.2");
    if !library.is_symlink() {
        symlink("../debug/libnccl.so", &library)?;
    }
    Ok(library)
}

/// The names that a shared library exports.
pub fn exports(library: &Path) -> Result<BTreeSet<String>> {
    let table = command("nm").args(["--dynamic", "--defined-only"]).arg(library).read()?;
    Ok(table.lines().filter_map(|line| line.rsplit(' ').next()).map(String::from).collect())
}

/// The headers must also compile as C99 and as C++11.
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
    let exports = exports(library)?;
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
