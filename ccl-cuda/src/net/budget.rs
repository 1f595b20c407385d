//! How a pool's slots are divided among queues.
//!
//! The first queues to be used get slots of their own, so their receives stay posted between
//! calls. The rest borrow shared slots for one launch, and post each receive when the kernel needs
//! it. So neither the size of a slot nor that of the pool depends on the size of the job.

use ccl_core::plan::gpu::{QUEUES, SHARED_SLOTS};

use crate::kernel::Purpose;
use crate::kernel::abi::{HEADER_BYTES, MAX_DEPTH};

/// The slots that queues may own. A transport that copies has buffers of its own, so needs fewer.
const OWNED_SLOTS: usize = 160;
const OWNED_SLOTS_IF_COPIED: usize = 64;
/// The most of them that is reserved for each purpose's first queues, in percent. It serves seven
/// peers.
const RESERVED_PERCENT: usize = 35;

/// The slots of queue number `queue` of a link. Small calls and trees use only the first two.
pub fn depth(queue: usize) -> usize {
    if queue < 2 { MAX_DEPTH } else { MAX_DEPTH / 2 }
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// A slot with its header.
    stride: usize,
    owned: usize,
    taken: usize,
    /// What is still reserved for first queues: those of schedules, and those of messages.
    reserved: [usize; 2],
    shared: usize,
}

impl Budget {
    /// For queues to `peers` ranks, of which `direct_peers` have direct links. With
    /// `always_shares`, some will not ask for slots of their own.
    pub fn new(slot_bytes: usize, peers: usize, direct_peers: usize, always_shares: bool) -> Self {
        // Each direction has queues for collectives, and as many for sends and receives.
        let all = peers * 4 * (0..QUEUES).map(depth).sum::<usize>();
        let owned =
            all.min(if direct_peers == peers { OWNED_SLOTS } else { OWNED_SLOTS_IF_COPIED });
        let shared = if owned < all || always_shares { SHARED_SLOTS } else { 0 };
        // On a direct link, a send can end before its receive starts only if its queue owns slots.
        let reserved = [(2 * direct_peers * depth(0)).min(owned * RESERVED_PERCENT / 100); 2];
        Self { stride: HEADER_BYTES + slot_bytes, owned, taken: 0, reserved, shared }
    }

    pub fn bytes(&self) -> usize {
        (self.owned + self.shared) * self.stride
    }

    /// Where the shared slots start.
    pub fn shared_start(&self) -> usize {
        self.owned * self.stride
    }

    /// Where the slots of a queue for `purpose` start, if it gets its own.
    pub fn take(&mut self, purpose: Purpose) -> Option<usize> {
        let (Purpose::Schedules(queue) | Purpose::Messages(queue)) = purpose;
        let mut reserved = self.reserved;
        if queue == 0 {
            let own = &mut reserved[usize::from(matches!(purpose, Purpose::Messages(_)))];
            *own = own.saturating_sub(depth(queue));
        }
        // Small calls gain the most from posted receives, so part of the room is kept for them.
        let room = if queue == 0 || self.shared == 0 { self.owned } else { self.owned * 3 / 5 };
        let (start, end) = (self.taken, self.taken + depth(queue));
        if end > room || end + reserved[0] + reserved[1] > self.owned {
            return None;
        }
        (self.taken, self.reserved) = (end, reserved);
        Some(start * self.stride)
    }
}

#[cfg(test)]
mod tests {
    use ccl_core::plan::gpu::network_slot_bytes;
    use ccl_core::transport::LinkClass;

    use super::*;
    use crate::kernel::{BufferLayout, LayoutParams, Workspace};

    #[test]
    fn slots_and_bytes_in_flight_do_not_shrink_and_memory_does_not_grow_with_the_job() {
        let slot_bytes = network_slot_bytes(1 << 30);
        assert!(slot_bytes >= 128 << 10);
        for ranks in [16, 24, 64, 72, 256, 1024, 4096] {
            for local_ranks in [1, 4, 8] {
                let peers = ranks - local_ranks;
                let mut budget = Budget::new(slot_bytes, peers, peers, false);
                let params =
                    LayoutParams { ranks, local_ranks, blocks: 64, class: LinkClass::NvLink };
                let memory = budget.bytes() + BufferLayout::new(params).bytes() + Workspace::BYTES;
                assert!(memory < 250 << 20, "{memory} bytes for {ranks} ranks");

                // A queue without slots of its own has one receive posted at a time.
                let mut ends = Vec::new();
                for _ in 0..2 * ranks {
                    let mut posted = |queue| {
                        let start = budget.take(Purpose::Schedules(queue));
                        ends.extend(start.map(|it| (it, it + depth(queue) * budget.stride)));
                        start.map_or(1, |_| depth(queue))
                    };
                    assert!((0..QUEUES).map(&mut posted).sum::<usize>() * slot_bytes >= 2 << 20);
                }
                ends.push((budget.shared_start(), budget.bytes()));
                assert!(ends.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{ends:?}");
            }
        }
    }

    #[test]
    fn a_small_job_has_slots_for_all_its_queues_and_no_more() {
        let mut budget = Budget::new(512 << 10, 1, 1, false);
        for purpose in (0..QUEUES).rev().flat_map(|it| PURPOSES.map(|purpose| purpose(it))) {
            assert_eq!(owners(&mut budget, purpose, 1), 2);
        }
        assert_eq!(budget.bytes(), budget.taken * budget.stride);
    }

    #[test]
    fn first_queues_to_seven_peers_own_slots_whatever_was_used_before() {
        for peers in [2, 3, 4, 6, 7, 8, 63, 4095] {
            for [last, other] in [PURPOSES, [PURPOSES[1], PURPOSES[0]]] {
                let mut budget = Budget::new(512 << 10, peers, peers, false);
                let later = (1..QUEUES).flat_map(|queue| [other(queue), last(queue)]);
                assert!(later.map(|it| owners(&mut budget, it, peers)).sum::<usize>() >= 12);
                for purpose in [other(0), last(0)] {
                    assert!(owners(&mut budget, purpose, peers) >= 2 * peers.min(7), "{peers}");
                }
                assert!(budget.taken <= OWNED_SLOTS);
            }
        }
    }

    const PURPOSES: [fn(usize) -> Purpose; 2] = [Purpose::Schedules, Purpose::Messages];

    /// Opens a queue to and from each peer, and counts those that get slots of their own.
    fn owners(budget: &mut Budget, purpose: Purpose, peers: usize) -> usize {
        (0..2 * peers).filter_map(|_| budget.take(purpose)).count()
    }
}
