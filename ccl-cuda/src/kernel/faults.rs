//! The wording of what ends a wait on the GPU.

use ccl_core::{Error, ErrorKind, Signature};

use crate::kernel::abi::{ONE_SIDED_SHAPE, SIGNATURE_KIND_SHIFT, one_sided_kind};

pub const HAS_LEFT: &str = "has left, but this call needs it";

/// `problem` completes "rank 3 ...".
pub fn lost(peer: usize, problem: &str) -> Error {
    let remedy = "see what happened to that rank, then shrink or restart the job";
    Error::new(ErrorKind::PeerLost, format_args!("rank {peer} {problem}"), remedy).with_peer(peer)
}

/// The name of a one-sided call with `peer`, if a kernel has reported one under `signature`.
pub fn one_sided_call(signature: Signature, peer: usize) -> Option<String> {
    let [head, count]: [u64; 2] = bytemuck::cast(signature);
    let (signal, shape) = (head as u8, (head >> 32) as u32);
    (shape % (1 << SIGNATURE_KIND_SHIFT) == ONE_SIDED_SHAPE).then(|| {
        match shape >> SIGNATURE_KIND_SHIFT {
            one_sided_kind::RELAYED_PUT => format!("put({count} bytes to rank {peer})"),
            _ => ccl_core::OneSidedCall::Wait { peer, signal, count }.to_string(),
        }
    })
}
