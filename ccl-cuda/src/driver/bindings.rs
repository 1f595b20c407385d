//! The driver's functions, which are looked up at run time. Results stay plain numbers, so a code
//! from a newer driver is an error like any other.
//!
//! Each has the signature of CUDA 12.0. Handles are pointers, and device addresses are `u64`.

use std::ffi::{CStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;

use ccl_core::{Error, ErrorKind, Result};
use libloading::Library;

pub type Handle = *mut c_void;

const VERSION: i32 = 12000;
pub const NOT_READY: Code = Code(600);
pub const NO_BINARY_FOR_GPU: Code = Code(209);
const OUT_OF_MEMORY: Code = Code(2);
pub const POSIX_DESCRIPTOR: u32 = 1;
pub const FABRIC: u32 = 8;
pub const ON_DEVICE: u32 = 1;

/// What a driver function returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(i32);

impl Code {
    pub fn is_ok(self) -> bool {
        self.0 == 0
    }

    /// `action` completes "cannot ...".
    #[inline]
    pub fn or(self, action: &str) -> Result<()> {
        if self.is_ok() { Ok(()) } else { Err(self.error(action)) }
    }

    fn describe(self, driver: &Driver) -> String {
        let mut text = ptr::null();
        // SAFETY: the driver stores a static string, or null.
        let text = unsafe {
            (driver.cuGetErrorString)(self.0, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        format!("{} (CUDA error {})", text.to_string_lossy(), self.0)
    }

    #[cold]
    fn error(self, action: &str) -> Error {
        let remedy = match self {
            OUT_OF_MEMORY => "free some memory",
            _ => "look for an earlier CUDA error in this process, and run `ccl doctor`",
        };
        let problem = format_args!("cannot {action}: {}", self.describe(cuda()));
        Error::new(ErrorKind::Device, problem, remedy)
    }
}

#[repr(C)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: [u32; 2],
    pub reserved: [u64; 2],
}

#[repr(C)]
pub struct AccessDescription {
    pub location: [u32; 2],
    pub flags: u32,
}

#[repr(C)]
pub struct LaunchAttribute {
    pub id: u64,
    pub value: [u64; 8],
}

#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

#[repr(C)]
pub struct MemoryOperation {
    pub kind: u64,
    pub address: u64,
    pub value: u64,
    pub rest: [u64; 3],
}

#[repr(C)]
pub struct CopyAttributes {
    pub order: u32,
    pub hints: [u32; 4],
    pub flags: u32,
}

/// `cuMemcpyBatchAsync`, as it was in CUDA 12.8.
type CopyBatch = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const usize,
    usize,
    *const CopyAttributes,
    *const usize,
    usize,
    *mut usize,
    Handle,
) -> Code;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// Names device memory to any host of an NVLink fabric.
#[repr(C)]
pub struct FabricHandle(pub [u8; 64]);

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> Code,)*
            pub copy_batch: Option<CopyBatch>,
        }

        impl Driver {
            fn resolve(lookup: GetProcAddress) -> Result<Self> {
                let copy_batch = look_up(lookup, "cuMemcpyBatchAsync\0", 12080);
                // SAFETY: it is null, or the function of this name as it was in that version.
                let copy_batch = unsafe { std::mem::transmute::<Handle, Option<CopyBatch>>(copy_batch) };
                Ok(Self {copy_batch, $(
                    // SAFETY: the driver gives the function of this name as it was in `VERSION`.
                    $name: unsafe {
                        std::mem::transmute::<Handle, unsafe extern "C" fn($($parameter),*) -> Code>(
                            find(lookup, concat!(stringify!($name), "\0"))?,
                        )
                    },
                )*})
            }
        }
    };
}

