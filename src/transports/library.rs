//! Loads transport plugins.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::NonNull;

use ccl_core::plugin::{ENTRY_SYMBOL, Entry, Plugin};
use ccl_core::{Error, ErrorKind, Result};

use crate::sys::Library;

/// The plugin of `ccl_transport.h` in `file`. `remedy` is for a file that cannot be loaded.
pub(super) fn plugin(file: &Path, remedy: &str) -> Result<Plugin> {
    let origin = file.display();
    let library = Library::open(file).map_err(|cause| {
        let problem = format_args!("plugin {origin} cannot be loaded: {cause}");
        Error::new(ErrorKind::Unavailable, problem, remedy)
    })?;
    let entry = library.symbol(ENTRY_SYMBOL).ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            format_args!("plugin {origin} lacks the symbol {}", ENTRY_SYMBOL.to_string_lossy()),
            "build it against ccl_transport.h, or name it in NCCL_NET_PLUGIN if it is for NCCL",
        )
    })?;
    // SAFETY: a library that exports this symbol promises to keep to the header.
    unsafe { Plugin::new(std::mem::transmute::<NonNull<c_void>, Entry>(entry), origin) }
}
