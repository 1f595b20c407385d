//! RAII wrappers of a plugin's listeners, one-way connections and memory handles.
//!
//! Every call into the plugin's table relies on the safety contract of [`NetPlugin::start`], and
//! reads the field of a union that the plugin's version has.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use ccl_core::Result;
use ccl_core::transport::Region;

use crate::NetPlugin;
use crate::abi::{CUDA_MEMORY, Close, Config, HOST_MEMORY, Handle, Object};

/// A `sendComm`, `recvComm` or `listenComm`.
pub struct Comm {
    plugin: &'static NetPlugin,
    object: NonNull<c_void>,
    close: Option<Close>,
}

// SAFETY: any thread may use an object of a plugin's. NCCL too registers memory on one thread while
// another moves data, and the methods that move data leave their exclusion to the caller.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    /// With `None`, call again with the same `handle`, where the plugin keeps its progress.
    pub fn connect(
        plugin: &'static NetPlugin,
        device: c_int,
        handle: &mut Handle,
    ) -> Result<Option<Self>> {
        let mut config = Config { traffic_class: plugin.traffic_class };
        let [mut made, mut offload] = [null_mut(); 2];
        let (connect, context) = (plugin.table.connect, plugin.context);
        // SAFETY: see the top of the file.
        let status = unsafe {
            match plugin.version {
                ..10 => connect.v8.map(|f| f(device, handle, &mut made, &mut offload)),
                10 => connect.v10.map(|f| f(device, &mut config, handle, &mut made, &mut offload)),
                11.. => connect.v11.map(|f| f(context, device, handle, &mut made, &mut offload)),
            }
        };
        plugin.check("connect", status)?;
        Ok(NonNull::new(made).map(|object| Self { plugin, object, close: plugin.table.close_send }))
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // SAFETY: see the top of the file.
        self.close.map(|close| unsafe { close(self.object.as_ptr()) });
    }
}

pub struct Listener(Comm);

impl Listener {
    /// Fills `handle`, for the peer.
    pub fn new(plugin: &'static NetPlugin, device: c_int, handle: &mut Handle) -> Result<Self> {
        let (listen, mut made) = (plugin.table.listen, null_mut());
        // SAFETY: see the top of the file.
        let status = unsafe {
            match plugin.version {
                ..11 => listen.v8.map(|f| f(device, handle, &mut made)),
                11.. => listen.v11.map(|f| f(plugin.context, device, handle, &mut made)),
            }
        };
        plugin.check("listen", status)?;
        let object = NonNull::new(made).ok_or_else(|| plugin.error("gave no listener"))?;
        Ok(Self(Comm { plugin, object, close: plugin.table.close_listener }))
    }

    pub fn accept(&mut self) -> Result<Option<Comm>> {
        let (plugin, listener) = (self.0.plugin, self.0.object.as_ptr());
        let [mut made, mut offload] = [null_mut(); 2];
        // SAFETY: see the top of the file.
        let status = plugin.table.accept.map(|f| unsafe { f(listener, &mut made, &mut offload) });
        plugin.check("accept", status)?;
        let close = plugin.table.close_receive;
        Ok(NonNull::new(made).map(|object| Comm { plugin, object, close }))
    }
}

/// A send, receive or flush in flight.
#[derive(Clone, Copy)]
pub struct Request(NonNull<c_void>);

// SAFETY: as for `Comm`.
unsafe impl Send for Request {}

/// A region that is registered with one connection, which it keeps open.
///
/// # Safety of its methods
///
/// One thread at a time calls them for a connection. The bytes lie in the region, are no more than
/// the device's limit, and are left alone until the request completes. A request is tested only
/// until then, and never after it has failed.
pub struct MemoryHandle {
    plugin: &'static NetPlugin,
    /// A copy of the pointer in `_owner`, which spares the data path a load.
    comm: Object,
    object: Object,
    _owner: Arc<Comm>,
}

// SAFETY: as for `Comm`.
unsafe impl Send for MemoryHandle {}

