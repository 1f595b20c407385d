//! `cargo xtask dist`: a relocatable archive and a Python wheel, with all back ends.

pub mod check;
pub mod local;
pub mod wheel;

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::cargo;
use crate::install;
use crate::shell::{Run, command, empty_folder, root, target};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Each binary, by cargo's name and by its place. Only the last may need libibverbs.
const BINARIES: [(&str, &str); 3] = [
    ("ccl", "bin/ccl"),
    ("libnccl.so", "lib/libnccl.so.2"),
    ("libccl_ib_plugin.so", "lib/libccl-ib.so"),
];

const COPIES: [(&str, &str); 8] = [
    ("ccl-ffi/include/nccl.h", "include/nccl.h"),
    ("ccl-ffi/include/ccl.h", "include/ccl.h"),
    ("ccl-core/include/ccl_transport.h", "include/ccl_transport.h"),
    ("README.md", "share/doc/ccl/README.md"),
    ("CHANGELOG.md", "share/doc/ccl/CHANGELOG.md"),
    ("examples/elastic_training.py", "share/doc/ccl/examples/elastic_training.py"),
    ("LICENSE-APACHE", "share/doc/ccl/LICENSE-APACHE"),
    ("LICENSE-MIT", "share/doc/ccl/LICENSE-MIT"),
];

/// These go into `share/doc/ccl` under the same names, so that the manual's links hold.
const DOCUMENT_FOLDERS: [&str; 4] = ["docs", "docs/guides", "docs/plots", "examples/c-plugin"];

/// What `dist` makes.
pub struct Packages {
    pub archive: PathBuf,
    pub wheel: PathBuf,
}

pub fn run() -> Result<()> {
    let Packages { archive, wheel } = build()?;
    println!("{}\n{}", archive.display(), wheel.display());
    Ok(())
}

fn build() -> Result<Packages> {
    // The `ib` feature would link libibverbs. The plugin brings verbs instead.
    release_build(&mut cargo("build")?, true).args(["-p", "ccl-ib-plugin"]).run()?;
    let built = target("release")?;
    for name in [BINARIES[0].0, BINARIES[1].0, wheel::EXTENSION] {
        check_needs_only_libc(&built.join(name))?;
    }
    pack(&built, &target("dist")?)
}

/// Makes `cargo build` compile all but the verbs plugin.
fn release_build(build: &mut Command, has_gpu: bool) -> &mut Command {
    build.args(["--release", "--locked", "-p", "ccl", "-p", "ccl-ffi", "-p", "ccl-python"]);
    if has_gpu {
        build.args(["--features", "ccl/gpu,ccl-ffi/cuda,ccl-python/cuda"]);
    }
    if std::env::var_os("CCL_CUDA_ARCHS").is_none() {
        build.env("CCL_CUDA_ARCHS", "all");
    }
    build
}

/// Packs the binaries in `built` into `out`, which is emptied first.
fn pack(built: &Path, out: &Path) -> Result<Packages> {
    empty_folder(out)?;
    let tree = out.join("ccl");
    let glibc = lay_out(built, &BINARIES, &tree)?;
    println!("these binaries need glibc 2.{glibc} or later");

    let archive = out.join(format!("ccl-{VERSION}-{ARCH}-linux.tar.gz"));
    let mut tar = command("tar");
    tar.args(["--sort=name", "--owner=0", "--group=0", "--mode=a+rX,go-w", "-czf"]).arg(&archive);
    tar.arg("-C").arg(out).arg("ccl").run()?;
    let python = install::python_tools()?.join("python");
    Ok(Packages { archive, wheel: wheel::pack(&tree, built, glibc, &python, out)? })
}

/// Returns the minor number of the oldest glibc that the binaries run on.
fn lay_out(built: &Path, binaries: &[(&str, &str)], tree: &Path) -> Result<u32> {
    let place = |name: &str| {
        let path = tree.join(name);
        fs::create_dir_all(path.parent().unwrap_or(tree)).map(|()| path)
    };
    let mut glibc = 0;
    for (name, to) in binaries {
        glibc = glibc.max(copy_binary(&built.join(name), &place(to)?)?);
    }
    symlink("libnccl.so.2", tree.join("lib/libnccl.so"))?;
    for (from, to) in COPIES {
        fs::copy(root().join(from), place(to)?)?;
    }
    for folder in DOCUMENT_FOLDERS {
        for entry in fs::read_dir(root().join(folder))? {
            let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
            if path.is_file() {
                fs::copy(path, place(&format!("share/doc/ccl/{folder}/{}", name.display()))?)?;
            }
        }
    }
    let nccl = nccl_version(&tree.join("include/nccl.h"))?;
    for (template, to, version) in [
        ("nccl.pc", "lib/pkgconfig/nccl.pc", &*nccl),
        ("ccl.pc", "lib/pkgconfig/ccl.pc", VERSION),
        ("NCCLConfig.cmake", "lib/cmake/NCCL/NCCLConfig.cmake", &nccl),
        ("ConfigVersion.cmake", "lib/cmake/NCCL/NCCLConfigVersion.cmake", &nccl),
        ("cclConfig.cmake", "lib/cmake/ccl/cclConfig.cmake", VERSION),
        ("ConfigVersion.cmake", "lib/cmake/ccl/cclConfigVersion.cmake", VERSION),
    ] {
        let text = fs::read_to_string(root().join("packaging").join(template))?;
        fs::write(place(to)?, text.replace("@VERSION@", version))?;
    }
    Ok(glibc)
}

fn nccl_version(header: &Path) -> Result<String> {
    let text = fs::read_to_string(header)?;
    let part = |name| text.lines().find_map(|it| it.strip_prefix(&format!("#define NCCL_{name} ")));
    let parts: Option<Vec<_>> = ["MAJOR", "MINOR", "PATCH"].into_iter().map(part).collect();
    Ok(parts.context("nccl.h gives no version")?.join("."))
}

/// Returns the minor number of the newest glibc symbol that it uses.
fn copy_binary(built: &Path, binary: &Path) -> Result<u32> {
    command("strip").args(["--strip-debug", "-o"]).arg(binary).arg(built).run()?;
    let versions = command("readelf").arg("--version-info").arg(binary).read()?;
    let minor = |rest: &str| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
    versions.split("GLIBC_2.").skip(1).filter_map(minor).max().context("it does not use glibc")
}

fn check_needs_only_libc(binary: &Path) -> Result<()> {
    let system_libraries =
        ["libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s.", "ld-linux"];
    let section = command("readelf").arg("--dynamic").arg(binary).read()?;
    let needed = section.lines().filter(|line| line.contains("(NEEDED)"));
    for name in needed.filter_map(|line| line.split(['[', ']']).nth(1)) {
        let is_system_library = system_libraries.iter().any(|start| name.starts_with(start));
        ensure!(is_system_library, "{} would not start without {name}", binary.display());
    }
    Ok(())
}
