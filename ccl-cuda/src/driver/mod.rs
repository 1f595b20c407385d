//! The CUDA driver: its functions, and owners of its devices, streams and memory.

pub mod allocation;
pub mod bindings;
mod buffer;
#[cfg(feature = "cust")]
mod cust_interop;
mod device;
mod host_memory;
mod memory;
pub mod pointer;
mod rdma_memory;
mod stream;
mod visible;

pub use buffer::{DeviceMemory, GpuBuffer};
pub use device::{Device, Entered, device_count};
pub use host_memory::HostMemory;
pub use memory::{MallocMemory, Mapping, PhysicalMemory, PinnedMemory};
pub use rdma_memory::RdmaMemory;
pub use stream::{AsStream, Event, RawStream, Stream, copy};
pub use visible::VisibleGpu;
