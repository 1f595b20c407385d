//! Collectives that hold no multiprocessor: each rank copies its data into its peers' windows.

use ccl_core::{Call, Collective, Counts, RawBuffers, Result, Signature};

use crate::driver::Copies;
use crate::kernel::CopyCall;
use crate::window::Windows;

pub struct Launch {
    pub call: CopyCall,
    pub copies: Copies,
}

/// `None` if the call needs a kernel. As in NCCL, that follows from the output alone, which all
/// ranks pass at the same place of a window, also those that receive nothing.
pub fn prepare(
    (call, buffers): &(Call, RawBuffers),
    windows: &Windows,
    (rank, ranks): (usize, usize),
) -> Result<Option<Launch>> {
    use Collective::{AllGather, AllToAll, Gather, Scatter};
    let Counts::Even(count @ 1..) = call.counts else { return Ok(None) };
    let (input, output) = (buffers.input as u64, buffers.output as u64);
    let segment = (count * call.data_type.size()) as u64;
    let at = |rank: usize| rank as u64 * segment;
    // The span of the window that ranks agree on, and whether it has a segment for each rank.
    let (start, is_per_rank) = match call.collective {
        AllGather | Gather => (output, true),
        AllToAll if input != output => (output, true),
        Scatter if output == input.wrapping_add(at(rank)) => (input, true),
        Scatter => (output, false),
        _ => return Ok(None),
    };
    let bytes = if is_per_rank { at(ranks) } else { segment };
    let window = windows.holding(&(start..start.saturating_add(bytes)));
    let Some(window) = window.filter(|it| it.announcement.is_shareable()) else { return Ok(None) };
    let (offset, mut copies) = (start - window.own.start, Copies::default());
    // Each rank starts with another peer, so that no link is idle.
    for peer in (1..=ranks).map(|distance| (rank + distance) % ranks) {
        let mut target = start;
        if peer != rank {
            let usable = windows
                .part_of(&window, peer)?
                .filter(|part| offset + bytes <= part.len as u64 && part.is_shareable());
            let Some(part) = usable else { return Ok(None) };
            target = windows.address_of(&window, peer, &part)? + offset;
        }
        let (target, source) = match call.collective {
            Gather if peer != call.root => continue,
            Scatter if rank != call.root => continue,
            Scatter => (target + if is_per_rank { at(peer) } else { 0 }, input + at(peer)),
            AllToAll => (target + at(rank), input + at(peer)),
            _ => (target + at(rank), input),
        };
        copies.push(target, source, segment as usize);
    }
    let is_scatter_in_place = call.collective == Scatter && is_per_rank;
    let offset = offset + if is_scatter_in_place { CopyCall::IN_PLACE } else { 0 };
    let call = CopyCall { signature: Signature::new(call, 0), offset, window: window.number };
    Ok(Some(Launch { call, copies }))
}
