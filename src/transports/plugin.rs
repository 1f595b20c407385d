//! Loads transport plugins.

use std::path::Path;

use ccl_core::plugin::{ENTRY_SYMBOL, Entry, Plugin};
use ccl_core::{Error, ErrorKind, Result};

use crate::sys::load_library;

/// Loads the `ccl_transport.h` plugin in `file`. `remedy` is reported if the file does not load.
pub(super) fn load(file: &Path, remedy: &str) -> Result<Plugin> {
    let origin = file.display();
    // SAFETY: the settings name the file, or it is part of this installation.
    let library = unsafe { load_library(file) }.map_err(|cause| {
        let problem = format_args!("plugin {origin} cannot be loaded: {cause}");
        Error::new(ErrorKind::Unavailable, problem, remedy)
    })?;
    // SAFETY: `Entry` is the type that the header gives this symbol.
    let entry = unsafe { library.get::<Entry>(ENTRY_SYMBOL.to_bytes()) }.map_err(|_| {
        Error::new(
            ErrorKind::Unavailable,
            format_args!("plugin {origin} lacks the symbol {}", ENTRY_SYMBOL.to_string_lossy()),
            "build it against ccl_transport.h, or name it in NCCL_NET_PLUGIN if it is for NCCL",
        )
    })?;
    // SAFETY: a library that exports this symbol implements the header, and stays loaded.
    unsafe { Plugin::new(*entry, origin) }
}
