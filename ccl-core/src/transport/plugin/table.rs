//! The structs of `ccl_transport.h`, which documents their fields.

use core::ffi::{CStr, c_char, c_void};
use core::ptr;

use super::setup::RawSetup;
use super::status::{RawError, Status};
use crate::transport::{Arrival, Borrow, LinkId, Region};
use crate::types::{LinkClass, LinkCost, Signature};

/// The version of the table.
pub const VERSION: u32 = 1;

/// The symbol under which a plugin exports its [`Entry`].
pub const ENTRY_SYMBOL: &CStr = c"ccl_transport_plugin";

/// A plugin's entry point. It returns the table for the `version` that ccl asks for.
pub type Entry = unsafe extern "C" fn(version: u32) -> *const Table;

pub(super) const MAX_ADDRESS: usize = 4096;

/// A transport's own state.
pub(super) type This = *mut c_void;
pub(super) type Failure = *mut RawError;

/// `ccl_transport_table`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Table {
    pub(super) size: u32,
    pub(super) version: u32,
    pub(super) name: *const c_char,
    pub(super) open: Option<unsafe extern "C" fn(*const RawSetup, *mut This, Failure) -> Status>,
    pub(super) close: Option<unsafe extern "C" fn(This)>,
    pub(super) address: Option<unsafe extern "C" fn(This, *mut u8) -> usize>,
    pub(super) reach: Option<unsafe extern "C" fn(This, *const u8, usize, *mut RawCost) -> i32>,
    pub(super) connect: Option<Connect>,
    pub(super) reserve: Option<Reserve>,
    pub(super) send: Option<SendReserved>,
    pub(super) receive: Option<Receive>,
    pub(super) release: Option<unsafe extern "C" fn(This, LinkId, Failure) -> Status>,
    pub(super) flush: Option<unsafe extern "C" fn(This, LinkId, Failure) -> Status>,
    pub(super) progress: Option<unsafe extern "C" fn(This, Failure) -> Status>,
    pub(super) borrows: Option<unsafe extern "C" fn(This, LinkId, *const u8, usize) -> i32>,
    pub(super) arm: Option<unsafe extern "C" fn(This, *mut i32, Failure) -> Status>,
    pub(super) cancel: Option<unsafe extern "C" fn(This)>,
    pub(super) register_memory: Option<Register>,
    pub(super) deregister_memory: Option<unsafe extern "C" fn(*mut c_void)>,
}

type Connect =
    unsafe extern "C" fn(This, u32, u8, *const u8, usize, *mut LinkId, Failure) -> Status;
type Reserve = unsafe extern "C" fn(This, LinkId, usize, *mut *mut u8, Failure) -> Status;
type SendReserved =
    unsafe extern "C" fn(This, LinkId, *const Signature, *const u8, usize, Failure) -> Status;
type Receive = unsafe extern "C" fn(This, LinkId, *mut u8, usize, *mut Arrival, Failure) -> Status;
type Register = unsafe extern "C" fn(This, *const RawRegion, *mut *mut c_void, Failure) -> Status;

// SAFETY: the one data pointer is to a name that never changes.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Table {
    /// The first function that every transport needs and this table lacks.
    pub(super) fn missing_function(&self) -> Option<&'static str> {
        let functions = [
            ("open", self.open.is_some()),
            ("close", self.close.is_some()),
            ("address", self.address.is_some()),
            ("reach", self.reach.is_some()),
            ("connect", self.connect.is_some()),
            ("reserve", self.reserve.is_some()),
            ("send", self.send.is_some()),
            ("receive", self.receive.is_some()),
            ("release", self.release.is_some()),
            ("flush", self.flush.is_some()),
            ("progress", self.progress.is_some()),
            (
                "deregister_memory",
                self.deregister_memory.is_some() || self.register_memory.is_none(),
            ),
        ];
        functions.into_iter().find_map(|(name, present)| (!present).then_some(name))
    }
}

/// The `CCL_TRANSPORT_BORROW_` values are indices into this.
pub(super) const BORROWS: [Borrow; 3] = [Borrow::No, Borrow::Briefly, Borrow::UntilFlushed];

const HOST_MEMORY: u32 = 0;
const NETWORK: u32 = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RawCost {
    pub size: u32,
    medium: u32,
    latency_ns: u32,
    overhead_ns: u32,
    bytes_per_us: u32,
    max_message: u32,
    best_message: u32,
    stripes: u32,
}

impl RawCost {
    pub fn new(cost: LinkCost) -> Self {
        Self {
            size: size_of::<Self>() as u32,
            medium: if cost.class == LinkClass::Network { NETWORK } else { HOST_MEMORY },
            latency_ns: cost.latency_ns,
            overhead_ns: cost.overhead_ns,
            bytes_per_us: cost.bytes_per_us,
            max_message: cost.max_message,
            best_message: cost.best_message,
            stripes: cost.stripes.into(),
        }
    }

    /// A plugin may lower the largest message and leave the other figures as they were.
    pub fn to_cost(self) -> LinkCost {
        let shared = self.medium == HOST_MEMORY;
        LinkCost {
            class: if shared { LinkClass::HostMemory } else { LinkClass::Network },
            latency_ns: self.latency_ns,
            overhead_ns: self.overhead_ns,
            bytes_per_us: self.bytes_per_us.max(1),
            max_message: self.max_message,
            best_message: self.best_message.min(self.max_message),
            stripes: self.stripes.clamp(1, u8::MAX.into()) as u8,
        }
    }
}

#[repr(C)]
pub(super) struct RawRegion {
    size: u32,
    on_device: u32,
    data: *mut u8,
    len: usize,
    dma_buf_offset: u64,
    dma_buf: i32,
}

impl RawRegion {
    pub fn new(region: Region) -> Self {
        let Region { data, len, on_device, dma_buf, .. } = region;
        let (dma_buf, dma_buf_offset) = dma_buf.unwrap_or((-1, 0));
        let size = size_of::<Self>() as u32;
        Self { size, on_device: on_device.into(), data, len, dma_buf_offset, dma_buf }
    }

    pub fn to_region(&self) -> Region {
        let dma_buf = (self.dma_buf >= 0).then_some((self.dma_buf, self.dma_buf_offset));
        let on_device = self.on_device != 0;
        Region { data: self.data, len: self.len, on_device, dma_buf, needs_flush: on_device }
    }
}

/// Copies the fields of a size-prefixed struct that both ccl and the plugin have.
///
/// # Safety
///
/// `from` is readable and `to` writable for the lesser of `size` and the size of `T`.
pub(super) unsafe fn copy_known<T>(from: *const T, to: *mut T, size: u32) {
    let known = size_of::<T>().min(size as usize);
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from.cast::<u8>(), to.cast(), known) }
}
