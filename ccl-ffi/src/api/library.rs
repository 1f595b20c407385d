//! Calls about the library itself.

use std::ffi::{CStr, c_char, c_int};

use crate::boundary::{enter, export, export_twice};
use crate::handles::Handle;
use crate::pointers::Out;
use crate::{logger, status};

/// The last release of NCCL before its device API.
const NCCL_VERSION: c_int = 22707;

const RESULT_TEXTS: [&CStr; 9] = [
    c"no error",
    c"unhandled cuda error (ncclGetLastError has the cause)",
    c"unhandled system error (ncclGetLastError has the cause)",
    c"internal error (please report this to ccl's developers)",
    c"invalid argument (ncclGetLastError has the cause)",
    c"invalid usage (ncclGetLastError has the cause)",
    c"another rank failed, left or was late (ncclGetLastError names it)",
    c"operation in progress",
    c"timeout",
];

export! {
    twice

    fn ncclGetVersion(version: Out<c_int>) {
        version.slot("version")?.set(NCCL_VERSION);
        Ok(())
    }
}

export_twice! {
    fn ncclGetErrorString(result: u32) -> *const c_char {
        RESULT_TEXTS.get(result as usize).unwrap_or(&c"unknown result code").as_ptr()
    }

    fn ncclGetLastError(_comm: Handle) -> *const c_char {
        status::latest_text()
    }

    fn ncclResetDebugInit() -> () {
        enter("ncclResetDebugInit", || {
            logger::configure();
            Ok(())
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn cclGetVersion() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
