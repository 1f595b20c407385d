//! What other threads send through the IPC mapper's sockets, and what arrives for them: windows,
//! and the new symmetric buffers after a suspension.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::socket::Packet;
use crate::driver::bindings::IpcHandle;
use crate::driver::pointer::MAX_PIECES;
use crate::driver::{Device, PhysicalMemory};
use crate::kernel::Status;

/// A failure wakes no waiter, so each looks this often.
const FAILURE_POLL: Duration = Duration::from_millis(5);

/// The windows that a communicator has at a time.
pub const MAX_WINDOWS: usize = 1 << 16;
/// No size from a peer is believed beyond this, so sums of them do not overflow.
const MAX_BYTES: usize = 1 << 46;

pub type Letter = (Packet, Option<Arc<OwnedFd>>);

/// How a window's memory can be reached.
pub enum WindowMemory {
    /// Each with its size.
    Pieces(Vec<(PhysicalMemory, usize)>),
    Handle(IpcHandle),
    /// The start of a window in `cudaMalloc` memory of this context.
    Address(u64),
    Unshareable,
}

/// One rank's part of a window.
pub struct Announcement {
    pub memory: WindowMemory,
    /// Where in that memory the window starts.
    pub offset: usize,
    pub len: usize,
}

impl Announcement {
    /// What a peer has said. A window that its memory does not cover is never mapped.
    fn checked(memory: WindowMemory, offset: usize, len: usize) -> Self {
        let room = match &memory {
            WindowMemory::Pieces(pieces) => pieces.iter().map(|it| it.1).sum(),
            _ => MAX_BYTES,
        };
        match offset.saturating_add(len) <= room && room <= MAX_BYTES {
            true => Self { memory, offset, len },
            false => Self { memory: WindowMemory::Unshareable, offset: 0, len },
        }
    }
}

/// What is known of a peer's part of a window.
#[derive(Clone)]
pub enum Standing {
    Registered(Arc<Announcement>),
    Deregistered,
    /// The peer has left without registering it.
    Never,
}

#[derive(Default)]
pub struct FromPeer {
    /// How many windows it has registered.
    announced: u32,
    windows: BTreeMap<u32, Arc<Announcement>>,
    /// Those of the window that it is sending. `None` is one that could not be opened.
    pieces: Vec<Option<(PhysicalMemory, usize)>>,
    pub symmetric_buffer: Option<nix::Result<Option<OwnedFd>>>,
    has_left: bool,
}

impl FromPeer {
    /// `None` if the peer may still register it.
    pub fn standing(&self, window: u32) -> Option<Standing> {
        match self.windows.get(&window) {
            Some(announcement) => Some(Standing::Registered(announcement.clone())),
            None if window < self.announced => Some(Standing::Deregistered),
            None => self.has_left.then_some(Standing::Never),
        }
    }
}

#[derive(Default)]
pub struct Mailbox {
    /// By rank.
    outgoing: Mutex<Vec<(usize, Letter)>>,
    incoming: Mutex<HashMap<usize, FromPeer>>,
    arrived: Condvar,
}

impl Mailbox {
    fn incoming(&self) -> MutexGuard<'_, HashMap<usize, FromPeer>> {
        self.incoming.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn outgoing(&self) -> MutexGuard<'_, Vec<(usize, Letter)>> {
        self.outgoing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The driver's calls are made outside the lock, which launches take.
    pub(super) fn deliver(
        &self,
        device: &Device,
        (peer, shares_context): (usize, bool),
        packet: &Packet,
        attached: nix::Result<Option<OwnedFd>>,
    ) {
        let (number, [first, second]) = (packet.buffer as u32, packet.values.map(|it| it as usize));
        let announce = |memory, offset| {
            let announcement = Arc::new(Announcement::checked(memory, offset, first));
            self.change(peer, |from| {
                // A part that may be mapped already is never replaced.
                let is_new = from.announced <= number && number < u32::MAX;
                from.announced = from.announced.max(number.saturating_add(1));
                (is_new && from.windows.len() < MAX_WINDOWS)
                    .then(|| from.windows.insert(number, announcement))
            });
        };
        match packet.kind {
            Packet::SYMMETRIC_BUFFER => {
                self.change(peer, |it| it.symmetric_buffer = Some(attached))
            }
            Packet::WINDOW_PIECE => {
                let import = |descriptor| PhysicalMemory::import(device, &descriptor).ok();
                let piece = attached.ok().flatten().and_then(import).map(|it| (it, first));
                let piece = piece.filter(|it| it.1 <= MAX_BYTES);
                let has_room = self.change(peer, |from| from.pieces.len() < MAX_PIECES);
                self.change(peer, |from| from.pieces.extend(has_room.then_some(piece)));
            }
            Packet::WINDOW => {
                let pieces = self.change(peer, |from| std::mem::take(&mut from.pieces));
                let pieces = pieces.into_iter().collect::<Option<Vec<_>>>();
                let memory = pieces.filter(|it| !it.is_empty()).map(WindowMemory::Pieces);
                announce(memory.unwrap_or(WindowMemory::Unshareable), second);
            }
            Packet::WINDOW_HANDLE => announce(WindowMemory::Handle(IpcHandle(packet.blob)), second),
            Packet::WINDOW_ADDRESS if shares_context => {
                announce(WindowMemory::Address(second as u64), 0)
            }
            _ => drop(self.change(peer, |from| from.windows.remove(&number))),
        }
    }

    pub(super) fn note_departure(&self, peer: usize) {
        self.change(peer, |from| from.has_left = true);
    }

    fn change<T>(&self, peer: usize, change: impl FnOnce(&mut FromPeer) -> T) -> T {
        let result = change(self.incoming().entry(peer).or_default());
        self.arrived.notify_all();
        result
    }

    /// Waits until `take` finds something from `peer`. It gives up at `deadline`, and on a failure.
    pub fn wait<T>(
        &self,
        peer: usize,
        (deadline, status): (Instant, &Status),
        mut take: impl FnMut(&mut FromPeer) -> Option<T>,
    ) -> Option<T> {
        let mut incoming = self.incoming();
        loop {
            let found = take(incoming.entry(peer).or_default());
            if found.is_some() || status.has_ended() || Instant::now() >= deadline {
                return found;
            }
            let woken = self.arrived.wait_timeout(incoming, FAILURE_POLL);
            incoming = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
