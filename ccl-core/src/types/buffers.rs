//! Where a call's data is, on the host or on a device.

use crate::types::{Call, Collective, Counts, Error, Result, Side};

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
    #[inline(always)]
    pub fn in_place(data: *mut u8, call: &Call, rank: usize) -> Self {
        Self {
            input: data.wrapping_add(skipped_bytes(call, rank, Side::Input, Side::Output)),
            output: data.wrapping_add(skipped_bytes(call, rank, Side::Output, Side::Input)),
        }
    }

    /// Checks `call`, then rejects null, misaligned and partly overlapping buffers. Returns
    /// whether the call is in place.
    #[inline]
    pub fn check(&self, call: &Call, rank: usize, ranks: usize) -> Result<bool> {
        call.check(rank, ranks)?;
        let buffer_spec = BufferSpec::new(call, rank, ranks);
        buffer_spec.check(*self).map_err(|fault| match fault {
            BufferFault::Misplaced(side) => {
                let (name, start) = match side {
                    Side::Input => ("input", self.input.addr()),
                    Side::Output => ("output", self.output.addr()),
                };
                Error::invalid(
                    format_args!("the {name} at {start:#x} is null, misaligned or out of range"),
                    format_args!(
                        "pass {} bytes, aligned to {}",
                        buffer_spec.bytes(side),
                        buffer_spec.align
                    ),
                )
            }
            BufferFault::Overlap => overlap_error(call, buffer_spec.in_place_gap.is_some()),
        })
    }
}

/// In place, the offset of the buffer on `side` within the `other` buffer.
#[inline(always)]
fn skipped_bytes(call: &Call, rank: usize, side: Side, other: Side) -> usize {
    let within_other = !call.collective.is_per_rank(side)
        && call.collective.is_per_rank(other)
        && call.uses(other, rank);
    let skipped = if within_other { call.counts.segment(other, rank).start } else { 0 };
    skipped.wrapping_mul(call.data_type.size())
}

#[cold]
fn overlap_error(call: &Call, can_be_in_place: bool) -> Error {
    if !can_be_in_place {
        let problem = "the buffers overlap, but the send and receive counts differ";
        return Error::invalid(problem, "pass separate buffers");
    }
    use Collective::*;
    let in_place = match call.collective {
        AllGather | Gather => "this rank's part of the output as input",
        ReduceScatter | Scatter => "this rank's part of the input as output",
        AllReduce | Reduce | Broadcast | AllToAll | Barrier | Send | Receive => {
            "the same buffer twice"
        }
    };
    let remedy = format_args!("pass separate buffers, or {in_place}");
    Error::invalid("the input and output overlap in part", remedy)
}

/// Why buffers do not suit a call.
pub(crate) enum BufferFault {
    Misplaced(Side),
    Overlap,
}

/// The sizes, alignment and overlap that a checked call requires of one rank's buffers.
#[derive(Clone, Copy)]
pub(crate) struct BufferSpec {
    bytes: [usize; 2],
    align: usize,
    /// In place, the output's address minus the input's, wrapping. `None` if it cannot be in place.
    in_place_gap: Option<usize>,
    /// Whether the call, when in place, changes the bytes of its input.
    changes_input: bool,
}

impl BufferSpec {
    #[inline]
    pub fn new(call: &Call, rank: usize, ranks: usize) -> Self {
        let size = call.data_type.size();
        let RawBuffers { input, output } = RawBuffers::in_place(core::ptr::null_mut(), call, rank);
        let is_asymmetric =
            matches!(&call.counts, Counts::PerPair { send, receive } if send != receive);
        Self {
            bytes: [Side::Input, Side::Output].map(|side| call.len(side, rank, ranks) * size),
            align: size,
            in_place_gap: (!is_asymmetric).then(|| output.addr().wrapping_sub(input.addr())),
            changes_input: call.collective.overwrites_input_in_place(),
        }
    }

    #[inline]
    pub fn bytes(&self, side: Side) -> usize {
        self.bytes[side as usize]
    }

    /// Whether the call changes its input, given checked `buffers`.
    #[inline]
    pub fn overwrites_input(&self, buffers: RawBuffers) -> bool {
        self.changes_input && matches!(self.check(buffers), Ok(true))
    }

    /// Validates `buffers`, and returns whether they are in place.
    #[inline]
    pub fn check(&self, buffers: RawBuffers) -> Result<bool, BufferFault> {
        let extent = |side, start: usize| {
            let end = start.wrapping_add(self.bytes(side));
            let is_placed = start != 0 && end > start && start & (self.align - 1) == 0;
            if is_placed || end == start {
                Ok(start..end)
            } else {
                Err(BufferFault::Misplaced(side))
            }
        };
        let input = extent(Side::Input, buffers.input.addr())?;
        let output = extent(Side::Output, buffers.output.addr())?;
        if input.start.max(output.start) >= input.end.min(output.end) {
            Ok(false)
        } else if self.in_place_gap == Some(output.start.wrapping_sub(input.start)) {
            Ok(true)
        } else {
            Err(BufferFault::Overlap)
        }
    }
}
