//! The file that `ccl tune` writes.

use std::fmt::{Display, Write as _};
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ccl::planning::{Rule, Tuning};
use ccl::{Error, ErrorKind, Result, Variable};
use tempfile::NamedTempFile;

/// The variables that chose the measured links, and their keys.
const PATHS: [(&str, &str); 9] = [
    ("CCL_TRANSPORT", "transport"),
    ("NCCL_NET", "net"),
    ("NCCL_SHM_DISABLE", "shm_disable"),
    ("NCCL_IB_DISABLE", "ib_disable"),
    ("NCCL_NSOCKS_PERTHREAD", "nsocks_perthread"),
    ("NCCL_SOCKET_IFNAME", "socket_ifname"),
    ("NCCL_SOCKET_FAMILY", "socket_family"),
    ("NCCL_IB_HCA", "ib_hca"),
    ("NCCL_IB_GID_INDEX", "ib_gid_index"),
];

pub fn text(tuning: &Tuning, variables: &[Variable]) -> String {
    let mut text = String::from("# Measured by `ccl tune`, on host buffers.\nversion = 1\n");
    // Our own launcher asks for loopback, which would cut off the jobs that use the file.
    for Variable { name, value, .. } in variables.iter().filter(|it| it.value != "=lo") {
        if let Some((_, key)) = PATHS.iter().find(|(variable, _)| variable == name) {
            // JSON quotes text as TOML does, but for DEL.
            let quoted = serde_json::Value::from(value.as_str()).to_string();
            _ = writeln!(text, "{key} = {}", quoted.replace('\x7f', "\\u007f"));
        }
    }
    for (name, speed) in [("within", tuning.within), ("across", tuning.across)] {
        if let (Some(latency), Some(overhead), Some(bandwidth)) =
            (speed.latency_ns, speed.overhead_ns, speed.bytes_per_us)
        {
            _ = writeln!(text, "\n[tuning.{name}]\nlatency_ns = {latency}");
            _ = writeln!(text, "overhead_ns = {overhead}\nbytes_per_us = {bandwidth}");
        }
    }
    for Rule { collective, ranks, hosts, max_bytes, algorithm, .. } in &tuning.rules {
        _ = writeln!(text, "\n[[tuning.rule]]\ncollective = \"{collective}\"");
        _ = writeln!(text, "ranks = {ranks}\nhosts = {hosts}");
        if *max_bytes != usize::MAX {
            _ = writeln!(text, "max_bytes = {max_bytes}");
        }
        _ = writeln!(text, "algorithm = \"{algorithm}\"");
    }
    text
}

/// Finds out before the measurements what would stop [`write`] after them.
pub fn check(path: &Path, may_replace: bool) -> Result<()> {
    if path.symlink_metadata().is_ok() && !(may_replace && path.is_file()) {
        let problem = format_args!("{} exists", path.display());
        return Err(Error::invalid(
            problem,
            "name another file with -o, or replace a file by --force",
        ));
    }
    // The error's own text names the temporary file, which means nothing to the user.
    temporary(path).map(drop).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => cannot_write(path, "its folder does not exist"),
        kind => cannot_write(path, kind),
    })
}

/// Jobs that start meanwhile see the old file or the new one, never a part.
pub fn write(path: &Path, may_replace: bool, text: &str) -> Result<()> {
    let write = || {
        let mut temporary = temporary(path)?;
        temporary.write_all(text.as_bytes())?;
        if may_replace { temporary.persist(path) } else { temporary.persist_noclobber(path) }?;
        Ok(())
    };
    write().map_err(|error: io::Error| cannot_write(path, error))
}

fn temporary(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(folder)
}

fn cannot_write(path: &Path, cause: impl Display) -> Error {
    let problem = format_args!("cannot write {}: {cause}", path.display());
    Error::new(ErrorKind::System, problem, "name a file with -o, in a folder that you can write to")
}
