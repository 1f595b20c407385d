//! Communicators and allocations in host memory.

use std::ffi::c_int;
use std::ops::Range;

use ccl::Communicator;
use ccl::raw::{OneSidedCall, RawWindow};
use memmap2::MmapMut;

use super::{Backend, Calls, Resource, Stream, Window};
use crate::status::{Code, Failure, Result};

impl Backend for Communicator {
    super::forward_shared_methods!();

    fn statistics(&self) -> ccl::Result<ccl::Statistics> {
        Ok(self.statistics())
    }

    fn ordinal(&self) -> Option<c_int> {
        None
    }

    fn prepare(&self, _: Calls) -> Result<()> {
        Ok(())
    }

    fn run(&self, calls: Calls) -> Result<()> {
        debug_assert!(calls.scalars.is_empty(), "the host reads factors at the call");
        // SAFETY: C vouches for the buffers of `Calls`.
        Ok(unsafe { self.run_raw(calls.entries) }?)
    }

    fn abort_if_busy(&self) {}

    fn drain(&self) -> ccl::Result<()> {
        self.check()
    }

    fn register(&self, _: *mut u8, _: usize) -> ccl::Result<Resource> {
        Ok(Box::new(()))
    }

    fn register_window(&self, start: *mut u8, len: usize, _: c_int) -> Result<Box<dyn Window>> {
        // SAFETY: C keeps a window's memory until it deregisters it or frees the communicator.
        let raw = unsafe { self.register_window_raw(start, len) }?;
        Ok(Box::new(HostWindow { raw, len, rank: self.rank(), ranks: self.size() }))
    }

    fn prepare_one_sided(&self, calls: &[OneSidedCall], _: &[Stream]) -> Result<()> {
        Ok(self.prepare_one_sided(calls)?)
    }

    fn one_sided(&self, calls: &[OneSidedCall], _: &[Stream]) -> Result<()> {
        // SAFETY: C vouches for the sources of its puts.
        Ok(unsafe { self.one_sided_raw(calls) }?)
    }
}

struct HostWindow {
    raw: RawWindow,
    len: usize,
    rank: usize,
    ranks: usize,
}

impl Window for HostWindow {
    fn number(&self) -> u32 {
        self.raw.number()
    }

    fn start(&self) -> *mut u8 {
        self.raw.as_ptr()
    }

    fn peer_memory(&self, peer: usize) -> Result<Option<Range<usize>>> {
        if peer >= self.ranks {
            let remedy = format_args!("name a peer below {}", self.ranks);
            return Err(Failure::argument(format_args!("there is no rank {peer}"), remedy));
        }
        let start = self.start().expose_provenance();
        Ok((peer == self.rank).then(|| start..start + self.len))
    }
}

/// Whole pages, since windows must start on one.
pub fn allocate(len: usize) -> Result<(*mut u8, Resource)> {
    let mut memory = MmapMut::map_anon(len).map_err(|cause| {
        let text = format_args!("cannot allocate {len} bytes: {cause}; ask for fewer");
        Failure::new(Code::SystemError, text)
    })?;
    Ok((memory.as_mut_ptr(), Box::new(memory)))
}
