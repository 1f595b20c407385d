//! The kinds of call, and what each kind implies.

use alloc::vec::Vec;
use core::fmt;
use core::str::FromStr;

use crate::types::{Error, Result};

/// Declares the kinds once, so that no list of them can miss one.
macro_rules! collectives {
    ($($variant:ident => $name:literal,)*) => {
        /// The kinds of call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        #[repr(u8)]
        #[allow(missing_docs)]
        pub enum Collective {
            $($variant,)*
        }

        /// [`Collective`] without `#[non_exhaustive]`. ccl's other crates match on this, so that
        /// they stop compiling until they handle a new kind.
        #[doc(hidden)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum ExhaustiveCollective {
            $($variant,)*
        }

        impl Collective {
            /// Every kind, in the order of their numbers.
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            /// The name of the call in the Rust API.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The same kind, for a match without a wildcard in another crate.
            #[doc(hidden)]
            #[inline(always)]
            pub const fn exhaustive(self) -> ExhaustiveCollective {
                match self {
                    $(Self::$variant => ExhaustiveCollective::$variant,)*
                }
            }
        }
    };
}

// A kind's position is its number in signatures, so new kinds go last.
collectives! {
    AllReduce => "all_reduce",
    Reduce => "reduce",
    Broadcast => "broadcast",
    AllGather => "all_gather",
    ReduceScatter => "reduce_scatter",
    Gather => "gather",
    Scatter => "scatter",
    AllToAll => "all_to_all",
    Barrier => "barrier",
    Send => "send",
    Receive => "receive",
}

// Matches on `Collective` name every variant, here and in the rest of the crate. The compiler then
// lists each place that a new collective must handle.
impl Collective {
    /// Whether the call takes an [`Op`](super::Op).
    pub const fn reduces(self) -> bool {
        use Collective::*;
        match self {
            AllReduce | Reduce | ReduceScatter => true,
            Broadcast | AllGather | Gather | Scatter | AllToAll | Barrier | Send | Receive => false,
        }
    }

    /// Whether the call takes a root.
    pub const fn is_rooted(self) -> bool {
        use Collective::*;
        match self {
            Reduce | Broadcast | Gather | Scatter => true,
            AllReduce | AllGather | ReduceScatter | AllToAll | Barrier | Send | Receive => false,
        }
    }

    /// Whether the call involves one peer and not all ranks.
    pub const fn is_point_to_point(self) -> bool {
        self.point_to_point_side().is_some()
    }

    /// Whether the buffer on `side` holds one segment for each rank, and not just one.
    pub const fn is_per_rank(self, side: Side) -> bool {
        use Collective::*;
        match self {
            ReduceScatter | Scatter => matches!(side, Side::Input),
            AllGather | Gather => matches!(side, Side::Output),
            AllToAll => true,
            AllReduce | Reduce | Broadcast | Barrier | Send | Receive => false,
        }
    }

    /// The only buffer of a send or a receive. `None` for a call that all ranks make.
    #[inline]
    pub(crate) const fn point_to_point_side(self) -> Option<Side> {
        use Collective::*;
        match self {
            Send => Some(Side::Input),
            Receive => Some(Side::Output),
            AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter
            | AllToAll | Barrier => None,
        }
    }

    /// Whether an in-place call changes the bytes of its input.
    #[inline]
    pub(crate) const fn overwrites_input_in_place(self) -> bool {
        use Collective::*;
        match self {
            AllReduce | Reduce | ReduceScatter | AllToAll => true,
            Broadcast | AllGather | Gather | Scatter | Barrier | Send | Receive => false,
        }
    }

    /// Which [`Counts`](super::Counts) the call accepts.
    #[inline]
    pub(crate) const fn accepted_counts(self) -> AcceptedCounts {
        use Collective::*;
        match self {
            Barrier => AcceptedCounts::Zero,
            AllReduce | Reduce | Broadcast | Gather | Scatter | Send | Receive => {
                AcceptedCounts::Even
            }
            AllGather | ReduceScatter => AcceptedCounts::EvenOrPerRank,
            AllToAll => AcceptedCounts::EvenOrPerPair,
        }
    }
}

/// The variants of [`Counts`](super::Counts) that a collective accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AcceptedCounts {
    /// Only `Even(0)`: the call carries no data.
    Zero,
    Even,
    EvenOrPerRank,
    EvenOrPerPair,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Parses a name, ignoring letter case, `_` and `-`, as in `AllReduce` or `all-reduce`.
impl FromStr for Collective {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain = |text: &str| text.trim().replace(['_', '-'], "").to_ascii_lowercase();
        Self::ALL.iter().copied().find(|it| plain(it.name()) == plain(text)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|it| it.name()).collect();
            Error::invalid(
                format_args!("there is no collective {text:?}"),
                format_args!("name one of {}", names.join(", ")),
            )
        })
    }
}

/// One of a call's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// The buffer that is read.
    Input,
    /// The buffer that is written.
    Output,
}
