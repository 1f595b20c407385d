//! The driver as an application uses it, with none of ccl's code in between.

use std::ffi::{CStr, CString};
use std::sync::LazyLock;
use std::{mem, ptr};

use ccl::gpu::{Device, GpuBuffer, RawStream};
use nix::libc;

/// Calls a function of the driver, all of whose arguments are integers or pointers.
macro_rules! cuda {
    ($name:ident($($argument:expr),*)) => {{
        let status = $crate::driver::call(stringify!($name), &[$($argument as usize),*]);
        assert_eq!(status, 0, "{} failed", stringify!($name));
    }};
}

pub fn call(name: &str, arguments: &[usize]) -> i32 {
    type Function = extern "C" fn(usize, usize, usize, usize, usize) -> i32;
    static DRIVER: LazyLock<usize> = LazyLock::new(|| unsafe {
        libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW)
    } as usize);
    assert_ne!(*DRIVER, 0, "there is no GPU driver");
    let function = unsafe { libc::dlsym(*DRIVER as _, CString::new(name).unwrap().as_ptr()) };
    assert!(!function.is_null(), "the driver has no {name}");
    let at = |index| arguments.get(index).copied().unwrap_or(0);
    unsafe { mem::transmute::<*mut _, Function>(function)(at(0), at(1), at(2), at(3), at(4)) }
}

pub fn is_emulated() -> bool {
    let mut name = [0_u8; 256];
    cuda!(cuInit(0));
    cuda!(cuDeviceGetName(name.as_mut_ptr(), name.len(), 0));
    CStr::from_bytes_until_nul(&name).unwrap() == c"emulated GPU"
}

/// The kernel and the blocks of this thread's launches since it last asked. `None` on a real GPU.
pub fn emulated_launches() -> Option<Vec<(String, u32)>> {
    let next = || {
        let (mut name, mut blocks) = (ptr::null(), 0_u32);
        let arguments = [&raw mut name as usize, &raw mut blocks as usize];
        (call("emulatedTakeLaunch", &arguments) == 0)
            .then(|| (unsafe { CStr::from_ptr(name) }.to_str().unwrap().into(), blocks))
    };
    is_emulated().then(|| std::iter::from_fn(next).collect())
}

/// How often this process has asked the emulated NVML for a GPU.
pub fn emulated_nvml_lookups() -> i32 {
    unsafe {
        let nvml = libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW);
        let function = libc::dlsym(nvml, c"emulatedLookups".as_ptr());
        assert!(!function.is_null(), "NVML is not the emulated one");
        mem::transmute::<*mut _, extern "C" fn() -> i32>(function)()
    }
}

pub fn multiprocessors() -> usize {
    let mut count = 0_i32;
    cuda!(cuInit(0));
    cuda!(cuDeviceGetAttribute(&raw mut count, 16, 0));
    count as usize
}

/// Makes the device current for the rest of the thread's life, as `cudaSetDevice` does.
pub fn set_device(ordinal: usize) {
    let mut context = 0_usize;
    cuda!(cuDevicePrimaryCtxRetain(&raw mut context, ordinal));
    cuda!(cuCtxSetCurrent(context));
}

pub fn new_stream() -> RawStream {
    let mut stream = ptr::null_mut();
    cuda!(cuStreamCreate(&raw mut stream, 1));
    stream
}

pub fn synchronize(stream: RawStream) {
    cuda!(cuStreamSynchronize(stream));
}

pub fn read(address: *const u8, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    cuda!(cuMemcpyAsync(data.as_mut_ptr(), address, bytes, 0));
    synchronize(ptr::null_mut());
    data
}

pub fn is_idle(stream: RawStream) -> bool {
    call("cuStreamQuery", &[stream as usize]) == 0
}

pub struct Graph(usize);

impl Graph {
    /// Captures in the strictest mode, in which a careless call on any thread fails.
    pub fn capture(stream: RawStream, work: impl FnOnce()) -> Self {
        let (mut graph, mut replayable) = (0_usize, 0_usize);
        cuda!(cuStreamBeginCapture_v2(stream, 0));
        work();
        cuda!(cuStreamEndCapture(stream, &raw mut graph));
        cuda!(cuGraphInstantiateWithFlags(&raw mut replayable, graph, 0));
        cuda!(cuGraphDestroy(graph));
        Self(replayable)
    }

