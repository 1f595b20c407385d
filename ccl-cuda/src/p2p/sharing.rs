//! Which of the caller's buffers the local peers have mapped.
//!
//! A buffer is handed to the IPC mapper the first time that a large call uses it. It is known by the
//! driver's identity for it, so a new buffer at an old address starts afresh.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use ccl_core::Result;
use ccl_socket::system_error;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::mailbox::{Letter, Mailbox};
use crate::driver::allocation::Allocation;
use crate::driver::bindings::{IpcHandle, cuda};
use crate::driver::pointer::{self, Pieces};
use crate::driver::{Device, PhysicalMemory};
use crate::kernel::Status;

/// Further buffers go through staging, until some of these are freed.
pub const MAX_SHARED_BUFFERS: usize = 1024;
/// How long a registration or a capture waits for the local peers' IPC mappers.
const MAPPING_TIMEOUT: Duration = Duration::from_millis(500);

/// In place of an address, says that a local peer will never have one.
pub const REFUSED: u64 = 1;

/// A run of pieces that the local peers have been asked to map.
pub struct SharedBuffer {
    pub id: u64,
    pub pieces: Pieces,
    pub is_from_malloc: bool,
    /// Each local peer's address for its start, 0 while it has none, or [`REFUSED`].
    pub addresses: Box<[AtomicU64]>,
    /// Whether a graph has its addresses, and may use them at any time.
    pub is_captured: AtomicBool,
}

impl SharedBuffer {
    pub fn range(&self) -> Range<u64> {
        let bytes: usize = self.pieces.iter().map(|piece| piece.bytes).sum();
        self.pieces[0].start..self.pieces[0].start + bytes as u64
    }

    /// Local peer `index`'s address for `address`, if it has the buffer mapped.
    pub fn translate(&self, index: usize, address: u64) -> Option<u64> {
        let start = Some(self.addresses[index].load(Acquire)).filter(|start| *start > REFUSED)?;
        Some(start + (address - self.pieces[0].start))
    }

    /// Waits until `is_pending` holds for no local peer's address, or for [`MAPPING_TIMEOUT`].
    fn await_peers(&self, is_pending: impl Fn(u64) -> bool) {
        let deadline = Instant::now() + MAPPING_TIMEOUT;
        while self.addresses.iter().any(|it| is_pending(it.load(Acquire)))
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

/// What the IPC mapper sends for a buffer. It is taken while the buffer is sure to be alive.
pub enum Export {
    Pieces(Vec<PhysicalMemory>),
    Handle(IpcHandle),
}

impl Export {
    pub fn of(device: &Device, pieces: &Pieces) -> Option<Self> {
        if !pieces.first()?.is_from_malloc() {
            let behind = |piece: &pointer::Piece| PhysicalMemory::behind(device, piece.start);
            return pieces.iter().map(behind).collect::<Option<_>>().map(Self::Pieces);
        }
        let _entered = device.enter_relaxed().ok()?;
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: the driver only looks the address up, and stores the handle.
        let made = unsafe { (cuda().cuIpcGetMemHandle)(&mut handle, pieces[0].start) };
        (made.is_ok() && pieces.len() == 1).then_some(Self::Handle(handle))
    }
}

#[derive(Default)]
pub struct Table {
    pub buffers: HashMap<Pieces, Arc<SharedBuffer>>,
    /// For the IPC mapper to send.
    pub unsent: Vec<(Arc<SharedBuffer>, Export)>,
    /// For the IPC mapper to withdraw, once the launches so far have ended.
    pub retired: Vec<(Arc<SharedBuffer>, u64)>,
    registered: Vec<Range<u64>>,
    issued: u64,
}

/// Which of a call's outputs the local peers may write directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerWrites {
    /// Registered memory, and any part of a `GpuBuffer`. A write may land after the call has failed.
    Shared,
    /// Registered memory, and a `GpuBuffer` that the caller can [detach](crate::allocation::detach).
    Detachable,
}

/// What a call would have the local peers do with a buffer.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// `None` if they only read it.
    pub writes: Option<PeerWrites>,
    pub is_captured: bool,
}

pub struct Sharing {
    table: Mutex<Table>,
    pub mailbox: Mailbox,
    /// Wakes the IPC mapper.
    pub wakeup: EventFd,
    pub device: Device,
    /// For each local peer, whether it uses this rank's context.
    pub shares_context: Vec<bool>,
    shares_malloc: bool,
    pub status: Arc<Status>,
}

impl Sharing {
    pub fn new(
        device: &Device,
        shares_context: Vec<bool>,
        shares_malloc: bool,
        status: Arc<Status>,
    ) -> Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let wakeup = wakeup.map_err(|cause| system_error("make an event descriptor", cause))?;
        let (table, device) = (Mutex::default(), device.clone());
        Ok(Self {
            table,
            mailbox: Mailbox::default(),
            wakeup,
            device,
            shares_context,
            shares_malloc,
            status,
        })
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the IPC mapper send `letters` to the mailbox of the rank `peer`.
    pub(super) fn post(&self, peer: usize, letters: impl IntoIterator<Item = Letter>) {
        self.mailbox.outgoing().extend(letters.into_iter().map(|letter| (peer, letter)));
        let _ = self.wakeup.write(1);
    }

