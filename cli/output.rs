//! Writes reports to files, and prints them without a panic when the reader has gone.

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ccl::{Error, Result};
use ccl_socket::system_error_with;
use tempfile::NamedTempFile;

/// The forms of a report.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Writes to standard output. Returns whether anyone still reads it.
pub fn print(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(system_error_with("write the output", error, "send it somewhere else")),
    }
}

/// Writes a line to standard error in one piece, so that the ranks' lines do not mix.
pub fn print_error(message: impl Display) {
    let _ = io::stderr().write_all(format!("ccl: {message}\n").as_bytes());
}

/// A file that is replaced in one step, so that no reader sees a part of it.
pub struct Replacement {
    path: PathBuf,
    /// `None` for a device or a pipe, which is written to and must not be replaced.
    draft: Option<NamedTempFile>,
}

impl Replacement {
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).ok();
        if metadata.as_ref().is_some_and(|it| it.is_dir()) {
            return Err(unwritable(path, io::ErrorKind::IsADirectory.into()));
        }
        if metadata.is_some_and(|it| !it.is_file()) {
            return Ok(Self { path: path.into(), draft: None });
        }
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        // Like any new file, it is for other users to read if the umask says so.
        let draft = (tempfile::Builder::new().permissions(Permissions::from_mode(0o666)))
            .tempfile_in(path.parent().unwrap_or(&path));
        Ok(Self { draft: Some(draft.map_err(|cause| unwritable(&path, cause))?), path })
    }

    pub fn write(self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let Self { path, draft } = self;
        let fill = |file: &File| {
            let mut file = BufWriter::new(file);
            contents(&mut file).and_then(|()| file.flush())
        };
        let written = match draft {
            Some(draft) => fill(draft.as_file())
                .and_then(|()| draft.persist(&path).map(drop).map_err(Into::into)),
            None => File::create(&path).and_then(|file| fill(&file)),
        };
        written.map_err(|cause| unwritable(&path, cause))
    }
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    let remedy = "name a file in a folder that you can write to";
    system_error_with(format_args!("write {}", path.display()), cause, remedy)
}
