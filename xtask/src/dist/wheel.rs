//! The archive's files and the bindings, as the Python package `ccl`.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{VERSION, copy_binary};
use crate::shell::{Run, command, root};

/// The extension module, by cargo's name.
pub const EXTENSION: &str = "libccl_python.so";

const ENTRY_POINTS: &str = "[console_scripts]\nccl = ccl.__main__:main\n\n\
    [torch.distributed.backends]\nccl = ccl.torch:register\n";

/// The files stay inside the package, so that they replace no NCCL of the environment's.
/// `python` has the module `wheel`.
pub fn pack(tree: &Path, built: &Path, glibc: u32, python: &Path, out: &Path) -> Result<PathBuf> {
    let contents = tree.with_file_name("wheel");
    let (package, about) =
        (contents.join("ccl"), contents.join(format!("ccl-{VERSION}.dist-info")));
    fs::create_dir_all(&about)?;
    command("cp").arg("-R").arg(tree).arg(&package).run()?;
    let glibc = glibc.max(add_bindings(built, &package)?);
    // A wheel cannot hold a symlink, so a linker script takes its place.
    fs::remove_file(package.join("lib/libnccl.so"))?;
    fs::write(package.join("lib/libnccl.so"), "INPUT(libnccl.so.2)\n")?;

    let platform = format!("manylinux_2_{glibc}_{ARCH}");
    let metadata = format!(
        "Metadata-Version: 2.1\nName: ccl\nVersion: {VERSION}\nLicense: {}\n\
        Summary: Collective communication between GPUs and CPUs, for arrays, for PyTorch, and as \
        libnccl.so.2\nRequires-Python: >=3.8\nProvides-Extra: torch\n\
        Requires-Dist: torch>=2.11; extra == \"torch\"\n\
        Description-Content-Type: text/markdown\n\n{}",
        env!("CARGO_PKG_LICENSE"),
        fs::read_to_string(root().join("ccl-python/README.md"))?,
    );
    // The second tag is for Pythons that cannot load the bindings, but can use the rest.
    let format = format!(
        "Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\n\
        Tag: cp311-abi3-{platform}\nTag: py3-none-{platform}\n"
    );
    fs::write(about.join("METADATA"), metadata)?;
    fs::write(about.join("WHEEL"), format)?;
    fs::write(about.join("entry_points.txt"), ENTRY_POINTS)?;

    let mut pack = command(python);
    pack.args(["-m", "wheel", "pack"]).arg(&contents).arg("--dest-dir").arg(out).read()?;
    fs::remove_dir_all(contents)?;
    Ok(out.join(format!("ccl-{VERSION}-cp311.py3-abi3.none-{platform}.whl")))
}

/// Returns the minor number of the oldest glibc that they run on.
pub fn add_bindings(built: &Path, package: &Path) -> Result<u32> {
    for folder in ["", "torch"] {
        fs::create_dir_all(package.join(folder))?;
        for entry in fs::read_dir(root().join("ccl-python/python/ccl").join(folder))? {
            let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
            if path.is_file() {
                fs::copy(path, package.join(folder).join(name))?;
            }
        }
    }
    copy_binary(&built.join(EXTENSION), &package.join("_native.abi3.so"))
}
