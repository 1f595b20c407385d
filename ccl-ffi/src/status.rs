//! NCCL's result codes, and the text of the latest error.

use std::cell::Cell;
use std::ffi::c_char;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ccl::ErrorKind;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Any outcome but success, with its explanation.
#[derive(Clone, Debug)]
pub struct Failure {
    pub code: Code,
    text: Arc<str>,
}

static LATEST: Mutex<String> = Mutex::new(String::new());

/// Room for an error with its remedy and a list of ranks.
const TEXT_BYTES: usize = 2048;

thread_local! {
    /// Has no destructor, so it works in exit handlers too.
    static THREAD_TEXT: Cell<[u8; TEXT_BYTES]> = const { Cell::new([0; TEXT_BYTES]) };
}

impl Failure {
    #[cold]
    pub fn new(code: Code, text: impl Display) -> Self {
        Self { code, text: text.to_string().into() }
    }

    #[cold]
    pub fn argument(problem: impl Display, remedy: impl Display) -> Self {
        Self::new(Code::InvalidArgument, format_args!("{problem}; {remedy}"))
    }

    #[cold]
    pub fn usage(problem: impl Display, remedy: impl Display) -> Self {
        Self::new(Code::InvalidUsage, format_args!("{problem}; {remedy}"))
    }

    /// Not an error: the work goes on in the background.
    pub fn in_progress() -> Self {
        Self { code: Code::InProgress, text: Arc::default() }
    }

    /// Keeps and logs the explanation of what `call` returns.
    #[cold]
    pub fn report(&self, call: &str) -> Code {
        if self.code != Code::InProgress {
            let text = format!("{call}: {}", self.text);
            // A caller that polls would fill the log.
            if std::mem::replace(&mut *lock(&LATEST), text.clone()) != text {
                log::warn!(target: ccl::logging::RETURNED, "{text}");
            }
        }
        self.code
    }
}

impl From<ccl::Error> for Failure {
    #[cold]
    fn from(error: ccl::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::InvalidSetting | ErrorKind::Unavailable | ErrorKind::Mismatch => {
                Code::InvalidUsage
            }
            ErrorKind::System => Code::SystemError,
            ErrorKind::Device => Code::UnhandledCudaError,
            ErrorKind::PeerLost | ErrorKind::Protocol | ErrorKind::Timeout | ErrorKind::Aborted => {
                Code::RemoteError
            }
            _ => Code::InternalError,
        };
        Self::new(code, error)
    }
}

/// A copy of the latest explanation, which no other thread will overwrite.
pub fn latest_text() -> *const c_char {
    let latest = lock(&LATEST);
    let mut bytes = [0; TEXT_BYTES];
    let len = latest.len().min(TEXT_BYTES - 1);
    bytes[..len].copy_from_slice(&latest.as_bytes()[..len]);
    THREAD_TEXT.set(bytes);
    THREAD_TEXT.with(|text| text.as_ptr().cast_const().cast())
}

/// Ignores poisoning: every value behind this crate's locks is consistent at all times.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An argument that C passes as `int`, and that must not be negative.
#[inline]
pub fn non_negative(name: &str, value: std::ffi::c_int) -> Result<usize> {
    let invalid = |_| Failure::argument(format_args!("`{name}` is {value}"), "pass 0 or more");
    usize::try_from(value).map_err(invalid)
}
