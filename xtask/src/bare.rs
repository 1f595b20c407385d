//! Runs cargo as a user would: without CMake, nvcc or this workspace's settings.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::cargo;
use crate::shell::{empty_folder, target};

const HIDDEN_PROGRAMS: [&str; 2] = ["cmake", "nvcc"];
const HIDDEN_VARIABLES: [&str; 6] =
    ["CMAKE", "CUDA_HOME", "CUDA_LIBRARY_PATH", "CUDA_PATH", "HOST_CMAKE", "NVCC"];

/// The build finds this one whatever the environment says.
pub const SYSTEM_NVCC: &str = "/usr/local/cuda/bin/nvcc";

/// A crate outside the workspace.
pub struct BareCrate {
    folder: PathBuf,
    /// The only folder on the `PATH`.
    programs: PathBuf,
}

impl BareCrate {
    pub fn new(folder: PathBuf) -> Result<Self> {
        cargo::install_build_packages()?;
        let programs = target("bare-path")?;
        link_visible_programs(&programs)?;
        Ok(Self { folder, programs })
    }

    pub fn cargo(&self, subcommand: &str, features: &str) -> Result<Command> {
        cargo::copy_lock_file(&self.folder)?;
        let mut cargo = cargo::plain(subcommand);
        cargo.arg("--manifest-path").arg(self.folder.join("Cargo.toml"));
        cargo.arg("--target-dir").arg(target("")?).args(["--features", features]);
        // Cargo looks for .cargo/config.toml above its working directory.
        cargo.current_dir("/").env("PATH", &self.programs);
        HIDDEN_VARIABLES.iter().for_each(|name| _ = cargo.env_remove(name));
        // The build would find the nvcc that `cargo xtask test` has cached.
        cargo.env("XDG_CACHE_HOME", &self.programs);
        Ok(cargo)
    }
}

/// Fills `folder` with links to all programs on the `PATH` but the hidden ones.
fn link_visible_programs(folder: &Path) -> Result<()> {
    empty_folder(folder)?;
    let path = env::var_os("PATH").unwrap_or_default();
    for entry in env::split_paths(&path).flat_map(fs::read_dir).flatten() {
        let (name, program) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        if !HIDDEN_PROGRAMS.iter().any(|it| name == *it) && !folder.join(&name).is_symlink() {
            symlink(program, folder.join(name))?;
        }
    }
    Ok(())
}