functions! {
    cuGetErrorString(i32, *mut *const c_char);
    cuInit(u32);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetName(*mut u8, i32, i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDeviceGetUuid(*mut [u8; 16], i32);
    cuDeviceGetPCIBusId(*mut u8, i32, i32);
    cuDeviceCanAccessPeer(*mut i32, i32, i32);
    cuDeviceGetP2PAttribute(*mut i32, u32, i32, i32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);
    cuDevicePrimaryCtxRelease(i32);
    cuCtxGetCurrent(*mut Handle);
    cuCtxGetDevice(*mut i32);
    cuCtxSynchronize();
    cuCtxPushCurrent(Handle);
    cuCtxPopCurrent(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuModuleUnload(Handle);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, Handle);

    cuMemGetInfo(*mut usize, *mut usize);
    cuMemAlloc(*mut u64, usize);
    cuMemFree(u64);
    cuMemHostAlloc(*mut *mut u8, usize, u32);
    cuMemFreeHost(*mut u8);
    cuMemHostRegister(*mut u8, usize, u32);
    cuMemHostUnregister(*mut u8);
    cuMemHostGetDevicePointer(*mut u64, *mut u8, u32);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuPointerGetAttributes(u32, *const u32, *const *mut u64, u64);
    cuMemGetAddressRange(*mut u64, *mut usize, u64);
    cuMemGetHandleForAddressRange(*mut i32, u64, usize, u32, u64);

    cuMemGetAllocationGranularity(*mut usize, *const AllocationProperties, u32);
    cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    cuMemRelease(u64);
    cuMemRetainAllocationHandle(*mut u64, u64);
    cuMemExportToShareableHandle(Handle, u64, u32, u64);
    cuMemImportFromShareableHandle(*mut u64, usize, u32);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemUnmap(u64, usize);
    cuMemSetAccess(u64, usize, *const AccessDescription, usize);
    cuIpcGetMemHandle(*mut IpcHandle, u64);
    cuIpcOpenMemHandle(*mut u64, IpcHandle, u32);
    cuIpcCloseMemHandle(u64);

    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy(Handle);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamGetId(Handle, *mut u64);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuStreamWaitValue32(Handle, u64, u32, u32);
    cuStreamBatchMemOp(Handle, u32, *const MemoryOperation, u32);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);

    cuStreamGetCaptureInfo(Handle, *mut u32, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
    cuStreamUpdateCaptureDependencies(Handle, *const Handle, usize, u32);
    cuGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
    cuGraphAddDependencies(Handle, *const Handle, *const Handle, usize);
    cuGraphRemoveDependencies(Handle, *const Handle, *const Handle, usize);
    cuUserObjectCreate(*mut Handle, Handle, unsafe extern "C" fn(Handle), u32, u32);
    cuGraphRetainUserObject(Handle, Handle, u32, u32);
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// The symbol `cuGetProcAddress`, which keeps the signature of CUDA 11.3 in every driver.
type GetProcAddress = unsafe extern "C" fn(*const u8, *mut Handle, i32, u64) -> Code;

/// Null if the driver lacks it.
fn look_up(lookup: GetProcAddress, name: &str, version: i32) -> Handle {
    const LEGACY_STREAM: u64 = 1;
    let mut function = ptr::null_mut();
    // SAFETY: the name ends in a zero byte.
    unsafe { lookup(name.as_ptr(), &mut function, version, LEGACY_STREAM) };
    function
}

fn find(lookup: GetProcAddress, name: &str) -> Result<Handle> {
    let function = look_up(lookup, name, VERSION);
    if function.is_null() {
        let problem = format_args!("the CUDA driver lacks {}", name.trim_end_matches('\0'));
        return Err(Error::new(ErrorKind::Unavailable, problem, "install driver 525 or later"));
    }
    Ok(function)
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format_args!("no GPU can be used: {cause}"),
        "check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES; or use host memory",
    )
}

fn start() -> Result<Driver> {
    // SAFETY: the driver's initialisers have no preconditions.
    let library = unsafe { Library::new("libcuda.so.1") };
    let library =
        library.map_err(|cause| unusable(format!("there is no CUDA driver ({cause})")))?;
    // The driver starts threads of its own, so it is never unloaded.
    let library = ManuallyDrop::new(library);
    // SAFETY: that is the symbol's type.
    let lookup = *unsafe { library.get::<GetProcAddress>(b"cuGetProcAddress\0") }
        .map_err(|_| unusable("the CUDA driver is older than 525"))?;
    let driver = Driver::resolve(lookup)?;
    // SAFETY: it takes no pointer, and may be called any number of times.
    let code = unsafe { (driver.cuInit)(0) };
    if code.is_ok() { Ok(driver) } else { Err(unusable(code.describe(&driver))) }
}

/// Starts the driver, if that has not been done.
pub fn load() -> Result<()> {
    DRIVER.get_or_init(start).as_ref().map(drop).map_err(Error::clone)
}

/// The driver, for code that has a [`Device`](crate::driver::Device) and so knows that it is loaded.
#[inline]
pub fn cuda() -> &'static Driver {
    DRIVER.get().and_then(|driver| driver.as_ref().ok()).expect("a device has loaded the driver")
}
