//! What the host and the kernels share. `kernels/abi.cuh` declares the same, and a test compares
//! every field and constant.
//!
//! Every `u64` that is not a size or a count is a device address.

#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};
use ccl_core::plan::gpu;
use ccl_core::{Op, Signature};

/// Declares constants, and lists them for the test.
macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// Declares structs, and lists their fields for the test.
macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }
        )*

        #[cfg(test)]
        pub(super) const STRUCTS: &[tests::Struct] = &[$(tests::describe!($name { $($field: $type),* })),*];
    };
}

constants! {
    WARP: u32 = 32;
    MAX_THREADS: u32 = 512;
    MAX_BLOCKS: usize = 64;
    /// The most teams in a block of the Simple kernel. A team is warps that synchronise together.
    SIMPLE_TEAMS: usize = gpu::SIMPLE_TEAMS;
    /// The most ranks in a fused kernel.
    FUSED_RANKS: usize = gpu::FUSED_RANKS;
    /// In a [`Routing`], these stand in for a rank.
    EVERY_RANK: u8 = 255;
    NO_RANK: u8 = 254;
    /// The ranks that a thread of an LL kernel serves at a time.
    LL_WIDTH: usize = 8;
    /// Room for the ends of eight uneven segments. More are uploaded.
    INLINE_ENDS_BYTES: usize = 64;
    /// The most collectives in a launch.
    GROUP_CALLS: usize = gpu::group::MAX_CALLS;
    GROUP_PROGRAM_BYTES: usize = GROUP_CALLS * size_of::<GroupCall>();
    /// What a warp moves with one instruction, as plain data and as LL lines.
    ROW_BYTES: usize = gpu::fused::ROW_BYTES;
    LL_ROW_BYTES: usize = gpu::fused::LL_ROW_BYTES;
    /// The most sources in one step.
    MAX_SOURCES: usize = 255;
    /// What comes before the payload in each slot of a queue.
    HEADER_BYTES: usize = gpu::HEADER_BYTES;
    CREDIT_BYTES: usize = 64;

    HANDSHAKE_BYTES: usize = 128;
    BARRIER_BYTES: usize = 4 * FUSED_RANKS;
    INLINE_PROGRAM_BYTES: usize = 1792;
    SHORT_PROGRAM_BYTES: usize = 416;
    /// Enough for a ring of eight ranks.
    LL_PROGRAM_BYTES: usize = 640;
    /// A message in chunks of this size travels as LL lines, which only the first queues have.
    LL_CHUNK_BYTES: usize = 4096;
    LL_QUEUES: usize = 16;
    /// The buffers that each queue has for longer chunks.
    BULK_DEPTH: usize = 2;
    UPLOAD_BYTES: usize = 4032;
    /// The shared memory that the interpreter needs for each operand of a step.
    BUFFER_REF_BYTES: usize = 16;
    /// And for each link of each team.
    CURSOR_BYTES: usize = 32;
    /// The most slots in a queue of the interpreter's or the proxy's.
    MAX_DEPTH: usize = 4;
    /// The most ends of queues that a rank has.
    QUEUE_ENDS: usize = 1 << 17;
    /// How far after the [`State`] there is a [`QueueState`] for each of them.
    QUEUES_OFFSET: usize = 1 << 20;
    /// How many of [`Tally`] there are, and how far after the [`State`].
    TALLIES: usize = 8192;
    TALLIES_OFFSET: usize = 1 << 17;
    /// The same for the ring of [`TraceRecord`].
    TRACE_RECORDS: usize = 16384;
    TRACE_OFFSET: usize = 1 << 18;
    /// The queues that share a doorbell of the second level.
    DOORBELL_GROUP: usize = 64;
    /// From its low end, a request to the proxy has a length, an address in units of
    /// [`HEADER_BYTES`], and one more than the message's number. The last two are cut short.
    REQUEST_LENGTH_BITS: u32 = 21;
    REQUEST_ADDRESS_BITS: u32 = 22;
    /// The most puts in a launch, and as many signals and waits.
    ONE_SIDED_CALLS: usize = 8;
    /// Where the index of a signal is in the [shape](one_sided_shape) of a wait for it.
    #[allow(dead_code, reason = "only kernels use it")]
    SIGNAL_SHIFT: u32 = Signature::SIGNAL_SHIFT;
    /// The slots of a [`RelayRing`].
    RELAY_DEPTH: usize = 8;
    RELAY_PIECE_BYTES: usize = 256 << 10;
    RELAY_SLOT_BYTES: usize = RELAY_PIECE_BYTES + 128;
}

const _: () = {
    assert!(TALLIES_OFFSET + TALLIES * size_of::<Tally>() <= TRACE_OFFSET);
    assert!(TRACE_OFFSET + TRACE_RECORDS * size_of::<TraceRecord>() <= QUEUES_OFFSET);
    let fetched = std::mem::offset_of!(State, is_traced);
    assert!(fetched % 16 == 0 && std::mem::offset_of!(State, sequence) == fetched + 8);
};

