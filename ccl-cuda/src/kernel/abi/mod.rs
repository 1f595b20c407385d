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
        const STRUCTS: &[tests::Struct] = &[$(tests::describe!($name { $($field: $type),* })),*];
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

structs! {
    /// In pinned host memory. One bit for each rank follows, which is set once that rank has left.
    Status {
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
        /// The latest launches outside graphs that are all on one stream. The low 32 bits are those
        /// of the first one's number, and the high bits those of the last one's.
        run: u64,
        /// The number of a launch that has ended. It lags only while a later one is still to run.
        ended: u64,
        /// What `ended` was at the fault.
        succeeded: u64,
        /// A launch that waits long keeps writing here how many full blocks it amounts to, and the host clears that.
        waiting_blocks: u64,
        peer: u64,
        /// Two signatures for each rank, the second for sends. A replay that waits long for that
        /// rank keeps writing its call there, and the host clears that.
        replay_waits: u64,
    }

    /// Another rank of the P2P domain.
    LocalPeer {
        /// Where handshakes to it go, and where its handshakes arrive.
        outgoing: u64,
        incoming: u64,
        /// Its [`State::failed_peer`].
        failed_peer: u64,
        rank: u64,
    }

    /// The slots and the messages that have passed one end of a queue.
    QueueCounters {
        slots: u32,
        messages: u32,
    }

    /// What kernels keep of one end of a queue, in device memory.
    QueueState {
        counters: QueueCounters,
        /// For each slot, 16 bits that say how much of it holds nothing but LL lines.
        clean: u64,
        /// The blocks that are done with each slot.
        arrivals: [u32; MAX_DEPTH],
        /// A copy of the low half of [`QueueControl::progress`].
        relayed: u32,
        /// The blocks that are done with the queue in this launch.
        closed: u32,
    }

    /// What kernels and the proxy tell each other of a queue. Each writes a cache line of its own.
    QueueControl {
        /// The slots to send, or to receive into.
        requests: [u64; MAX_DEPTH],
        unused: [u64; 4],
        /// In its low half, the messages that have completed. In its high half, the sends that
        /// the transport has taken over.
        progress: u64,
        padding: [u64; 7],
    }

    /// The collectives so far, and their handshakes. Those of a group may share one.
    Sequence {
        calls: u32,
        handshakes: u32,
    }

    /// The launches that share a [`Completion::tally`], and the time that they have taken.
    Tally {
        launches: u64,
        nanoseconds: u64,
    }

    /// One block's part of a launch, or a part of a wait. Times are the GPU's, in nanoseconds.
    TraceRecord {
        start: u64,
        end: u64,
        /// That of the launch's first collective.
        signature: Signature,
        kind: u32,
        /// The launch's tally, or the peer that was waited for.
        subject: u32,
    }

    ReadClock {
        target: u64,
    }

    /// In device memory. The local peers follow.
    State {
        failed: u32,
        /// Counts the blocks of all launches outside graphs.
        blocks_ended: u32,
        status: u64,

        /// In pinned memory, a word for each queue and then one for each group of them.
        doorbells: u64,
        /// A word in the symmetric buffer, where a local peer that fails writes one more than its rank.
        failed_peer: u64,
        /// The LL kernel's slots in this rank's symmetric buffer.
        ll: u64,
        ll_bytes: u32,
        rank: u32,
        local_peers: u64,
        /// The running launch's [`Completion::previous`].
        ended_before: u64,
        /// What a kernel last saw of [`Status::run`].
        run: u64,
        /// For each rank, the nanoseconds that kernels have waited for it.
        waits: u64,
        /// Set by the host while it wants records. Kernels fetch the 16 bytes from here at once.
        is_traced: u32,
        /// How many records there have been.
        traced: u32,
        /// Each block has a copy.
        sequence: [Sequence; MAX_BLOCKS],
        /// The times up to which long launches and waits have been counted.
        timed_until: u64,
        waited_until: u64,
        /// How many barriers each team of the Simple kernel has passed.
        epoch: [u32; MAX_BLOCKS * SIMPLE_TEAMS],
        /// The number of the last launch outside a graph that has started.
        started: u64,
        /// See [`DirectAccess`](super::DirectAccess).
        direct_reads: u32,
        direct_writes: u32,
        direct_receives: u32,
        /// The blocks that are at a barrier of the whole launch, and the number of the last such barrier.
        barrier_blocks: u32,
        barrier_passed: u32,
        unused: u32,
    }

    /// How a launch reports its end.
    Completion {
        state: u64,
        status: u64,
        /// For [`Status::ended`], or 0 in a graph.
        number: u64,
        previous: u64,
        /// What [`State::blocks_ended`] will be afterwards.
        last_block: u32,
        /// The index of its [`Tally`].
        tally: u32,
    }

    Arithmetic {
        /// The bits of a pre-multiplied sum's scalar, or its address. For an average, those of
        /// the `f64` that turns a sum of scaled floats into it.
        scalar: u64,
        ranks: u32,
        data_type: u8,
        op: u8,
        scalar_is_address: u8,
        unused: u8,
    }

    /// What every launch of collectives has.
    Collective {
        completion: Completion,
        /// The first call's signature, without its sequence number.
        count: u64,
        shape: u32,
        local_peers: u16,
        /// Whether a launch with [`AwaitPeers`] comes just before this one.
        has_sent_handshake: u8,
        unused: u8,
    }

    /// The ranks of the fused kernels, and their buffers.
    Domain {
        /// In the symmetric buffer of rank 0: the slots for LL and for Simple, and the teams' barrier words.
        ll: u64,
        staging: u64,
        epochs: u64,
        rank_stride: u64,
        ll_slot_bytes: u32,
        slot_bytes: u32,
        rank: u32,
        ranks: u16,
        max_blocks: u16,
    }

    /// Where this rank's spans of a fused collective go.
    Routing {
        pattern: u8,
        /// The ranks that have a span in the input, and in the output.
        sends_to: u8,
        receives_from: u8,
        /// The ranks whose spans go into this rank's result, and those that get it.
        contributor: u8,
        receiver: u8,
        /// A bit for each buffer in which the ranks' spans lie side by side. In the other, they are the same.
        divided_sides: u8,
    }

    /// One fused collective. A buffer that this rank does not use is null.
    Work {
        input: u64,
        output: u64,
        /// The bytes in the longest span of any rank, and where spans are cut off.
        longest: u64,
        end: u64,
        arithmetic: Arithmetic,
        routing: Routing,
        unused: u16,
    }

    /// How the spans of a launch are cut, and who moves them.
    Chunking {
        chunks: u32,
        chunk_bytes: u32,
        blocks: u8,
        teams: u8,
        /// One that has the phases of every call.
        pattern: u8,
        is_ll: u8,
        /// With LL, the warps that divide a chunk's ranks among them, and the ranks that each gets.
        ll_shares: u16,
        ll_share_ranks: u16,
    }

    /// What both kernels for one call have.
    Fused {
        call: Collective,
        domain: Domain,
        work: Work,
        chunking: Chunking,
        /// Where each rank's span of the divided buffer ends, if they are uneven.
        ends: Program<INLINE_ENDS_BYTES>,
    }

    Span {
        data: u64,
        bytes: u64,
    }

    /// The arguments of the LL kernel.
    Ll {
        fused: Fused,
        /// Unless there are more ranks: what this one contributes to each, and where each one's
        /// contribution or result goes.
        send: [Span; LL_WIDTH],
        receive: [Span; LL_WIDTH],
    }

    /// A peer's own addresses for the spans that concern it.
    Offer {
        source: u64,
        target: u64,
    }

    Offers {
        to: [Offer; FUSED_RANKS],
        access: u8,
        unused: [u8; 7],
    }

    /// The arguments of the Simple kernel.
    Simple {
        fused: Fused,
        /// For a call that turns out to need no staging.
        direct: Chunking,
        offers: Offers,
    }

    /// One of a launch's several collectives. It is short, so that all fit in the arguments.
    GroupCall {
        input: u64,
        output: u64,
        scalar: u64,
        count: u32,
        shape: u32,
        /// How it runs with the others.
        first_chunk: u32,
        together: Routing,
        /// How it runs if the ranks' groups differ. With LL, a chunk has no rows.
        alone: Routing,
        alone_rows: u16,
        alone_blocks: u8,
        alone_teams: u8,
        data_type: u8,
        op: u8,
        scalar_is_address: u8,
        element_bytes: u8,
    }

    /// The arguments of the group kernel.
    Group {
        call: Collective,
        domain: Domain,
        chunking: Chunking,
        /// Of all calls' signatures. It is not 0.
        digest: u64,
        calls: Program<GROUP_PROGRAM_BYTES>,
    }

    /// The arguments of the kernel that does the next launch's handshake.
    AwaitPeers {
        call: Collective,
        /// That of a [`Group`], or 0.
        digest: u64,
        offers: Offers,
    }

    /// One end of a set of queues to or from a local peer, or of one queue of the proxy's.
    Link {
        ring: u64,
        /// The credit words, or the [`QueueControl`].
        credits: u64,
        /// The first queue's number.
        counters: u32,
        peer: u32,
        /// A slot's payload, in units of [`HEADER_BYTES`].
        slot_units: u16,
        /// A schedule's messages in one round, and the most blocks in any of them.
        messages: u16,
        span: u16,
        /// A power of two.
        depth: u8,
        flags: u8,
    }

    Operand {
        /// The link within the lane, or the scratch slot.
        index: u32,
        location: u8,
        form: u8,
        /// The link's messages before this one in a round.
        message: u16,
    }

    Step {
        /// The first source. The destinations follow the sources.
        operands: u32,
        block: u32,
        sources: u16,
        destinations: u16,
        result: u8,
        /// The buffer whose layout gives the lengths.
        side: u8,
        /// Whether it changes no value.
        copies: u8,
        unused: u8,
    }

    /// One message of a stage.
    Transfer {
        /// Those of the message's step.
        block: u32,
        link: u16,
        side: u8,
        unused: u8,
    }

    /// Steps that wait together and then move together.
    Stage {
        first_step: u32,
        span: u16,
        transfers: u16,
        first_transfer: u32,
        unused: u16,
        steps: u8,
        /// The logarithm of what a warp moves at a time with the Simple protocol.
        tile_shift: u8,
    }

    /// What one team does in one pass.
    Lane {
        first_stage: u32,
        stages: u32,

        first_link: u32,
        links: u16,
        stripe: u8,
        /// Whether the last stage sends.
        ends_with_send: u8,
    }

    /// The arguments of the interpreter. Its program starts with each pass's lanes.
    Interpreted {
        call: Collective,
        arithmetic: Arithmetic,
        buffers: [u64; 2],
        scratch: u64,
        /// The length of even blocks, and where the last one is cut off.
        block_bytes: u64,
        end: u64,
        rounds: u64,
        /// Where the program lists the ends of each buffer's segments, or 0 if they are even.
        ends: [u32; 2],
        /// A bit for each buffer that holds all blocks, and not just one of any number.
        whole_sides: u32,
        transfers_at: u32,
        lane_scratch_bytes: u32,
        chunk_bytes: u32,
        /// Each thread block's part of a chunk.
        piece_bytes: u32,
        prefetch_bytes: u32,
        /// The schedule's blocks.
        blocks: u32,
        teams: u32,
        stripes: u32,
        passes: u32,
        /// A bit for each team's first warp, and for the warp after the last team.
        team_bounds: u32,
        /// Shared memory has so many cursors for each team, and then so many operands for each warp.
        most_links: u32,
        widest_step: u32,
        refs_at: u32,
        unused: u32,
        stages_at: u32,
        steps_at: u32,
        operands_at: u32,
        links_at: u32,
        /// The element size if each pair has a count of its own, or else 0.
        pair_element_bytes: u32,
        program: Program<INLINE_PROGRAM_BYTES>,
    }

    LlOperand {
        /// Within the caller's buffer, or the current half of the LL buffer of rank `owner`.
        offset: u32,
        location: u8,
        form: u8,
        owner: u8,
        /// The rank at the other end of a link.
        peer: u8,
    }

    /// Like a [`Step`], for one size.
    LlStep {
        bytes: u32,
        operands: u16,
        sources: u8,
        destinations: u8,
        result: u8,
        copies: u8,
        unused: u16,
    }

    /// The arguments of the LL kernel for rings and trees. Its program starts with each lane's
    /// first step, and the end of the last lane.
    LlSchedule {
        call: Collective,
        domain: Domain,
        arithmetic: Arithmetic,
        buffers: [u64; 2],
        input_bytes: u32,
        lanes: u16,
        operands: u16,
        steps_at: u32,
        operands_at: u32,
        program: Program<LL_PROGRAM_BYTES>,
    }

    Message {
        data: u64,
        /// The receiver's address for `data` if it has one, or the target of a send to self.
        other: u64,
        bytes: u64,
        shape: u32,
        chunk_bytes: u32,
        count: u64,
        is_ll: u64,
    }

    /// The messages in one direction of a pair, and the teams that carry them. To another host,
    /// each queue has a route of its own, with one team.
    Route {
        link: Link,
        /// The size of a local link's bulk buffers.
        bulk_bytes: u32,
        first_message: u32,
        messages: u32,
        first_team: u32,
        teams: u32,
        queues: u8,
        queue: u8,
        direction: u16,
    }

    /// The arguments for sends and receives. The program is the routes, then the messages.
    Messages {
        completion: Completion,
        routes: u32,
        team_threads: u32,
        program: Program<INLINE_PROGRAM_BYTES>,
    }

    /// The same for a short program, since longer arguments take longer to launch.
    FewMessages {
        completion: Completion,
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
