//! PMIx, as served by Open MPI's `mpirun` and `srun --mpi=pmix`. The client library is loaded when
//! it is needed, and only the parts of its ABI that the PMIx standard fixes are used.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::{Mutex, OnceLock};
use std::{fs, io, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::libc;

use super::Store;
use crate::sys::lock;

const STRING: u16 = 3;
const GLOBAL: u8 = 3;

/// `pmix_proc_t`.
#[derive(Clone)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, holding a string.
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
    rest_of_union: [usize; 2],
}

/// Each `*const c_void, usize` pair is a list, which is always empty here.
struct Client {
    init: unsafe extern "C" fn(*mut Process, *const c_void, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const c_void, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const c_void, usize, *const c_void, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const c_void,
        usize,
        *mut *mut Value,
    ) -> c_int,
}

/// Rank 0's name and this process's id, once PMIx has started. It is ended at exit, since not every
/// server lets a client start twice.
static SESSION: Mutex<Option<(Process, u32)>> = Mutex::new(None);

pub struct Pmix;

impl Store for Pmix {
    fn name(&self) -> &'static str {
        "the launcher's PMIx"
    }

    fn broadcast(&mut self, key: &str, offer: Option<&str>) -> io::Result<String> {
        let library = library().ok_or_else(|| io::Error::other("libpmix.so.2 was not found"))?;
        let mut session = lock(&SESSION);
        let (rank_zero, _) = match &mut *session {
            Some(session) => session,
            empty => empty.insert((library.start()?, std::process::id())),
        };
        let key = CString::new(key)?;
        if let Some(offer) = offer {
            library.publish(&key, &CString::new(offer)?)?;
        }
        // SAFETY: empty lists mean the whole job, and no options.
        check("PMIx_Fence", unsafe { (library.fence)(ptr::null(), 0, ptr::null(), 0) })?;
        offer.map_or_else(|| library.fetch(rank_zero, &key), |offer| Ok(offer.into()))
    }
}

pub fn is_available() -> bool {
    library().is_some()
}

fn library() -> Option<&'static Client> {
    static LIBRARY: OnceLock<Option<Client>> = OnceLock::new();
    let load =
        || launchers_copy().into_iter().chain(["libpmix.so.2".into()]).find_map(Client::load);
    LIBRARY.get_or_init(load).as_ref()
}

/// The library that this process or its nearest ancestor has loaded. A launcher often brings its
/// own, outside the loader's path.
fn launchers_copy() -> Option<String> {
    let parent = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::process::id()), parent).find_map(|process| {
        let maps = fs::read_to_string(format!("/proc/{process}/maps")).ok()?;
        let line = maps.lines().find(|line| line.contains("/libpmix.so"))?;
        Some(line[line.find('/')?..].to_owned())
    })
}

impl Client {
    fn load(path: String) -> Option<Self> {
        // SAFETY: this is the PMIx library, whose start-up is sound. Its plugins need its symbols.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.ok()?;
        let library = ManuallyDrop::new(library);
        // SAFETY: the library is never closed, and each field has its function's standard type.
        unsafe {
            Some(Self {
                init: *library.get(b"PMIx_Init").ok()?,
                finalize: *library.get(b"PMIx_Finalize").ok()?,
                put: *library.get(b"PMIx_Put").ok()?,
                commit: *library.get(b"PMIx_Commit").ok()?,
                fence: *library.get(b"PMIx_Fence").ok()?,
                get: *library.get(b"PMIx_Get").ok()?,
            })
        }
    }

    fn start(&self) -> io::Result<Process> {
        let mut process = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `process` is writable, and the list is empty.
        check("PMIx_Init", unsafe { (self.init)(&mut process, ptr::null(), 0) })?;
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(finish) };
        Ok(Process { rank: 0, ..process })
    }

    fn publish(&self, key: &CStr, text: &CStr) -> io::Result<()> {
        let value = Value { kind: STRING, string: text.as_ptr(), rest_of_union: [0; 2] };
        // SAFETY: PMIx has started, and copies the key and the value.
        check("PMIx_Put", unsafe { (self.put)(GLOBAL, key.as_ptr(), &value) })?;
        // SAFETY: PMIx has started.
        check("PMIx_Commit", unsafe { (self.commit)() })
    }

    fn fetch(&self, from: &Process, key: &CStr) -> io::Result<String> {
        let mut value = ptr::null_mut();
        // SAFETY: PMIx has started, and every pointer is valid for the call.
        check("PMIx_Get", unsafe { (self.get)(from, key.as_ptr(), ptr::null(), 0, &mut value) })?;
        // SAFETY: on success the caller owns the value and its string, both from `malloc`.
        unsafe {
            let found = value.as_ref().filter(|v| v.kind == STRING && !v.string.is_null());
            let string = found.ok_or_else(|| io::Error::other("PMIx_Get gave no string"))?.string;
            let text = CStr::from_ptr(string).to_string_lossy().into_owned();
            libc::free(string.cast_mut().cast());
            libc::free(value.cast());
            Ok(text)
        }
    }
}

fn check(call: &str, status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("{call} gave status {status}"))) }
}

extern "C" fn finish() {
    if let (Ok(Some((_, process))), Some(library)) = (SESSION.try_lock().as_deref(), library())
        && *process == std::process::id()
    {
        // SAFETY: this process started PMIx, and nothing else of ours is using it.
        unsafe { (library.finalize)(ptr::null(), 0) };
    }
}
