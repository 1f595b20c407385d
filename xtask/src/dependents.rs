//! Builds a user's crate on what `cargo package` makes, without this workspace's `[patch]`, its
//! `.cargo/config.toml`, CMake or nvcc.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::bare::{BareCrate, SYSTEM_NVCC};
use crate::cargo::plain;
use crate::dist::VERSION;
use crate::shell::{Run, command, empty_folder, root, target};
use crate::suite::Outcome;

const REQUIRED_FILES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

type Check = fn(&Dependent) -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("every package has the licences and the README", Dependent::check_package_files),
    ("an error from main prints its sentence", Dependent::check_error_text),
    ("ccl-ffi and the host features build without CMake", Dependent::check_host_features),
    ("`gpu` is checked and documented without nvcc", Dependent::check_gpu),
    ("`cuda` is checked without nvcc, given the manual's patch", Dependent::check_cuda),
];

const WITHOUT_TOOLKIT: (&str, Check) =
    ("a build of `gpu` without nvcc asks for it", Dependent::check_nvcc_is_named);

pub fn test() -> Result<Outcome> {
    let dependent = Dependent::new()?;
    let (mut checks, mut failed) = (CHECKS.to_vec(), 0);
    if Path::new(SYSTEM_NVCC).exists() {
        println!("{}: skipped, since {SYSTEM_NVCC} cannot be hidden", WITHOUT_TOOLKIT.0);
    } else {
        checks.push(WITHOUT_TOOLKIT);
    }
    for (name, check) in &checks {
        match check(&dependent) {
            Ok(()) => println!("{name}: ok"),
            Err(error) => {
                println!("{name}: FAILED: {error:#}");
                failed += 1;
            }
        }
    }
    Ok(Outcome::Ran { passed: checks.len() - failed, failed })
}

/// A crate whose programs are the examples `host` and `gpu`.
struct Dependent {
    bare: BareCrate,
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
        Ok(Self { bare: BareCrate::new(folder)?, packages })
    }

    fn check_package_files(&self) -> Result<()> {
        let files = self.packages.iter().flat_map(|it| REQUIRED_FILES.map(|file| it.join(file)));
        let missing: Vec<_> = files.filter(|file| !file.is_file()).collect();
        ensure!(missing.is_empty(), "{missing:?} are missing");
        Ok(())
    }

    fn check_error_text(&self) -> Result<()> {
        self.bare.cargo("build", "")?.run()?;
        let mut program = command(target("debug")?.join("dependent-host"));
        let text = failure_of(program.env("CCL_TIMEOUT", "soon"))?;
        let expected = "Error: CCL_TIMEOUT is \"soon\"; set it to a number of seconds above zero\n";
        ensure!(text == expected, "it printed {text}");
        Ok(())
    }

    fn check_host_features(&self) -> Result<()> {
        self.bare.cargo("check", "host")?.arg("--workspace").run()
    }

    fn check_gpu(&self) -> Result<()> {
        self.bare.cargo("check", "gpu")?.run()?;
        let mut doc = self.bare.cargo("doc", "gpu")?;
        doc.args(["--no-deps", "-p", "dependent", "-p", "ccl", "-p", "ccl-cuda"]).run()
    }

    fn check_cuda(&self) -> Result<()> {
        let helper = root().join("ccl-cuda/lazy-driver");
        let patch = format!("patch.crates-io.find_cuda_helper.path={helper:?}");
        self.bare.cargo("check", "cuda")?.args(["--config", &patch]).run()
    }

    fn check_nvcc_is_named(&self) -> Result<()> {
        let text = failure_of(&mut self.bare.cargo("build", "gpu")?)?;
        let asks = |line: &str| line.starts_with("error") && line.contains("need nvcc");
        ensure!(text.lines().any(asks), "it printed {text}");
        Ok(())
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
        // The archives have a fixed timestamp, so without --touch cargo would miss changes.
        command("tar").arg("--touch").arg("-xzf").arg(&archive).arg("-C").arg(folder).run()?;
        let package = folder.join(format!("{name}-{VERSION}"));
        if !fs::read_to_string(package.join("Cargo.toml"))?.contains("\npublish = false\n") {
            packages.push((name.to_owned(), package));
        }
    }
    Ok(packages)
}

/// The standard error of a command that must fail.
fn failure_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(!output.status.success(), "{} succeeded", command.describe());
    Ok(String::from_utf8_lossy(&output.stderr).into_owned())
}
