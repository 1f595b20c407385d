//! `ccl exec`: runs a program on our library in place of NCCL.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use ccl::{Error, ErrorKind, Result};

use crate::install_paths::InstallPaths;
use crate::launch::cannot_start;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let install = InstallPaths::find()?;
    let library = install.library.as_deref().ok_or_else(|| {
        let problem = format_args!("no library came with {}", install.program.display());
        let remedy = "use the archive or the wheel that `cargo xtask dist` builds";
        Error::new(ErrorKind::Unavailable, problem, remedy)
    })?;
    let library = loader_safe_path(library)?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    // Only a preloaded library wins over a copy that the program's own RPATH names.
    command.env("LD_PRELOAD", prepend(&library, "LD_PRELOAD"));
    command.envs(library.parent().map(|it| ("LD_LIBRARY_PATH", prepend(it, "LD_LIBRARY_PATH"))));
    command.envs(install.prefix.iter().map(|prefix| ("NCCL_HOME", prefix)));
    Ok(cannot_start(&args.command[0], &command.exec()))
}

/// A path to `library` that is valid in `LD_PRELOAD`, which has no quoting. If necessary, it goes
/// through a symbolic link in the user's cache.
fn loader_safe_path(library: &Path) -> Result<PathBuf> {
    let is_plain = |path: &Path| !path.to_string_lossy().contains([' ', ':', ';', '$']);
    let parts = library.parent().zip(library.file_name());
    let Some((folder, name)) = parts.filter(|_| !is_plain(library)) else {
        return Ok(library.into());
    };
    let link_error = |cause: &dyn Display| {
        let problem = format_args!("the loader needs a link to {}: {cause}", folder.display());
        let remedy = "move ccl, or set XDG_CACHE_HOME, to a path with no space, `:`, `;` or `$`";
        Error::new(ErrorKind::Unavailable, problem, remedy)
    };
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).filter(|it| is_plain(it));
    let links = cache.ok_or_else(|| link_error(&"there is nowhere to put one"))?.join("ccl/links");
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(folder);
    let link = links.join(format!("{digest:016x}"));
    match fs::create_dir_all(&links).and_then(|()| symlink(folder, &link)) {
        // Another rank, or an earlier run, may have made it.
        Err(cause) if fs::read_link(&link).ok().as_deref() != Some(folder) => {
            Err(link_error(&cause))
        }
        _ => Ok(link.join(name)),
    }
}

/// Prepends `item` to a path variable, without adding an empty item, which would mean the current
/// folder.
fn prepend(item: &Path, variable: &str) -> OsString {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    [item.as_os_str()].into_iter().chain(rest.as_deref()).collect::<Vec<_>>().join(OsStr::new(":"))
}
