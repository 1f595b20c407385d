//! Passes a plugin's lines to the application's log.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::Once;

use log::Level;

use crate::abi::Logger;

unsafe extern "C" {
    fn ccl_net_nccl_set_sink(sink: unsafe extern "C" fn(c_int, *const c_char));
    fn ccl_net_nccl_log(
        _: c_int,
        _: std::ffi::c_ulong,
        _: *const c_char,
        _: c_int,
        _: *const c_char,
        ...
    );
}

/// The first warning is usually the cause, and the last its consequence.
const MAX_WARNINGS: usize = 3;

thread_local! {
    /// A plugin returns a bare code, and explains it only in its log.
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub fn logger() -> Logger {
    static SINK: Once = Once::new();
    // SAFETY: no plugin has the logger yet.
    SINK.call_once(|| unsafe { ccl_net_nccl_set_sink(sink) });
    ccl_net_nccl_log
}

/// What plugins have warned of on this thread since the last call.
pub fn take_warnings() -> Vec<String> {
    WARNINGS.try_with(RefCell::take).unwrap_or_default()
}

unsafe extern "C" fn sink(level: c_int, line: *const c_char) {
    // SAFETY: `logger.c` passes a C string.
    let line = unsafe { CStr::from_ptr(line) }.to_string_lossy();
    let level = match level {
        2 | 4 => Level::Warn,
        1 | 3 => Level::Info,
        _ => Level::Trace,
    };
    log::log!(level, "{}", line.trim());
    if level == Level::Warn {
        let _ = WARNINGS.try_with(|warnings| {
            let mut warnings = warnings.borrow_mut();
            warnings.truncate(MAX_WARNINGS - 1);
            warnings.push(line.trim().into());
        });
    }
}
