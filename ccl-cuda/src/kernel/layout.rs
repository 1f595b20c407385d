//! How a symmetric buffer is divided. All ranks work it out from the same inputs.

use ccl_core::plan::gpu::{LocalLimits, QUEUES};
use ccl_core::transport::{LinkClass, MIN_LINK_DEPTH};

use crate::kernel::abi::{
    BARRIER_BYTES, BULK_DEPTH, CREDIT_BYTES, HANDSHAKE_BYTES, HEADER_BYTES, LL_CHUNK_BYTES,
    LL_QUEUES, MAX_BLOCKS, SIMPLE_TEAMS,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The queues of one direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueSet {
    pub queues: usize,
    pub depth: usize,
    pub slot_bytes: usize,
}

impl QueueSet {
    /// The set with the largest slots, up to `largest`, of which `sets` fit in `budget` bytes.
    pub fn fitting(
        budget: usize,
        sets: usize,
        queues: usize,
        depth: usize,
        largest: usize,
    ) -> Self {
        const SMALLEST: usize = 8 * KIB;
        let per_queue = budget / sets.max(1) / depth;
        let queues = queues.min(per_queue / SMALLEST).max(1);
        let slot_bytes = 1 << (per_queue / queues).max(SMALLEST).min(largest).ilog2();
        Self { queues, depth, slot_bytes }
    }

    pub fn ring_bytes(self) -> usize {
        self.queues * self.depth * (HEADER_BYTES + self.slot_bytes)
    }
}

/// The queues for sends and receives, whose slots hold only headers.
#[derive(Clone, Copy, Debug)]
pub struct MessageQueues {
    pub headers: QueueSet,
    pub bulk_bytes: usize,
}

impl MessageQueues {
    /// How many small messages a sender can be ahead by. Programs written for NCCL rely on it.
    const DEPTH: usize = 8;

    fn fitting(budget: usize, sets: usize, queues: usize, largest: usize) -> Self {
        let lines = Self::DEPTH * 2 * LL_CHUNK_BYTES;
        // LL lines get a quarter of the budget at most, and queues come in powers of two.
        let ll_queues = (budget / 4 / sets.max(1) / lines).max(1);
        let queues = if ll_queues < LL_QUEUES { queues.min(ll_queues) } else { queues };
        let bulk = QueueSet::fitting(budget * 3 / 4, sets, queues, BULK_DEPTH, largest);
        let headers =
            QueueSet { queues: 1 << bulk.queues.ilog2(), depth: Self::DEPTH, slot_bytes: 0 };
        Self { headers, bulk_bytes: bulk.slot_bytes }
    }

    /// The longest message that travels as LL lines.
    pub fn ll_bytes(self) -> usize {
        self.headers.queues.min(LL_QUEUES) * LL_CHUNK_BYTES
    }

    pub fn ring_bytes(self) -> usize {
        let bulk = self.headers.queues * BULK_DEPTH * self.bulk_bytes;
        self.headers.ring_bytes() + Self::DEPTH * 2 * self.ll_bytes() + bulk
    }
}

/// What the layout depends on.
#[derive(Clone, Copy, Debug)]
pub struct LayoutParams {
    pub ranks: usize,
    /// The ranks in the largest P2P domain.
    pub local_ranks: usize,
    pub blocks: usize,
    /// The slowest link within a P2P domain.
    pub class: LinkClass,
}

/// Offsets and sizes within a symmetric buffer.
#[derive(Clone, Copy, Debug)]
pub struct BufferLayout {
    pub params: LayoutParams,
    /// For sends and receives.
    pub messages: MessageQueues,
    /// The interpreter has [`QUEUES`] such sets to each peer, with a queue for each block.
    pub schedules: QueueSet,
    /// A slot of the LL kernel, which is half payload, or 0 if that kernel is not used.
    pub ll_slot_bytes: usize,
    /// A slot of the Simple kernel, or 0.
    pub simple_slot_bytes: usize,
}

impl BufferLayout {
    /// The word that [`State::failed_peer`](crate::kernel::abi::State::failed_peer) points to.
    pub const FAILED_PEER: usize = 0;
    pub const BARRIERS: usize = 128;
    /// A counter for each of the signals of one pair of ranks.
    pub const SIGNAL_BYTES: usize = (u8::MAX as usize + 1) * size_of::<u32>();
    const HANDSHAKES: usize = Self::BARRIERS + MAX_BLOCKS * SIMPLE_TEAMS * BARRIER_BYTES;

    pub fn new(params: LayoutParams) -> Self {
        let LayoutParams { ranks, local_ranks, blocks, class } = params;
        let limits = LocalLimits::new(ranks, local_ranks, blocks, class);
        let is_fast = class <= LinkClass::NvLink;
        let budget = if class == LinkClass::HostMemory { 15 * MIB } else { 40 * MIB };
        // A few blocks fill a bus, and do best with long messages.
        let (queues, slot_bytes) = if is_fast { (2 * blocks, 64 * KIB) } else { (4, 128 * KIB) };

        Self {
            params,
            messages: MessageQueues::fitting(budget, local_ranks - 1, queues, slot_bytes),
            schedules: QueueSet {
                queues: limits.interpreter_blocks,
                depth: MIN_LINK_DEPTH,
                slot_bytes: limits.slot_bytes,
            },
            ll_slot_bytes: limits.ll_slot_bytes,
            simple_slot_bytes: limits.simple_slot_bytes,
        }
    }

    /// Where the two handshakes of `local_rank` arrive.
    pub fn handshakes(&self, local_rank: usize) -> usize {
        Self::HANDSHAKES + local_rank * 2 * HANDSHAKE_BYTES
    }

    /// A word for `local_rank`, with which set-up proves that its writes arrive.
    pub fn probe(&self, local_rank: usize) -> usize {
        self.handshakes(self.params.local_ranks) + local_rank * 8
    }

    /// The queues to one peer: first those for messages, then the interpreter's.
    pub fn queues_per_peer(&self) -> usize {
        self.messages.headers.queues + QUEUES * self.schedules.queues
    }

    /// The ends of all queues within the P2P domain.
    pub fn queue_ends(&self) -> usize {
        2 * self.params.local_ranks * self.queues_per_peer()
    }

    /// The credits for the queues to `local_rank`.
    pub fn credits(&self, local_rank: usize) -> usize {
        let start = self.probe(self.params.local_ranks).next_multiple_of(KIB);
        start + local_rank * self.queues_per_peer() * CREDIT_BYTES
    }

    /// The counters of the signals that have arrived from `local_rank`, were sent to it, and were
    /// consumed.
    pub fn signals(&self, local_rank: usize) -> usize {
        let start = self.credits(self.params.local_ranks).next_multiple_of(KIB);
        start + local_rank * 3 * Self::SIGNAL_BYTES
    }

    pub fn ll(&self) -> usize {
        self.signals(self.params.local_ranks)
    }

    /// Consecutive calls alternate between two halves, each with two shots from every rank.
    pub fn ll_bytes(&self) -> usize {
        2 * 2 * self.params.ranks * self.ll_slot_bytes
    }

    pub fn staging(&self) -> usize {
        self.ll() + self.ll_bytes()
    }

    /// The slots of the queues from local peer number `peer`, in the same order as credits.
    pub fn rings(&self, peer: usize) -> usize {
        let slots = self.params.blocks * SIMPLE_TEAMS * 2 * self.params.ranks;
        let per_peer = self.messages.ring_bytes() + QUEUES * self.schedules.ring_bytes();
        self.staging() + slots * self.simple_slot_bytes + peer * per_peer
    }

    pub fn bytes(&self) -> usize {
        self.rings(self.params.local_ranks - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Workspace;

    #[test]
    fn symmetric_buffers_keep_within_the_memory_limits() {
        use LinkClass::*;
        for (class, limit) in [(SameCard, 128), (NvLink, 128), (Pcie, 128), (HostMemory, 32)] {
            for (ranks, local_ranks) in
                [(1, 1), (2, 2), (3, 3), (8, 8), (64, 8), (16, 16), (72, 72)]
            {
                for blocks in [1, 3, 16, MAX_BLOCKS] {
                    let layout =
                        BufferLayout::new(LayoutParams { ranks, local_ranks, blocks, class });
                    let private = if class == HostMemory { 0 } else { Workspace::BYTES };
                    assert!(layout.bytes() + private <= limit * MIB, "{layout:?}");
                    assert!(layout.schedules.queues <= blocks);
                }
            }
        }
    }
}
