//! What the benchmark needs from a kind of device.

use std::ops::Range;

use ccl::Result;
use ccl::raw::{Call, RawBuffers};

/// The most that one [`Buffer::read`] asks for.
pub const MAX_READ_BYTES: usize = 4 << 20;

/// One rank's calls, which run together.
pub type Group = Vec<(Call, RawBuffers)>;

/// The ranks that this process drives. `local` counts them from 0.
pub trait Backend {
    /// The number of ranks in the job.
    fn size(&self) -> usize;

    /// The ranks of this process.
    fn ranks(&self) -> Range<usize>;

    /// The name of the path from this process's first rank to `peer`.
    fn transport_to(&self, peer: usize) -> Option<String>;

    /// A buffer for one rank, of the kind that `--memory` asked for. `bytes` is not 0.
    fn allocate(&self, local: usize, bytes: usize) -> Result<Box<dyn Buffer>>;

    /// Runs `groups[local]` on each rank, `repeats` times back to back, and waits for the end.
    /// This is what gets timed.
    ///
    /// # Safety
    /// Each call's buffers must lie within live buffers that its rank allocated.
    unsafe fn run(&self, groups: &[Group], repeats: u64) -> Result<()>;

    /// The most memory that a rank has used beside its `buffer_bytes` of buffers, with a few
    /// words on what was counted. `None` if that cannot be told.
    fn working_memory(&self, buffer_bytes: usize) -> Option<(u64, &'static str)>;
}

/// Memory on one rank's device. Every method is complete on return, and offsets are in bytes.
pub trait Buffer {
    /// The start, as calls take it.
    fn address(&self) -> *mut u8;

    /// Repeats `period` all over `range`, the last time in part. Neither is empty, and `period`
    /// is no longer than `range`.
    fn fill(&mut self, range: Range<usize>, period: &[u8]) -> Result<()>;

    /// What `range` holds.
    fn read(&mut self, range: Range<usize>) -> Result<&[u8]>;
}
