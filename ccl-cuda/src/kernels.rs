//! Loads and launches the kernels.

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use ccl_core::{Error, ErrorKind, Result};
use cust::error::CudaError;
use cust::module::Module;

use crate::driver::{Handle, LaunchAttribute, LaunchConfig, cuda, cust_error};
use crate::{Device, RawStream, abi};

/// The cards that this build has kernels for, such as `sm_80, sm_90`.
pub const ARCHITECTURES: &str = env!("CCL_BUILT_ARCHITECTURES");

#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

const NAMES: [&str; 6] = [
    "ccl_flagged",
    "ccl_staged",
    "ccl_interpreter",
    "ccl_send_receive",
    "ccl_send_receive_few",
    "ccl_upload",
];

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

arguments!(0 => Fused, 1 => Staged, 2 => Interpreted, 3 => Messages, 4 => FewMessages, 5 => Upload);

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
    module: Option<Module>,
    functions: [usize; NAMES.len()],
    /// Whether a launch may start while the one before it drains.
    overlaps: bool,
    device: Device,
}

// SAFETY: the driver's modules and functions may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: likewise.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// Loading may wait for running kernels, so the communicators of a context share one copy, and
    /// all of it is loaded at once.
    pub fn of(device: &Device) -> Result<Arc<Self>> {
        static LOADED: Mutex<Vec<Weak<Kernels>>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.retain(|kernels| kernels.strong_count() > 0);
        let mut live = loaded.iter().filter_map(Weak::upgrade);
        if let Some(kernels) = live.find(|it| it.device.context() == device.context()) {
            return Ok(kernels);
        }
        let kernels = Arc::new(Self::load(device)?);
        loaded.push(Arc::downgrade(&kernels));
        Ok(kernels)
    }

    fn load(device: &Device) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let (major, minor) = device.capability();
        let failed = |cause| match cause {
            CudaError::NoBinaryForGpu => Error::new(
                ErrorKind::Unavailable,
                format_args!("the GPU is sm_{major}{minor}, and this build is for {ARCHITECTURES}"),
                format_args!("build with CCL_CUDA_ARCHS={major}{minor}"),
            ),
            cause => cust_error("load the kernels")(cause),
        };
        let module = Module::from_fatbin(&FATBIN.0, &[]).map_err(failed)?;
        let mut functions = [0; NAMES.len()];
        for (function, name) in functions.iter_mut().zip(NAMES) {
            *function = module.get_function(name).map_err(failed)?.to_raw() as usize;
        }
        // Code for an older card, which the driver may have compiled for this one, would not wait.
        let is_built_to_wait = |name: &str| name[3..].parse().is_ok_and(|sm: u32| sm >= 90);
        let overlaps = major >= 9 && ARCHITECTURES.split(", ").any(is_built_to_wait);
        Ok(Self { module: Some(module), functions, overlaps, device: device.clone() })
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
        const MAY_OVERLAP: LaunchAttribute =
            LaunchAttribute { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = LaunchConfig {
            grid: [grid.blocks, 1, 1],
            block: [grid.threads, 1, 1],
            shared_bytes: grid.shared_bytes,
            stream,
            attributes: &MAY_OVERLAP,
            attribute_count: self.overlaps.into(),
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
        self.module = None;
    }
}
