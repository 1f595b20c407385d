//! Where NCCL may be installed.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::hardware::{file_name, list};
use crate::install_paths::InstallPaths;

/// Variables that list folders of libraries.
const FOLDER_VARIABLES: [&str; 3] = ["LD_LIBRARY_PATH", "NCCL_LIB_DIR", "LIBRARY_PATH"];

/// Variables that list prefixes. Environment modules set them, or those above.
const PREFIX_VARIABLES: [&str; 11] = [
    "NCCL_HOME",
    "NCCL_ROOT",
    "NCCL_ROOT_DIR",
    "NCCL_DIR",
    "EBROOTNCCL",
    "CMAKE_PREFIX_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
    "NVHPC_ROOT",
    "CONDA_PREFIX",
    "VIRTUAL_ENV",
];

const USUAL_PREFIXES: [(&str, &str); 6] = [
    ("/usr", "the system"),
    ("/usr/local", "the system"),
    ("/usr/local/nccl*", "the system"),
    ("/usr/local/cuda*", "the CUDA toolkit"),
    ("/opt/cuda*", "the CUDA toolkit"),
    ("/opt/nvidia/hpc_sdk/*/*", "the HPC SDK"),
];

const FOLDERS_IN_PREFIX: [&str; 7] = [
    "lib",
    "lib64",
    "lib/*-linux-gnu",
    "targets/*/lib",
    "comm_libs/nccl/lib",
    "comm_libs/*/nccl/lib",
    "lib/python*/site-packages/nvidia/nccl/lib",
];

const FOLDERS_IN_PYTHON: [&str; 3] = ["nvidia/nccl/lib", "torch/lib", "ccl/lib"];

/// `libnccl.so` is left out, as it is only a link or a script for the linker.
const LIBRARIES: &str = "libnccl.so.*";

/// One library file, and the search locations where it was found.
pub struct Found {
    pub file: PathBuf,
    pub through: Vec<&'static str>,
}

/// Every NCCL library in the usual places, each once.
pub fn libraries(install: &InstallPaths, python_path: &[PathBuf]) -> Vec<Found> {
    let mut all: Vec<Found> = Vec::new();
    let mut add = |files: Vec<PathBuf>, source| {
        for file in files.iter().filter_map(|file| file.canonicalize().ok()) {
            match all.iter_mut().find(|found| found.file == file) {
                Some(found) if found.through.contains(&source) => {}
                Some(found) => found.through.push(source),
                None => all.push(Found { file, through: vec![source] }),
            }
        }
    };
    add(install.library.iter().cloned().collect(), "this installation");
    let preloaded = env::var("LD_PRELOAD").unwrap_or_default();
    add(named_in(preloaded.split([':', ' '])), "LD_PRELOAD");
    for variable in FOLDER_VARIABLES {
        paths_in(variable).iter().for_each(|folder| add(glob(folder, LIBRARIES), variable));
    }
    let cache = output("/sbin/ldconfig", &["-p".as_ref()]);
    add(named_in(cache.lines().filter_map(|line| line.split(" => ").nth(1))), "the loader's cache");
    for variable in PREFIX_VARIABLES {
        paths_in(variable)
            .iter()
            .for_each(|prefix| add(within(prefix, &FOLDERS_IN_PREFIX), variable));
    }
    python_path.iter().for_each(|folder| add(within(folder, &FOLDERS_IN_PYTHON), "Python"));
    for (pattern, source) in USUAL_PREFIXES {
        let prefixes = glob(Path::new("/"), pattern);
        prefixes.iter().for_each(|prefix| add(within(prefix, &FOLDERS_IN_PREFIX), source));
    }
    all
}

/// The folders that the first `python3` on `PATH` imports from.
pub fn python_path() -> Vec<PathBuf> {
    let script = "import sys; print(*sys.path[1:], sep='\\n')";
    output("python3", &["-c".as_ref(), script.as_ref()]).lines().map(PathBuf::from).collect()
}

/// The environment modules that are loaded.
pub fn modules() -> Vec<String> {
    paths_in("LOADEDMODULES").iter().map(|name| name.display().to_string()).collect()
}

/// The NCCL that the loader gives to `program`, which may be a library too.
pub fn linked_by(program: &Path) -> Option<PathBuf> {
    let lines = output("ldd", &["--".as_ref(), program.as_os_str()]);
    // A line is `NAME => PATH (ADDRESS)`, or `PATH (ADDRESS)` for a library that is preloaded.
    let paths = lines.lines().filter_map(|line| line.rsplit_once(" (")?.0.split(" => ").last());
    named_in(paths).first()?.canonicalize().ok()
}

fn named_in<'a>(paths: impl Iterator<Item = &'a str>) -> Vec<PathBuf> {
    let paths = paths.map(|path| PathBuf::from(path.trim()));
    paths.filter(|path| file_name(path).starts_with("libnccl.so")).collect()
}

fn paths_in(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter(|path| !path.as_os_str().is_empty()).collect()
}

fn within(prefix: &Path, folders: &[&str]) -> Vec<PathBuf> {
    folders.iter().flat_map(|folder| glob(prefix, &format!("{folder}/{LIBRARIES}"))).collect()
}

/// The paths under `base` that fit `pattern`, whose parts have at most one `*` each.
fn glob(base: &Path, pattern: &str) -> Vec<PathBuf> {
    let step = |folder: &Path, part: &str| match part.split_once('*') {
        None => vec![folder.join(part)],
        Some((start, end)) => {
            let fits = |name: String| name.starts_with(start) && name.ends_with(end);
            list(folder).into_iter().filter(|path| fits(file_name(path))).collect()
        }
    };
    let parts = pattern.split('/').filter(|part| !part.is_empty());
    parts
        .fold(vec![base.into()], |paths, part| paths.iter().flat_map(|it| step(it, part)).collect())
}

/// What a program prints, or nothing where it is missing.
fn output(program: &str, arguments: &[&OsStr]) -> String {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}
