//! Fills buffers and checks them at the speed of `memcpy` and `memcmp`, with data that repeats.

use std::ops::Range;

use ccl::{DataType, Result};

use super::args::Reduction;
use super::backend::{Buffer, MAX_READ_BYTES};
use super::case::Piece;
use super::values::{Bits, Values, random};

/// In elements. It is prime, so a chunk in the wrong place differs from the one that belongs there.
pub const PERIOD: usize = 8191;

/// Two periods of elements, so that one can be cut from any phase.
pub struct Table {
    bytes: Vec<u8>,
    element_bytes: usize,
    tolerance: u64,
}

impl Table {
    fn new(data_type: DataType, tolerance: u64, element: impl Fn(usize) -> Bits) -> Self {
        let element_bytes = data_type.size();
        let mut bytes = Vec::with_capacity(2 * PERIOD * element_bytes);
        for index in 0..PERIOD {
            bytes.extend_from_slice(&element(index).to_le_bytes()[..element_bytes]);
        }
        bytes.extend_from_within(..);
        Self { bytes, element_bytes, tolerance }
    }

    /// A table that differs from this one in every bit.
    fn inverse(&self) -> Self {
        Self { bytes: self.bytes.iter().map(|byte| !byte).collect(), ..*self }
    }

    /// Every block starts at a phase of its own, and `salt` moves all of them.
    fn period(&self, piece: &Piece, salt: usize) -> &[u8] {
        let phase = (random(piece.source, piece.block) % PERIOD as u64) as usize + 1009 * salt;
        &self.bytes[phase % PERIOD * self.element_bytes..][..PERIOD * self.element_bytes]
    }

    fn byte_range(&self, piece: &Piece, offset: usize) -> Range<usize> {
        let Range { start, end } = piece.range;
        (offset + start) * self.element_bytes..(offset + end) * self.element_bytes
    }

    /// Writes `pieces`, from element `offset` of `buffer` on.
    pub fn fill(
        &self,
        buffer: &mut dyn Buffer,
        offset: usize,
        pieces: &[Piece],
        salt: usize,
    ) -> Result<()> {
        for piece in pieces.iter().filter(|piece| !piece.range.is_empty()) {
            let (range, period) = (self.byte_range(piece, offset), self.period(piece, salt));
            buffer.fill(range.clone(), &period[..period.len().min(range.len())])?;
        }
        Ok(())
    }

    /// Counts the elements that differ from what [`Self::fill`] would write.
    pub fn count_wrong(
        &self,
        buffer: &mut dyn Buffer,
        offset: usize,
        pieces: &[Piece],
        salt: usize,
    ) -> Result<u64> {
        let mut wrong = 0;
        for piece in pieces {
            let (range, period) = (self.byte_range(piece, offset), self.period(piece, salt));
            let stride = MAX_READ_BYTES / period.len() * period.len();
            for start in range.clone().step_by(stride) {
                for found in buffer.read(start..range.end.min(start + stride))?.chunks(period.len())
                {
                    wrong += self.differences(found, &period[..found.len()]);
                }
            }
        }
        Ok(wrong)
    }

    fn differences(&self, found: &[u8], expected: &[u8]) -> u64 {
        if found == expected {
            return 0;
        }
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | Bits::from(byte));
        let [found, expected] =
            [found, expected].map(|all| all.chunks(self.element_bytes).map(bits));
        found.zip(expected).filter(|&(a, b)| a.abs_diff(b) > self.tolerance).count() as u64
    }
}

/// The data of one type and reduction.
pub struct Pattern {
    /// One for each rank of this process.
    pub inputs: Vec<Table>,
    pub result: Table,
    /// What outputs hold before a call, so that an element that is never written is wrong.
    pub poison: Table,
}

impl Pattern {
    /// For the ranks `local`, in a job of `ranks`.
    pub fn new(
        data_type: DataType,
        reduction: Option<Reduction>,
        local: Range<usize>,
        ranks: usize,
    ) -> Self {
        let values = reduction.map(|reduction| Values { data_type, reduction, ranks });
        // A copy must keep any bits, and its ranks differ by phase alone.
        let copied = |index| random(0, index);
        let input = |rank| {
            Table::new(data_type, 0, |index| values.map_or(copied(index), |v| v.input(rank, index)))
        };
        let tolerance = values.map_or(0, |values| values.tolerance());
        let result = Table::new(data_type, tolerance, |index| {
            values.map_or(copied(index), |v| v.result(index))
        });
        Self { inputs: local.map(input).collect(), poison: result.inverse(), result }
    }
}
