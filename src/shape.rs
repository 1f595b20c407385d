//! Works out a call's counts from the lengths of its buffers.

use ccl_core::{Call, Collective, Counts, Error, RawBuffers, Result, Side};

/// A buffer of `len` elements.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
}

/// The buffers of one call, on the host or on a device.
#[derive(Clone, Copy, Debug)]
pub enum Extents {
    /// The longer of the buffers that this rank uses. The shorter lies inside it.
    InPlace(Extent),
    Apart {
        input: Extent,
        output: Extent,
    },
}

/// Works out the counts of `call` from buffers that are each a start and a number of elements.
/// Without `output` the call is in place. It is for ccl's Python package, and may change.
pub fn fit(
    call: &mut Call,
    data: (*mut u8, usize),
    output: Option<(*mut u8, usize)>,
    rank: usize,
    ranks: usize,
) -> Result<RawBuffers> {
    let extent = |(start, len)| Extent { start, len };
    let apart = |output| Extents::Apart { input: extent(data), output: extent(output) };
    output.map_or(Extents::InPlace(extent(data)), apart).fit(call, rank, ranks)
}

impl Extents {
    /// Replaces even counts in `call` by those that the lengths imply, and checks that the lengths
    /// are what the call needs. A buffer that the rank does not use may have any length.
    ///
    /// In a typed call the collective is a constant, so most of this compiles away.
    #[inline(always)]
    pub(crate) fn fit(self, call: &mut Call, rank: usize, ranks: usize) -> Result<RawBuffers> {
        let longer = if is_per_rank(call, Side::Output, rank) || !call.uses(Side::Input, rank) {
            Side::Output
        } else {
            Side::Input
        };
        let segments = if is_per_rank(call, longer, rank) { ranks } else { 1 };
        let len = self.on(longer).len;
        if let Counts::Even(count) = &mut call.counts {
            *count = if segments == 1 { len } else { len / segments };
            if *count * segments != len {
                return Err(not_divisible(self.name(longer), len, ranks));
            }
        }
        call.check(rank, ranks)?;
        match self {
            Self::InPlace(data) => {
                self.check_len(longer, call, rank, ranks)?;
                if matches!(&call.counts, Counts::PerPair { send, receive } if send != receive) {
                    let problem = "the call is in place, but the send and receive counts differ";
                    return Err(Error::invalid(problem, "pass separate buffers"));
                }
                Ok(RawBuffers::in_place(data.start, call, rank))
            }
            Self::Apart { input, output } => {
                self.check_len(Side::Input, call, rank, ranks)?;
                self.check_len(Side::Output, call, rank, ranks)?;
                Ok(RawBuffers { input: input.start, output: output.start })
            }
        }
    }

    /// Gives a send or receive the count of its one buffer.
    #[inline(always)]
    pub(crate) fn fit_transfer(self, call: &mut Call) -> RawBuffers {
        let (input, output) = (self.on(Side::Input), self.on(Side::Output));
        if let Counts::Even(count) = &mut call.counts {
            *count = if call.collective == Collective::Send { input.len } else { output.len };
        }
        RawBuffers { input: input.start, output: output.start }
    }

    #[inline(always)]
    fn check_len(&self, side: Side, call: &Call, rank: usize, ranks: usize) -> Result<()> {
        let (len, needed) = (self.on(side).len, call.len(side, rank, ranks));
        if len == needed || !call.uses(side, rank) {
            return Ok(());
        }
        Err(wrong_length(self.name(side), len, needed))
    }

    #[inline(always)]
    fn on(&self, side: Side) -> Extent {
        match (*self, side) {
            (Self::InPlace(extent), _)
            | (Self::Apart { input: extent, .. }, Side::Input)
            | (Self::Apart { output: extent, .. }, Side::Output) => extent,
        }
    }

    #[inline(always)]
    fn name(&self, side: Side) -> &'static str {
        match (self, side) {
            (Self::InPlace(_), _) => "buffer",
            (_, Side::Input) => "input",
            (_, Side::Output) => "output",
        }
    }
}

#[inline(always)]
fn is_per_rank(call: &Call, side: Side, rank: usize) -> bool {
    call.collective.is_per_rank(side) && call.uses(side, rank)
}

#[cold]
fn not_divisible(name: &str, len: usize, ranks: usize) -> Error {
    let problem = format_args!("the {name} has {len} elements for {ranks} ranks");
    Error::invalid(problem, format_args!("pass a multiple of {ranks}"))
}

#[cold]
fn wrong_length(name: &str, len: usize, needed: usize) -> Error {
    let remedy = format_args!("pass {needed} here, or change the other lengths");
    Error::invalid(format_args!("the {name} has {len} elements"), remedy)
}
