//! Keeps the count of waiting blocks fresh, and warns when they may be blocking a graph.
//!
//! No rank knows which replays its peers have started. So a full GPU is an error only once the
//! watchdog finds a cycle, which it cannot follow from one process on a GPU to another.

use std::time::{Duration, Instant};

use ccl_cuda::Residency;

use super::warning::warn_once;
use crate::bootstrap::Job;

/// Far longer than a waiting kernel takes to report again, even if processes share its GPU.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Crowding {
    refreshed: Instant,
    /// The last time that a replay would have found room.
    had_room: Instant,
}

impl Crowding {
    pub fn new() -> Self {
        Self { refreshed: Instant::now(), had_room: Instant::now() }
    }

    pub fn watch(&mut self, residency: &Residency, job: &Job) {
        let now = Instant::now();
        if now < self.refreshed + REFRESH_INTERVAL {
            return;
        }
        self.refreshed = now;
        if !residency.lacks_room_for_replays() {
            self.had_room = now;
        } else if now - self.had_room >= job.settings().late_warning {
            let text = format!(
                "rank {}: the waiting kernels of other communicators leave no room for a graph's \
                 replay; if the job hangs, its launches cannot all be resident: set \
                 NCCL_LAUNCH_ORDER_IMPLICIT=1 and replay in the same order on all ranks, or lower \
                 NCCL_MAX_CTAS",
                job.rank()
            );
            warn_once("room for replays", &text);
        }
        residency.refresh();
    }
}
