//! The sizes of a GPU's queues. Plans keep within them, and the executor allocates by them.

use crate::planning::topology::Topology;
use crate::types::{Collective, LinkClass, MIN_LINK_DEPTH};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The most ranks in a fused kernel.
pub const FUSED_RANKS: usize = 72;
/// The most teams in a block of the fused Simple kernel.
pub const SIMPLE_TEAMS: usize = 2;
/// The queues to each peer, which a plan's stripes and channels divide among them.
pub const QUEUES: usize = 4;
/// What comes before the payload in each slot of a queue.
pub const HEADER_BYTES: usize = 128;
/// The slots of the network's pool that links borrow for one launch, if they have none of their own.
pub const SHARED_SLOTS: usize = 96;
/// How many partners of a pairwise exchange the interpreter serves together.
pub const PARTNERS: usize = SHARED_SLOTS / QUEUES / (MIN_LINK_DEPTH + 1);

/// What one block of the fused Simple kernel can receive in one round.
const STAGE_BYTES: usize = 128 * KIB;

/// What a rank has for the peers in its P2P domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalLimits {
    /// The most blocks in a launch, and in one of the interpreter's.
    pub blocks: usize,
    pub interpreter_blocks: usize,
    /// A slot of the interpreter's. Each block has queues of its own.
    pub slot_bytes: usize,
    /// A slot of the fused LL kernel, which is half payload, or 0 if that kernel is not used.
    pub ll_slot_bytes: usize,
    /// A slot of the fused Simple kernel, or 0.
    pub simple_slot_bytes: usize,
}

impl LocalLimits {
    /// The largest P2P domain has `local_ranks`, and `class` is the slowest link within any.
    pub fn new(ranks: usize, local_ranks: usize, blocks: usize, class: LinkClass) -> Self {
        const SMALLEST_SLOT: usize = 8 * KIB;
        let is_fast = class <= LinkClass::NvLink;
        let is_fused = local_ranks == ranks && (2..=FUSED_RANKS).contains(&ranks);
        let budget = match class {
            LinkClass::HostMemory => 12 * MIB,
            _ if is_fused => 32 * MIB,
            _ => 64 * MIB,
        };
        // A few blocks fill a bus, and do best with long messages.
        let (useful, largest) = if is_fast { (32, 128 * KIB) } else { (4, 256 * KIB) };
        let useful = if is_fast && is_fused { blocks } else { useful };
        let per_queue = budget / (local_ranks - 1).max(1) / QUEUES / MIN_LINK_DEPTH;
        let interpreter_blocks = blocks.min(useful).min(per_queue / SMALLEST_SLOT).max(1);
        let ll_payload = if is_fast { MIB / ranks } else { (128 * KIB / ranks).min(16 * KIB) };
        Self {
            blocks,
            interpreter_blocks,
            slot_bytes: 1 << (per_queue / interpreter_blocks).clamp(SMALLEST_SLOT, largest).ilog2(),
            ll_slot_bytes: if is_fused { 2 * ll_payload.next_multiple_of(KIB) } else { 0 },
            simple_slot_bytes: match is_fused && is_fast {
                true => simple_slot_bytes(ranks, blocks),
                false => 0,
            },
        }
    }
}

/// Slots are whole tiles, as far as the memory for all staging allows.
fn simple_slot_bytes(ranks: usize, blocks: usize) -> usize {
    const TILE: usize = 4 * KIB;
    const BUDGET: usize = 28 * MIB;
    // Few blocks leave the cache room for longer rounds, which spend less of their time in barriers.
    let longer = (64 / ranks / blocks).clamp(1, 16);
    let share = longer * STAGE_BYTES / SIMPLE_TEAMS / ranks;
    let tiles = if ranks <= 8 { 1 << share.ilog2() } else { share.next_multiple_of(TILE) };
    tiles.min(1 << (BUDGET / (blocks * SIMPLE_TEAMS * 2 * ranks)).ilog2())
}

/// The payload of a slot to another host, if transports carry up to `max_message` at a time. It
/// does not depend on the size of the job.
pub fn network_slot_bytes(max_message: usize) -> usize {
    let room = max_message.saturating_sub(HEADER_BYTES).clamp(HEADER_BYTES, 512 * KIB);
    let unit = if room >= 16 * KIB { 4 * KIB } else { HEADER_BYTES };
    room / unit * unit
}

/// What all ranks' GPUs have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuLimits {
    /// Within P2P domains.
    pub local: LocalLimits,
    /// See [`network_slot_bytes`].
    pub network_slot_bytes: usize,
    /// A bit for each collective.
    allows_ll: u32,
}

impl GpuLimits {
    pub(crate) fn new(
        topology: &Topology,
        blocks: usize,
        allows_ll: impl Fn(Collective) -> bool,
    ) -> Self {
        let (local_ranks, class) = (topology.placement.most as usize, topology.within().class);
        let allowed = Collective::ALL.iter().filter(|it| allows_ll(**it));
        Self {
            local: LocalLimits::new(topology.ranks(), local_ranks, blocks.max(1), class),
            network_slot_bytes: network_slot_bytes(topology.across().max_message as usize),
            allows_ll: allowed.map(|it| 1 << *it as u32).sum(),
        }
    }

    /// Whether the settings let `collective` use the LL protocol.
    #[inline]
    pub fn allows_ll(&self, collective: Collective) -> bool {
        self.allows_ll >> collective as u32 & 1 != 0
    }
}
