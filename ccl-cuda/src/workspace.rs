//! A rank's private device memory: its state, queue counters, uploaded program and scratch.

use std::mem::offset_of;

use bytemuck::Zeroable;
use ccl_core::Result;

use crate::geometry::Geometry;
use crate::links::Links;
use crate::memory::Plain;
use crate::{Device, Status, Stream, abi};

pub struct Workspace(Plain);

impl Workspace {
    /// Enough for the longest group, and for rings of thousands of ranks.
    pub const PROGRAM_BYTES: usize = 4 << 20;
    /// What the planner keeps within.
    pub const SCRATCH_BYTES: usize = 4 << 20;
    /// The most ends of queues.
    pub const QUEUE_ENDS: usize = 1 << 17;

    const COUNTERS: usize = 1 << 20;
    const PROGRAM: usize = Self::COUNTERS + 16 * Self::QUEUE_ENDS;
    const SCRATCH: usize = Self::PROGRAM + Self::PROGRAM_BYTES;
    pub const BYTES: usize = Self::SCRATCH + Self::SCRATCH_BYTES;

    pub fn new(device: &Device, stream: &Stream, links: &Links, status: &Status) -> Result<Self> {
        let Links { arenas, geometry, island, seat: own, .. } = links;
        let workspace = Self(Plain::new(device, Self::BYTES)?);
        let state = abi::State {
            status: status.address(),
            queue_counters: workspace.at(Self::COUNTERS),
            abandoned: arenas.at(*own, Geometry::ABANDONED),
            flagged: arenas.at(*own, geometry.flagged()),
            flagged_bytes: geometry.flagged_bytes() as u32,
            rank: island[*own] as u32,
            neighbours: island.len() as u64 - 1,
            ..Zeroable::zeroed()
        };
        let mut bytes = bytemuck::bytes_of(&state).to_vec();
        for (seat, &rank) in island.iter().enumerate().filter(|(seat, _)| seat != own) {
            bytes.extend(bytemuck::bytes_of(&abi::Neighbour {
                outgoing: arenas.at(seat, geometry.greetings(*own)),
                incoming: arenas.at(*own, geometry.greetings(seat)),
                abandoned: arenas.at(seat, Geometry::ABANDONED),
                rank: rank as u64,
            }));
        }
        // SAFETY: the memory is new, and no island has so many ranks as to reach the counters.
        unsafe {
            stream.clear(workspace.at(0), Self::PROGRAM)?;
            stream.copy(workspace.state(), bytes.as_ptr() as u64, bytes.len())?;
        }
        Ok(workspace)
    }

    fn at(&self, offset: usize) -> u64 {
        self.0.address() + offset as u64
    }

    pub fn state(&self) -> u64 {
        self.at(0)
    }

    pub fn blocks_ended(&self) -> u64 {
        self.at(offset_of!(abi::State, blocks_ended))
    }

    pub fn program(&self) -> u64 {
        self.at(Self::PROGRAM)
    }

    pub fn scratch(&self) -> u64 {
        self.at(Self::SCRATCH)
    }
}
