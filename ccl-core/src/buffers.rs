//! Where a call's data is, on the host or on a device.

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
        let extent = |name: &str, side, start: usize| {
            let bytes = call.len(side, rank, ranks) * size;
            match start.checked_add(bytes) {
                Some(end) if bytes == 0 || (start != 0 && start & (size - 1) == 0) => {
                    Ok(start..end)
                }
                _ => Err(Error::invalid(
                    format_args!("the {name} at {start:#x} is null, misaligned or out of range"),
                    format_args!("pass a buffer of {bytes} bytes, aligned to {size}"),
                )),
            }
        };
        let input = extent("input", Side::Input, self.input.addr())?;
        let output = extent("output", Side::Output, self.output.addr())?;
        if input.start.max(output.start) >= input.end.min(output.end) {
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
}
