//! Which bytes a schedule's blocks are, for one call.

use core::ops::Range;

use crate::types::{Call, Counts, Side};

/// Cuts a call's segments into blocks, and blocks into chunks.
///
/// Each segment has `parts` blocks, so block `b` is part `b % parts` of segment `b / parts`.
/// A lane runs its steps once per round, and round `r` handles chunk `r` of every block.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    call: &'a Call,
    parts: usize,
    chunk_bytes: usize,
}

impl<'a> Layout<'a> {
    /// `chunk_bytes` is a positive multiple of [`CHUNK_ALIGN`](super::CHUNK_ALIGN), or of a custom
    /// operator's element. `call` has been checked.
    #[inline]
    pub fn new(call: &'a Call, parts: u32, chunk_bytes: usize) -> Self {
        Self { call, parts: parts as usize, chunk_bytes }
    }

    /// The number of rounds. There is always one, so that even an empty call is matched.
    #[inline]
    pub fn rounds(&self) -> usize {
        let longest = self.part_bytes(self.call.counts.longest() * self.call.data_type.size());
        if longest <= self.chunk_bytes { 1 } else { longest.div_ceil(self.chunk_bytes) }
    }

    /// The byte range of chunk `round` of `block` in the buffer on `side`. In a buffer with one
    /// segment, every segment starts at 0. Chunks past a block's end are empty; after round 0,
    /// both ends of a link skip a message that has only those.
    #[inline]
    pub fn chunk(&self, side: Side, block: u32, round: usize) -> Range<usize> {
        let (block, size) = (block as usize, self.call.data_type.size());
        let (index, part) =
            if self.parts == 1 { (block, 0) } else { (block / self.parts, block % self.parts) };
        let (start, count) = match self.call.counts {
            Counts::Even(count) if !self.call.collective.is_per_rank(side) => (0, count),
            ref counts => {
                let segment = counts.segment(side, index);
                let per_rank = self.call.collective.is_per_rank(side);
                (if per_rank { segment.start } else { 0 }, segment.len())
            }
        };
        let (start, bytes) = (start * size, count * size);
        let part_bytes = self.part_bytes(bytes);
        let part_end = bytes.min((part + 1) * part_bytes);
        let first = part_end.min(part * part_bytes + round * self.chunk_bytes);
        start + first..start + part_end.min(first + self.chunk_bytes)
    }

    #[inline]
    fn part_bytes(&self, segment_bytes: usize) -> usize {
        match self.parts {
            1 => segment_bytes,
            parts => segment_bytes.div_ceil(parts).next_multiple_of(self.call.granule()),
        }
    }
}
