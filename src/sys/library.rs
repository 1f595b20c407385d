//! Shared libraries, which stay loaded for good.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;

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
