//! The arguments of the kernels for sends, receives and uploads.

use super::*;

structs! {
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
