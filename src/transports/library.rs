//! Shared libraries, which stay loaded for good.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;

use ccl_core::plugin::{ENTRY_SYMBOL, Entry, Plugin};
use ccl_core::{Error, ErrorKind, Result};
use nix::libc;

pub(crate) struct Library(NonNull<c_void>);

impl Library {
    /// Runs the library's code, so `file` must be the user's choice or part of our installation.
    /// A name without a slash is looked for where the system's loader looks.
    pub fn open(file: &Path) -> Result<Self, String> {
        let name = CString::new(file.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the name is a C string, and so is the thread's own message after a failure.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            NonNull::new(handle).map(Self).ok_or_else(|| {
                let cause = CStr::from_ptr(libc::dlerror()).to_string_lossy();
                cause.trim_start_matches(&format!("{}: ", file.display())).to_owned()
            })
        }
    }

    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the library is open, and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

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
