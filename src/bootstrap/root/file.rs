//! The rendezvous file, through which rank 0 passes on its root's addresses and the job's secret.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::system_error;
use ccl_socket::tcp::random;
use nix::libc::EMFILE;

use crate::bootstrap::net::Contact;
use crate::sys::read_small_file;

/// More than the longest contact takes.
const MAX_FILE_BYTES: u64 = 8 << 10;

/// Writes a file that only this user can read, or gives `false` if the file exists. A hard link
/// makes it appear atomically and for one writer only, on NFS too.
pub(super) fn create(path: &Path, contact: &Contact) -> Result<bool> {
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".{:032x}", u128::from_ne_bytes(random()?)));
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft);
    let written = file.and_then(|mut file| writeln!(file, "{}", contact.to_text()));
    let linked = written.and_then(|()| fs::hard_link(&draft, path));
    _ = fs::remove_file(&draft);
    match linked {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(cause) => Err(failed(path, cause)),
    }
}

/// `None` if there is no file yet.
pub fn read(path: &Path) -> Result<Option<Contact>> {
    let foreign = || unusable(path, "it exists, and ccl did not write it");
    match read_small_file(path, MAX_FILE_BYTES) {
        Ok(text) => {
            Contact::from_text(&String::from_utf8_lossy(&text)).map(Some).ok_or_else(foreign)
        }
        Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => Err(foreign()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) if cause.kind() == io::ErrorKind::StaleNetworkFileHandle => Ok(None),
        Err(cause) => Err(failed(path, cause)),
    }
}

/// Whether the file is known not to hold `contact`.
pub(super) fn has_lost(path: &Path, contact: &Contact) -> bool {
    read(path).is_ok_and(|found| found.as_ref() != Some(contact))
}

/// Removes the file if it still holds `contact`.
pub fn remove(path: &Path, contact: &Contact) {
    if read(path).is_ok_and(|found| found.as_ref() == Some(contact)) {
        _ = fs::remove_file(path);
    }
}

fn failed(path: &Path, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(EMFILE) => system_error(format_args!("open {}", path.display()), cause),
        _ => unusable(path, cause),
    }
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        format_args!("cannot meet through {}: {cause}", path.display()),
        "name a file that does not exist yet, in a folder that all ranks share and rank 0 can write",
    )
}
