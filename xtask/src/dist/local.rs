//! `cargo xtask wheel`: the wheel that `pip install` builds. It installs nothing, so it has the
//! back ends that this machine can compile.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::{BINARIES, lay_out, release_build, wheel};
use crate::cargo::plain;
use crate::install;
use crate::shell::{Run, empty_folder, target};

#[derive(clap::Args)]
pub struct Args {
    /// The folder for the wheel
    #[arg(long)]
    out: PathBuf,
    /// A Python that has the package `wheel`
    #[arg(long, default_value = "python3")]
    python: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let nvcc = install::installed_nvcc()?;
    if nvcc.is_none() {
        eprintln!("warning: there is no nvcc, so this wheel is for CPUs only");
    }
    let mut build = plain("build");
    release_build(build.envs(nvcc.iter().map(|it| ("NVCC", it))), nvcc.is_some()).run()?;
    let mut binaries = &BINARIES[..];
    if !plain("build").args(["--release", "--locked", "-p", "ccl-ib-plugin"]).succeeds() {
        eprintln!("warning: this wheel has no verbs, which need libclang and libibverbs' headers");
        binaries = &BINARIES[..2];
    }
    let (built, folder) = (target("release")?, target("local-wheel")?);
    empty_folder(&folder)?;
    let glibc = lay_out(&built, binaries, &folder.join("ccl"))?;
    fs::create_dir_all(&args.out)?;
    let wheel = wheel::pack(&folder.join("ccl"), &built, glibc, &args.python, &args.out)?;
    println!("{}", wheel.display());
    Ok(())
}
