//! The attributes of every launch. They are worked out once, so a launch only points to them.

use crate::driver::bindings::LaunchAttribute;

const MAY_OVERLAP: u64 = 6;
const SYNC_DOMAIN: u64 = 10;

/// From Hopper on, a fence waits only for the stores of kernels in its own domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncDomain {
    /// That of the application's kernels, whose fences then wait for stores to peers.
    Default = 0,
    /// The one that CUDA sets aside for communication.
    Remote = 1,
}

/// `major` is the GPU's compute capability. With `overlaps`, a launch may start while the one
/// before it drains.
pub fn attributes(major: u32, overlaps: bool, domain: SyncDomain) -> Vec<LaunchAttribute> {
    let attribute = |id, value| LaunchAttribute { id, value: [value, 0, 0, 0, 0, 0, 0, 0] };
    let domain = (major >= 9).then(|| attribute(SYNC_DOMAIN, domain as u64));
    domain.into_iter().chain(overlaps.then(|| attribute(MAY_OVERLAP, 1))).collect()
}
