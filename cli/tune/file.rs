//! The file that `ccl tune` writes, or adds to.

use std::fmt::Display;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use ccl::planning::Tuning;
use ccl::{Error, ErrorKind, Result, Settings, Variable};
use tempfile::NamedTempFile;
use toml_edit::{Array, DocumentMut, value};

use super::merge::Measured;
use crate::output::print_error;

const NEW_FILE: &str = "# Measured by `ccl tune`, on host buffers.\nversion = 1\n";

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

/// Finds out before the measurements what would stop [`write`] after them.
pub fn check(path: &Path, may_replace: bool) -> Result<()> {
    existing(path, may_replace)?;
    // The error's own text names the temporary file, which means nothing to the user.
    temporary(&target(path)).map(drop).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => cannot_write(path, "its folder does not exist"),
        kind => cannot_write(path, kind),
    })
}

/// Jobs that start meanwhile see the old file or the new one, never a part.
pub fn write(path: &Path, may_replace: bool, measured: &Measured, uses_verbs: bool) -> Result<()> {
    let existing = existing(path, may_replace)?;
    let is_new = existing.is_none();
    let mut base = existing.map_or_else(|| from_settings(uses_verbs), Ok)?;
    measured.merge_into(&mut base.document);
    let write = || {
        let mut temporary = temporary(&target(path))?;
        temporary.as_file().set_permissions(base.permissions.clone())?;
        let text = base.document.to_string().replace("\r\n", "\n").replace('\n', base.line_end);
        temporary.write_all(text.as_bytes())?;
        match is_new && !may_replace {
            true => temporary.persist_noclobber(path),
            false => temporary.persist(target(path)),
        }?;
        Ok(())
    };
    write().map_err(|error: io::Error| cannot_write(path, error))?;
    if let Err(error) = open(path) {
        print_error(format_args!(
            "jobs cannot use {} yet, as it keeps a mistake ({}); repair that, or remove the file \
             and tune again",
            path.display(),
            error.problem()
        ));
    }
    Ok(())
}

fn open(path: &Path) -> Result<Settings> {
    Settings::from_lookup(|name| (name == "CCL_CONFIG").then(|| path.display().to_string()))
}

/// What the measurements are added to.
struct Base {
    document: DocumentMut,
    /// The file may hold the job's secret.
    permissions: Permissions,
    line_end: &'static str,
}

impl Base {
    fn read(path: &Path) -> Result<Self> {
        let read = || {
            let text = fs::read_to_string(path)?;
            Ok(Self {
                document: text.parse().map_err(io::Error::other)?,
                permissions: path.metadata()?.permissions(),
                line_end: if text.contains("\r\n") { "\r\n" } else { "\n" },
            })
        };
        read().map_err(|cause: io::Error| {
            let problem = format_args!("cannot read {}: {cause}", path.display());
            Error::new(ErrorKind::System, problem, "repair it, or name another file with -o")
        })
    }
}

/// The file of settings at `path`, or `None` where a new one is to be written.
fn existing(path: &Path, may_replace: bool) -> Result<Option<Base>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let refuse = |state: &dyn Display, remedy| {
        Err(Error::invalid(format_args!("{} exists, {state}", path.display()), remedy))
    };
    if !path.is_file() {
        return refuse(&"and is not a file", "name a file with -o");
    }
    match open(path) {
        // A mistake in one of its settings is no reason to lose the others.
        _ if may_replace => Ok(Base::read(path).ok()),
        Ok(settings) if settings.tuning == Tuning::default() => Base::read(path).map(Some),
        Ok(_) => {
            refuse(&"and has a tuning", "update that by --force, or name another file with -o")
        }
        Err(error) => refuse(
            &format_args!("and does not open ({})", error.problem()),
            "repair it, name another file with -o, or pass --force",
        ),
    }
}

/// A new file takes the place of the one in `CCL_CONFIG`, so it starts as a copy of that. It also
/// gets the plugins and the settings that chose the links, as the figures hold only for those.
fn from_settings(uses_verbs: bool) -> Result<Base> {
    let mut base = match Settings::variable("CCL_CONFIG") {
        Some(path) => Base::read(path.as_ref())?,
        None => Base {
            document: NEW_FILE.parse().expect("it is TOML"),
            permissions: Permissions::from_mode(0o644),
            line_end: "\n",
        },
    };
    // Our own launcher asks for loopback, which would cut off the jobs that use the file. And what
    // the environment gets away with would be an error there.
    let is_kept = |it: &Variable| {
        let is_passed_over =
            !uses_verbs && ["NCCL_IB_HCA", "NCCL_IB_GID_INDEX"].contains(&&*it.name);
        it.value != "=lo" && it.warning.is_none() && !is_passed_over
    };
    for variable in Settings::variables()?.into_iter().filter(is_kept) {
        let Some((_, key)) = PATHS.iter().find(|(name, _)| *name == variable.name) else {
            continue;
        };
        if variable.origin == "the environment" || !base.document.contains_key(key) {
            base.document[key] = value(variable.value);
        }
    }
    // A relative path would start at the new file's folder. A bare name is the loader's to find.
    let absolute = |file: &PathBuf| match path::absolute(file) {
        Ok(absolute) if file.components().count() > 1 => absolute.display().to_string(),
        _ => file.display().to_string(),
    };
    let plugins = Array::from_iter(Settings::from_env()?.plugins.iter().map(absolute));
    if !plugins.is_empty() {
        base.document["plugins"] = value(plugins);
    }
    Ok(base)
}

/// A link to the cluster's file stays one.
fn target(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

fn temporary(path: &Path) -> io::Result<NamedTempFile> {
    NamedTempFile::new_in(path.parent().unwrap_or(path))
}

fn cannot_write(path: &Path, cause: impl Display) -> Error {
    let problem = format_args!("cannot write {}: {cause}", path.display());
    Error::new(ErrorKind::System, problem, "name a file with -o, in a folder that you can write to")
}
