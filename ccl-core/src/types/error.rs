//! The one error type of every ccl crate.

use alloc::boxed::Box;
use alloc::string::{String, ToString};
use core::fmt::{self, Display};

use super::excerpt::shortened;

/// The result of a ccl call.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// The class of an [`Error`], for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ncclResult_t")]
pub enum ErrorKind {
    /// A call was rejected. Nothing was written, and the communicator is still usable.
    InvalidArgument,
    /// A setting has a bad value, or conflicts with another rank's.
    InvalidSetting,
    /// A driver, device, transport or plugin that is needed is not there.
    Unavailable,
    /// The operating system refused a request.
    System,
    /// The GPU driver reported a failure.
    Device,
    /// Ranks disagree about a call or about the job.
    Mismatch,
    /// A peer died, left or cannot be reached.
    PeerLost,
    /// A peer sent something that ccl never sends.
    Protocol,
    /// A wait timed out.
    Timeout,
    /// The communicator was aborted.
    Aborted,
}

/// A failure, with the rank and call where it happened and the likely remedy.
///
/// `{:?}` prints the same sentence as `{}`, so a `main` that returns [`Result`] ends with a
/// readable message. `{:#?}` prints the fields.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    problem: String,
    remedy: String,
    rank: Option<usize>,
    peer: Option<usize>,
    call: Option<String>,
}

impl Error {
    /// Both texts are lower-case clauses with no full stop; `remedy` is an imperative.
    #[cold]
    pub fn new(kind: ErrorKind, problem: impl Display, remedy: impl Display) -> Self {
        // A text may quote a value of any length, and goes to every rank.
        const MAX_TEXT_BYTES: usize = 2048;
        let [problem, remedy] = [problem.to_string(), remedy.to_string()]
            .map(|text| shortened(&text, MAX_TEXT_BYTES).into_owned());
        Self(Box::new(Details { kind, problem, remedy, rank: None, peer: None, call: None }))
    }

    /// Shorthand for [`ErrorKind::InvalidArgument`].
    #[cold]
    pub fn invalid(problem: impl Display, remedy: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, problem, remedy)
    }

    /// A protocol error: `peer` sent bytes that do not parse as `expected`.
    #[cold]
    pub fn garbled(peer: usize, expected: impl Display) -> Self {
        let problem = format_args!("rank {peer} sent something that is not {expected}");
        Self::new(ErrorKind::Protocol, problem, "run the same version of ccl on all ranks")
            .with_peer(peer)
    }

    /// Names the rank that reports the error.
    #[must_use]
    pub fn on_rank(mut self, rank: usize) -> Self {
        self.0.rank = Some(rank);
        self
    }

    /// Names the call that failed.
    #[must_use]
    pub fn in_call(mut self, call: impl Display) -> Self {
        self.0.call = Some(call.to_string());
        self
    }

    /// Records the peer at fault, which the problem's text should name too.
    #[must_use]
    pub fn with_peer(mut self, peer: usize) -> Self {
        self.0.peer = Some(peer);
        self
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What happened.
    pub fn problem(&self) -> &str {
        &self.0.problem
    }

    /// What to change.
    pub fn remedy(&self) -> &str {
        &self.0.remedy
    }

    /// The rank that reports the error, if that is known.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The peer at fault, if one is known.
    pub fn peer(&self) -> Option<usize> {
        self.0.peer
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { problem, remedy, rank, call, .. } = &*self.0;
        if let Some(rank) = rank {
            write!(f, "rank {rank}: ")?;
        }
        if let Some(call) = call {
            write!(f, "{call}: ")?;
        }
        write!(f, "{problem}; {remedy}")
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !f.alternate() {
            return Display::fmt(self, f);
        }
        let Details { kind, problem, remedy, rank, peer, call } = &*self.0;
        f.debug_struct("Error")
            .field("kind", kind)
            .field("problem", problem)
            .field("remedy", remedy)
            .field("rank", rank)
            .field("peer", peer)
            .field("call", call)
            .finish()
    }
}

impl core::error::Error for Error {}

#[cfg(test)]
mod tests {
    use alloc::format;

    use super::*;

    fn mismatch() -> Error {
        Error::new(ErrorKind::Mismatch, "rank 0 passed another count", "pass the same count")
            .on_rank(1)
            .in_call("all_reduce")
            .with_peer(0)
    }

    /// A `main` that returns an error prints it with `{:?}`.
    #[test]
    fn debug_prints_the_same_sentence_as_display() {
        let sentence = "rank 1: all_reduce: rank 0 passed another count; pass the same count";
        assert_eq!(format!("{}", mismatch()), sentence);
        assert_eq!(format!("{:?}", mismatch()), sentence);
    }

    #[test]
    fn alternate_debug_prints_the_fields() {
        let text = format!("{:#?}", mismatch());
        assert!(text.contains("kind: Mismatch") && text.contains("peer: Some("), "{text}");
    }
}
