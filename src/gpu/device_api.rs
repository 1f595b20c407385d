//! What the C library needs for NCCL's device API. None of it is part of ccl's Rust API.

use std::ops::Range;

use ccl_core::Result;
use ccl_cuda::DeviceApi;

use super::GpuCommunicator;

#[doc(hidden)]
impl GpuCommunicator {
    /// The consecutive ranks whose windows the program's kernels can address.
    pub fn lsa_team(&self) -> Range<usize> {
        self.shared.executor.lsa_team()
    }

    /// A number that all ranks share, and that no other communicator has.
    pub fn hash(&self) -> u64 {
        self.shared.job.hash()
    }

    /// The GPU's number in NVML, which counts all GPUs of the host.
    pub fn nvml_index(&self) -> Option<u32> {
        crate::machine::nvml_index(&self.device().bus_id())
    }

    /// From now on, a new window waits for its team, since kernels may use it at once.
    pub fn expect_device_api(&self) {
        self.shared.executor.expect_device_api();
    }

    /// Waits until the team has registered the window `resources`, and maps it and all earlier windows.
    pub fn open_device_api(&self, resources: u32) -> Result<DeviceApi> {
        let opened = self.shared.executor.open_device_api(resources);
        opened.map_err(|error| self.shared.refuse_or_fail(error))
    }

    /// Lets the program's kernels out of their barriers, without failing the peers. It is for a rank
    /// that has no call in flight, and is about to be dropped.
    pub fn release_device_api(&self) {
        if self.shared.executor.has_device_api() {
            self.shared.executor.status().stop_kernels();
        }
    }
}
