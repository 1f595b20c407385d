//! Checks a group of calls as a whole, before any of them starts.

use crate::types::{Call, Collective, Error, RawBuffers, Result, Side, Signature};

/// The most calls in one group.
pub const MAX_GROUP_CALLS: usize = 1 << 16;

/// Rejects `calls` if one is invalid, or if this rank's sends to itself do not pair up with its
/// receives from itself.
pub fn check_group(calls: &[(Call, RawBuffers)], rank: usize, ranks: usize) -> Result<()> {
    if calls.len() > MAX_GROUP_CALLS {
        return Err(Error::invalid(
            format_args!("the group has {} calls", calls.len()),
            format_args!("split it into groups of at most {MAX_GROUP_CALLS}"),
        ));
    }
    let mut has_self_transfer = false;
    for (call, buffers) in calls {
        buffers.check(call, rank, ranks).map_err(|error| error.in_call(call.collective))?;
        has_self_transfer |= is_self_transfer(call, rank);
    }
    if has_self_transfer { check_self_transfers(calls, rank) } else { Ok(()) }
}

#[inline]
pub(super) fn is_self_transfer(call: &Call, rank: usize) -> bool {
    call.collective.is_point_to_point() && call.root == rank
}

fn to_self(
    calls: &[(Call, RawBuffers)],
    rank: usize,
    collective: Collective,
) -> impl Iterator<Item = &(Call, RawBuffers)> {
    calls.iter().filter(move |(call, _)| call.collective == collective && call.root == rank)
}

fn check_self_transfers(calls: &[(Call, RawBuffers)], rank: usize) -> Result<()> {
    let signatures = |kind| to_self(calls, rank, kind).map(|(call, _)| Signature::new(call, 0));
    if signatures(Collective::Send).eq(signatures(Collective::Receive)) {
        return Ok(());
    }
    Err(Error::invalid(
        "this rank's sends to itself do not match its receives from itself",
        "put each in one group with its partner, with equal count and type",
    )
    .in_call("group"))
}

/// Copies the data of a rank's sends to itself.
///
/// # Safety
///
/// The group has passed [`check_group`], and its buffers are valid host memory.
pub(super) unsafe fn copy_self_transfers(calls: &[(Call, RawBuffers)], rank: usize, ranks: usize) {
    let pairs =
        to_self(calls, rank, Collective::Send).zip(to_self(calls, rank, Collective::Receive));
    for ((call, sent), (_, received)) in pairs {
        let bytes = call.len(Side::Input, rank, ranks) * call.data_type.size();
        // SAFETY: both buffers hold `bytes` bytes, since the counts and types were found equal.
        unsafe { core::ptr::copy(sent.input, received.output, bytes) };
    }
}
