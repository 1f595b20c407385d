//! How a pool's slots are divided among queues.
//!
//! The first queues to be used get slots of their own, so their receives stay posted between
//! calls. The rest borrow shared slots for one launch, and post each receive when the kernel needs
//! it. So neither the size of a slot nor that of the pool depends on the size of the job.

use ccl_core::plan::gpu::{QUEUES, SHARED_SLOTS};

use crate::kernel::abi::{HEADER_BYTES, MAX_DEPTH};

/// The slots that queues may own. A transport that copies has buffers of its own, so needs fewer.
const OWNED_SLOTS: usize = 160;
const OWNED_SLOTS_IF_COPIED: usize = 64;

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
    shared: usize,
}

impl Budget {
    /// For queues to `peers` ranks. With `always_shares`, some will not ask for slots of their own.
    pub fn new(slot_bytes: usize, peers: usize, is_direct: bool, always_shares: bool) -> Self {
        // Each direction has queues for collectives, and as many for sends and receives.
        let all = peers * 4 * (0..QUEUES).map(depth).sum::<usize>();
        let owned = all.min(if is_direct { OWNED_SLOTS } else { OWNED_SLOTS_IF_COPIED });
        let shared = if owned < all || always_shares { SHARED_SLOTS } else { 0 };
        Self { stride: HEADER_BYTES + slot_bytes, owned, taken: 0, shared }
    }

    pub fn bytes(&self) -> usize {
        (self.owned + self.shared) * self.stride
    }

    /// Where the shared slots start.
    pub fn shared_start(&self) -> usize {
        self.owned * self.stride
    }

    /// Where the slots of a link's queue number `queue` start, if it gets its own.
    pub fn take(&mut self, queue: usize) -> Option<usize> {
        // Small calls gain the most from posted receives, so part of the room is kept for them.
        let room = if queue == 0 || self.shared == 0 { self.owned } else { self.owned * 3 / 5 };
        let start = self.taken;
        self.taken = Some(start + depth(queue)).filter(|end| *end <= room)?;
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
                let mut budget = Budget::new(slot_bytes, ranks - local_ranks, true, false);
                let params =
                    LayoutParams { ranks, local_ranks, blocks: 64, class: LinkClass::NvLink };
                let memory = budget.bytes() + BufferLayout::new(params).bytes() + Workspace::BYTES;
                assert!(memory < 250 << 20, "{memory} bytes for {ranks} ranks");

                // A queue without slots of its own has one receive posted at a time.
                let mut ends = Vec::new();
                for _ in 0..2 * ranks {
                    let mut posted = |queue| {
                        let start = budget.take(queue);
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
        let mut budget = Budget::new(512 << 10, 1, true, false);
        assert!((0..4 * QUEUES).all(|queue| budget.take(queue % QUEUES).is_some()));
        assert_eq!(budget.bytes(), budget.taken * budget.stride);
    }
}
