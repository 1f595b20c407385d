//! One rank's part of a window, mapped into this process.

use std::sync::Arc;

use ccl_core::{Error, Result};

use crate::driver::pointer::Piece;
use crate::driver::{Device, MallocMemory, Reservation, View};
use crate::p2p::{Announcement, WindowMemory};

pub struct MappedPart {
    /// That of the window's first byte.
    pub address: u64,
    /// Whether it is where the window's flat layout says.
    pub is_flat: bool,
    _views: Vec<View>,
    _opened: Option<MallocMemory>,
}

impl MappedPart {
    /// `place` is where in a reservation its pieces go. Without one they get their own.
    pub fn new(
        device: &Device,
        (rank, part): (usize, &Announcement),
        place: Option<(&Arc<Reservation>, usize)>,
    ) -> Result<Self> {
        let (mut views, mut opened) = (Vec::new(), None);
        let start = match &part.memory {
            WindowMemory::Address(address) => *address,
            WindowMemory::Handle(it) => {
                let start = opened.insert(MallocMemory::open(device, *it)?).address();
                let _entered = device.enter_relaxed()?;
                let end = start + (part.offset + part.len) as u64;
                if Piece::at(start).is_none_or(|it| it.start + (it.bytes as u64) < end) {
                    return Err(Error::garbled(rank, "a window within its memory"));
                }
                start
            }
            WindowMemory::Pieces(pieces) => {
                let (reservation, first) = match place {
                    Some((reservation, first)) => (reservation.clone(), first),
                    None => (Reservation::new(device, pieces.iter().map(|it| it.1).sum())?, 0),
                };
                let mut next = first;
                for (memory, bytes) in pieces {
                    views.push(reservation.map(next, memory, *bytes)?);
                    next += bytes;
                }
                reservation.address() + first as u64
            }
            WindowMemory::Unshareable => {
                let problem = format_args!("the window's memory on rank {rank} cannot be shared");
                return Err(Error::invalid(problem, "allocate windows with ncclMemAlloc"));
            }
        };
        let (address, is_flat) = (start + part.offset as u64, place.is_some());
        Ok(Self { address, is_flat, _views: views, _opened: opened })
    }
}
