//! How an arena is divided. All ranks work it out from the same inputs.

use ccl_core::transport::{LinkClass, LinkCost};

use crate::abi::{BULK_DEPTH, FLAGGED_CHUNK_BYTES, FLAGGED_QUEUES, STAGE_TEAMS};
use crate::abi::{CREDIT_BYTES, GREETING_BYTES, HEADER_BYTES, MAX_BLOCKS, MESH_RANKS, TURN_BYTES};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// What one block of the staged kernel can receive in one round.
const STAGE_BYTES: usize = 128 * KIB;

/// A row of queues, which is one direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub queues: usize,
    pub depth: usize,
    pub slot_bytes: usize,
}

impl Row {
    /// The row with the largest slots, up to `largest`, of which `rows` fit in `budget` bytes.
    pub fn fitting(
        budget: usize,
        rows: usize,
        queues: usize,
        depth: usize,
        largest: usize,
    ) -> Self {
        const SMALLEST: usize = 8 * KIB;
        let per_queue = budget / rows.max(1) / depth;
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
pub struct MessageRow {
    pub headers: Row,
    pub bulk_bytes: usize,
}

impl MessageRow {
    /// How many small messages a sender can be ahead by. It is what NCCL's users are used to.
    const DEPTH: usize = 8;

    fn fitting(budget: usize, rows: usize, queues: usize, largest: usize) -> Self {
        let lines = Self::DEPTH * 2 * FLAGGED_CHUNK_BYTES;
        // Lines get a quarter of the budget at most, and queues come in powers of two.
        let lined = (budget / 4 / rows.max(1) / lines).max(1);
        let queues = if lined < FLAGGED_QUEUES { queues.min(lined) } else { queues };
        let bulk = Row::fitting(budget * 3 / 4, rows, queues, BULK_DEPTH, largest);
        let headers = Row { queues: 1 << bulk.queues.ilog2(), depth: Self::DEPTH, slot_bytes: 0 };
        Self { headers, bulk_bytes: bulk.slot_bytes }
    }

    /// The longest message that travels as stamped lines.
    pub fn flagged_bytes(self) -> usize {
        self.headers.queues.min(FLAGGED_QUEUES) * FLAGGED_CHUNK_BYTES
    }

    pub fn ring_bytes(self) -> usize {
        let bulk = self.headers.queues * BULK_DEPTH * self.bulk_bytes;
        self.headers.ring_bytes() + Self::DEPTH * 2 * self.flagged_bytes() + bulk
    }
}

/// What the layout depends on.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub ranks: usize,
    /// The ranks on the largest island.
    pub seats: usize,
    pub blocks: usize,
    /// The slowest link within an island.
    pub class: LinkClass,
}

/// Offsets and sizes within an arena. A rank's *seat* is its place among those of its island.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub demand: Demand,
    /// For sends and receives.
    pub messages: MessageRow,
    /// For each of the interpreter's channels. A queue serves a stripe.
    pub stripes: Row,
    pub channels: usize,
    /// A slot of the flagged kernel, which is half payload, or 0 if that kernel is not used.
    pub flagged_slot_bytes: usize,
    /// A slot of the staged kernel, or 0.
    pub staged_slot_bytes: usize,
}

impl Geometry {
    /// The word that [`State::abandoned`](crate::abi::State::abandoned) points to.
    pub const ABANDONED: usize = 0;
    pub const TURNS: usize = 128;
    const GREETINGS: usize = Self::TURNS + MAX_BLOCKS * STAGE_TEAMS * TURN_BYTES;

