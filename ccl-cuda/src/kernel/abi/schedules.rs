//! The arguments and tables of the kernels that run schedules.

use super::*;

structs! {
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
}
