//! How results and errors cross the C table.

use alloc::format;
use alloc::string::String;

use crate::types::{Error, ErrorKind, Result};

pub(super) type Status = i32;
const DONE: Status = 0;
const PENDING: Status = 1;

/// The failures of `ccl_transport_status`, from -1 downwards.
const FAILURES: [ErrorKind; 10] = [
    ErrorKind::Unavailable,
    ErrorKind::InvalidSetting,
    ErrorKind::System,
    ErrorKind::PeerLost,
    ErrorKind::Protocol,
    ErrorKind::InvalidArgument,
    ErrorKind::Mismatch,
    ErrorKind::Device,
    ErrorKind::Timeout,
    ErrorKind::Aborted,
];

/// `ccl_transport_error`.
#[repr(C)]
pub(super) struct RawError {
    peer: i32,
    problem: [u8; 1532],
    remedy: [u8; 512],
}

impl RawError {
    pub const EMPTY: Self = Self { peer: -1, problem: [0; _], remedy: [0; _] };

    /// The status for a result that says whether the work is done.
    pub fn encode(&mut self, result: Result<bool>) -> Status {
        let error = match result {
            Ok(true) => return DONE,
            Ok(false) => return PENDING,
            Err(error) => error,
        };
        self.peer = error.peer().map_or(-1, |peer| peer as i32);
        store(&mut self.problem, error.problem());
        store(&mut self.remedy, error.remedy());
        let index = FAILURES.iter().position(|kind| *kind == error.kind());
        -1 - index.unwrap_or(2) as Status
    }

    /// Whether the work is done. An error names `origin`, and leaves `self` empty again.
    #[inline]
    pub fn decode(&mut self, status: Status, origin: &str) -> Result<bool> {
        match status {
            DONE => Ok(true),
            PENDING => Ok(false),
            _ => Err(self.take(status, origin)),
        }
    }

    #[cold]
    fn take(&mut self, status: Status, origin: &str) -> Error {
        let Self { peer, problem, remedy } = core::mem::replace(self, Self::EMPTY);
        let kind = usize::try_from(!status).ok().and_then(|index| FAILURES.get(index));
        let problem = load(&problem).unwrap_or_else(|| format!("it failed with status {status}"));
        let error = Error::new(
            kind.copied().unwrap_or(ErrorKind::System),
            format_args!("plugin {origin}: {problem}"),
            load(&remedy).as_deref().unwrap_or("see the plugin's documentation"),
        );
        match usize::try_from(peer) {
            Ok(peer) => error.with_peer(peer),
            Err(_) => error,
        }
    }
}

fn store(field: &mut [u8], text: &str) {
    let len = text.len().min(field.len() - 1);
    field[..len].copy_from_slice(&text.as_bytes()[..len]);
    field[len] = 0;
}

fn load(field: &[u8]) -> Option<String> {
    let text = field.split(|byte| *byte == 0).next().filter(|text| !text.is_empty())?;
    Some(String::from_utf8_lossy(text).into_owned())
}
