//! What the driver knows about callers' buffers. The context must be current.

use std::ptr;

use ccl_core::{Error, Result};
use smallvec::SmallVec;

use crate::driver::bindings::cuda;

const DEVICE_POINTER: u32 = 3;
const BUFFER_ID: u32 = 7;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MEMORY_BLOCK_ID: u32 = 20;
const IS_FROM_MALLOC: u32 = 10;

/// A buffer of more pieces is never shared.
pub const MAX_PIECES: usize = 256;

/// Each is zero for an address that the driver does not know.
#[inline]
fn attributes<const N: usize>(names: [u32; N], address: u64) -> [u64; N] {
    let mut values = [0; N];
    let places = values.each_mut().map(ptr::from_mut);
    // SAFETY: no attribute is longer than eight bytes, and the driver only looks the address up.
    unsafe { (cuda().cuPointerGetAttributes)(N as u32, names.as_ptr(), places.as_ptr(), address) };
    values
}

/// Refuses a range that kernels cannot reach. `name` says which buffer it is.
#[inline]
pub fn check(name: &str, start: u64, bytes: usize) -> Result<()> {
    let (mut at, end) = (start, start + bytes as u64);
    while at < end {
        let [seen, first, size] = attributes([DEVICE_POINTER, RANGE_START, RANGE_SIZE], at);
        // Only memory from the virtual-memory API goes on in the next range.
        let is_cut = first + size < end && attributes([IS_FROM_MALLOC], at) != [0];
        if seen != at || first + size <= at || is_cut {
            return Err(unreachable(name, start, bytes, seen == at || at > start));
        }
        at = first + size;
    }
    Ok(())
}

#[cold]
fn unreachable(name: &str, start: u64, bytes: usize, is_too_short: bool) -> Error {
    if is_too_short {
        let problem = format_args!("the allocation of the {name} at {start:#x} ends too soon");
        return Error::invalid(problem, format_args!("pass {bytes} bytes, or a lower count"));
    }
    let problem = format_args!("the GPU cannot reach the {name} at {start:#x}");
    Error::invalid(problem, "pass memory of this GPU, or pinned or managed memory")
}

/// One allocation, or one mapping of the virtual-memory API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub start: u64,
    pub bytes: usize,
    /// Never used again, even if the address is.
    identity: [u64; 2],
}

pub type Pieces = SmallVec<[Piece; 2]>;

impl Piece {
    pub fn at(address: u64) -> Option<Self> {
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: the driver only looks the address up.
        let found = unsafe { (cuda().cuMemGetAddressRange)(&mut start, &mut bytes, address) };
        let identity = attributes([BUFFER_ID, MEMORY_BLOCK_ID], address);
        (found.is_ok() && identity[0] != 0).then_some(Self { start, bytes, identity })
    }

    pub fn is_from_malloc(&self) -> bool {
        attributes([IS_FROM_MALLOC], self.start) != [0]
    }
}

/// The pieces that cover a range.
pub fn pieces(start: u64, bytes: usize) -> Option<Pieces> {
    let (mut pieces, mut at) = (Pieces::new(), start);
    while at < start + bytes as u64 {
        let piece = Piece::at(at).filter(|_| pieces.len() < MAX_PIECES)?;
        at = piece.start + piece.bytes as u64;
        pieces.push(piece);
    }
    Some(pieces)
}
