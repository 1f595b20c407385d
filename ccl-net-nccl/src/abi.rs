//! The layouts of NCCL's network plugin interface, as far as this crate reads them.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};

/// The versions that this crate drives, newest first, each with the symbol of its table.
pub const VERSIONS: [(u8, &CStr); 5] = [
    (12, c"ncclNetPlugin_v12"),
    (11, c"ncclNetPlugin_v11"),
    (10, c"ncclNetPlugin_v10"),
    (9, c"ncclNetPlugin_v9"),
    (8, c"ncclNetPlugin_v8"),
];

pub type Status = c_int;
/// An opaque pointer of the plugin's: a communicator, request or memory handle.
pub type Object = *mut c_void;

pub const HOST_MEMORY: c_int = 1;
pub const CUDA_MEMORY: c_int = 2;
pub const DMA_BUF: c_int = 4;
/// `netDeviceType` of a device that needs no code of its own on the GPU.
pub const HOST_DRIVEN: c_int = 0;
/// `test` and `iflush` give sizes as `int` in every version.
pub const MAX_MESSAGE: usize = 1 << 30;

/// The handle that `listen` fills for the rank that connects. Plugins keep pointers in it.
pub type Handle = [u64; 16];

pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
pub type Profiler = extern "C" fn(*mut Object, c_int, Object, i64, Object) -> Status;

#[repr(C)]
pub struct Config {
    pub traffic_class: c_int,
}

/// `ncclNetProperties_t`. An older version leaves the last fields alone.
#[repr(C)]
pub struct Properties<const FLUSH: usize, const FUSED: usize> {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    _guid: u64,
    pub memory_kinds: c_int,
    _registration_is_global: c_int,
    pub force_flush: [c_int; FLUSH],
    pub megabits: c_int,
    _port: c_int,
    pub latency_us: f32,
    _max_connections: c_int,
    _max_receives: c_int,
    pub device_type: c_int,
    _device_version: c_int,
    _fused_devices: [c_int; FUSED],
    pub max_message: usize,
    _max_collective: usize,
    _max_multi_request: c_int,
    _rail_and_plane: [i16; 2],
}

pub type Properties8 = Properties<0, 0>;
pub type Properties9 = Properties<1, 5>;
pub type Properties12 = Properties<1, 9>;

/// The start of `ncclNet_t`. A function has the same place in every version. Where its arguments
/// differ, a union has a field for each version that changed them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub name: *const c_char,
    pub init: Init,
    pub devices: Option<unsafe extern "C" fn(*mut c_int) -> Status>,
    pub properties: Option<unsafe extern "C" fn(c_int, *mut c_void) -> Status>,
    pub listen: Listen,
    pub connect: Connect,
    pub accept: Option<unsafe extern "C" fn(Object, *mut Object, *mut Object) -> Status>,
    pub register:
        Option<unsafe extern "C" fn(Object, *mut u8, usize, c_int, *mut Object) -> Status>,
    pub register_dma_buf: Option<RegisterDmaBuf>,
    pub deregister: Option<unsafe extern "C" fn(Object, Object) -> Status>,
    pub send: PostSend,
    pub receive: PostReceive,
    pub flush: Option<Flush>,
    pub test: Option<unsafe extern "C" fn(Object, *mut c_int, *mut c_int) -> Status>,
    pub close_send: Option<Close>,
    pub close_receive: Option<Close>,
    pub close_listener: Option<Close>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Init {
    pub v8: Option<unsafe extern "C" fn(Logger) -> Status>,
    pub v10: Option<unsafe extern "C" fn(Logger, Profiler) -> Status>,
    pub v11:
        Option<unsafe extern "C" fn(*mut Object, u64, *mut Config, Logger, Profiler) -> Status>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Listen {
    pub v8: Option<unsafe extern "C" fn(c_int, *mut Handle, *mut Object) -> Status>,
    pub v11: Option<unsafe extern "C" fn(Object, c_int, *mut Handle, *mut Object) -> Status>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Connect {
    pub v8: Option<unsafe extern "C" fn(c_int, *mut Handle, *mut Object, *mut Object) -> Status>,
    pub v10: Option<
        unsafe extern "C" fn(c_int, *mut Config, *mut Handle, *mut Object, *mut Object) -> Status,
    >,
    pub v11: Option<
        unsafe extern "C" fn(Object, c_int, *mut Handle, *mut Object, *mut Object) -> Status,
    >,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union PostSend {
    pub v8: Option<Send8<c_int>>,
    pub v9: Option<Send8<usize>>,
    pub v10: Option<Send10>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union PostReceive {
    pub v8: Option<Receive8<c_int>>,
    pub v9: Option<Receive8<usize>>,
    pub v10: Option<Receive10>,
}

pub type Close = unsafe extern "C" fn(Object) -> Status;
type RegisterDmaBuf =
    unsafe extern "C" fn(Object, *mut u8, usize, c_int, u64, c_int, *mut Object) -> Status;
type Send8<Size> =
    unsafe extern "C" fn(Object, *mut u8, Size, c_int, Object, *mut Object) -> Status;
type Send10 =
    unsafe extern "C" fn(Object, *mut u8, usize, c_int, Object, Object, *mut Object) -> Status;
type Receive8<Size> = unsafe extern "C" fn(
    comm: Object,
    count: c_int,
    data: *mut *mut u8,
    sizes: *mut Size,
    tags: *mut c_int,
    memory_handles: *mut Object,
    request: *mut Object,
) -> Status;
type Receive10 = unsafe extern "C" fn(
    comm: Object,
    count: c_int,
    data: *mut *mut u8,
    sizes: *mut usize,
    tags: *mut c_int,
    memory_handles: *mut Object,
    profiles: *mut Object,
    request: *mut Object,
) -> Status;
type Flush = unsafe extern "C" fn(
    comm: Object,
    count: c_int,
    data: *mut *mut u8,
    sizes: *mut c_int,
    memory_handles: *mut Object,
    request: *mut Object,
) -> Status;
