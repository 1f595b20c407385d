//! Relayed puts on their way into this rank's windows.
//!
//! The relay's thread makes no CUDA call, since the driver may queue one behind the very kernel that
//! waits for the data. It leaves the data in a ring of pinned memory, which a waiting kernel empties.
//! If none does, another thread launches a kernel for that.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::system_error;

use super::lock;
use crate::driver::{AsStream, Device, HostMemory, Stream};
use crate::kernel::abi::{
    InboundRing, LandPuts, MAX_THREADS, Put, RELAY_DEPTH, RELAY_PIECE_BYTES, RELAY_SLOT_BYTES,
};
use crate::kernel::{Grid, Kernels, Status};

/// How long a piece is left to a kernel that may be waiting.
const GRACE: Duration = Duration::from_micros(50);
/// A kernel copies a full ring much sooner, unless its context has been preempted or has crashed.
const LONGEST_LANDING: Duration = Duration::from_secs(1);

struct Ring {
    memory: HostMemory,
    is_closed: AtomicBool,
}

impl Ring {
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: callers name an aligned word of the header, which is only used atomically.
        unsafe { AtomicU32::from_ptr(self.memory.as_ptr().add(offset).cast()) }
    }

    /// The pieces that have been posted, and those that have landed.
    fn counts(&self) -> [u32; 2] {
        let landed = self.word(offset_of!(InboundRing, counts) + size_of::<u32>()).load(Acquire);
        [self.word(offset_of!(InboundRing, counts)).load(Acquire), landed]
    }

    /// The fields of the [`Put`] in `slot`.
    fn piece(&self, slot: usize) -> &[AtomicU64; 3] {
        let offset = offset_of!(InboundRing, pieces) + slot % RELAY_DEPTH * size_of::<Put>();
        // SAFETY: it is aligned and in the header, and the host only uses it atomically.
        unsafe { &*self.memory.as_ptr().add(offset).cast() }
    }

    fn land_unawaited_pieces(&self, device: &Device, kernels: &Kernels) -> Result<()> {
        let (_entered, stream) = (device.enter_relaxed()?, Stream::new(device)?);
        while !self.is_closed.load(Acquire) {
            let [posted, landed] = self.counts();
            if posted == landed {
                thread::park();
                continue;
            }
            thread::sleep(GRACE);
            if self.counts()[1] == landed {
                let arguments = LandPuts { inbound: self.memory.address() };
                // SAFETY: the ring outlives the wait below, and its pieces name only live windows.
                unsafe { kernels.launch(&arguments, Grid::new(1, MAX_THREADS), stream.as_raw())? };
                stream.synchronize()?;
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Writer {
    windows: BTreeMap<u32, Range<u64>>,
    window_of_slot: [u32; RELAY_DEPTH],
    /// It starts with the first piece.
    thread: Option<JoinHandle<()>>,
}

pub struct Inbound {
    ring: Arc<Ring>,
    writer: Mutex<Writer>,
    kernels: Arc<Kernels>,
    status: Arc<Status>,
    /// How long a full ring may stay full.
    timeout: Duration,
    device: Device,
}

impl Inbound {
    pub fn new(
        device: &Device,
        kernels: Arc<Kernels>,
        status: Arc<Status>,
        timeout: Duration,
    ) -> Result<Self> {
        let bytes = size_of::<InboundRing>() + RELAY_DEPTH * RELAY_SLOT_BYTES;
        let memory = HostMemory::zeroed(device, bytes)?;
        let ring = Arc::new(Ring { memory, is_closed: AtomicBool::new(false) });
        Ok(Self {
            ring,
            writer: Mutex::default(),
            kernels,
            status,
            timeout,
            device: device.clone(),
        })
    }

    /// That of the [`InboundRing`].
    pub fn address(&self) -> u64 {
        self.ring.memory.address()
    }

    pub fn add_window(&self, number: u32, range: Range<u64>) {
        lock(&self.writer).windows.insert(number, range);
    }

    /// Once this returns, nothing is written into the window.
    pub fn remove_window(&self, number: u32) {
        let mut writer = lock(&self.writer);
        writer.windows.remove(&number);
        for slot in (0..RELAY_DEPTH).filter(|slot| writer.window_of_slot[*slot] == number) {
            let [.., bytes] = self.ring.piece(slot);
            bytes.store(0, SeqCst);
        }
        let (is_landing, start) = (self.ring.word(offset_of!(InboundRing, lock)), Instant::now());
        let has_crashed = || Stream::new(&self.device).and_then(|it| it.check()).is_err();
        while is_landing.load(SeqCst) != 0 && (start.elapsed() < LONGEST_LANDING || !has_crashed())
        {
            thread::yield_now();
        }
    }

    /// Queues `data` for a window, and waits if the ring is full. Data for a window that has just
    /// been deregistered is dropped.
    pub fn write(&self, window: u32, offset: usize, data: &[u8]) -> Result<()> {
        for (part, index) in data.chunks(RELAY_PIECE_BYTES).zip(0..) {
            let mut writer = self.lock_with_room()?;
            let Some(range) = writer.windows.get(&window) else { break };
            if offset.saturating_add(data.len()) as u64 > range.end - range.start {
                return Err(Error::invalid("a put is outside its window", "report this"));
            }
            let target = range.start + (offset + index * RELAY_PIECE_BYTES) as u64;
            let posted = self.ring.counts()[0];
            let slot = posted as usize % RELAY_DEPTH;
            // The data starts as far into its slot as lets it move in whole vectors.
            let start = size_of::<InboundRing>() + slot * RELAY_SLOT_BYTES + target as usize % 16;
            // SAFETY: the slot has room for a piece, kernels are done with it, and we hold the lock.
            unsafe {
                self.ring
                    .memory
                    .as_ptr()
                    .add(start)
                    .copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            writer.window_of_slot[slot] = window;
            let fields = [target, self.address() + start as u64, part.len() as u64];
            self.ring.piece(slot).iter().zip(fields).for_each(|(at, it)| at.store(it, Relaxed));
            self.ring.word(offset_of!(InboundRing, counts)).store(posted.wrapping_add(1), Release);
            match &writer.thread {
                Some(thread) => thread.thread().unpark(),
                None => writer.thread = Some(self.start_thread()?),
            }
        }
        Ok(())
    }

    fn lock_with_room(&self) -> Result<MutexGuard<'_, Writer>> {
        let start = Instant::now();
        loop {
            let (writer, [posted, landed]) = (lock(&self.writer), self.ring.counts());
            if posted.wrapping_sub(landed) < RELAY_DEPTH as u32 || writer.windows.is_empty() {
                return Ok(writer);
            }
            drop(writer);
            if self.status.has_ended() || start.elapsed() > self.timeout {
                let remedy = "look for a kernel that keeps all others from starting";
                return Err(Error::new(ErrorKind::Timeout, "the GPU takes no more puts", remedy));
            }
            if start.elapsed() < 20 * GRACE { thread::yield_now() } else { thread::sleep(GRACE) }
        }
    }

    fn start_thread(&self) -> Result<JoinHandle<()>> {
        let (ring, device) = (self.ring.clone(), self.device.clone());
        let (kernels, status) = (self.kernels.clone(), self.status.clone());
        let run = move || {
            let _ =
                ring.land_unawaited_pieces(&device, &kernels).map_err(|it| status.fail_network(it));
        };
        let thread = thread::Builder::new().name("ccl-inbound".into()).spawn(run);
        thread.map_err(|cause| system_error("start a thread", cause))
    }

    /// Forgets all windows, and waits until no kernel of its own is left.
    pub fn close(&self) {
        self.ring.is_closed.store(true, Release);
        let mut writer = lock(&self.writer);
        writer.windows.clear();
        let thread = writer.thread.take();
        drop(writer);
        let _ = thread.inspect(|it| it.thread().unpark()).map(JoinHandle::join);
    }
}
