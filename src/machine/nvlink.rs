//! The remote ends of a GPU's NVLinks, and its fabric clique. Sysfs does not show them, so this asks
//! the driver's NVML library.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;

use libloading::os::unix::Library;

use super::DISPLAY_CLASS;
use super::pci::{read, sysfs_name};
use crate::sys::load_library;

/// Stands for a bus id where a link ends at an NVSwitch.
pub(super) const SWITCH: &str = "switch";
pub(super) const NVML: &str = "libnvidia-ml.so.1";

/// More than any GPU has.
const MAX_LINKS: c_uint = 64;
const SUCCESS: c_int = 0;
/// What NVML says of a link that does not exist: an invalid argument, or not supported.
const NO_SUCH_LINK: [c_int; 2] = [2, 3];
const NO_SUCH_FUNCTION: c_int = 13;

/// What NVML knows of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NvLinks {
    /// The remote end of each working link.
    pub ends: Vec<String>,
    /// The UUID of its fabric's cluster, and then the number of its clique.
    pub clique: Option<[u8; 20]>,
}

/// `nvmlPciInfo_t`.
#[derive(Default)]
#[repr(C)]
struct PciInfo {
    short_bus_id: [u8; 16],
    numbers: [c_uint; 5],
    bus_id: [u8; 32],
}

/// `nvmlFieldValue_t`.
#[derive(Default)]
#[repr(C)]
struct FieldValue {
    field: c_uint,
    scope: c_uint,
    times: [i64; 2],
    value_type: c_uint,
    result: c_int,
    value: [c_uint; 2],
}

/// `nvmlGpuFabricInfo_v2_t`.
#[derive(Default)]
#[repr(C)]
struct FabricInfo {
    version: c_uint,
    cluster: [u8; 16],
    result: c_int,
    clique: c_uint,
    state: u8,
    health: c_uint,
}

/// The remote end of each working link of the GPU at `bus_id`. Without NVML, there is none.
pub(super) fn ends(bus_id: &str) -> Vec<String> {
    query(Path::new(NVML), bus_id).unwrap_or_default().ends
}

/// The error says why the links are unknown.
pub(super) fn query(nvml: &Path, bus_id: &str) -> Result<NvLinks, String> {
    with_gpu(nvml, bus_id, |gpu| gpu.links())
}

/// NVML's number for the GPU at `bus_id`.
#[cfg(feature = "gpu")]
pub(crate) fn nvml_index(bus_id: &str) -> Option<u32> {
    type GetIndex = unsafe extern "C" fn(*mut c_void, *mut c_uint) -> c_int;
    let ask = |gpu: Gpu<'_>| {
        let mut index = 0;
        // SAFETY: the type is that of nvml.h.
        let code = unsafe {
            let function = gpu.nvml.get::<GetIndex>(b"nvmlDeviceGetIndex");
            function.map_or(NO_SUCH_FUNCTION, |it| it(gpu.handle, &mut index))
        };
        check("number the GPU", code).map(|()| index)
    };
    with_gpu(Path::new(NVML), bus_id, ask).ok()
}

fn with_gpu<T>(
    nvml: &Path,
    bus_id: &str,
    ask: impl FnOnce(Gpu<'_>) -> Result<T, String>,
) -> Result<T, String> {
    type NoArguments = unsafe extern "C" fn() -> c_int;
    type GetHandle = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;
    let bus_id = CString::new(bus_id).map_err(|cause| cause.to_string())?;
    // SAFETY: NVML is part of the driver. The types are those of nvml.h.
    unsafe {
        let nvml = load_library(nvml).map_err(|cause| format!("{NVML}: {cause}"))?;
        let call = |name: &[u8]| nvml.get::<NoArguments>(name).map_or(NO_SUCH_FUNCTION, |it| it());
        check("start", call(b"nvmlInit_v2"))?;
        let (mut handle, find) = (ptr::null_mut(), b"nvmlDeviceGetHandleByPciBusId_v2");
        let found = nvml.get::<GetHandle>(find);
        let found = found.map_or(NO_SUCH_FUNCTION, |it| it(bus_id.as_ptr(), &mut handle));
        let answer = check("find the GPU", found).and_then(|()| ask(Gpu { nvml: &nvml, handle }));
        call(b"nvmlShutdown");
        answer
    }
}

fn check(action: &str, code: c_int) -> Result<(), String> {
    if code == SUCCESS { Ok(()) } else { Err(format!("NVML cannot {action}: error {code}")) }
}

/// A GPU that NVML has found, until that is shut down.
struct Gpu<'a> {
    nvml: &'a Library,
    handle: *mut c_void,
}

