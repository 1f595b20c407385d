//! The arguments of puts, signals and waits.

use super::*;

structs! {
    Put {
        target: u64,
        source: u64,
        bytes: u64,
    }

    /// A signal to add to, or to wait for.
    Counter {
        /// The count of signals so far, in the target's memory.
        arrived: u64,
        /// What this rank has sent so far, or consumed.
        own: u64,
        count: u32,
        peer: u32,
        index: u32,
        unused: u32,
    }

    /// No two of its signals have the same counter, nor any two of its waits.
    OneSided {
        completion: Completion,
        puts: u32,
        signals: u16,
        waits: u16,
        put: [Put; ONE_SIDED_CALLS],
        signal: [Counter; ONE_SIDED_CALLS],
        wait: [Counter; ONE_SIDED_CALLS],
    }

    RelayPiece {
        offset: u64,
        window: u32,
        peer: u32,
        /// Where its data is, counted from the end of the [`RelayRing`].
        start: u32,
        bytes: u32,
        signal: u32,
        has_signal: u32,
    }

    /// In pinned memory. The slots follow. Kernels and the host each write a cache line of their own.
    RelayRing {
        posted: u32,
        unused: [u32; 15],
        taken: u32,
        padding: [u32; 15],
        pieces: [RelayPiece; RELAY_DEPTH],
    }

    /// The same for the puts that arrive.
    InboundRing {
        /// The pieces that the host has posted, and in the high half those that have landed.
        counts: u64,
        unused: [u32; 30],
        /// Held by the block that lands pieces. The host writes nothing in its cache line.
        lock: u32,
        padding: [u32; 31],
        pieces: [Put; RELAY_DEPTH],
    }

    RelayWait {
        completion: Completion,
        inbound: u64,
        wait: Counter,
    }

    LandPuts {
        inbound: u64,
    }

    RelayPut {
        completion: Completion,
        ring: u64,
        inbound: u64,
        source: u64,
        bytes: u64,
        /// What all its pieces have in common.
        piece: RelayPiece,
    }
}
