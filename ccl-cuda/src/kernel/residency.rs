//! Whether a communicator's launch finds room beside the waiting kernels of the others in its
//! context. The watchdog asks, so no CUDA call is made here.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ccl_core::Occupancy;

use crate::driver::Device;
use crate::kernel::Status;

/// Every communicator of the process, with its context.
fn residents() -> MutexGuard<'static, Vec<(usize, Weak<Status>)>> {
    static ALL: Mutex<Vec<(usize, Weak<Status>)>> = Mutex::new(Vec::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many ranks of a communicator use one rank's context, and how many its GPU.
#[derive(Clone, Copy)]
pub struct Share {
    pub in_context: usize,
    pub on_gpu: usize,
}

/// One rank's place on its GPU.
#[derive(Clone)]
pub struct Residency {
    context: usize,
    status: Weak<Status>,
    /// The most in a launch.
    blocks: usize,
    /// The multiprocessors that are this context's share.
    room: usize,
    has_other_contexts: bool,
    is_ordered: bool,
}

impl Residency {
    pub(crate) fn enter(
        device: &Device,
        status: &Arc<Status>,
        blocks: usize,
        Share { in_context, on_gpu }: Share,
        is_ordered: bool,
    ) -> Self {
        let (context, status) = (device.context() as usize, Arc::downgrade(status));
        let mut all = residents();
        all.retain(|(_, status)| status.strong_count() > 0);
        all.push((context, status.clone()));
        // Without MPS contexts take turns, and each has the whole GPU in its turn.
        let has_other_contexts = device.uses_mps() && on_gpu > in_context;
        let whole = device.multiprocessors() as usize;
        let room = if has_other_contexts { whole * in_context / on_gpu } else { whole };
        Self { context, status, blocks, room, has_other_contexts, is_ordered }
    }

    /// Forgets kernels that have stopped waiting. To be called about once a second.
    pub fn refresh(&self) {
        self.status.upgrade().inspect(|status| status.age_waiting_blocks());
    }

    /// Whether a graph's replay would find no room.
    pub fn lacks_room_for_replays(&self) -> bool {
        self.status.upgrade().is_some_and(|it| it.has_graphs()) && self.occupancy().lacks_room
    }

    /// Counts a multiprocessor for each full block.
    pub fn occupancy(&self) -> Occupancy {
        let waiting = |status: &Weak<Status>| status.upgrade().map_or(0, |it| it.waiting_blocks());
        let mut all = residents().clone();
        all.retain(|(context, status)| *context == self.context && !status.ptr_eq(&self.status));
        let (own, others) =
            (waiting(&self.status), all.iter().map(|it| waiting(&it.1)).sum::<usize>());
        let mut occupancy = Occupancy::default();
        occupancy.context = self.context as u64;
        occupancy.is_ordered = self.is_ordered;
        occupancy.is_running = own > 0;
        occupancy.lacks_room = others + self.blocks > self.room;
        occupancy.exceeds_share = self.has_other_contexts && others > 0 && occupancy.lacks_room;
        occupancy
    }
}
