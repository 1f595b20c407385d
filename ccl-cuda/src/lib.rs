//! ccl's CUDA kernels, and the executor that launches them. Use it through `ccl::gpu`: the rest of
//! this interface may change in any release.
//!
//! Ranks that can map each other's memory form a *P2P domain*. Each has a *symmetric buffer* that
//! the others write to, on its GPU or in pinned host memory. A call is one launch of one kernel:
//!
//! | Kernel | Runs | Prepared in |
//! |---|---|---|
//! | `ccl_ll` | small collectives, if all ranks are in one P2P domain | `launch::fused` |
//! | `ccl_simple` | large ones, if their links are fast too | `launch::fused` |
//! | `ccl_interpreter` | any schedule of the core | `launch::interpreted` |
//! | `ccl_send_receive` | the sends and receives of a group | `launch::messages` |
//! | `ccl_one_sided`, `ccl_relay_put`, `ccl_relay_wait` | puts, signals and waits | `launch::one_sided` |
//!
//! The interpreter has a second form, `ccl_interpreter_ll`, for the LL protocol. Ranks in different
//! P2P domains talk through slots in device or pinned memory, which proxy threads post to transports.
//!
//! The modules are layers: `driver`, `kernel`, then `p2p` and `net`, `window`, `launch` and `executor`. Each
//! imports only from those before it.

mod driver;
mod executor;
mod kernel;
mod launch;
mod net;
mod p2p;
mod window;

#[cfg(feature = "cust")]
pub use cust;
pub use driver::{
    AsStream, Device, DeviceMemory, Entered, Event, GpuBuffer, MallocMemory, PinnedMemory,
    RawStream, Stream, allocation, copy, device_count,
};
pub use executor::{
    Bootstrap, Config, DeviceApi, Executor, Fabric, Inquiry, MemoryUsage, Policy, Readout,
    Recorder, Wiring,
};
pub use kernel::{ARCHITECTURES, DirectAccess, Residency, Status, SyncDomain};
pub use net::{Network, Threads};
pub use p2p::{Clique, PeerWrites, Registration};
pub use window::{FlatLayout, Relay};
