//! A GPU, and the CUDA context through which it is used.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, ptr};

use ccl_core::{Error, ErrorKind, Result};
use cust::device::DeviceAttribute;

use crate::driver::{self, Handle, cuda, cust_error};

/// How many GPUs this process sees. Without a driver, that is [`ErrorKind::Unavailable`].
pub fn device_count() -> Result<usize> {
    driver::load()?;
    Ok(cust::device::Device::num_devices().map_err(cust_error("count the GPUs"))? as usize)
}

struct Context {
    raw: usize,
    card: cust::device::Device,
    /// Whether this holds a reference to the card's primary context.
    is_retained: bool,
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_retained {
            // SAFETY: gives back the reference that `Device::new` took.
            unsafe { (cuda().cuDevicePrimaryCtxRelease)(self.card.as_raw()) };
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
        let card = card(ordinal as u32)?;
        let mut raw = ptr::null_mut();
        // SAFETY: the driver only stores the context.
        unsafe { (cuda().cuDevicePrimaryCtxRetain)(&mut raw, card.as_raw()) }.or("open the GPU")?;
        Ok(Self(Arc::new(Context { raw: raw as usize, card, is_retained: true })))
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
        driver::load()?;
        Ok(Some(current_context()).filter(|raw| !raw.is_null()))
    }

    /// Uses a `CUcontext` of the caller's.
    ///
    /// # Safety
    ///
    /// The context outlives everything that is made from this value. A communicator that is dropped
    /// lives on until its calls have ended, and its graphs have been destroyed.
    pub unsafe fn from_context(context: *mut c_void) -> Result<Self> {
        driver::load()?;
        let _entered = Entered::new(context)?;
        let card = card(current_ordinal()?)?;
        Ok(Self(Arc::new(Context { raw: context as usize, card, is_retained: false })))
    }

    /// The `CUcontext`.
    pub fn context(&self) -> *mut c_void {
        self.0.raw as Handle
    }

    /// The GPU's number in this process.
    pub fn ordinal(&self) -> usize {
        self.0.card.as_raw() as usize
    }

    /// The GPU's model.
    pub fn name(&self) -> String {
        self.0.card.name().unwrap_or_default()
    }

    /// The GPU's place on the PCI bus, such as `0000:3b:00.0`.
    pub fn bus_id(&self) -> String {
        let mut text = [0; 32];
        // SAFETY: the driver writes at most the length that it is given.
        unsafe { (cuda().cuDeviceGetPCIBusId)(text.as_mut_ptr(), 31, self.0.card.as_raw()) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase()
    }

    /// The compute capability, such as `(9, 0)`.
    pub fn capability(&self) -> (u32, u32) {
        let major = self.attribute(DeviceAttribute::ComputeCapabilityMajor);
        (major, self.attribute(DeviceAttribute::ComputeCapabilityMinor))
    }

    /// The free and the total memory, in bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the driver only stores the figures.
        unsafe { (cuda().cuMemGetInfo)(&mut free, &mut total) }.or("ask for the GPU's memory")?;
        Ok((free, total))
    }

    /// Makes the context current on this thread, as cust needs, until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Result<Entered<'_>> {
        Entered::new(self.context())
    }

    /// Like [`Device::enter`], for calls that must not disturb a graph that is being captured.
    pub(crate) fn enter_relaxed(&self) -> Result<Entered<'_>> {
        const RELAXED: u32 = 2;
        let (mut entered, mut mode) = (self.enter()?, RELAXED);
        // SAFETY: the driver only swaps the mode.
        unsafe { (cuda().cuThreadExchangeStreamCaptureMode)(&mut mode) }.or("leave the capture")?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    pub(crate) fn multiprocessors(&self) -> u32 {
        self.attribute(DeviceAttribute::MultiprocessorCount)
    }

    pub(crate) fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: the driver only stores the identifier.
        unsafe { (cuda().cuDeviceGetUuid)(&mut uuid, self.0.card.as_raw()) }.or("name the GPU")?;
        Ok(uuid)
    }

    fn attribute(&self, attribute: DeviceAttribute) -> u32 {
        self.0.card.get_attribute(attribute).unwrap_or(0) as u32
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.ordinal())
    }
}

fn card(ordinal: u32) -> Result<cust::device::Device> {
    let card = cust::device::Device::get_device(ordinal).map_err(cust_error("find the GPU"))?;
    match card.get_attribute(DeviceAttribute::ComputeCapabilityMajor) {
        Ok(..7) => {
            let problem = format_args!("GPU {ordinal} has a compute capability below 7.0");
            Err(Error::new(ErrorKind::Unavailable, problem, "use a V100 or a newer card"))
        }
        _ => Ok(card),
    }
}

#[inline]
fn current_context() -> Handle {
    let mut raw = ptr::null_mut();
    // SAFETY: the driver only stores the context.
    unsafe { (cuda().cuCtxGetCurrent)(&mut raw) };
    raw
}

fn current_ordinal() -> Result<u32> {
    let mut ordinal = 0;
    // SAFETY: the driver only stores the number.
    unsafe { (cuda().cuCtxGetDevice)(&mut ordinal) }.or("find the context's GPU")?;
    Ok(ordinal as u32)
}

/// Keeps a context current on this thread. See [`Device::enter`].
#[derive(Debug)]
#[must_use]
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
