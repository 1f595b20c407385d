//! Puts, signals and waits, as plain values.

use core::fmt;

use crate::types::{Error, Result};

/// A call that only one rank makes.
///
/// A window's number is the count of earlier registrations on its communicator, and equal numbers
/// on different ranks are the same window. A rank has 256 signals for each peer, which are counters.
/// The peer may be the rank itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OneSidedCall {
    /// Writes into a peer's window. It is complete once the source may be reused.
    #[doc(alias("ncclPutSignal", "MPI_Put"))]
    Put {
        /// Where the bytes come from.
        source: *const u8,
        /// How many there are.
        len: usize,
        /// The target.
        peer: usize,
        /// The window's number.
        window: u32,
        /// Where in the window they land, in bytes.
        offset: usize,
        /// The signal that follows them, if any.
        signal: Option<u8>,
    },
    /// Adds one to a peer's signal, once all earlier puts to that peer have landed.
    #[doc(alias = "ncclSignal")]
    Signal {
        /// The target.
        peer: usize,
        /// The signal's index.
        signal: u8,
    },
    /// Waits for signals from a peer, and consumes them.
    #[doc(alias = "ncclWaitSignal")]
    Wait {
        /// The origin.
        peer: usize,
        /// The signal's index.
        signal: u8,
        /// How many to consume.
        count: u64,
    },
}

impl OneSidedCall {
    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        let (Self::Put { peer, .. } | Self::Signal { peer, .. } | Self::Wait { peer, .. }) = self;
        *peer
    }

    /// Whether it is a [`Wait`](Self::Wait).
    pub fn is_wait(&self) -> bool {
        matches!(self, Self::Wait { .. })
    }

    /// Refuses a call that no communicator of `size` ranks can make.
    pub fn check(&self, size: usize) -> Result<()> {
        let error = match *self {
            _ if self.peer() >= size => Error::invalid(
                format_args!("there is no rank {}", self.peer()),
                format_args!("name a peer below {size}"),
            ),
            Self::Put { source, len: 1.., .. } if source.is_null() => {
                Error::invalid("the source is null", "pass a buffer")
            }
            Self::Put { len, .. } if len > isize::MAX as usize => {
                Error::invalid("the size in bytes overflows", "put fewer elements")
            }
            _ => return Ok(()),
        };
        Err(error.in_call(self))
    }

    /// Refuses a put that does not fit the peer's window, which has `window_len` bytes or, with
    /// `None`, has been deregistered. Other calls pass.
    pub fn check_window(&self, window_len: Option<usize>) -> Result<()> {
        let Self::Put { len, peer, window, offset, .. } = *self else { return Ok(()) };
        let error = match window_len {
            Some(room) if offset.checked_add(len).is_some_and(|end| end <= room) => return Ok(()),
            Some(room) => Error::invalid(
                format_args!("that is outside rank {peer}'s window {window}, of {room} bytes"),
                "pass an offset and a count that fit",
            ),
            None => Error::invalid(
                format_args!("rank {peer} has deregistered window {window}"),
                "keep a window until all puts to it have landed",
            ),
        };
        Err(error.in_call(self))
    }
}

impl fmt::Display for OneSidedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Put { len, peer, offset, .. } => {
                write!(f, "put({len} bytes to rank {peer}, at offset {offset})")
            }
            Self::Signal { peer, signal } => write!(f, "signal({signal} to rank {peer})"),
            Self::Wait { peer, signal, count } => {
                write!(f, "wait_signal({count} of signal {signal} from rank {peer})")
            }
        }
    }
}
