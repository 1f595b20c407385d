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

use crate::home::Home;
use crate::launch::cannot_start;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let home = Home::find()?;
    let library = home.library.as_deref().ok_or_else(|| {
        let problem = format_args!("no library came with {}", home.program.display());
        let remedy = "use the archive or the wheel that `cargo xtask dist` builds";
        Error::new(ErrorKind::Unavailable, problem, remedy)
    })?;
    let library = nameable(library)?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    // Only a preloaded library wins over a copy that the program's own RPATH names.
    command.env("LD_PRELOAD", in_front(&library, "LD_PRELOAD"));
    command.envs(library.parent().map(|it| ("LD_LIBRARY_PATH", in_front(it, "LD_LIBRARY_PATH"))));
    command.envs(home.prefix.iter().map(|prefix| ("NCCL_HOME", prefix)));
    Ok(cannot_start(&args.command[0], &command.exec()))
}

/// A path to `library` that can stand in the loader's lists, which have no way to quote. If need
/// be, it leads through a link in the user's cache.
fn nameable(library: &Path) -> Result<PathBuf> {
    let is_plain = |path: &Path| !path.to_string_lossy().contains([' ', ':', ';', '$']);
    let parts = library.parent().zip(library.file_name());
    let Some((folder, name)) = parts.filter(|_| !is_plain(library)) else {
        return Ok(library.into());
    };
    let refuse = |cause: &dyn Display| {
        let problem = format_args!("the loader needs a link to {}: {cause}", folder.display());
        let remedy = "move ccl, or set XDG_CACHE_HOME, to a path with no space, `:`, `;` or `$`";
        Error::new(ErrorKind::Unavailable, problem, remedy)
    };
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).filter(|it| is_plain(it));
    let links = cache.ok_or_else(|| refuse(&"there is nowhere to put one"))?.join("ccl/links");
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(folder);
    let link = links.join(format!("{digest:016x}"));
    match fs::create_dir_all(&links).and_then(|()| symlink(folder, &link)) {
        // Another rank, or an earlier run, may have made it.
        Err(cause) if fs::read_link(&link).ok().as_deref() != Some(folder) => Err(refuse(&cause)),
        _ => Ok(link.join(name)),
    }
}

/// An empty item would stand for the current folder.
fn in_front(item: &Path, variable: &str) -> OsString {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    [item.as_os_str()].into_iter().chain(rest.as_deref()).collect::<Vec<_>>().join(OsStr::new(":"))
}
