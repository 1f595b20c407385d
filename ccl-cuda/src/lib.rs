//! ccl's CUDA kernels, and the executor that launches them. Use it through `ccl::gpu`: the rest of
//! this interface may change in any release.
//!
//! Ranks that can map each other's memory form an *island*. Each has an *arena*, which the others
//! write to, and which is on its card or in pinned host memory. A call is one launch of one kernel:
//!
//! | Kernel | Runs | Prepared in |
//! |---|---|---|
//! | `ccl_flagged` | small collectives, if all ranks are on one island | `fused` |
//! | `ccl_staged` | large ones, if their links are fast too | `fused` |
//! | `ccl_interpreter` | any schedule of the core | `interpreted` |
//! | `ccl_send_receive` | the sends and receives of a group | `messages` |
//!
//! Ranks on different islands talk through queues in pinned memory, which a `proxy` thread serves.

mod abi;
mod arena;
mod batch;
mod buffer;
mod device;
mod driver;
mod executor;
mod fused;
mod geometry;
mod gpudirect;
mod host_memory;
mod interpreted;
mod kernels;
mod links;
mod memory;
mod messages;
mod order;
mod pointer;
mod porter;
mod proxy;
mod remote;
mod setup;
mod sharing;
mod socket;
mod status;
mod stream;
mod workspace;

pub use batch::Recorder;
pub use buffer::{DeviceMemory, GpuBuffer};
pub use cust;
pub use device::{Device, Entered, device_count};
pub use executor::Executor;
pub use kernels::ARCHITECTURES;
pub use remote::Network;
pub use setup::{Config, Site};
pub use sharing::Registration;
pub use status::Status;
pub use stream::{AsStream, Event, RawStream, Stream};
