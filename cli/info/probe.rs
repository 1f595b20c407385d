//! Loads a library to ask for its version. That runs its code, so a child process does it.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use libloading::os::unix::{Library, RTLD_LAZY};
use nix::libc;
use serde_json::{Value, json};

/// NCCL is hundreds of megabytes, perhaps on a slow network file system.
const TIMEOUT_SECONDS: u32 = 30;

/// The version that a library reports.
pub struct Loaded {
    pub file: PathBuf,
    /// As in `2.32.3`.
    pub version: String,
    /// Our own version, if the library is ccl.
    pub ccl_version: Option<String>,
}

/// Has `program`, which is this one, load `name`. The error says why it did not load.
pub fn load(program: &Path, name: &Path) -> Result<Loaded, String> {
    let mut child = Command::new(program);
    child.args(["info", "--probe"]).arg(name).stdin(Stdio::null());
    let output = child.output().map_err(|error| error.to_string())?;
    let printed = String::from_utf8_lossy(&output.stdout);
    // The library may print too.
    let answer = printed.lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok());
    let answer = answer.ok_or_else(|| format!("loading it ended with {}", output.status))?;
    let text = |key: &str| answer[key].as_str().map(String::from);
    let Some((file, code)) = text("file").map(PathBuf::from).zip(answer["code"].as_u64()) else {
        return Err(text("error").unwrap_or_default());
    };
    let major = if code < 10_000 { 1000 } else { 10_000 };
    Ok(Loaded {
        file: file.canonicalize().unwrap_or(file),
        version: format!("{}.{}.{}", code / major, code % major / 100, code % 100),
        ccl_version: text("ccl"),
    })
}

/// The child's side of [`load`].
pub fn answer(name: &OsStr) -> Value {
    nix::unistd::alarm::set(TIMEOUT_SECONDS);
    // SAFETY: a library under NCCL's name has NCCL's functions, and the strings are C strings.
    // Whatever else it does ends this process alone.
    unsafe {
        let text = |text: *const c_char| CStr::from_ptr(text).to_string_lossy();
        let library = match Library::open(Some(name), RTLD_LAZY | libc::RTLD_NODELETE) {
            Ok(library) => library,
            Err(error) => return json!({ "error": error.to_string() }),
        };
        let Ok(get_version) = library.get::<extern "C" fn(&mut c_int) -> c_int>(b"ncclGetVersion")
        else {
            return json!({ "error": "it has no ncclGetVersion" });
        };
        let mut origin: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(*get_version as *const c_void, &mut origin) == 0 {
            return json!({ "error": "its ncclGetVersion is in no file" });
        }
        let mut code = 0;
        get_version(&mut code);
        let ours = library.get::<extern "C" fn() -> *const c_char>(b"cclGetVersion").ok();
        json!({ "file": text(origin.dli_fname), "code": code, "ccl": ours.map(|ours| text(ours())) })
    }
}