    /// The shared buffer that covers `bytes` at `start`, if there may be one. The context must be current.
    pub fn find(&self, start: u64, bytes: usize, usage: Usage) -> Option<Arc<SharedBuffer>> {
        let pieces = pointer::pieces(start, bytes).filter(|pieces| !pieces.is_empty())?;
        let range = start..start + bytes as u64;
        // A write may land after an abort, and other memory may get new pages between replays.
        let needs_opt_in = usage.writes.is_some() || usage.is_captured;
        let allocation = (needs_opt_in && pieces.len() == 1)
            .then(|| Allocation::starting_at(pieces[0].start))
            .flatten()
            .filter(|it| usage.writes != Some(PeerWrites::Detachable) || it.can_detach(&range));
        if let Some(allocation) = &allocation {
            if usage.writes.is_some() {
                allocation.mark_exposed();
            }
            if usage.is_captured {
                allocation.keep_pages();
            }
        }
        let mut table = self.table();
        let covers = |other: &Range<u64>| other.start <= range.start && range.end <= other.end;
        let is_registered = table.registered.iter().any(covers);
        if needs_opt_in && !is_registered && allocation.is_none() {
            return None;
        }
        let known = table.buffers.get(&pieces).cloned();
        let buffer = known.or_else(|| self.add(&mut table, pieces, is_registered))?;
        drop(table);
        // A graph that is captured with staging stages in every replay, so this is worth a wait.
        if usage.is_captured && !buffer.is_captured.swap(true, Relaxed) {
            buffer.await_peers(|address| address == 0);
        }
        Some(buffer)
    }

    fn add(
        &self,
        table: &mut Table,
        pieces: Pieces,
        is_registered: bool,
    ) -> Option<Arc<SharedBuffer>> {
        let is_from_malloc = pieces[0].is_from_malloc();
        // CUDA leaves it undefined what freeing such memory does while a peer has it open.
        let is_refused = is_from_malloc && !(self.shares_malloc || is_registered);
        if is_refused || table.buffers.len() >= MAX_SHARED_BUFFERS {
            return None;
        }
        let export = Export::of(&self.device, &pieces)?;
        table.issued += 1;
        let start = pieces[0].start;
        let address =
            |&is_same: &bool| AtomicU64::new(if is_same && is_from_malloc { start } else { 0 });
        let buffer = Arc::new(SharedBuffer {
            id: table.issued,
            pieces: pieces.clone(),
            is_from_malloc,
            addresses: self.shares_context.iter().map(address).collect(),
            is_captured: AtomicBool::new(false),
        });
        table.buffers.insert(pieces, buffer.clone());
        table.unsent.push((buffer.clone(), export));
        let _ = self.wakeup.write(1);
        Some(buffer)
    }

    /// The context must be current.
    pub fn register(self: &Arc<Self>, start: u64, bytes: usize) -> Registration {
        let range = start..start + bytes as u64;
        self.table().registered.push(range.clone());
        if let Some(buffer) = self.find(start, bytes, Usage::default()) {
            buffer.await_peers(|address| address == 0);
        }
        Registration { sharing: Arc::downgrade(self), range }
    }

    /// Memory from `cudaMalloc` stays open only as long as some registration is in it.
    fn deregister(&self, range: &Range<u64>) {
        let mut table = self.table();
        let Table { buffers, registered, retired, .. } = &mut *table;
        if let Some(index) = registered.iter().position(|other| other == range) {
            registered.swap_remove(index);
        }
        let is_unwanted = |buffer: &SharedBuffer| {
            let whole = buffer.range();
            buffer.is_from_malloc
                && whole.contains(&range.start)
                && !(self.shares_malloc || buffer.is_captured.load(Relaxed))
                && !registered.iter().any(|other| whole.contains(&other.start))
        };
        let Some((_, buffer)) = buffers.extract_if(|_, buffer| is_unwanted(buffer)).next() else {
            return;
        };
        let launch = self.status.issued();
        retired.push((buffer.clone(), launch));
        drop(table);
        let _ = self.wakeup.write(1);
        // Otherwise the IPC mapper cannot ask yet, and may never.
        if !self.status.is_failed() && self.status.ended() >= launch {
            buffer.await_peers(|address| address > REFUSED);
        }
    }
}

/// Lets the ranks on this host read and write a buffer directly, until it is dropped.
#[derive(Default)]
#[doc(alias = "ncclCommRegister")]
pub struct Registration {
    sharing: Weak<Sharing>,
    range: Range<u64>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(sharing) = self.sharing.upgrade() {
            sharing.deregister(&self.range);
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registration({:#x?})", self.range)
    }
}
