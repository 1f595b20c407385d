//! What the journal holds of one call.

use core::fmt;

use crate::types::{Call, Side, Signature};

/// Calls that share one counter of sequence numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Series {
    Collectives,
    Sends {
        peer: usize,
    },
    Receives {
        peer: usize,
    },
    /// A GPU's puts, signals and waits. They match no call of the peer's, so they have no numbers.
    OneSided {
        peer: usize,
    },
    /// The splits, shrinks and grows of one set of ranks. `set` is a hash of that.
    Children {
        set: u32,
    },
}

impl Series {
    #[inline]
    pub(super) fn of(call: &Call) -> Self {
        match call.collective.point_to_point_side() {
            Some(Side::Input) => Self::Sends { peer: call.root },
            Some(Side::Output) => Self::Receives { peer: call.root },
            None => Self::Collectives,
        }
    }

    pub(crate) fn peer(self) -> Option<usize> {
        match self {
            Self::Collectives | Self::Children { .. } => None,
            Self::Sends { peer } | Self::Receives { peer } | Self::OneSided { peer } => Some(peer),
        }
    }

    /// The series of the matching calls on other ranks, for this series on `rank`.
    pub(crate) fn counterpart(self, rank: usize) -> Self {
        match self {
            Self::Collectives | Self::Children { .. } => self,
            Self::Sends { .. } => Self::Receives { peer: rank },
            Self::Receives { .. } => Self::Sends { peer: rank },
            Self::OneSided { .. } => Self::OneSided { peer: rank },
        }
    }

    /// Its place among the counters of calls that move data. Children have none.
    #[inline]
    pub(super) fn index(self) -> usize {
        match self {
            Self::Collectives => 0,
            Self::Sends { peer } => 3 * peer + 1,
            Self::Receives { peer } => 3 * peer + 2,
            Self::OneSided { peer } => 3 * peer + 3,
            Self::Children { .. } => usize::MAX,
        }
    }

    pub(super) fn at(index: usize) -> Self {
        match index {
            0 => Self::Collectives,
            _ if index % 3 == 1 => Self::Sends { peer: index / 3 },
            _ if index % 3 == 2 => Self::Receives { peer: index / 3 },
            _ => Self::OneSided { peer: index / 3 - 1 },
        }
    }
}

/// Whether a series whose latest call is `latest` has reached `sequence`. The numbers wrap.
pub(crate) fn has_reached(latest: u32, sequence: u32) -> bool {
    latest.wrapping_sub(sequence).cast_signed() >= 0
}

/// The calls that make a communicator, or remake its memory. A record has one in place of a signature's shape.
#[derive(Clone, Copy)]
pub(super) enum ChildKind {
    Split,
    Grow,
    Shrink,
    Suspend,
    Resume,
    Admit,
}

/// One call that a rank has made. It prints as `all_reduce #7 (1024 x float, sum)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallRecord {
    /// Counts the rank's calls, from 1. A child or a replay has the number of the call before it.
    pub(crate) number: u64,
    pub(crate) signature: Signature,
    pub(crate) series: Series,
    pub(crate) is_finished: bool,
    /// The thread that is blocked in the call or the stream that holds it, or 0.
    pub(crate) caller: u64,
    /// For a stream's call, its number among all launches of the process. Otherwise 0.
    pub(crate) launch: u64,
}

impl CallRecord {
    /// Stands for the launch of a replay, which the host does not see.
    pub(super) const REPLAY: u64 = u64::MAX;

    /// Whether the call has succeeded on its rank.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Whether a graph has replayed it. Its sequence number then counts replays and launches alike,
    /// while that of a launch leaves the replays out.
    pub(crate) fn is_replay(&self) -> bool {
        self.launch == Self::REPLAY
    }

    pub(crate) fn is_child(&self) -> bool {
        matches!(self.series, Series::Children { .. })
    }

    pub(crate) fn is_suspension(&self) -> bool {
        self.is_child() && self.signature.parts().1 == ChildKind::Suspend as u32
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (self.series, self.signature) == (other.series, other.signature)
    }

    /// Whether this is another rank's part in `call`, a replay of `rank`.
    pub(crate) fn matches_replay(&self, rank: usize, call: &Self) -> bool {
        let sequence = call.signature.sequence();
        self.series == call.series.counterpart(rank)
            && match self.series {
                Series::Collectives if self.is_replay() => self.signature.sequence() == sequence,
                Series::Collectives => self.signature.renumbered(sequence) == call.signature,
                _ => true,
            }
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_replay() {
            f.write_str("a graph's ")?;
        }
        match self.series {
            Series::Collectives => self.signature.fmt(f),
            Series::Sends { peer } => write!(f, "send of {} to rank {peer}", self.signature),
            Series::Receives { peer } => {
                write!(f, "receive of {} from rank {peer}", self.signature)
            }
            Series::OneSided { peer } => write!(f, "{} with rank {peer}", self.signature),
            Series::Children { .. } => match self.signature.parts() {
                (number, kind, _) if kind == ChildKind::Split as u32 => {
                    write!(f, "split #{number}")
                }
                (number, kind, size) if kind == ChildKind::Grow as u32 => {
                    write!(f, "grow #{number} (to {size} ranks)")
                }
                (number, kind, _) if kind == ChildKind::Admit as u32 => {
                    write!(f, "admit #{number}")
                }
                (_, kind, _) if kind == ChildKind::Suspend as u32 => f.write_str("suspend"),
                (_, kind, _) if kind == ChildKind::Resume as u32 => f.write_str("resume"),
                (number, _, 0) => write!(f, "shrink #{number}"),
                (number, _, count) => write!(f, "shrink #{number} ({count} excluded)"),
            },
        }
    }
}
