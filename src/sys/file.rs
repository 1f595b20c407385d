//! Opens the files that settings name, without ever blocking on a pipe.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::{EISDIR, O_NOCTTY, O_NONBLOCK};
use nix::sys::stat::makedev;

/// The bytes of a regular file of at most `limit` bytes. Anything else is refused at once, since
/// opening or reading a pipe or a device can block for ever. `/dev/null` counts as an empty file.
pub(crate) fn read_small_file(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    check_kind(&fs::metadata(path)?)?;
    // The flags and the second check are for a file that has been replaced meanwhile.
    let file = OpenOptions::new().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path)?;
    check_kind(&file.metadata()?)?;
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 <= limit {
        return Ok(bytes);
    }
    let (count, unit) = if limit >> 20 > 0 { (limit >> 20, "MiB") } else { (limit >> 10, "KiB") };
    Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it is longer than {count} {unit}")))
}

fn check_kind(metadata: &Metadata) -> io::Result<()> {
    let kind = metadata.file_type();
    if kind.is_file() || kind.is_char_device() && metadata.rdev() == makedev(1, 3) {
        return Ok(());
    }
    if kind.is_dir() {
        return Err(io::Error::from_raw_os_error(EISDIR));
    }
    let name = if kind.is_fifo() { "pipe" } else { "device or socket" };
    Err(io::Error::other(format!("it is a {name}, and not a regular file")))
}

/// Opens a file to append to. A pipe that nobody reads is refused, as opening it would block.
pub(crate) fn open_log_file(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().append(true).create(true).custom_flags(O_NONBLOCK).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(file)
}
