//! The CUDA driver: its functions, and owners of its devices, streams and memory.

pub mod allocation;
pub mod bindings;
mod buffer;
#[cfg(feature = "cust")]
mod cust_interop;
mod device;
mod host_memory;
mod mapping;
mod memory;
pub mod pointer;
mod rdma_memory;
mod saved;
mod stream;
mod stream_ops;
mod visible;

pub use buffer::{DeviceMemory, GpuBuffer};
pub use device::{Device, Entered, device_count};
pub use host_memory::HostMemory;
pub use mapping::{Mapping, Reservation, View};
pub use memory::{MallocMemory, PhysicalMemory, PinnedMemory};
pub use rdma_memory::RdmaMemory;
pub use saved::SavedMemory;
pub use stream::{AsStream, Event, RawStream, Stream, copy};
pub use stream_ops::{Copies, WordOps, enqueue_copy};
pub use visible::VisibleGpu;
