//! Finds the files of this installation.

use std::env;
use std::path::{Path, PathBuf};

use ccl::Result;
use ccl_socket::system_error_with;

pub const SONAME: &str = "libnccl.so.2";

/// The files that belong with this program.
pub struct InstallPaths {
    pub program: PathBuf,
    /// The folder with `bin`, `lib` and `include`, if this is an archive or a wheel.
    pub prefix: Option<PathBuf>,
    pub library: Option<PathBuf>,
}

impl InstallPaths {
    pub fn find() -> Result<Self> {
        let program = env::current_exe()
            .map_err(|error| system_error_with("find this program", error, "mount /proc"))?;
        // NVIDIA's library may lie in the same place, as in /usr/local. It has no `ccl.h`.
        let is_ours = |prefix: &&Path| {
            prefix.join("include/ccl.h").is_file() && prefix.join("lib").join(SONAME).is_file()
        };
        let prefix = program.ancestors().nth(2).filter(is_ours).map(PathBuf::from);
        let library = match &prefix {
            Some(prefix) => Some(prefix.join("lib").join(SONAME)),
            // Where cargo builds it.
            None => Some(program.with_file_name("libnccl.so")).filter(|file| file.is_file()),
        };
        Ok(Self { program, prefix, library })
    }
}
