//! A communicator's state, and what every launch has.

use super::*;

structs! {
    /// In pinned host memory. Two bits for each rank follow, which are set once that rank has left.
    /// The second is for one-sided calls that the relay carries.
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
        /// A word for each rank, whose low half is not 0 while that rank waits for the others to start
        /// a collective without a kernel. It is 0 if there can be none.
        ready_flags: u64,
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
        /// The blocks that have done their share of a launch's puts.
        put_blocks: u32,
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
}