impl MemoryHandle {
    /// Calls `regMrDmaBuf` if `region` has a dma-buf, and otherwise `regMr`.
    ///
    /// # Safety
    ///
    /// The region is allocated, and stays so while requests use it.
    pub unsafe fn new(owner: &Arc<Comm>, region: &Region) -> Result<Self> {
        let (plugin, comm, mut object) = (owner.plugin, owner.object.as_ptr(), null_mut());
        let (Region { data, len, .. }, table) = (*region, &plugin.table);
        let kind = if region.on_device { CUDA_MEMORY } else { HOST_MEMORY };
        // SAFETY: see the top of the file, and the caller's promise.
        unsafe {
            if let Some((file, offset)) = region.dma_buf {
                let register = table.register_dma_buf;
                let status = register.map(|f| f(comm, data, len, kind, offset, file, &mut object));
                plugin.check("regMrDmaBuf", status)?;
            } else {
                let status = table.register.map(|f| f(comm, data, len, kind, &mut object));
                plugin.check("regMr", status)?;
            }
        }
        Ok(Self { plugin, comm, object, _owner: owner.clone() })
    }

    /// Calls `isend`. `None` means not yet.
    #[inline]
    pub unsafe fn send(&self, data: *mut u8, len: usize) -> Result<Option<Request>> {
        let (Self { plugin, comm, object, .. }, mut request) = (self, null_mut());
        let (send, out) = (plugin.table.send, &raw mut request);
        // SAFETY: see the top of the file, and the caller's promise.
        let status = unsafe {
            match plugin.version {
                10.. => send.v10.map(|f| f(*comm, data, len, 0, *object, null_mut(), out)),
                9 => send.v9.map(|f| f(*comm, data, len, 0, *object, out)),
                ..9 => send.v8.map(|f| f(*comm, data, len as c_int, 0, *object, out)),
            }
        };
        plugin.check("isend", status).map(|()| NonNull::new(request).map(Request))
    }

    /// Calls `irecv`. `None` means not yet.
    #[inline]
    pub unsafe fn receive(&self, mut data: *mut u8, mut len: usize) -> Result<Option<Request>> {
        let (plugin, comm, receive) = (self.plugin, self.comm, self.plugin.table.receive);
        let [mut object, mut profile, mut request] = [self.object, null_mut(), null_mut()];
        let (data, tag, object, out) = (&mut data, &mut 0, &mut object, &raw mut request);
        // SAFETY: see the top of the file, and the caller's promise.
        let status = unsafe {
            match plugin.version {
                10.. => {
                    receive.v10.map(|f| f(comm, 1, data, &mut len, tag, object, &mut profile, out))
                }
                9 => receive.v9.map(|f| f(comm, 1, data, &mut len, tag, object, out)),
                ..9 => receive.v8.map(|f| f(comm, 1, data, &mut (len as c_int), tag, object, out)),
            }
        };
        plugin.check("irecv", status).map(|()| NonNull::new(request).map(Request))
    }

    /// Calls `iflush`. `None` means that there is nothing to wait for.
    pub unsafe fn flush(&self, mut data: *mut u8, len: usize) -> Result<Option<Request>> {
        let (mut len, mut object, mut request) = (len as c_int, self.object, null_mut());
        // SAFETY: see the top of the file, and the caller's promise.
        let status = self.plugin.table.flush.map(|flush| unsafe {
            flush(self.comm, 1, &mut data, &mut len, &mut object, &mut request)
        });
        self.plugin.check("iflush", status).map(|()| NonNull::new(request).map(Request))
    }

    /// Calls `test`, and returns the length of a request that has completed.
    #[inline]
    pub unsafe fn test(&self, Request(request): Request) -> Result<Option<c_int>> {
        let (test, mut done, mut len) = (self.plugin.table.test, 0, 0);
        // SAFETY: see the top of the file, and the caller's promise.
        let status = test.map(|test| unsafe { test(request.as_ptr(), &mut done, &mut len) });
        self.plugin.check("test", status).map(|()| (done != 0).then_some(len))
    }
}

impl Drop for MemoryHandle {
    fn drop(&mut self) {
        // SAFETY: see the top of the file.
        self.plugin.table.deregister.map(|f| unsafe { f(self.comm, self.object) });
    }
}
