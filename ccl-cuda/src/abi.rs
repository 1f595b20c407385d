//! What the host and the kernels share. `kernels/abi.cuh` mirrors this file.
//!
//! Every `u64` that is not a size or a count is a device address.

use bytemuck::{Pod, Zeroable};
use ccl_core::Signature;

pub const WARP: u32 = 32;
pub const MAX_THREADS: u32 = 512;
/// The interpreter and the flagged kernel have one more warp, which only greets.
pub const INTERPRETER_THREADS: u32 = MAX_THREADS - WARP;
pub const FLAGGED_THREADS: u32 = 512;
pub const MAX_BLOCKS: usize = 64;
/// The most teams in a block of the staged kernel.
pub const STAGE_TEAMS: usize = 2;
/// The most ranks in a fused kernel.
pub const MESH_RANKS: usize = 8;
/// The most sources in one step.
pub const MAX_SOURCES: usize = 255;
/// What comes before the payload in each slot of a queue.
pub const HEADER_BYTES: usize = 128;
pub const CREDIT_BYTES: usize = 64;
/// In place of a length, says that no more messages will come.
pub const BROKEN_LINK: u32 = u32::MAX;
/// Outgoing payloads this long go to the ring's twin, if it has one.
pub const ON_CARD_BYTES: usize = 32 << 10;
/// In place of an access, says that an incoming payload is in the ring's twin.
pub const ON_CARD: u32 = 3;
pub const GREETING_BYTES: usize = 128;
pub const TURN_BYTES: usize = 32;
pub const INLINE_PROGRAM_BYTES: usize = 1792;
pub const SHORT_PROGRAM_BYTES: usize = 416;
/// A message in chunks of this size travels as stamped lines, which only the first queues have.
pub const FLAGGED_CHUNK_BYTES: usize = 4096;
pub const FLAGGED_QUEUES: usize = 16;
/// The buffers that each queue has for longer chunks.
pub const BULK_DEPTH: usize = 2;
pub const UPLOAD_BYTES: usize = 4032;
/// The shared memory that the interpreter needs for each operand of a step.
pub const PLACE_BYTES: usize = 16;

macro_rules! shared {
    ($($(#[$doc:meta])* $name:ident $(= $bytes:literal)? {
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }
        $(const _: () = assert!(size_of::<$name>() == $bytes);)?
    )*};
}

/// Why a kernel gave up.
pub mod fault {
    pub const STOPPED: u32 = 1;
    pub const MISMATCH: u32 = 2;
    pub const DEPARTED: u32 = 3;
    pub const ABANDONED: u32 = 4;
    pub const TIMED_OUT: u32 = 5;
}

/// How a fused collective moves its spans.
pub mod pattern {
    /// Each span goes straight to its rank.
    pub const EXCHANGE: u32 = 0;
    /// Likewise, and all are the same.
    pub const SPREAD: u32 = 1;
    /// Each rank reduces the spans that it gets.
    pub const ONE_SHOT: u32 = 2;
    /// Likewise, and then passes the result to its listeners.
    pub const TWO_SHOTS: u32 = 3;
}

/// What peers may do with a rank's buffers.
pub mod access {
    pub const PRIVATE: u32 = 0;
    /// They read its input.
    pub const READABLE: u32 = 1;
    /// They also write its output.
    pub const WRITABLE: u32 = 2;
}

/// Where an operand is.
pub mod store {
    pub const INPUT: u8 = 0;
    pub const OUTPUT: u8 = 1;
    pub const SCRATCH: u8 = 2;
    pub const INCOMING: u8 = 3;
    pub const OUTGOING: u8 = 4;
}

/// What a route does.
pub mod way {
    pub const SENDS: u16 = 0;
    pub const RECEIVES: u16 = 1;
    pub const TO_SELF: u16 = 2;
}

/// Tables that travel as arguments if they fit, and else are uploaded first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Program<const INLINE: usize> {
    pub uploaded: u64,
    pub length: u64,
    pub bytes: [u8; INLINE],
}

