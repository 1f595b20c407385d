//! Windows on a GPU.

use std::ops::Range;

use ccl::gpu::{GpuBuffer, RawWindow};

use super::Window;
use crate::status::Result;

pub struct GpuWindow {
    pub raw: RawWindow,
    /// That of a device communicator's resource window.
    pub _memory: Option<GpuBuffer<u8>>,
}

impl Window for GpuWindow {
    fn number(&self) -> u32 {
        self.raw.number()
    }

    fn start(&self) -> *mut u8 {
        self.raw.as_ptr()
    }

    fn address(&self) -> Option<usize> {
        Some(self.raw.record() as usize)
    }

    fn await_peers(&self) -> Result<()> {
        Ok(self.raw.map_for_kernels()?)
    }

    fn peer_memory(&self, peer: usize) -> Result<Option<Range<usize>>> {
        Ok(self.raw.peer_memory(peer)?.map(|it| it.start.addr()..it.end.addr()))
    }
}