    pub fn new(demand: Demand) -> Self {
        let Demand { ranks, seats, blocks, class } = demand;
        let (peers, is_alone) = (seats - 1, seats == ranks);
        let is_fast = class <= LinkClass::NvLink;
        let is_mesh = is_alone && (2..=MESH_RANKS).contains(&ranks);
        // Two trees need two channels, and two levels of them four.
        let channels = if is_alone { 2 } else { 4 };
        let budget = if class == LinkClass::HostMemory { 12 * MIB } else { 32 * MIB };
        // A few blocks fill a bus or a network, and do best with long messages.
        let (queues, slot_bytes) = if is_fast { (2 * blocks, 64 * KIB) } else { (4, 128 * KIB) };
        let stripes = blocks.min(if is_fast && is_alone { 32 } else { 4 });
        let flagged_payload = if is_fast { MIB / ranks } else { 16 * KIB };
        Self {
            demand,
            messages: MessageRow::fitting(budget * 5 / 4, peers, queues, slot_bytes),
            stripes: Row::fitting(budget, peers * channels, stripes, 2, 256 * KIB),
            channels,
            flagged_slot_bytes: if is_mesh { 2 * flagged_payload.next_multiple_of(KIB) } else { 0 },
            staged_slot_bytes: if is_mesh && is_fast {
                STAGE_BYTES / STAGE_TEAMS / ranks.next_power_of_two()
            } else {
                0
            },
        }
    }

    /// The links within an island, as the planner should see them.
    pub fn cost(&self) -> LinkCost {
        let mut cost = LinkCost::typical(self.demand.class);
        if cost.class == LinkClass::HostMemory {
            // Kernels reach host memory over the bus, and each byte crosses it twice.
            let bus = LinkCost::typical(LinkClass::Pcie);
            cost = bus;
            cost.bytes_per_us = bus.bytes_per_us / 2;
        }
        // Besides the trip of its header, a step of the interpreter waits for a fence and its loads.
        cost.latency_ns += 4_000;
        cost.max_message = self.stripes.slot_bytes as u32;
        cost.best_message = cost.max_message;
        cost.stripes = self.stripes.queues as u8;
        cost
    }

    /// Where the two greetings of the rank in `seat` arrive.
    pub fn greetings(&self, seat: usize) -> usize {
        Self::GREETINGS + seat * 2 * GREETING_BYTES
    }

    /// A word for the rank in `seat`, with which set-up proves that its writes arrive.
    pub fn proof(&self, seat: usize) -> usize {
        self.greetings(self.demand.seats) + seat * 8
    }

    /// The queues to one peer: first those for messages, then each channel's.
    pub fn queues_per_peer(&self) -> usize {
        self.messages.headers.queues + self.channels * self.stripes.queues
    }

    /// The credits for the queues to the rank in `seat`.
    pub fn credits(&self, seat: usize) -> usize {
        let start = self.proof(self.demand.seats).next_multiple_of(KIB);
        start + seat * self.queues_per_peer() * CREDIT_BYTES
    }

    pub fn flagged(&self) -> usize {
        self.credits(self.demand.seats).next_multiple_of(KIB)
    }

    /// Two calls in turn, each with two shots from every rank.
    pub fn flagged_bytes(&self) -> usize {
        2 * 2 * self.demand.ranks * self.flagged_slot_bytes
    }

    pub fn staging(&self) -> usize {
        self.flagged() + self.flagged_bytes()
    }

    /// The slots of the queues from the arena's peer number `peer`, in the same order as credits.
    pub fn rings(&self, peer: usize) -> usize {
        let slots = self.demand.blocks * STAGE_TEAMS * 2 * self.demand.ranks;
        let per_peer = self.messages.ring_bytes() + self.channels * self.stripes.ring_bytes();
        self.staging() + slots * self.staged_slot_bytes + peer * per_peer
    }

    pub fn bytes(&self) -> usize {
        self.rings(self.demand.seats - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workspace::Workspace;

    #[test]
    fn arenas_keep_within_the_memory_limits() {
        use LinkClass::*;
        for (class, limit) in [(SameCard, 128), (NvLink, 128), (Pcie, 128), (HostMemory, 32)] {
            for (ranks, seats) in [(1, 1), (2, 2), (3, 3), (8, 8), (64, 8), (16, 16), (72, 72)] {
                for blocks in [1, 3, 16, MAX_BLOCKS] {
                    let geometry = Geometry::new(Demand { ranks, seats, blocks, class });
                    let private = if class == HostMemory { 0 } else { Workspace::BYTES };
                    assert!(geometry.bytes() + private <= limit * MIB, "{geometry:?}");
                    assert!(geometry.stripes.queues <= blocks);
                }
            }
        }
    }
}
