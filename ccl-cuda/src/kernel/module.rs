//! Loads and launches the kernels.

use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use ccl_core::{Error, ErrorKind, Result};

use crate::driver::bindings::{Handle, LaunchAttribute, LaunchConfig, NO_BINARY_FOR_GPU, cuda};
use crate::driver::{Device, RawStream};
use crate::kernel::abi;
use crate::kernel::attributes::{SyncDomain, attributes};

/// The GPUs that this build has kernels for, such as `sm_80, sm_90`.
pub const ARCHITECTURES: &str = env!("CCL_BUILT_ARCHITECTURES");

#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

const NAMES: [&CStr; 15] = [
    c"ccl_ll",
    c"ccl_simple",
    c"ccl_interpreter",
    c"ccl_send_receive",
    c"ccl_send_receive_few",
    c"ccl_upload",
    c"ccl_interpreter_ll",
    c"ccl_group",
    c"ccl_await_peers",
    c"ccl_ll_schedule",
    c"ccl_read_clock",
    c"ccl_one_sided",
    c"ccl_relay_put",
    c"ccl_relay_wait",
    c"ccl_land_puts",
];

// Without nvcc the crate can be checked and documented. The assembler runs only in a real build.
#[cfg(without_nvcc)]
std::arch::global_asm!(concat!(".error \"", env!("CCL_NVCC_MISSING"), "\""));

/// The arguments of a kernel, which also say which kernel that is.
pub trait Arguments: Pod {
    const KERNEL: usize;
}

macro_rules! arguments {
    ($($index:literal => $type:ident),*) => {$(
        impl Arguments for abi::$type {
            const KERNEL: usize = $index;
        }
    )*};
}

arguments!(
    0 => Ll, 1 => Simple, 2 => Interpreted, 3 => Messages, 4 => FewMessages, 5 => Upload,
    6 => InterpretedLl, 7 => Group, 8 => AwaitPeers, 9 => LlSchedule, 10 => ReadClock,
    11 => OneSided, 12 => RelayPut, 13 => RelayWait, 14 => LandPuts
);

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Grid {
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }
}

pub struct Kernels {
    module: usize,
    functions: [usize; NAMES.len()],
    domain: SyncDomain,
    attributes: Vec<LaunchAttribute>,
    device: Device,
}

impl Kernels {
    /// Loading may wait for running kernels, so the communicators of a context share one copy, and
    /// all of it is loaded at once.
    pub fn of(device: &Device, domain: SyncDomain) -> Result<Arc<Self>> {
        static LOADED: Mutex<Vec<Weak<Kernels>>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.retain(|kernels| kernels.strong_count() > 0);
        let mut live = loaded.iter().filter_map(Weak::upgrade).filter(|it| it.domain == domain);
        if let Some(kernels) = live.find(|it| it.device.context() == device.context()) {
            return Ok(kernels);
        }
        let kernels = Arc::new(Self::load(device, domain)?);
        loaded.push(Arc::downgrade(&kernels));
        Ok(kernels)
    }

    fn load(device: &Device, domain: SyncDomain) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let (major, minor) = device.capability();
        let mut module = ptr::null_mut();
        // SAFETY: the image is a whole fatbin, and the driver stores the handle.
        let code = unsafe { (cuda().cuModuleLoadData)(&mut module, FATBIN.0.as_ptr()) };
        if code == NO_BINARY_FOR_GPU {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!("the GPU is sm_{major}{minor}, and this build is for {ARCHITECTURES}"),
                format_args!("build with CCL_CUDA_ARCHS={major}{minor}"),
            ));
        }
        code.or("load the kernels")?;
        // Code for an older GPU, which the driver may have compiled for this one, would not wait.
        let is_built_to_wait = |name: &str| name[3..].parse().is_ok_and(|sm: u32| sm >= 90);
        let overlaps = major >= 9 && ARCHITECTURES.split(", ").any(is_built_to_wait);
        let mut kernels = Self {
            module: module as usize,
            functions: [0; NAMES.len()],
            domain,
            attributes: attributes(major, overlaps, domain),
            device: device.clone(),
        };
        for (function, name) in kernels.functions.iter_mut().zip(NAMES) {
            let mut handle = ptr::null_mut();
            // SAFETY: the module is loaded, and the driver stores the handle.
            unsafe { (cuda().cuModuleGetFunction)(&mut handle, module, name.as_ptr()) }
                .or("load the kernels")?;
            *function = handle as usize;
        }
        Ok(kernels)
    }

    /// # Safety
    ///
    /// The context is current, `stream` is live, and the kernel may use what `arguments` point to.
    #[inline]
    pub unsafe fn launch<A: Arguments>(
        &self,
        arguments: &A,
        grid: Grid,
        stream: RawStream,
    ) -> Result<()> {
        let config = LaunchConfig {
            grid: [grid.blocks, 1, 1],
            block: [grid.threads, 1, 1],
            shared_bytes: grid.shared_bytes,
            stream,
            attributes: self.attributes.as_ptr(),
            attribute_count: self.attributes.len() as u32,
        };
        let (function, arguments) = (self.functions[A::KERNEL], ptr::from_ref(arguments).cast());
        // SAFETY: `A` is the kernel's one parameter, and the caller vouches for the rest.
        unsafe {
            (cuda().cuLaunchKernelEx)(&config, function as Handle, &arguments, ptr::null_mut())
        }
        .or("launch a kernel")
    }

    /// Has kernels write `bytes`, a multiple of 8, to `target`. A graph would repeat that.
    ///
    /// # Safety
    ///
    /// As for [`Kernels::launch`], with `target` writable.
    pub unsafe fn upload(&self, target: u64, bytes: &[u8], stream: RawStream) -> Result<()> {
        let mut upload = abi::Upload { target, ..Zeroable::zeroed() };
        for piece in bytes.chunks(abi::UPLOAD_BYTES) {
            upload.words = piece.len() as u64 / 8;
            upload.data[..piece.len()].copy_from_slice(piece);
            // SAFETY: passed on from the caller.
            unsafe { self.launch(&upload, Grid::new(1, 4 * abi::WARP), stream)? };
            upload.target += piece.len() as u64;
        }
        Ok(())
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        let _entered = self.device.enter_relaxed();
        // SAFETY: the module is ours, and executors keep it until their kernels have ended.
        unsafe { (cuda().cuModuleUnload)(self.module as Handle) };
    }
}
