//! Builds a user's crate on what `cargo package` makes, without this workspace's `[patch]`, its
//! `.cargo/config.toml`, CMake or nvcc.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::cargo::{self, plain};
use crate::dist::VERSION;
use crate::shell::{Run, command, empty_folder, root, target};
use crate::suite::Outcome;

const HIDDEN_PROGRAMS: [&str; 2] = ["cmake", "nvcc"];
const HIDDEN_VARIABLES: [&str; 6] =
    ["CMAKE", "CUDA_HOME", "CUDA_LIBRARY_PATH", "CUDA_PATH", "HOST_CMAKE", "NVCC"];
const REQUIRED_FILES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

type Check = fn(&Dependent) -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("every package has the licences and the README", Dependent::check_package_files),
    ("an error from main prints its sentence", Dependent::check_error_text),
    ("ccl-ffi and the host features build without CMake", Dependent::check_host_features),
];

pub fn test() -> Result<Outcome> {
    cargo::install_build_packages()?;
    let dependent = Dependent::new()?;
    let mut failed = 0;
    for (name, check) in CHECKS {
        match check(&dependent) {
            Ok(()) => println!("{name}: ok"),
            Err(error) => {
                println!("{name}: FAILED: {error:#}");
                failed += 1;
            }
        }
    }
    Ok(Outcome::Ran { passed: CHECKS.len() - failed, failed })
}

/// A crate whose programs are the examples `host` and `gpu`.
struct Dependent {
    folder: PathBuf,
    /// The unpacked packages.
    packages: Vec<PathBuf>,
}

impl Dependent {
    fn new() -> Result<Self> {
        let folder = target("dependent")?;
        empty_folder(&folder)?;
        let mut manifest = include_str!("dependent.toml").replace("@VERSION@", VERSION);
        let mut packages = Vec::new();
        for (name, package) in unpack_packages(&folder.join("packages"))? {
            if name != "ccl-ffi" {
                manifest += &format!("{name} = {{ path = {package:?} }}\n");
            }
            packages.push(package);
        }
        fs::write(folder.join("Cargo.toml"), manifest)?;
        for program in ["host.rs", "gpu.rs"] {
            fs::copy(root().join("examples").join(program), folder.join(program))?;
        }
        link_visible_programs(&folder.join("bin"))?;
        Ok(Self { folder, packages })
    }

    fn cargo(&self, subcommand: &str, features: &str) -> Result<Command> {
        // Each run prunes the lock file, and the next would pick the newest versions for the rest.
        fs::copy(root().join("Cargo.lock"), self.folder.join("Cargo.lock"))?;
        let mut cargo = plain(subcommand);
        cargo.arg("--manifest-path").arg(self.folder.join("Cargo.toml"));
        cargo.arg("--target-dir").arg(target("")?).args(["--features", features]);
        // Cargo looks for .cargo/config.toml above its working directory.
        cargo.current_dir("/").env("PATH", self.folder.join("bin"));
        HIDDEN_VARIABLES.iter().for_each(|name| _ = cargo.env_remove(name));
        // The build of the kernels would find the nvcc that `cargo xtask test` has cached.
        cargo.env("XDG_CACHE_HOME", &self.folder);
        Ok(cargo)
    }

    fn check_package_files(&self) -> Result<()> {
        let files = self.packages.iter().flat_map(|it| REQUIRED_FILES.map(|file| it.join(file)));
        let missing: Vec<_> = files.filter(|file| !file.is_file()).collect();
        ensure!(missing.is_empty(), "{missing:?} are missing");
        Ok(())
    }

    fn check_error_text(&self) -> Result<()> {
        self.cargo("build", "")?.run()?;
        let mut program = command(target("debug")?.join("dependent-host"));
        let text = failure_of(program.env("CCL_TIMEOUT", "soon"))?;
        let expected = "Error: CCL_TIMEOUT is \"soon\"; set it to a number of seconds above zero
";
        ensure!(text == expected, "it printed {text}");
        Ok(())
    }

    fn check_host_features(&self) -> Result<()> {
        self.cargo("check", "host")?.arg("--workspace").run()
    }
}

/// Packages the workspace, and unpacks the crates that can be published into `folder`.
fn unpack_packages(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let archives = target("package")?;
    empty_folder(&archives)?;
    empty_folder(folder)?;
    // The checks compile the packages, so cargo's own verification would only repeat them.
    plain("package")
        .args(["--workspace", "--locked", "--no-verify", "--allow-dirty", "-q"])
        .run()?;
    let mut packages = Vec::new();
    for entry in fs::read_dir(archives)? {
        let archive = entry?.path();
        let file = archive.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = file.strip_suffix(&format!("-{VERSION}.crate")) else { continue };
        // Archives hold a fixed time, with which cargo would take changed sources for built ones.
        command("tar").arg("--touch").arg("-xzf").arg(&archive).arg("-C").arg(folder).run()?;
        let package = folder.join(format!("{name}-{VERSION}"));
        if !fs::read_to_string(package.join("Cargo.toml"))?.contains("\npublish = false\n") {
            packages.push((name.to_owned(), package));
        }
    }
    Ok(packages)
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

/// The standard error of a command that must fail.
fn failure_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(!output.status.success(), "{} succeeded", command.describe());
    Ok(String::from_utf8_lossy(&output.stderr).into_owned())
}
