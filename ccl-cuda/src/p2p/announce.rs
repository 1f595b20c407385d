//! Tells local peers of this rank's windows.

use std::ops::Range;
use std::sync::Arc;

use super::Sharing;
use super::mailbox::{Announcement, Letter, WindowMemory};
use super::sharing::Export;
use super::socket::Packet;
use crate::driver::{Device, pointer};

impl Announcement {
    pub fn is_shareable(&self) -> bool {
        !matches!(self.memory, WindowMemory::Unshareable)
    }

    /// This rank's own part of a window. The context must be current.
    pub fn of(device: &Device, range: &Range<u64>, allows_handle: bool) -> Self {
        let len = (range.end - range.start) as usize;
        let pieces = pointer::pieces(range.start, len).unwrap_or_default();
        let memory = match Export::of(device, &pieces) {
            Some(Export::Handle(handle)) if allows_handle => WindowMemory::Handle(handle),
            Some(Export::Pieces(memories)) => WindowMemory::Pieces(
                memories.into_iter().zip(pieces.iter().map(|piece| piece.bytes)).collect(),
            ),
            _ => WindowMemory::Unshareable,
        };
        let offset = pieces.first().map_or(0, |first| (range.start - first.start) as usize);
        Self { memory, offset, len }
    }
}

impl Sharing {
    /// Each of `peers` is a rank, and whether it uses this context. The window is at `start`.
    pub fn announce(&self, number: u32, own: &Announcement, start: u64, peers: &[(usize, bool)]) {
        let packet = |kind, values| Packet::new(kind, number.into(), values);
        let sizes = [own.len as u64, own.offset as u64];
        let mut letters: Vec<Letter> = Vec::new();
        let last = match &own.memory {
            WindowMemory::Handle(it) => {
                Packet { blob: it.0, ..packet(Packet::WINDOW_HANDLE, sizes) }
            }
            WindowMemory::Pieces(pieces) => {
                // A piece without a descriptor tells the peers that they cannot map the window.
                letters.extend(pieces.iter().map(|(memory, bytes)| {
                    let descriptor = memory.export().ok().map(Arc::new);
                    (packet(Packet::WINDOW_PIECE, [*bytes as u64, 0]), descriptor)
                }));
                packet(Packet::WINDOW, sizes)
            }
            WindowMemory::Address(_) | WindowMemory::Unshareable => packet(Packet::WINDOW, sizes),
        };
        for &(peer, shares_context) in peers {
            let last = match shares_context && last.kind == Packet::WINDOW_HANDLE {
                true => packet(Packet::WINDOW_ADDRESS, [own.len as u64, start]),
                false => last,
            };
            self.post(peer, letters.iter().cloned().chain([(last, None)]));
        }
    }

    pub fn withdraw_window(&self, number: u32, peer: usize) {
        self.post(peer, [(Packet::new(Packet::WINDOW_END, number.into(), [0; 2]), None)]);
    }
}
