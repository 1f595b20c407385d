//! Work on a stream that needs no multiprocessor: writes of words, waits for words, and copies.

use std::ptr;

use ccl_core::Result;

use crate::driver::RawStream;
use crate::driver::bindings::{CopyAttributes, MemoryOperation, cuda};

/// Writes and waits, which a stream does in order. Each write follows a fence. The driver takes up to 255.
#[derive(Default)]
pub struct WordOps(Vec<MemoryOperation>);

impl WordOps {
    fn push(&mut self, kind: u64, address: u64, value: u64) {
        self.0.push(MemoryOperation { kind, address, value, rest: [0; 3] });
    }

    pub fn write_32(&mut self, address: u64, value: u32) {
        self.push(2, address, value.into());
    }

    pub fn write_64(&mut self, address: u64, value: u64) {
        self.push(5, address, value);
    }

    /// Waits until the word minus `least` is not negative, as a signed number.
    pub fn wait_64(&mut self, address: u64, least: u64) {
        self.push(4, address, least);
    }

    /// # Safety
    ///
    /// The context is current, `stream` is live, and the words stay valid until it has passed them.
    pub unsafe fn enqueue(&self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { (cuda().cuStreamBatchMemOp)(stream, self.0.len() as u32, self.0.as_ptr(), 0) }
            .or("enqueue stream memory operations")
    }
}

/// Copies that may run in any order.
#[derive(Default)]
pub struct Copies {
    targets: Vec<u64>,
    sources: Vec<u64>,
    sizes: Vec<usize>,
}

impl Copies {
    pub fn push(&mut self, target: u64, source: u64, bytes: usize) {
        if target != source && bytes > 0 {
            self.targets.push(target);
            self.sources.push(source);
            self.sizes.push(bytes);
        }
    }

    /// Within one GPU the driver copies with a kernel, unless a batch asks for the copy engines.
    /// Batches need CUDA 12.8, and work neither in graphs nor on the legacy stream.
    ///
    /// # Safety
    ///
    /// The context is current, `stream` is live, and the ranges stay valid until it has passed them.
    pub unsafe fn enqueue_on_engines(&self, stream: RawStream, is_captured: bool) -> Result<()> {
        const LEGACY_STREAM: usize = 1;
        const IN_STREAM_ORDER: u32 = 1;
        const BESIDE_KERNELS: u32 = 1;
        let Self { targets, sources, sizes } = self;
        let may_batch = !is_captured && stream as usize > LEGACY_STREAM && !sizes.is_empty();
        let Some(batch) = cuda().copy_batch.filter(|_| may_batch) else {
            // SAFETY: passed on from the caller.
            let copy = |i| unsafe { enqueue_copy(targets[i], sources[i], sizes[i], stream) };
            return (0..sizes.len()).try_for_each(copy);
        };
        let how = CopyAttributes { order: IN_STREAM_ORDER, hints: [0; 4], flags: BESIDE_KERNELS };
        let (to, from, mut failed) = (targets.as_ptr(), sources.as_ptr(), 0);
        // SAFETY: the arrays are equally long, and the caller vouches for the rest.
        unsafe {
            let first = ptr::from_ref(&0);
            batch(to, from, sizes.as_ptr(), sizes.len(), &how, first, 1, &mut failed, stream)
        }
        .or("copy")
    }
}

/// # Safety
///
/// As for [`Copies::enqueue_on_engines`].
pub unsafe fn enqueue_copy(target: u64, source: u64, bytes: usize, on: RawStream) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { (cuda().cuMemcpyAsync)(target, source, bytes, on) }.or("copy")
}
