//! A GPU, and the CUDA context through which it is used.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, ptr};

use ccl_core::{Error, ErrorKind, Result};

use super::bindings::{self, Handle, cuda};

const MULTIPROCESSOR_COUNT: u32 = 16;
const CAPABILITY_MAJOR: u32 = 75;
const CAPABILITY_MINOR: u32 = 76;

/// How many GPUs this process sees. Without a driver, that is [`ErrorKind::Unavailable`].
pub fn device_count() -> Result<usize> {
    bindings::load()?;
    let mut count = 0;
    // SAFETY: the driver only stores the count.
    unsafe { (cuda().cuDeviceGetCount)(&mut count) }.or("count the GPUs")?;
    Ok(count as usize)
}

struct Context {
    raw: usize,
    /// The `CUdevice`.
    gpu: i32,
    /// Whether this holds a reference to the GPU's primary context.
    is_retained: bool,
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_retained {
            // SAFETY: releases the reference that `Device::new` took.
            unsafe { (cuda().cuDevicePrimaryCtxRelease)(self.gpu) };
        }
    }
}

/// A GPU, and the CUDA context through which it is used. No call of ccl leaves a thread's current
/// context changed.
#[derive(Clone)]
pub struct Device(Arc<Context>);

impl Device {
    /// The primary context of GPU number `ordinal`, which the CUDA runtime and cust use too.
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            let problem = format_args!("there is no GPU {ordinal}: this process sees {count}");
            return Err(Error::invalid(problem, "count from 0, and check CUDA_VISIBLE_DEVICES"));
        }
        let gpu = supported_gpu(ordinal as i32)?;
        let mut raw = ptr::null_mut();
        // SAFETY: the driver only stores the context.
        unsafe { (cuda().cuDevicePrimaryCtxRetain)(&mut raw, gpu) }.or("open the GPU")?;
        Ok(Self(Arc::new(Context { raw: raw as usize, gpu, is_retained: true })))
    }

    /// The GPU of this thread's current context, or else GPU 0.
    ///
    /// A current context that is not a primary one is refused, since nothing would keep it alive.
    /// Pass it to [`Device::from_context`].
    pub fn current() -> Result<Self> {
        let Some(raw) = Self::current_context()? else { return Self::new(0) };
        let device = Self::new(current_ordinal()? as usize)?;
        if device.context() != raw {
            let problem = "this thread's context is not the primary one of its GPU";
            return Err(Error::invalid(problem, "pass it to Device::from_context"));
        }
        Ok(device)
    }

    /// This thread's current `CUcontext`, if it has one.
    pub fn current_context() -> Result<Option<*mut c_void>> {
        bindings::load()?;
        Ok(Some(current_context()).filter(|raw| !raw.is_null()))
    }

    /// Uses a `CUcontext` of the caller's.
    ///
    /// # Safety
    ///
    /// The context outlives everything that is made from this value. A communicator that is dropped
    /// lives on until its calls have ended, and its graphs have been destroyed.
    pub unsafe fn from_context(context: *mut c_void) -> Result<Self> {
        bindings::load()?;
        let _entered = Entered::new(context)?;
        let gpu = supported_gpu(current_ordinal()?)?;
        Ok(Self(Arc::new(Context { raw: context as usize, gpu, is_retained: false })))
    }

    /// The `CUcontext`.
    pub fn context(&self) -> *mut c_void {
        self.0.raw as Handle
    }

    /// The GPU's number in this process.
    pub fn ordinal(&self) -> usize {
        self.0.gpu as usize
    }

    /// The GPU's model.
    pub fn name(&self) -> String {
        let mut text = [0; 256];
        // SAFETY: the driver writes at most the length that it is given.
        unsafe { (cuda().cuDeviceGetName)(text.as_mut_ptr(), 255, self.0.gpu) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into()
    }

    /// The GPU's PCI bus id, such as `0000:3b:00.0`.
    pub fn bus_id(&self) -> String {
        let mut text = [0; 32];
        // SAFETY: the driver writes at most the length that it is given.
        unsafe { (cuda().cuDeviceGetPCIBusId)(text.as_mut_ptr(), 31, self.0.gpu) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase()
    }

    /// The compute capability, such as `(9, 0)`.
    pub fn capability(&self) -> (u32, u32) {
        (self.attribute(CAPABILITY_MAJOR), self.attribute(CAPABILITY_MINOR))
    }

    /// The free and the total memory, in bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the driver only stores the figures.
        unsafe { (cuda().cuMemGetInfo)(&mut free, &mut total) }.or("ask for the GPU's memory")?;
        Ok((free, total))
    }

    /// Makes the context current on this thread, as calls into CUDA need, until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Result<Entered<'_>> {
        Entered::new(self.context())
    }

    /// Like [`Device::enter`], for calls that must not disturb a graph that is being captured.
    #[doc(hidden)]
    pub fn enter_relaxed(&self) -> Result<Entered<'_>> {
        const RELAXED: u32 = 2;
        let (mut entered, mut mode) = (self.enter()?, RELAXED);
        // SAFETY: the driver only swaps the mode.
        unsafe { (cuda().cuThreadExchangeStreamCaptureMode)(&mut mode) }.or("leave the capture")?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    pub(crate) fn multiprocessors(&self) -> u32 {
        self.attribute(MULTIPROCESSOR_COUNT)
    }

    /// Whether `cuMemCreate` can make memory for NICs.
    pub(crate) fn has_rdma_allocations(&self) -> bool {
        const GPU_DIRECT_RDMA_WITH_VMM: u32 = 110;
        self.attribute(GPU_DIRECT_RDMA_WITH_VMM) != 0
    }

    /// Whether the GPU and its driver know fabric handles. Making one also needs an IMEX channel.
    pub(crate) fn has_fabric_handles(&self) -> bool {
        const HANDLE_TYPE_FABRIC: u32 = 128;
        self.attribute(HANDLE_TYPE_FABRIC) != 0
    }

    /// Whether streams can write and wait for words of 64 bits.
    pub(crate) fn has_wide_stream_ops(&self) -> bool {
        const CAN_USE_64_BIT_STREAM_MEM_OPS: u32 = 122;
        self.attribute(CAN_USE_64_BIT_STREAM_MEM_OPS) != 0
    }

    /// Waits for all work in the context.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let _entered = self.enter_relaxed()?;
        // SAFETY: it takes no pointer.
        unsafe { (cuda().cuCtxSynchronize)() }.or("wait for the GPU")
    }

    /// Whether this process's kernels run beside those of others. An old driver does not say.
    pub(crate) fn uses_mps(&self) -> bool {
        const MPS_ENABLED: u32 = 133;
        self.attribute(MPS_ENABLED) != 0
    }

    /// Whether a kernel could see the proxy's word of a NIC's write before the write itself. From
    /// Hopper on it cannot, unless the two take different paths, as they may beside an Arm CPU.
    pub(crate) fn needs_rdma_flush(&self) -> bool {
        self.capability().0 < 9 || !cfg!(target_arch = "x86_64")
    }

    pub(crate) fn uuid(&self) -> Result<[u8; 16]> {
        uuid(self.0.gpu)
    }

    fn attribute(&self, name: u32) -> u32 {
        attribute(self.0.gpu, name).unwrap_or(0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.ordinal())
    }
}

