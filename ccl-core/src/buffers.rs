//! Where a call's data is, on the host or on a device.

use core::ops::Range;

use crate::{Call, Collective, Counts, Error, Result, Side};

/// The start of a call's two buffers. Their lengths follow from the [`Call`], and one that the
/// rank does not use may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawBuffers {
    /// The buffer that is read.
    pub input: *const u8,
    /// The buffer that is written.
    pub output: *mut u8,
}

impl RawBuffers {
    /// For a call without data.
    pub const NONE: Self = Self { input: core::ptr::null(), output: core::ptr::null_mut() };

    /// Both buffers of a call that works in place on `data`, which holds the longer of the two.
    #[inline]
    pub fn in_place(data: *mut u8, call: &Call, rank: usize) -> Self {
        let start = |side, other| {
            let within_other = !call.collective.is_per_rank(side)
                && call.collective.is_per_rank(other)
                && call.uses(other, rank);
            let skipped = if within_other { call.counts.segment(other, rank).start } else { 0 };
            data.wrapping_add(skipped.wrapping_mul(call.data_type.size()))
        };
        Self { input: start(Side::Input, Side::Output), output: start(Side::Output, Side::Input) }
    }

    /// Checks `call`, then refuses null, misaligned and partly overlapping buffers. Returns
    /// whether the call is in place.
    #[inline]
    pub fn check(&self, call: &Call, rank: usize, ranks: usize) -> Result<bool> {
        call.check(rank, ranks)?;
        let size = call.data_type.size();
        for (name, side) in [("input", Side::Input), ("output", Side::Output)] {
            let Range { start, end } = self.extent(side, call, rank, ranks);
            if end != start && (start == 0 || end < start || start & (size - 1) != 0) {
                return Err(Error::invalid(
                    format_args!("the {name} at {start:#x} is null, misaligned or out of range"),
                    format_args!("pass {} bytes, aligned to {size}", end.wrapping_sub(start)),
                ));
            }
        }
        if !self.overlap(call, rank, ranks) {
            return Ok(false);
        }
        if let Counts::PerPair { send, receive } = &call.counts
            && send != receive
        {
            return Err(Error::invalid(
                "the buffers overlap, but the send and receive counts differ",
                "pass separate buffers",
            ));
        }
        let whole = if call.collective.is_per_rank(Side::Input) { self.input } else { self.output };
        if *self == Self::in_place(whole.cast_mut(), call, rank) {
            return Ok(true);
        }
        let in_place = match call.collective {
            Collective::AllGather | Collective::Gather => "this rank's part of the output as input",
            Collective::ReduceScatter | Collective::Scatter => {
                "this rank's part of the input as output"
            }
            _ => "the same buffer twice",
        };
        Err(Error::invalid(
            "the input and output overlap in part",
            format_args!("pass separate buffers, or {in_place}"),
        ))
    }

    /// Whether the two buffers share a byte. For a checked call, that means in place.
    #[inline]
    pub(crate) fn overlap(&self, call: &Call, rank: usize, ranks: usize) -> bool {
        let input = self.extent(Side::Input, call, rank, ranks);
        let output = self.extent(Side::Output, call, rank, ranks);
        input.start.max(output.start) < input.end.min(output.end)
    }

    #[inline]
    fn extent(&self, side: Side, call: &Call, rank: usize, ranks: usize) -> Range<usize> {
        let start = if side == Side::Input { self.input.addr() } else { self.output.addr() };
        start..start.wrapping_add(call.len(side, rank, ranks) * call.data_type.size())
    }
}
