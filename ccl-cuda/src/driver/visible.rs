//! The other GPUs that this process sees, and what the driver says of the links to them.

use ccl_core::Result;

use super::bindings::cuda;
use super::device::{Device, device_count, uuid};

/// Another GPU of this process, from the point of view of one [`Device`].
#[derive(Clone, Copy)]
pub struct VisibleGpu {
    own: i32,
    /// A `CUdevice` is the GPU's number.
    other: i32,
}

impl VisibleGpu {
    /// Opens no context on any of them.
    pub fn all(device: &Device) -> impl Iterator<Item = Self> + use<> {
        let (own, count) = (device.ordinal() as i32, device_count().unwrap_or(0) as i32);
        (0..count).filter(move |other| *other != own).map(move |other| Self { own, other })
    }

    pub fn ordinal(self) -> usize {
        self.other as usize
    }

    pub fn uuid(self) -> Result<[u8; 16]> {
        uuid(self.other)
    }

    /// Whether the device can map this GPU's memory.
    pub fn is_accessible(self) -> bool {
        can_access(self.own, self.other)
    }

    /// Whether this GPU can map the device's memory.
    pub fn has_access(self) -> bool {
        can_access(self.other, self.own)
    }

    /// CUDA does not name the kind of link, but only NVLink carries atomics between GPUs.
    pub fn has_nvlink(self) -> bool {
        const NATIVE_ATOMICS: u32 = 3;
        let (mut value, ask) = (0, cuda().cuDeviceGetP2PAttribute);
        // SAFETY: the driver only stores the value.
        unsafe { ask(&mut value, NATIVE_ATOMICS, self.own, self.other) }.is_ok() && value != 0
    }
}

fn can_access(gpu: i32, owner: i32) -> bool {
    let mut can = 0;
    // SAFETY: the driver only stores the answer.
    unsafe { (cuda().cuDeviceCanAccessPeer)(&mut can, gpu, owner) }.is_ok() && can != 0
}
