//! Calls about the library itself.

use std::ffi::{CStr, c_char, c_int};

use crate::boundary::{enter, export, export_twice};
use crate::config::{NCCL_VERSION, bad_field, check_magic};
use crate::handles::Handle;
use crate::pointers::{Out, SelfSized, Versioned};
use crate::status::Failure;
use crate::{logger, status};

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

/// `ncclEncryptionConfig_t`, up to its mode.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct EncryptionConfig {
    size: usize,
    magic: u32,
    version: u32,
    mode: c_int,
}

// SAFETY: the size comes first, and the fields are integers.
unsafe impl SelfSized for EncryptionConfig {}

export! {
    twice

    fn ncclGetVersion(version: Out<c_int>) {
        version.slot("version")?.set(NCCL_VERSION);
        Ok(())
    }

    fn ncclSetEncryption(config: Versioned<EncryptionConfig>) {
        let Some(config) = config.read_over(EncryptionConfig::default()) else { return Ok(()) };
        check_magic(config.magic, "NCCL_ENCRYPTION_CONFIG_INITIALIZER")?;
        match config.mode {
            0 => Ok(()),
            1 => Err(Failure::usage(
                "ccl cannot encrypt its connections, so they would carry plain text",
                "encrypt the network itself, as with WireGuard or IPsec, or use NVIDIA's NCCL",
            )),
            other => Err(bad_field("mode", other, "an ncclEncryptionMode_t")),
        }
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