fn attribute(gpu: i32, name: u32) -> Option<u32> {
    let mut value = 0;
    // SAFETY: the driver only stores the value.
    unsafe { (cuda().cuDeviceGetAttribute)(&mut value, name, gpu) }.is_ok().then_some(value as u32)
}

pub(super) fn uuid(gpu: i32) -> Result<[u8; 16]> {
    let mut uuid = [0; 16];
    // SAFETY: the driver only stores the identifier.
    unsafe { (cuda().cuDeviceGetUuid)(&mut uuid, gpu) }.or("name the GPU")?;
    Ok(uuid)
}

fn supported_gpu(ordinal: i32) -> Result<i32> {
    let mut gpu = 0;
    // SAFETY: the driver only stores the handle.
    unsafe { (cuda().cuDeviceGet)(&mut gpu, ordinal) }.or("find the GPU")?;
    match attribute(gpu, CAPABILITY_MAJOR) {
        Some(..6) => {
            let problem = format_args!("GPU {ordinal} has a compute capability below 6.0");
            Err(Error::new(ErrorKind::Unavailable, problem, "use a Pascal or a newer GPU"))
        }
        _ => Ok(gpu),
    }
}

#[inline]
fn current_context() -> Handle {
    let mut raw = ptr::null_mut();
    // SAFETY: the driver only stores the context.
    unsafe { (cuda().cuCtxGetCurrent)(&mut raw) };
    raw
}

fn current_ordinal() -> Result<i32> {
    let mut ordinal = 0;
    // SAFETY: the driver only stores the number.
    unsafe { (cuda().cuCtxGetDevice)(&mut ordinal) }.or("find the context's GPU")?;
    Ok(ordinal)
}

/// Keeps a context current on this thread. See [`Device::enter`].
#[derive(Debug)]
#[must_use]
#[doc(alias("ContextGuard", "DeviceGuard"))]
pub struct Entered<'a> {
    has_pushed: bool,
    capture_mode: Option<u32>,
    on_this_thread: PhantomData<*const &'a Device>,
}

impl Entered<'_> {
    #[inline]
    fn new(context: Handle) -> Result<Self> {
        let has_pushed = current_context() != context;
        if has_pushed {
            // SAFETY: every `Device` has a live context.
            unsafe { (cuda().cuCtxPushCurrent)(context) }.or("make the context current")?;
        }
        Ok(Self { has_pushed, capture_mode: None, on_this_thread: PhantomData })
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both calls only change this thread's state, and store the old one.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                (cuda().cuThreadExchangeStreamCaptureMode)(mode);
            }
            if self.has_pushed {
                (cuda().cuCtxPopCurrent)(&mut ptr::null_mut());
            }
        }
    }
}
