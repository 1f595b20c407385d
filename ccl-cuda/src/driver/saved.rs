//! A host copy of device memory that is about to be freed.

use ccl_core::Result;

use crate::driver::Stream;

const CHUNK_BYTES: usize = 1 << 20;

/// It keeps only the chunks that are not all zeros, since most queues have never been used.
pub struct SavedMemory {
    address: u64,
    bytes: usize,
    chunks: Vec<(u64, Vec<u8>)>,
}

impl SavedMemory {
    /// # Safety
    ///
    /// The range is mapped, and nothing writes to it.
    pub unsafe fn new(stream: &Stream, address: u64, bytes: usize) -> Result<Self> {
        let (mut chunks, zeros) = (Vec::new(), vec![0; CHUNK_BYTES]);
        let mut chunk = Vec::new();
        for offset in (0..bytes).step_by(CHUNK_BYTES) {
            chunk.resize(CHUNK_BYTES.min(bytes - offset), 0);
            let source = address + offset as u64;
            // SAFETY: passed on from the caller.
            unsafe { stream.copy(chunk.as_mut_ptr() as u64, source, chunk.len())? };
            if chunk != zeros[..chunk.len()] {
                chunks.push((source, std::mem::take(&mut chunk)));
            }
        }
        Ok(Self { address, bytes, chunks })
    }

    /// # Safety
    ///
    /// The same range is mapped again, and nothing else uses it.
    pub unsafe fn restore(&self, stream: &Stream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            stream.clear(self.address, self.bytes)?;
            let put_back = |(at, it): &(u64, Vec<u8>)| stream.copy(*at, it.as_ptr() as _, it.len());
            self.chunks.iter().try_for_each(put_back)
        }
    }
}
