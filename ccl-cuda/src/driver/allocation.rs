//! The memory behind each [`GpuBuffer`](super::GpuBuffer), and how peers are cut off from it.
//!
//! A peer that is in the middle of a call when it fails goes on writing until its kernel notices.
//! Waiting for that could take for ever, since the peer may be frozen. So the buffer is *detached*:
//! it gets new physical memory at the same address, and the peer keeps the old.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use ccl_core::{Error, Result};

use super::{Device, Mapping, PhysicalMemory, Stream, VisibleGpu};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// No peer has been allowed to write this physical memory.
    Private,
    /// Peers may write it during calls.
    Exposed,
    /// A peer may be writing it now. This lasts only while there is no memory for a replacement.
    Unsettled,
    /// The old memory is gone, and mapping the new has failed.
    Unmapped,
}

struct Backing {
    mapping: Mapping,
    state: State,
    /// Whether a graph or a window has peers' addresses for it, which would go stale if it were detached.
    keeps_pages: bool,
}

pub(crate) struct Allocation {
    /// The addresses of the buffer's elements. The mapping may be longer.
    range: Range<u64>,
    device: Device,
    backing: Mutex<Backing>,
}

/// Buffers belong to no communicator, and any may be passed one by its address.
fn registry() -> MutexGuard<'static, BTreeMap<u64, Arc<Allocation>>> {
    static BY_START: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
    BY_START.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Set by the first [`detach`] that fails. Until then, calls need not look their buffers up.
static HAS_UNSETTLED: AtomicBool = AtomicBool::new(false);

impl Allocation {
    /// Zeroed memory, which lives at least until [`Allocation::deregister`].
    pub fn new(device: &Device, bytes: usize, mapped_bytes: usize) -> Result<Arc<Self>> {
        let (_memory, mapping) = allocate_and_map(device, mapped_bytes)?;
        grant_to_other_gpus(device, &mapping);
        let start = mapping.address();
        // SAFETY: the mapping is new.
        unsafe { Stream::new(device)?.clear(start, mapped_bytes)? };
        let backing = Mutex::new(Backing { mapping, state: State::Private, keeps_pages: false });
        let range = start..start + bytes as u64;
        let allocation = Arc::new(Self { range, device: device.clone(), backing });
        registry().insert(start, allocation.clone());
        Ok(allocation)
    }

    pub fn deregister(&self) {
        registry().remove(&self.range.start);
    }

    pub fn starting_at(address: u64) -> Option<Arc<Self>> {
        registry().get(&address).cloned()
    }

    pub fn range(&self) -> &Range<u64> {
        &self.range
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    fn backing(&self) -> MutexGuard<'_, Backing> {
        self.backing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that peers are about to be allowed to write it.
    pub fn mark_exposed(&self) {
        let state = &mut self.backing().state;
        if *state == State::Private {
            *state = State::Exposed;
        }
    }

    /// Notes that a graph or a window is about to get peers' addresses for it.
    pub fn keep_pages(&self) {
        self.backing().keeps_pages = true;
    }

    /// Whether [`detach`] would work for a call whose output is `output`. It replaces all of the
    /// memory, so nothing but that call may be using any.
    pub fn can_detach(&self, output: &Range<u64>) -> bool {
        *output == self.range && !self.backing().keeps_pages
    }

    /// Completes a [`detach`] that has failed. Every safe use of the memory starts with this.
    pub fn settle(&self) -> Result<()> {
        let mut backing = self.backing();
        if matches!(backing.state, State::Private | State::Exposed) {
            return Ok(());
        }
        self.replace_memory(&mut backing).map_err(|cause| {
            let problem = format_args!(
                "a peer may still write this buffer after a failed call, and it cannot be \
                 moved: {}",
                cause.problem()
            );
            let remedy = "drop the failed communicator on all ranks or free other GPU memory, and \
                          try again";
            Error::new(cause.kind(), problem, remedy)
        })
    }

    fn replace_memory(&self, backing: &mut Backing) -> Result<()> {
        let bytes = backing.mapping.bytes();
        let (memory, copy) = allocate_and_map(&self.device, bytes)?;
        let stream = Stream::new(&self.device)?;
        // SAFETY: both mappings hold `bytes`, and the copy is new. A racing write leaves some
        // value, and any bits are an element.
        unsafe {
            match backing.state {
                State::Unmapped => stream.clear(copy.address(), bytes)?,
                _ => stream.copy(copy.address(), self.range.start, bytes)?,
            }
        }
        backing.state = State::Unmapped;
        backing.mapping.unmap();
        backing.mapping.append(&memory, bytes)?;
        grant_to_other_gpus(&self.device, &backing.mapping);
        backing.state = State::Private;
        Ok(())
    }
}

fn allocate_and_map(device: &Device, bytes: usize) -> Result<(PhysicalMemory, Mapping)> {
    let memory = PhysicalMemory::for_rdma(device, bytes)?;
    let mut mapping = Mapping::reserve(device, bytes)?;
    mapping.append(&memory, bytes)?;
    Ok((memory, mapping))
}

/// Programs pass memory from `ncclMemAlloc` to kernels on any GPU that has peer access.
fn grant_to_other_gpus(device: &Device, mapping: &Mapping) {
    static WARNING: Once = Once::new();
    for other in VisibleGpu::all(device).filter(|gpu| gpu.has_access()).map(VisibleGpu::ordinal) {
        if let Err(error) = mapping.grant_last_piece(other) {
            WARNING.call_once(|| {
                log::warn!(
                    "kernels on GPU {other} cannot use a buffer of {device:?} ({}); copy it for \
                     them, or hide that GPU with CUDA_VISIBLE_DEVICES",
                    error.problem()
                );
            });
        }
    }
}

/// Cuts peers off from the `output` of a call that has failed, if they were allowed to write it.
/// If that cannot be done now, every safe use of the buffer tries again, or fails.
///
/// # Safety
///
/// Nothing in this process is using `output`.
pub unsafe fn detach(output: &Range<u64>) {
    let Some(allocation) = Allocation::starting_at(output.start) else { return };
    if !allocation.can_detach(output) {
        return;
    }
    let mut backing = allocation.backing();
    if backing.state == State::Exposed {
        backing.state = State::Unsettled;
    }
    drop(backing);
    if let Err(error) = allocation.settle() {
        HAS_UNSETTLED.store(true, Release);
        log::warn!("{error}");
    }
}

/// Fails if `address` is in a [`GpuBuffer`](super::GpuBuffer) that a peer of a failed call may
/// still write.
pub fn check_settled(address: u64) -> Result<()> {
    if !HAS_UNSETTLED.load(Acquire) {
        return Ok(());
    }
    let nearest = registry().range(..=address).next_back().map(|(_, it)| it.clone());
    nearest.filter(|it| it.range.contains(&address)).map_or(Ok(()), |it| it.settle())
}
