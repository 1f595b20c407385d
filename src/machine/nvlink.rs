//! The remote ends of a GPU's NVLinks. Sysfs does not show them, so this asks the driver's NVML
//! library.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;

use super::pci::sysfs_name;
use crate::sys::load_library;

/// Stands for a bus id where a link ends at an NVSwitch.
pub(super) const SWITCH: &str = "switch";

/// More than any GPU has. NVML returns an error for a link that does not exist.
const MAX_LINKS: c_uint = 64;
const SUCCESS: c_int = 0;
const REMOTE_IS_GPU: c_uint = 0;
const REMOTE_IS_SWITCH: c_uint = 2;

/// `nvmlPciInfo_t`.
#[derive(Default)]
#[repr(C)]
struct PciInfo {
    short_bus_id: [u8; 16],
    numbers: [c_uint; 5],
    bus_id: [u8; 32],
}

type NoArguments = unsafe extern "C" fn() -> c_int;
type GetHandle = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;
type QueryLink<T> = unsafe extern "C" fn(*mut c_void, c_uint, *mut T) -> c_int;

/// The remote end of each working link of the GPU at `bus_id`. Without NVML, there is none.
pub(super) fn ends(bus_id: &str) -> Vec<String> {
    query(Path::new("libnvidia-ml.so.1"), bus_id).unwrap_or_default()
}

pub(super) fn query(nvml: &Path, bus_id: &str) -> Option<Vec<String>> {
    let bus_id = CString::new(bus_id).ok()?;
    // SAFETY: NVML is part of the driver. The types are those of nvml.h, and each pointer is to a
    // value of the type it names.
    unsafe {
        let nvml = load_library(nvml).ok()?;
        let init: NoArguments = *nvml.get(b"nvmlInit_v2").ok()?;
        let shutdown: NoArguments = *nvml.get(b"nvmlShutdown").ok()?;
        let find: GetHandle = *nvml.get(b"nvmlDeviceGetHandleByPciBusId_v2").ok()?;
        let state: QueryLink<c_uint> = *nvml.get(b"nvmlDeviceGetNvLinkState").ok()?;
        let kind: QueryLink<c_uint> = *nvml.get(b"nvmlDeviceGetNvLinkRemoteDeviceType").ok()?;
        let remote: QueryLink<PciInfo> = *nvml.get(b"nvmlDeviceGetNvLinkRemotePciInfo_v2").ok()?;
        (init() == SUCCESS).then_some(())?;
        let mut gpu = ptr::null_mut();
        let links = if find(bus_id.as_ptr(), &mut gpu) == SUCCESS { MAX_LINKS } else { 0 };
        let end = |link| {
            let (mut is_up, mut remote_kind, mut info) = (0, 0, PciInfo::default());
            (state(gpu, link, &mut is_up) == SUCCESS && is_up != 0).then_some(())?;
            (kind(gpu, link, &mut remote_kind) == SUCCESS).then_some(())?;
            match remote_kind {
                REMOTE_IS_SWITCH => Some(SWITCH.to_owned()),
                REMOTE_IS_GPU if remote(gpu, link, &mut info) == SUCCESS => {
                    Some(sysfs_name(CStr::from_bytes_until_nul(&info.bus_id).ok()?.to_str().ok()?))
                }
                _ => None,
            }
        };
        let ends = (0..links).filter_map(end).collect();
        shutdown();
        Some(ends)
    }
}
