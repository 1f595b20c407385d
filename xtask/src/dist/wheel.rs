//! The archive's files as the Python package `ccl`.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::VERSION;
use crate::install;
use crate::shell::{Run, command, root};

/// The files stay inside the package, so that they replace no NCCL of the environment's.
pub fn pack(tree: &Path, glibc: u32, out: &Path) -> Result<PathBuf> {
    let contents = out.join("wheel");
    let (package, about) =
        (contents.join("ccl"), contents.join(format!("ccl-{VERSION}.dist-info")));
    fs::create_dir_all(&about)?;
    command("cp").arg("-R").arg(tree).arg(&package).run()?;
    for file in ["__init__.py", "__main__.py"] {
        fs::copy(root().join("packaging/python/ccl").join(file), package.join(file))?;
    }
    // A wheel cannot hold a symlink, so a linker script takes its place.
    fs::remove_file(package.join("lib/libnccl.so"))?;
    fs::write(package.join("lib/libnccl.so"), "INPUT(libnccl.so.2)\n")?;

    let tag = format!("py3-none-manylinux_2_{glibc}_{ARCH}");
    let metadata = format!(
        "Metadata-Version: 2.1\nName: ccl\nVersion: {VERSION}\nLicense: {}\n\
        Summary: Collective communication between GPUs and CPUs, and a drop-in libnccl.so.2\n\
        Requires-Python: >=3.8\n",
        env!("CARGO_PKG_LICENSE"),
    );
    let format =
        format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: {tag}\n");
    fs::write(about.join("METADATA"), metadata)?;
    fs::write(about.join("WHEEL"), format)?;
    fs::write(about.join("entry_points.txt"), "[console_scripts]\nccl = ccl.__main__:main\n")?;

    let wheel = install::python_tools()?.join("wheel");
    command(wheel).arg("pack").arg(&contents).arg("--dest-dir").arg(out).read()?;
    fs::remove_dir_all(contents)?;
    Ok(out.join(format!("ccl-{VERSION}-{tag}.whl")))
}
