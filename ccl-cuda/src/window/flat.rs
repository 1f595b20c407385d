//! The addresses that NCCL's device API expects: a team's parts of a window lie side by side, a
//! multiple of 4 GiB apart.

use std::sync::{Arc, Weak};

use ccl_core::Result;

use crate::driver::{Device, PhysicalMemory, Reservation};
use crate::p2p::{Announcement, WindowMemory};

const STRIDE_UNIT: usize = 1 << 32;

/// Where kernels find a window.
#[derive(Clone, Copy, Debug, Default)]
pub struct FlatLayout {
    /// The first byte of the part of the team's first rank.
    pub base: u64,
    /// From one rank's part to the next, in units of 4 GiB.
    pub stride: u32,
}

/// One window's room, which is the same for each rank of the team.
pub struct Slot {
    pub reservation: Arc<Reservation>,
    stride: usize,
    start: usize,
    /// How far after `start` the window begins, and the room ends.
    lead: usize,
    bytes: usize,
    granule: usize,
}

/// The bytes of a part's pieces from the window's start on.
fn extent(part: &Announcement) -> Option<usize> {
    let WindowMemory::Pieces(pieces) = &part.memory else { return None };
    pieces.iter().map(|piece| piece.1).sum::<usize>().checked_sub(part.offset)
}

impl Slot {
    pub fn layout(&self) -> FlatLayout {
        let base = self.reservation.address() + (self.start + self.lead) as u64;
        FlatLayout { base, stride: (self.stride / STRIDE_UNIT) as u32 }
    }

    /// Where in the reservation the first piece of team member `index` goes, if its part fits.
    pub fn place(&self, index: usize, part: &Announcement) -> Option<usize> {
        let gap = self.lead.checked_sub(part.offset).filter(|gap| gap % self.granule == 0)?;
        (self.lead + extent(part)? <= self.bytes).then_some(index * self.stride + self.start + gap)
    }
}

/// Hands out slots. Windows share a reservation, or a few thousand would use up the address space.
#[derive(Default)]
pub struct Arena {
    reservation: Weak<Reservation>,
    stride: usize,
    used: usize,
}

impl Arena {
    /// A slot for a team of `ranks`, that fits `own` and as many of `others` as it can.
    pub fn slot<'a>(
        &mut self,
        device: &Device,
        ranks: usize,
        own: &'a Announcement,
        others: impl Iterator<Item = &'a Announcement>,
    ) -> Result<Option<Slot>> {
        let Some(own_extent) = extent(own) else { return Ok(None) };
        let granule = PhysicalMemory::granularity(device)?;
        let (mut lead, mut longest) = (own.offset, own_extent);
        for part in others.filter(|part| part.offset % granule == own.offset % granule) {
            (lead, longest) = (lead.max(part.offset), longest.max(extent(part).unwrap_or(0)));
        }
        let bytes = (lead + longest).next_multiple_of(granule);
        let reservation = match self.reservation.upgrade() {
            Some(reservation) if self.used + bytes <= self.stride => reservation,
            _ => {
                let stride = bytes.next_multiple_of(STRIDE_UNIT);
                let reservation = Reservation::new(device, ranks * stride)?;
                *self = Self { reservation: Arc::downgrade(&reservation), stride, used: 0 };
                reservation
            }
        };
        let (stride, start) = (self.stride, self.used);
        self.used += bytes;
        Ok(Some(Slot { reservation, stride, start, lead, bytes, granule }))
    }
}
