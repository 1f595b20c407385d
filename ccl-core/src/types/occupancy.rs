//! What the watchdog needs to know of a GPU, to see that one launch holds up another.

/// How the oldest unfinished launch of a communicator stands on its GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Names the CUDA context within the process. It is 0 without one.
    pub context: u64,
    /// Whether it waits for the earlier launches of the context's other such communicators.
    pub is_ordered: bool,
    /// Whether its kernel has started, and waits for a peer.
    pub is_running: bool,
    /// Whether the context's other waiting kernels leave too little room for it.
    pub lacks_room: bool,
    /// Whether, with those, it takes room that other processes on the GPU need.
    pub exceeds_share: bool,
}
