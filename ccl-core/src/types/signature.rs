//! The header of every message: which call it belongs to.

use core::fmt;
use core::hash::Hasher;

use bytemuck::{Pod, Zeroable};
use siphasher::sip::SipHasher13;

use crate::types::{AcceptedCounts, Call, Collective, Counts, DataType, OneSidedCall, Op, Side};

/// The header of a message, which identifies its call. Transports carry it as 16 opaque bytes.
///
/// It encodes the call's arguments, so that a mismatch can report what the peer asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
#[doc(alias("header", "message header"))]
pub struct Signature {
    sequence: u32,
    /// From the low end: collective (4 bits), type (4), operator (3), uneven (1), root (20).
    shape: u32,
    /// Elements per segment, or a hash of all counts where they differ by rank.
    count: u64,
}

const _: () = assert!(Collective::ALL.len() < 1 << 4, "`shape` has 4 bits, and the last is taken");

const UNEVEN: u32 = 1 << 11;
/// With a custom operator, the count has a hash of its name from this bit on.
const CUSTOM_SHIFT: u32 = 44;

impl Signature {
    /// The low byte of the shape of a one-sided call, which is only recorded and never sent. Its
    /// bit 4 is free.
    #[doc(hidden)]
    pub const WAIT_SHAPE: u8 = 0x0f;
    #[doc(hidden)]
    pub const PUT_SHAPE: u8 = 0x2f;
    /// Where a wait has the signal's index.
    #[doc(hidden)]
    pub const SIGNAL_SHIFT: u32 = 8;

    /// The signature of `call`, the `sequence`th collective or the `sequence`th message of its
    /// pair. An uneven all-to-all also needs [`Signature::for_segment`].
    #[inline]
    pub fn new(call: &Call, sequence: u32) -> Self {
        let (collective, root) = match call.collective.is_point_to_point() {
            true => (Collective::Send, 0),
            false => (call.collective, call.root as u32),
        };
        let (uneven, count) = match &call.counts {
            Counts::Even(count) => (0, *count as u64),
            Counts::PerRank(ends) => {
                let mut hasher = SipHasher13::new();
                ends.iter().for_each(|end| hasher.write_usize(*end));
                (UNEVEN, hasher.finish())
            }
            Counts::PerPair { .. } => (UNEVEN, 0),
        };
        let count = if let Op::Custom(op) = call.op {
            let mut hasher = SipHasher13::new();
            hasher.write(op.name().as_bytes());
            hasher.write_usize(op.element_bytes());
            count ^ hasher.finish() << CUSTOM_SHIFT
        } else {
            count
        };
        let shape = collective as u32
            | (call.data_type as u32) << 4
            | u32::from(call.op.code()) << 8
            | uneven
            | root << 12;
        Self { sequence, shape, count }
    }

    pub(crate) fn of_one_sided(call: &OneSidedCall) -> Self {
        let (shape, count) = match *call {
            OneSidedCall::Put { len, .. } => (Self::PUT_SHAPE.into(), len as u64),
            OneSidedCall::Signal { .. } => (Self::PUT_SHAPE.into(), 0),
            OneSidedCall::Wait { signal, count, .. } => {
                (u32::from(signal) << Self::SIGNAL_SHIFT | u32::from(Self::WAIT_SHAPE), count)
            }
        };
        Self { sequence: 0, shape, count }
    }

    pub(crate) fn is_one_sided(&self) -> bool {
        self.shape % 16 == Self::WAIT_SHAPE.into()
    }

    /// The signature on a message that carries `segment` of the buffer on `side`. Only an uneven
    /// all-to-all has one for each pair, since no rank knows all its counts.
    #[inline]
    #[must_use]
    pub fn for_segment(self, call: &Call, side: Side, segment: usize) -> Self {
        match call.counts {
            Counts::PerPair { .. } => {
                Self { count: call.counts.segment(side, segment).len() as u64, ..self }
            }
            _ => self,
        }
    }

    /// The signature of the same call with another sequence number.
    #[inline]
    pub(crate) fn renumbered(self, sequence: u32) -> Self {
        Self { sequence, ..self }
    }

    /// Undoes [`Signature::for_segment`].
    pub(crate) fn for_whole_call(self) -> Self {
        let counts = self.collective().map(Collective::accepted_counts);
        let is_per_pair = self.shape & UNEVEN != 0 && counts == Some(AcceptedCounts::EvenOrPerPair);
        if is_per_pair { Self { count: 0, ..self } } else { self }
    }

    pub(crate) fn is_message(&self) -> bool {
        self.collective() == Some(Collective::Send)
    }

    /// Whether a rank can finish the call before all have made it.
    pub(crate) fn is_rooted(&self) -> bool {
        self.collective().is_some_and(Collective::is_rooted)
    }

    /// Whether the calls are the same but for their roots, which differ.
    pub(crate) fn differs_in_root(&self, other: &Self) -> bool {
        let rest = |it: &Self| (it.sequence, it.shape % (1 << 12), it.count);
        self != other && rest(self) == rest(other)
    }

    fn collective(&self) -> Option<Collective> {
        Collective::ALL.get(self.shape as usize % 16).copied()
    }

    /// The sequence number, shape and count, for the records of calls that send no messages.
    pub(crate) fn parts(self) -> (u32, u32, u64) {
        (self.sequence, self.shape, self.count)
    }

    pub(crate) fn from_parts((sequence, shape, count): (u32, u32, u64)) -> Self {
        Self { sequence, shape, count }
    }

    /// The call's sequence number.
    pub fn sequence(&self) -> u32 {
        self.sequence
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Collective::*;
        let Self { sequence, shape, count } = *self;
        let field = |shift: u32, bits: u32| (shape >> shift & ((1 << bits) - 1)) as usize;
        match (shape as u8 & !0x10, count) {
            (Self::WAIT_SHAPE, _) => {
                return write!(
                    f,
                    "wait_signal({count} of signal {})",
                    field(Self::SIGNAL_SHIFT, 8)
                );
            }
            (Self::PUT_SHAPE, 0) => return f.write_str("signal"),
            (Self::PUT_SHAPE, _) => return write!(f, "put({count} bytes)"),
            _ => {}
        }
        let known = (
            Collective::ALL.get(field(0, 4)),
            DataType::ALL.get(field(4, 4)),
            Op::NAMES.get(field(8, 3)),
        );
        let (Some(&collective), Some(data_type), Some(op)) = known else {
            return write!(f, "an unknown call #{sequence}");
        };
        match collective {
            Barrier => return write!(f, "barrier #{sequence}"),
            Send => write!(f, "message #{sequence} (")?,
            AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter
            | AllToAll | Receive => write!(f, "{collective} #{sequence} (")?,
        }
        if shape & UNEVEN != 0 && collective.accepted_counts() != AcceptedCounts::EvenOrPerPair {
            write!(f, "{data_type}, uneven counts with hash {count:016x}")?;
        } else if *op == "custom" {
            let (count, name) = (count % (1 << CUSTOM_SHIFT), count >> CUSTOM_SHIFT);
            write!(f, "{count} x {data_type}, name with hash {name:05x}")?;
        } else {
            write!(f, "{count} x {data_type}")?;
        }
        if collective.reduces() {
            write!(f, ", {op}")?;
        }
        if collective.is_rooted() {
            write!(f, ", root {}", field(12, 20))?;
        }
        f.write_str(")")
    }
}
