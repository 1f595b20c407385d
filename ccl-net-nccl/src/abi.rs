//! The layouts of NCCL's network plugin interface, as far as this crate reads them.

use std::ffi::{c_char, c_int, c_ulong, c_void};

pub type Status = c_int;
/// An opaque pointer of the plugin's: a communicator, request or memory handle.
pub type Object = *mut c_void;

pub const HOST_MEMORY: c_int = 1;
/// `netDeviceType` of a device that needs no code of its own on the GPU.
pub const HOST_DRIVEN: c_int = 0;

/// The handle that `listen` fills for the rank that connects. Plugins keep pointers in it.
pub type Handle = [u64; 16];

pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
pub type Profiler = extern "C" fn(*mut Object, c_int, Object, i64, Object) -> Status;

#[repr(C)]
pub struct Config {
    pub traffic_class: c_int,
}

#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    _pci_path: *const c_char,
    _guid: u64,
    _memory_kinds: c_int,
    _registration_is_global: c_int,
    _force_flush: c_int,
    pub megabits: c_int,
    _port: c_int,
    pub latency_us: f32,
    _max_connections: c_int,
    _max_receives: c_int,
    pub device_type: c_int,
    _device_version: c_int,
    _fused_devices: [c_int; 5],
    pub max_message: usize,
    _max_collective: usize,
    /// Only in version 11.
    _max_multi_request: c_int,
}

/// The start of `ncclNet_t`. Only three functions differ between the versions.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table<Init, Listen, Connect> {
    pub name: *const c_char,
    pub init: Option<Init>,
    pub devices: Option<unsafe extern "C" fn(*mut c_int) -> Status>,
    pub properties: Option<unsafe extern "C" fn(c_int, *mut Properties) -> Status>,
    pub listen: Option<Listen>,
    pub connect: Option<Connect>,
    pub functions: CommonFunctions,
}

pub type Table10 = Table<Init10, Listen10, Connect10>;
pub type Table11 = Table<Init11, Listen11, Connect11>;
type Init10 = unsafe extern "C" fn(Logger, Profiler) -> Status;
type Init11 = unsafe extern "C" fn(*mut Object, u64, *mut Config, Logger, Profiler) -> Status;
pub type Listen10 = unsafe extern "C" fn(c_int, *mut Handle, *mut Object) -> Status;
pub type Listen11 = unsafe extern "C" fn(Object, c_int, *mut Handle, *mut Object) -> Status;
pub type Connect10 =
    unsafe extern "C" fn(c_int, *mut Config, *mut Handle, *mut Object, *mut Object) -> Status;
pub type Connect11 =
    unsafe extern "C" fn(Object, c_int, *mut Handle, *mut Object, *mut Object) -> Status;

/// The functions from `accept` on, which are the same in both versions.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CommonFunctions {
    pub accept: Option<unsafe extern "C" fn(Object, *mut Object, *mut Object) -> Status>,
    pub register:
        Option<unsafe extern "C" fn(Object, *mut u8, usize, c_int, *mut Object) -> Status>,
    _register_dma_buf: Object,
    pub deregister: Option<unsafe extern "C" fn(Object, Object) -> Status>,
    pub send: Option<PostSend>,
    pub receive: Option<PostReceive>,
    _flush: Object,
    pub test: Option<unsafe extern "C" fn(Object, *mut c_int, *mut c_int) -> Status>,
    pub close_send: Option<Close>,
    pub close_receive: Option<Close>,
    pub close_listener: Option<Close>,
}

pub type Close = unsafe extern "C" fn(Object) -> Status;
type PostSend =
    unsafe extern "C" fn(Object, *mut u8, usize, c_int, Object, Object, *mut Object) -> Status;
type PostReceive = unsafe extern "C" fn(
    connection: Object,
    count: c_int,
    data: *mut *mut u8,
    sizes: *mut usize,
    tags: *mut c_int,
    registrations: *mut Object,
    profiles: *mut Object,
    request: *mut Object,
) -> Status;