    pub fn replay(&self, stream: RawStream) {
        cuda!(cuGraphLaunch(self.0, stream));
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        cuda!(cuGraphExecDestroy(self.0));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `cudaMalloc`.
    Plain,
    /// From ccl's allocator.
    Shareable,
    /// Small pieces mapped side by side, like PyTorch's expandable segments.
    Expandable,
    /// The same, from pieces that cannot be exported.
    Unshareable,
    Pinned,
    Managed,
}

const PIECE_BYTES: usize = 2 << 20;

/// Memory that a GPU can reach.
pub struct Memory {
    pub start: *mut u8,
    pub bytes: usize,
    kind: Kind,
    ordinal: usize,
    _buffer: Option<GpuBuffer<u8>>,
}

impl Memory {
    /// On the thread's current device.
    pub fn new(kind: Kind, bytes: usize) -> Self {
        let device = Device::current().unwrap();
        let (mut start, mut buffer) = (ptr::null_mut(), None);
        match kind {
            Kind::Plain => cuda!(cuMemAlloc_v2(&raw mut start, bytes)),
            Kind::Pinned => cuda!(cuMemAllocHost_v2(&raw mut start, bytes)),
            Kind::Managed => cuda!(cuMemAllocManaged(&raw mut start, bytes, 1)),
            Kind::Shareable => {
                start = buffer.insert(GpuBuffer::zeroed(&device, bytes).unwrap()).as_ptr()
            }
            Kind::Expandable | Kind::Unshareable => {
                cuda!(cuMemAddressReserve(&raw mut start, bytes.next_multiple_of(PIECE_BYTES)));
            }
        }
        let memory = Self { start, bytes, kind, ordinal: device.ordinal(), _buffer: buffer };
        if matches!(kind, Kind::Expandable | Kind::Unshareable) {
            memory.map_pieces();
        }
        memory
    }

    fn pieces(&self) -> impl Iterator<Item = *mut u8> {
        (0..self.bytes).step_by(PIECE_BYTES).map(|at| self.start.wrapping_add(at))
    }

    fn map_pieces(&self) {
        let (ordinal, exportable) = (self.ordinal as u64, u64::from(self.kind == Kind::Expandable));
        // CUmemAllocationProp: pinned, by descriptor, on the device. CUmemAccessDesc: read and write.
        let properties = [1 | exportable << 32, 1 | ordinal << 32, 0, 0];
        let access = [1, ordinal as u32, 3];
        for piece in self.pieces() {
            let mut handle = 0_u64;
            cuda!(cuMemCreate(&raw mut handle, PIECE_BYTES, properties.as_ptr(), 0));
            cuda!(cuMemMap(piece, PIECE_BYTES, 0, handle, 0));
            cuda!(cuMemRelease(handle));
            cuda!(cuMemSetAccess(piece, PIECE_BYTES, access.as_ptr(), 1));
        }
    }

    fn unmap_pieces(&self) {
        self.pieces().for_each(|piece| cuda!(cuMemUnmap(piece, PIECE_BYTES)));
    }

    /// Puts new memory at the same addresses.
    pub fn remap(&self) {
        self.unmap_pieces();
        self.map_pieces();
    }

    pub fn write(&self, at: usize, data: &[u8]) {
        assert!(at + data.len() <= self.bytes);
        cuda!(cuMemcpyAsync(self.start.wrapping_add(at), data.as_ptr(), data.len(), 0));
        synchronize(ptr::null_mut());
    }

    pub fn read(&self, at: usize, bytes: usize) -> Vec<u8> {
        assert!(at + bytes <= self.bytes);
        read(self.start.wrapping_add(at), bytes)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match self.kind {
            // A free waits for the device, where a failed test may have left a kernel spinning.
            _ if std::thread::panicking() => {}
            Kind::Plain | Kind::Managed => cuda!(cuMemFree_v2(self.start)),
            Kind::Pinned => cuda!(cuMemFreeHost(self.start)),
            Kind::Shareable => {}
            Kind::Expandable | Kind::Unshareable => {
                self.unmap_pieces();
                cuda!(cuMemAddressFree(self.start, self.bytes.next_multiple_of(PIECE_BYTES)));
            }
        }
    }
}
