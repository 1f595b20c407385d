//! The structs of `ccl_transport.h`, which documents their fields.

use core::ffi::{CStr, c_char, c_void};
use core::mem::MaybeUninit;
use core::ptr;

use super::setup::RawSetup;
use super::status::{RawError, Status};
use crate::transport::{Arrival, Borrow, Direct, LinkId, Region};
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
    pub(super) direct: Option<unsafe extern "C" fn(This, *const u8, usize, *mut RawDirect) -> i32>,
    pub(super) connect_direct: Option<Connect>,
    pub(super) is_ready: Option<unsafe extern "C" fn(This, LinkId, Failure) -> Status>,
    pub(super) post_send: Option<Post<*const u8>>,
    pub(super) post_receive: Option<Post<*mut u8>>,
    pub(super) test_send: Option<unsafe extern "C" fn(This, LinkId, Failure) -> Status>,
    pub(super) test_receive: Option<TestReceive>,
}

pub(super) type Connect =
    unsafe extern "C" fn(This, u32, u8, *const u8, usize, *mut LinkId, Failure) -> Status;
type Reserve = unsafe extern "C" fn(This, LinkId, usize, *mut *mut u8, Failure) -> Status;
type SendReserved =
    unsafe extern "C" fn(This, LinkId, *const Signature, *const u8, usize, Failure) -> Status;
type Receive = unsafe extern "C" fn(This, LinkId, *mut u8, usize, *mut Arrival, Failure) -> Status;
type Register = unsafe extern "C" fn(This, *const RawRegion, *mut *mut c_void, Failure) -> Status;
type Post<Data> = unsafe extern "C" fn(This, LinkId, Data, usize, Failure) -> Status;
type TestReceive = unsafe extern "C" fn(This, LinkId, *mut usize, Failure) -> Status;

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

    /// The first function that direct links need and this table lacks, if it has any of theirs.
    pub(super) fn missing_direct_function(&self) -> Option<&'static str> {
        let functions = [
            ("direct", self.direct.is_some()),
            ("connect_direct", self.connect_direct.is_some()),
            ("post_send", self.post_send.is_some()),
            ("post_receive", self.post_receive.is_some()),
            ("test_send", self.test_send.is_some()),
            ("test_receive", self.test_receive.is_some()),
        ];
        let has_any = self.is_ready.is_some() || functions.iter().any(|(_, present)| *present);
        let mut needed =
            functions.into_iter().chain([("register_memory", self.register_memory.is_some())]);
        needed.find_map(|(name, present)| (has_any && !present).then_some(name))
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
pub(super) struct RawDirect {
    pub size: u32,
    max_message: u32,
    on_device: u32,
    writes_whole_words: u32,
}

impl RawDirect {
    pub fn new(direct: Direct) -> Self {
        Self {
            size: size_of::<Self>() as u32,
            max_message: direct.max_message.try_into().unwrap_or(u32::MAX),
            on_device: direct.on_device.into(),
            writes_whole_words: direct.writes_whole_words.into(),
        }
    }

    pub fn to_direct(&self) -> Direct {
        Direct {
            max_message: self.max_message as usize,
            on_device: self.on_device != 0,
            writes_whole_words: self.writes_whole_words != 0,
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
    /// Padding that ends the struct in ccl without `needs_flush`, so `size` cannot vouch for it.
    _unused: MaybeUninit<u32>,
    needs_flush: u64,
}

impl RawRegion {
    pub fn new(region: Region) -> Self {
        let (dma_buf, dma_buf_offset) = region.dma_buf.unwrap_or((-1, 0));
        Self {
            size: size_of::<Self>() as u32,
            on_device: region.on_device.into(),
            data: region.data,
            len: region.len,
            dma_buf_offset,
            dma_buf,
            _unused: MaybeUninit::zeroed(),
            needs_flush: region.needs_flush.into(),
        }
    }

    /// # Safety
    ///
    /// `raw` is readable for the size that it begins with.
    pub unsafe fn read(raw: *const Self) -> Region {
        let mut known = Self::new(Region::device(ptr::null_mut(), 0, None));
        // SAFETY: the caller's promise.
        unsafe { copy_known(raw, &mut known, raw.cast::<u32>().read()) };
        let dma_buf = (known.dma_buf >= 0).then_some((known.dma_buf, known.dma_buf_offset));
        let on_device = known.on_device != 0;
        let needs_flush = on_device && known.needs_flush != 0;
        Region { data: known.data, len: known.len, on_device, dma_buf, needs_flush }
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

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    #[test]
    fn a_region_without_needs_flush_is_flushed_if_it_is_on_a_device() {
        let host = Region::host(ptr::dangling_mut(), 8);
        let device = Region { needs_flush: false, ..Region::device(host.data, 8, Some((3, 64))) };
        let (short, long) = (offset_of!(RawRegion, needs_flush), size_of::<RawRegion>());
        for (region, size, flushes) in
            [(device, long, false), (device, short, true), (host, short, false)]
        {
            let raw = RawRegion { size: size as u32, ..RawRegion::new(region) };
            // SAFETY: it is at least as long as it says.
            let read = unsafe { RawRegion::read(&raw) };
            assert_eq!((read.needs_flush, read.dma_buf), (flushes, region.dma_buf));
        }
    }
}