shared! {
    /// In pinned host memory. One bit for each rank follows, which is set once that rank has left.
    Status = 80 {
        /// Set by the host to end every wait.
        stop: u32,
        /// Whether a kernel that fails waits for `stop`.
        hold: u32,
        /// The limit of a wait in units of 2^20 ns, or 0.
        timeout_ticks: u32,
        /// Written last, after `mine`, `theirs`, `succeeded` and `peer`.
        fault: u32,
        mine: Signature,
        theirs: Signature,
        /// The latest launches outside graphs that are all on one stream: the low halves of the first
        /// one's number, and above that of the last one's.
        run: u64,
        /// The number of a launch that has ended. It lags only while a later one is still to run.
        ended: u64,
        /// What `ended` was at the fault.
        succeeded: u64,
        peer: u64,
    }

    /// Another rank of the island.
    Neighbour = 32 {
        /// Where greetings to it go, and where its greetings arrive.
        outgoing: u64,
        incoming: u64,
        /// Its [`State::abandoned`].
        abandoned: u64,
        rank: u64,
    }

    /// In device memory. The neighbours follow.
    State = 840 {
        failed: u32,
        /// Counts the blocks of all launches outside graphs.
        blocks_ended: u32,
        status: u64,
        /// Two words for each end of each queue: its slots and its messages so far.
        queue_counters: u64,
        /// A word in the arena, where a neighbour that fails writes one more than its rank.
        abandoned: u64,
        /// The arena's buffers for the flagged kernel.
        flagged: u64,
        flagged_bytes: u32,
        rank: u32,
        neighbours: u64,
        /// The running launch's [`Receipt::previous`].
        ended_before: u64,
        /// What a kernel last saw of [`Status::run`].
        run: u64,
        /// Each block's copy of the number of collectives so far.
        sequence: [u32; MAX_BLOCKS],
        /// How often each team of the staged kernel has met its peers.
        turn: [u32; MAX_BLOCKS * STAGE_TEAMS],
    }

    /// How a launch reports its end.
    Receipt {
        state: u64,
        status: u64,
        /// For [`Status::ended`], or 0 in a graph.
        number: u64,
        previous: u64,
        /// What [`State::blocks_ended`] will be afterwards.
        last_block: u64,
    }

    Arithmetic {
        /// The bits of a pre-multiplied sum's scalar, or its address.
        scalar: u64,
        ranks: u32,
        /// What an average scales each raw value by, or else 1.
        share: f32,
        data_type: u8,
        op: u8,
        /// Whether every reduction is a sum of scaled values, of a type that has fast code.
        only_adds: u8,
        scalar_is_address: u8,
        unused: u32,
    }

    Collective = 80 {
        receipt: Receipt,
        /// The call's signature, but for its number.
        count: u64,
        shape: u32,
        neighbours: u32,
        arithmetic: Arithmetic,
    }

    Span {
        data: u64,
        bytes: u64,
    }

    /// The arguments of the flagged kernel.
    Fused = 384 {
        call: Collective,
        /// The kernel's buffers in the arena of rank 0.
        region: u64,
        arena_stride: u64,
        /// The bytes in the longest span of any rank.
        longest: u64,
        rank: u32,
        pattern: u32,
        /// A bit for each other rank that gets this rank's result.
        listeners: u32,
        slot_bytes: u32,
        team_threads: u32,
        /// A bit for each rank whose span goes into this rank's result: one or all.
        contributors: u32,
        /// What this rank contributes to each rank.
        send: [Span; MESH_RANKS],
        /// Where each rank's contribution or result goes.
        receive: [Span; MESH_RANKS],
    }

    /// A peer's own addresses for the spans that concern it.
    Offer {
        source: u64,
        target: u64,
    }

    /// The arguments of the staged kernel.
    Staged = 544 {
        fused: Fused,
        /// Where teams meet, in the arena of rank 0.
        turns: u64,
        stage_blocks: u32,
        chunk_bytes: u32,
        /// For a call that turns out to need no staging.
        direct_chunk_bytes: u32,
        access: u32,
        /// The teams in a block, if the call is staged. Otherwise there is one.
        teams: u64,
        offers: [Offer; MESH_RANKS],
    }

    /// One end of a row of queues to or from a peer.
    Link = 40 {
        ring: u64,
        credits: u64,
        /// How far the ring's twin is from it, wrapping, or 0. See [`crate::gpudirect`].
        twin: u64,
        /// The first queue's place in [`State::queue_counters`].
        counters: u32,
        peer: u32,
        slot_bytes: u32,
        /// A power of two.
        depth: u16,
        /// Whether the other end is the proxy.
        proxied: u16,
    }

    Operand {
        /// The link or the scratch slot.
        index: u32,
        store: u8,
        form: u8,
        unused: u16,
    }

    Step = 24 {
        /// The first source. The destinations follow the sources.
        operands: u32,
        block: u32,
        span: u32,
        sources: u16,
        destinations: u16,
        result: u8,
        /// The buffer whose layout gives the lengths.
        side: u8,
        unused: [u8; 6],
    }

    Lane {
        first_step: u32,
        steps: u32,
        /// The links that the lane sends on.
        first_link: u32,
        links: u32,
    }

    /// The arguments of the interpreter. Its program starts with the lanes.
    Interpreted = 1992 {
        call: Collective,
        buffers: [u64; 2],
        scratch: u64,
        segment_bytes: u64,
        rounds: u64,
        /// Where the program lists the ends of each buffer's segments, or 0 if they are even.
        ends: [u32; 2],
        per_rank: [u32; 2],
        lane_scratch_bytes: u32,
        chunk_bytes: u32,
        parts: u32,
        blocks: u32,
        lanes: u32,
        team_threads: u32,
        widest_step: u32,
        steps_at: u32,
        operands_at: u32,
        links_at: u32,
        /// The element size if each pair has a count of its own, or else 0.
        pair_element_bytes: u64,
        program: Program<INLINE_PROGRAM_BYTES>,
    }

    Message = 40 {
        data: u64,
        /// The receiver's address for `data` if it has one, or the target of a send to self.
        other: u64,
        bytes: u64,
        shape: u32,
        chunk_bytes: u32,
        count: u64,
    }

    /// The messages in one direction of a pair, and the teams that carry them.
    Route = 64 {
        link: Link,
        /// The size of a bulk buffer, or 0 if chunks travel in the slots.
        bulk_bytes: u32,
        first_message: u32,
        messages: u32,
        first_team: u32,
        teams: u32,
        queues: u16,
        way: u16,
    }

    /// The arguments for sends and receives. The program is the routes, then the messages.
    Messages = 1856 {
        receipt: Receipt,
        routes: u32,
        team_threads: u32,
        program: Program<INLINE_PROGRAM_BYTES>,
    }

    /// The same for a short program, since longer arguments take longer to launch.
    FewMessages = 480 {
        receipt: Receipt,
        routes: u32,
        team_threads: u32,
        program: Program<SHORT_PROGRAM_BYTES>,
    }

    Upload {
        target: u64,
        words: u64,
        data: [u8; UPLOAD_BYTES],
    }
}

/// The shape and count in the signature of `call`.
#[inline]
pub fn shape_and_count(call: &ccl_core::Call) -> (u32, u64) {
    let [head, count]: [u64; 2] = bytemuck::cast(Signature::new(call, 0));
    ((head >> 32) as u32, count)
}