impl Gpu<'_> {
    fn links(&self) -> Result<NvLinks, String> {
        let mut ends = Vec::new();
        for link in 0..MAX_LINKS {
            if self.is_up(link)? {
                ends.extend(self.end(link)?);
            }
        }
        Ok(NvLinks { ends, clique: self.clique() })
    }

    /// # Safety
    ///
    /// The function `name` takes a GPU, a number and a pointer to a `T`.
    unsafe fn ask<T>(&self, name: &[u8], number: c_uint, value: &mut T) -> c_int {
        type Function<T> = unsafe extern "C" fn(*mut c_void, c_uint, *mut T) -> c_int;
        // SAFETY: passed on from the caller.
        unsafe {
            let function = self.nvml.get::<Function<T>>(name);
            function.map_or(NO_SUCH_FUNCTION, |it| it(self.handle, number, value))
        }
    }

    /// From Hopper on the state is a field, and before that it has a function.
    fn is_up(&self, link: c_uint) -> Result<bool, String> {
        const LINK_STATE: c_uint = 165;
        let mut field = FieldValue { field: LINK_STATE, scope: link, ..FieldValue::default() };
        // SAFETY: the number is that of the fields.
        let code = unsafe { self.ask(b"nvmlDeviceGetFieldValues", 1, &mut field) };
        if code == SUCCESS && field.result == SUCCESS {
            return Ok(field.value[0] != 0);
        }
        let mut state: c_uint = 0;
        // SAFETY: the state is an enum.
        match unsafe { self.ask(b"nvmlDeviceGetNvLinkState", link, &mut state) } {
            code if NO_SUCH_LINK.contains(&code) => Ok(false),
            code => check("read the state of a link", code).map(|()| state != 0),
        }
    }

    /// `None` for a link to a CPU. Virtual machines and fabrics hide their switches, so an end
    /// that is not known to be anything else is one.
    fn end(&self, link: c_uint) -> Result<Option<String>, String> {
        const GPU: c_uint = 0;
        const CPU: c_uint = 1;
        const NVSWITCH: c_uint = 2;
        let (mut kind, mut info): (c_uint, _) = (0, PciInfo::default());
        // SAFETY: the kind is an enum, and `info` has the layout of the other function's struct.
        let (has_kind, code) = unsafe {
            let has_kind = self.ask(b"nvmlDeviceGetNvLinkRemoteDeviceType", link, &mut kind);
            (has_kind == SUCCESS, self.ask(b"nvmlDeviceGetNvLinkRemotePciInfo_v2", link, &mut info))
        };
        let bus_id = CStr::from_bytes_until_nul(&info.bus_id).unwrap_or_default().to_string_lossy();
        let bus_id = sysfs_name(&bus_id);
        let is_gpu = || {
            let class = read(&Path::new("/sys/bus/pci/devices").join(&bus_id).join("class"));
            class.is_some_and(|class| class.starts_with(DISPLAY_CLASS))
        };
        Ok(match has_kind.then_some(kind) {
            Some(CPU) => None,
            Some(GPU) => check("find the end of a link", code).map(|()| Some(bus_id))?,
            kind if kind != Some(NVSWITCH) && code == SUCCESS && is_gpu() => Some(bus_id),
            _ => Some(SWITCH.into()),
        })
    }

    /// The GPUs of a single NVSwitch host have a fabric too, whose cluster has no UUID.
    fn clique(&self) -> Option<[u8; 20]> {
        const COMPLETED: u8 = 3;
        type Function = unsafe extern "C" fn(*mut c_void, *mut FabricInfo) -> c_int;
        let version = size_of::<FabricInfo>() as c_uint | 2 << 24;
        let mut info = FabricInfo { version, ..FabricInfo::default() };
        // SAFETY: that is the function's type, and `version` gives the struct's.
        let code = unsafe {
            self.nvml.get::<Function>(b"nvmlDeviceGetGpuFabricInfoV").ok()?(self.handle, &mut info)
        };
        let is_registered = [code, info.result] == [SUCCESS; 2] && info.state == COMPLETED;
        let clique = [&info.cluster[..], &info.clique.to_le_bytes()].concat();
        clique.try_into().ok().filter(|_| is_registered && info.cluster != [0; 16])
    }
}
