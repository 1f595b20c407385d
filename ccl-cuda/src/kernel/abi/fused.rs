//! The arguments of the fused kernels.

use super::*;

structs! {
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
}
