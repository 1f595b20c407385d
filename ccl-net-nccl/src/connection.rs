//! RAII wrappers of a plugin's listeners and one-way connections.
//!
//! Every call into the plugin's table relies on the safety contract of [`NetPlugin::start`].

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use ccl_core::Result;
use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};

use crate::NetPlugin;
use crate::abi::{Close, HOST_MEMORY, Handle, Object};

/// Slots in a ring. Message number `n` is in slot `n % DEPTH`.
pub const DEPTH: u64 = 4;
/// Whole pages, with room for a header and 256 KiB.
pub const SLOT_BYTES: usize = 260 << 10;

struct Owned {
    plugin: &'static NetPlugin,
    object: NonNull<c_void>,
    close: Option<Close>,
}

// SAFETY: any one thread at a time may use an object of a plugin's.
unsafe impl Send for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: see the top of the file.
        self.close.map(|close| unsafe { close(self.object.as_ptr()) });
    }
}

pub struct Listener(Owned);

impl Listener {
    pub fn new(plugin: &'static NetPlugin, device: c_int, handle: &mut Handle) -> Result<Self> {
        let object = plugin.listen(device, handle)?;
        Ok(Self(Owned { plugin, object, close: plugin.functions.close_listener }))
    }

    pub fn accept(&self, ring: &Ring) -> Result<Option<Connection>> {
        let (plugin, listener) = (self.0.plugin, self.0.object.as_ptr());
        let [mut made, mut offload] = [ptr::null_mut(); 2];
        // SAFETY: see the top of the file.
        let status =
            plugin.functions.accept.map(|f| unsafe { f(listener, &mut made, &mut offload) });
        plugin.check("accept", status)?;
        let close = plugin.functions.close_receive;
        let own = |object| Connection::new(Owned { plugin, object, close }, ring);
        NonNull::new(made).map(own).transpose()
    }
}

/// The slots of one direction. It must outlast the connection that was made with it.
pub struct Ring(MmapRaw);

impl Ring {
    pub fn new() -> std::io::Result<Self> {
        let memory = MmapRaw::from(MmapMut::map_anon(DEPTH as usize * SLOT_BYTES)?);
        // Before Linux 5.12, a fork could leave the device with the child's copy of a page.
        memory.advise(Advice::DontFork)?;
        Ok(Self(memory))
    }

    /// Frees its pages but keeps its addresses, where a late write then does no harm.
    pub fn abandon(self) {
        // SAFETY: nobody reads the contents again.
        let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
        std::mem::forget(self);
    }

    pub fn slot(&self, number: u64) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add((number % DEPTH) as usize * SLOT_BYTES)
    }
}

/// One direction of a link. After an error, it is only dropped.
pub struct Connection {
    owned: Owned,
    registration: Object,
    /// Oldest first.
    requests: VecDeque<Object>,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Connection {}

impl Connection {
    pub fn connect(
        plugin: &'static NetPlugin,
        device: c_int,
        handle: &mut Handle,
        ring: &Ring,
    ) -> Result<Option<Self>> {
        let close = plugin.functions.close_send;
        let own = |object| Self::new(Owned { plugin, object, close }, ring);
        plugin.connect(device, handle)?.map(own).transpose()
    }

    fn new(owned: Owned, Ring(memory): &Ring) -> Result<Self> {
        let (data, mut registration) = (memory.as_mut_ptr(), ptr::null_mut());
        // SAFETY: see the top of the file.
        let status = owned.plugin.functions.register.map(|register| unsafe {
            register(owned.object.as_ptr(), data, memory.len(), HOST_MEMORY, &mut registration)
        });
        owned.plugin.check("regMr", status)?;
        Ok(Self { owned, registration, requests: VecDeque::new() })
    }

    pub fn in_flight(&self) -> u64 {
        self.requests.len() as u64
    }

    /// Calls `isend`. Returns whether the plugin accepted the request.
    ///
    /// # Safety
    ///
    /// The bytes are in this connection's ring, and are left alone until the request ends.
    pub unsafe fn send(&mut self, data: *mut u8, len: usize) -> Result<bool> {
        let (Owned { plugin, object, .. }, mut request) = (&self.owned, ptr::null_mut());
        // SAFETY: see the top of the file, and the caller's promise.
        let status = plugin.functions.send.map(|send| unsafe {
            send(object.as_ptr(), data, len, 0, self.registration, ptr::null_mut(), &mut request)
        });
        plugin.check("isend", status).map(|()| self.track(request))
    }

    /// Calls `irecv`. Returns whether the plugin accepted the request.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    pub unsafe fn receive(&mut self, mut data: *mut u8, mut len: usize) -> Result<bool> {
        let Owned { plugin, object, .. } = &self.owned;
        let [mut registration, mut profile, mut request] =
            [self.registration, ptr::null_mut(), ptr::null_mut()];
        // SAFETY: see the top of the file, and the caller's promise.
        let status = plugin.functions.receive.map(|receive| unsafe {
            let to = object.as_ptr();
            receive(
                to,
                1,
                &mut data,
                &mut len,
                &mut 0,
                &mut registration,
                &mut profile,
                &mut request,
            )
        });
        plugin.check("irecv", status).map(|()| self.track(request))
    }

    fn track(&mut self, request: Object) -> bool {
        self.requests.extend((!request.is_null()).then_some(request));
        !request.is_null()
    }

    /// Tests the oldest request, and returns its length if it has completed.
    pub fn finish_oldest(&mut self) -> Result<Option<c_int>> {
        let Some(&request) = self.requests.front() else { return Ok(None) };
        let (plugin, mut done, mut len) = (self.owned.plugin, 0, 0);
        // SAFETY: see the top of the file.
        let status =
            plugin.functions.test.map(|test| unsafe { test(request, &mut done, &mut len) });
        plugin.check("test", status)?;
        Ok((done != 0).then(|| self.requests.pop_front()).map(|_| len))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Owned { plugin, object, .. } = &self.owned;
        // SAFETY: see the top of the file.
        plugin.functions.deregister.map(|f| unsafe { f(object.as_ptr(), self.registration) });
    }
}
