//! Which of the caller's buffers the neighbours have mapped.
//!
//! A buffer is handed to the porter the first time that a large call uses it. It is known by the
//! driver's identity for it, so a new buffer at an old address starts afresh.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use ccl_core::Result;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::driver::{IpcHandle, cuda, system_error};
use crate::memory::Physical;
use crate::pointer::{self, Pieces};
use crate::{Device, Status, buffer};

/// Further buffers go through staging, until some of these are freed.
pub const MAX_SHARES: usize = 1024;
/// How long a registration or a capture waits for the neighbours' porters.
const PATIENCE: Duration = Duration::from_millis(500);

/// In place of an address, says that a neighbour will never have one.
pub const REFUSED: u64 = 1;

/// A run of pieces that the neighbours have been asked to map.
pub struct Share {
    pub id: u64,
    pub pieces: Pieces,
    pub is_from_malloc: bool,
    /// Each neighbour's address for its start, 0 while it has none, or [`REFUSED`].
    pub addresses: Box<[AtomicU64]>,
    /// Whether a graph has its addresses, and may use them at any time.
    pub is_captured: AtomicBool,
}

impl Share {
    pub fn range(&self) -> Range<u64> {
        let bytes: usize = self.pieces.iter().map(|piece| piece.bytes).sum();
        self.pieces[0].start..self.pieces[0].start + bytes as u64
    }

    /// Neighbour `index`'s address for `address`, if it has the buffer mapped.
    pub fn translate(&self, index: usize, address: u64) -> Option<u64> {
        let start = Some(self.addresses[index].load(Acquire)).filter(|start| *start > REFUSED)?;
        Some(start + (address - self.pieces[0].start))
    }

    /// Waits a little while, until no neighbour's address `is_behind`.
    fn await_neighbours(&self, is_behind: impl Fn(u64) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while self.addresses.iter().any(|it| is_behind(it.load(Acquire)))
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

/// What the porter sends for a share. It is taken while the buffer is sure to be alive.
pub enum Export {
    Pieces(Vec<Physical>),
    Handle(IpcHandle),
}

#[derive(Default)]
pub struct Table {
    pub shares: HashMap<Pieces, Arc<Share>>,
    /// For the porter to send.
    pub fresh: Vec<(Arc<Share>, Export)>,
    /// For the porter to withdraw, once the launches so far have ended.
    pub retired: Vec<(Arc<Share>, u64)>,
    registered: Vec<Range<u64>>,
    issued: u64,
}

/// What a call would have the neighbours do with a buffer.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub writes: bool,
    pub is_captured: bool,
}

pub struct Sharing {
    table: Mutex<Table>,
    /// Wakes the porter.
    pub alarm: EventFd,
    pub device: Device,
    /// For each neighbour, whether it uses this rank's context.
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
        let alarm = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let alarm = alarm.map_err(system_error("make an event descriptor"))?;
        let (table, device) = (Mutex::default(), device.clone());
        Ok(Self { table, alarm, device, shares_context, shares_malloc, status })
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The share that covers `bytes` at `start`, if there may be one. The context must be current.
    pub fn find(&self, start: u64, bytes: usize, usage: Usage) -> Option<Arc<Share>> {
        let pieces = pointer::pieces(start, bytes).filter(|pieces| !pieces.is_empty())?;
        let mut table = self.table();
        let covers = |range: &Range<u64>| range.start <= start && start + bytes as u64 <= range.end;
        let is_registered = table.registered.iter().any(covers);
        // A write may land after an abort, and other memory may get new pages between replays.
        let is_pledged = || is_registered || pieces.len() == 1 && buffer::is_ours(pieces[0].start);
        if (usage.writes || usage.is_captured) && !is_pledged() {
            return None;
        }
        let known = table.shares.get(&pieces).cloned();
        let share = known.or_else(|| self.add(&mut table, pieces, is_registered))?;
        drop(table);
        // A graph keeps whichever way it is captured with.
        if usage.is_captured && !share.is_captured.swap(true, Relaxed) {
            share.await_neighbours(|address| address == 0);
        }
        Some(share)
    }

    fn add(&self, table: &mut Table, pieces: Pieces, is_registered: bool) -> Option<Arc<Share>> {
        let is_from_malloc = pieces[0].is_from_malloc();
        // CUDA leaves it undefined what freeing such memory does while a peer has it open.
        let is_refused = is_from_malloc && !(self.shares_malloc || is_registered);
        if is_refused || table.shares.len() >= MAX_SHARES {
            return None;
        }
        let export = if is_from_malloc {
            let _entered = self.device.enter_relaxed().ok()?;
            let mut handle = IpcHandle([0; 64]);
            // SAFETY: the driver only looks the address up, and stores the handle.
            let made = unsafe { (cuda().cuIpcGetMemHandle)(&mut handle, pieces[0].start) };
            (made.is_ok() && pieces.len() == 1).then_some(Export::Handle(handle))?
        } else {
            let behind = |piece: &pointer::Piece| Physical::behind(&self.device, piece.start);
            Export::Pieces(pieces.iter().map(behind).collect::<Option<_>>()?)
        };
        table.issued += 1;
        let start = pieces[0].start;
        let address =
            |&is_same: &bool| AtomicU64::new(if is_same && is_from_malloc { start } else { 0 });
        let share = Arc::new(Share {
            id: table.issued,
            pieces: pieces.clone(),
            is_from_malloc,
            addresses: self.shares_context.iter().map(address).collect(),
            is_captured: AtomicBool::new(false),
        });
        table.shares.insert(pieces, share.clone());
        table.fresh.push((share.clone(), export));
        let _ = self.alarm.write(1);
        Some(share)
    }

    /// The context must be current.
    pub fn register(self: &Arc<Self>, start: u64, bytes: usize) -> Registration {
        let range = start..start + bytes as u64;
        self.table().registered.push(range.clone());
        if let Some(share) = self.find(start, bytes, Usage::default()) {
            share.await_neighbours(|address| address == 0);
        }
        Registration { sharing: Arc::downgrade(self), range }
    }

    /// Memory from `cudaMalloc` stays open only as long as some registration is in it.
    fn deregister(&self, range: &Range<u64>) {
        let mut table = self.table();
        let Table { shares, registered, retired, .. } = &mut *table;
        if let Some(index) = registered.iter().position(|other| other == range) {
            registered.swap_remove(index);
        }
        let is_unwanted = |share: &Share| {
            let whole = share.range();
            share.is_from_malloc
                && whole.contains(&range.start)
                && !(self.shares_malloc || share.is_captured.load(Relaxed))
                && !registered.iter().any(|other| whole.contains(&other.start))
        };
        let Some((_, share)) = shares.extract_if(|_, share| is_unwanted(share)).next() else {
            return;
        };
        let launch = self.status.issued();
        retired.push((share.clone(), launch));
        drop(table);
        let _ = self.alarm.write(1);
        // Otherwise the porter cannot ask yet, and may never.
        if !self.status.is_troubled() && self.status.ended() >= launch {
            share.await_neighbours(|address| address > REFUSED);
        }
    }
}

/// Lets the ranks on this host read and write a buffer directly, until it is dropped.
#[derive(Default)]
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
