//! Loads shared libraries.

use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use nix::libc::RTLD_NODELETE;

/// Loads `file` until the process exits, so its symbols stay valid after the handle is dropped. A
/// name without a slash is looked up in the loader's search path. The error does not repeat `file`.
///
/// # Safety
///
/// This runs the library's initialisers, so `file` must be the user's choice, or part of ccl's or
/// the GPU driver's installation.
pub(crate) unsafe fn load_library(file: &Path) -> Result<Library, String> {
    // SAFETY: passed on from the caller.
    let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE) };
    library.map_err(|error| {
        error.to_string().trim_start_matches(&format!("{}: ", file.display())).to_owned()
    })
}