/// What a [`TraceRecord`] is of.
pub mod record_kind {
    constants! {
        #[allow(dead_code, reason = "the host matches the other kinds")]
        COLLECTIVES: u32 = 0;
        MESSAGES: u32 = 1;
        /// The launch with [`AwaitPeers`](super::AwaitPeers), which belongs to the next.
        PRELUDE: u32 = 2;
        WAIT: u32 = 3;
    }
}

/// How one end of a queue works.
pub mod link_flag {
    constants! {
        SENDER: u8 = 1;
        /// The other end is the proxy.
        PROXIED: u8 = 2;
        /// The kernel may poll a slot while the NIC writes it.
        POLLED: u8 = 4;
        /// The slots are lent for one launch, so a receive is posted only when it is needed.
        ON_DEMAND: u8 = 8;
        /// The link is not direct, so such a receive names the exact length.
        EXACT: u8 = 16;
        /// The proxy looks at the queue only after its doorbell has rung.
        RINGS: u8 = 32;
    }
}

/// Why a kernel gave up.
pub mod fault {
    constants! {
        STOPPED: u32 = 1;
        MISMATCH: u32 = 2;
        PEER_EXITED: u32 = 3;
        PEER_FAILED: u32 = 4;
        TIMED_OUT: u32 = 5;
        PEER_COPIES: u32 = 6;
    }
}

/// The shape in the signature of a one-sided call that waits.
#[allow(dead_code, reason = "only kernels use them")]
pub mod one_sided_shape {
    use super::Signature;

    constants! {
        DIRECT_WAIT: u8 = Signature::WAIT_SHAPE;
        RELAYED_WAIT: u8 = Signature::WAIT_SHAPE | 0x10;
        RELAYED_PUT: u8 = Signature::PUT_SHAPE;
    }
}

/// How a fused collective moves its spans.
pub mod pattern {
    constants! {
        /// Each span goes straight to its rank.
        EXCHANGE: u8 = 0;
        /// Likewise, and all are the same.
        REPLICATE: u8 = 1;
        /// Each rank reduces the spans that it gets.
        ONE_SHOT: u8 = 2;
        /// Likewise, and then passes the result to its receivers.
        TWO_SHOTS: u8 = 3;
    }
}

/// What peers may do with a rank's buffers.
pub mod access {
    constants! {
        PRIVATE: u8 = 0;
        /// They read its input.
        READABLE: u8 = 1;
        /// They also write its output.
        WRITABLE: u8 = 2;
    }
}

/// Where an operand is.
pub mod location {
    constants! {
        INPUT: u8 = 0;
        OUTPUT: u8 = 1;
        SCRATCH: u8 = 2;
        LINK: u8 = 3;
    }
}

/// How far an operand has been reduced.
pub mod form {
    constants! {
        RAW: u8 = 0;
        PARTIAL: u8 = 1;
        FINAL: u8 = 2;
    }
}

/// What a route does.
pub mod direction {
    constants! {
        SENDS: u16 = 0;
        RECEIVES: u16 = 1;
        TO_SELF: u16 = 2;
    }
}

/// Tables that travel as arguments if they fit, and else are uploaded first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Program<const INLINE: usize> {
    pub uploaded: u64,
    pub length: u64,
    pub bytes: [u8; INLINE],
}

// These come after the macros, which they use.
mod fused;
mod messages;
mod one_sided;
mod schedules;
mod state;

pub use fused::*;
pub use messages::*;
pub use one_sided::*;
pub use schedules::*;
pub use state::*;

/// The same arguments, for the interpreter's LL kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct InterpretedLl(pub Interpreted);

/// The shape and count in the signature of `call`.
#[inline]
pub fn shape_and_count(call: &ccl_core::Call) -> (u32, u64) {
    let [head, count]: [u64; 2] = bytemuck::cast(Signature::new(call, 0));
    ((head >> 32) as u32, count)
}

impl Arithmetic {
    /// `scalar_address` is that of the call's scalar, or 0.
    #[inline]
    pub fn new(call: &ccl_core::Call, ranks: usize, scalar_address: u64) -> Self {
        let op = if call.collective.reduces() { call.op } else { Op::Sum };
        Self {
            scalar: match op {
                Op::PreMulSum(it) if scalar_address == 0 => u64::from_ne_bytes(it.to_bytes()),
                Op::Avg => (ranks.next_power_of_two() as f64 / ranks as f64).to_bits(),
                _ => scalar_address,
            },
            ranks: ranks as u32,
            data_type: call.data_type as u8,
            op: op.code(),
            scalar_is_address: (scalar_address != 0).into(),
            unused: 0,
        }
    }
}
