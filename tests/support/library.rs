//! Builds the shared libraries that tests load.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use super::{Process, Ranks};

/// Compiles a C file of the checkout into a shared library called `name`.
pub fn compile(source: &str, flags: &[&str], name: &str) -> PathBuf {
    let build = BuildHasherDefault::<DefaultHasher>::new().hash_one((source, flags));
    // Unit tests include this module too, and cargo gives them no such folder.
    let scratch = option_env!("CARGO_TARGET_TMPDIR").map_or_else(env::temp_dir, PathBuf::from);
    let folder = scratch.join(format!("plugin-{build:x}"));
    let library = folder.join(name);
    if !Ranks::is_rank() {
        fs::create_dir_all(&folder).unwrap();
        // Another test may be using the last build, so it is replaced in one step.
        let draft = tempfile::NamedTempFile::new_in(&folder).unwrap();
        let mut cc = Command::new("cc");
        cc.args(flags).args(["-shared", "-fPIC", "-Wall", "-Werror", "-Iccl-core/include", source]);
        Process::run(cc.arg("-o").arg(draft.path()).current_dir(env!("CARGO_MANIFEST_DIR")))
            .success();
        draft.persist(&library).unwrap();
    }
    library
}
