//! A plugin that has been started, and its devices.
//!
//! Every call into the plugin's table relies on the safety contract of [`NetPlugin::start`].

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use ccl_core::{Error, ErrorKind, Result};

use crate::abi::{self, CommonFunctions, Config, Handle, Object, Properties, Status, Table};
use crate::logger;

const DEFAULT_CONFIG: Config = Config { traffic_class: -1 };
const MAX_DEVICES: c_int = 256;

/// A network plugin for NCCL. It is started once in a process, and never stopped.
#[doc(alias = "ncclNet_t")]
pub struct NetPlugin {
    origin: String,
    pub(crate) name: String,
    pub(crate) devices: Vec<Device>,
    pub(crate) functions: CommonFunctions,
    connect_functions: ConnectFunctions,
}

// SAFETY: NCCL too calls a plugin from several threads, with one at a time on each connection.
unsafe impl Send for NetPlugin {}
// SAFETY: as above.
unsafe impl Sync for NetPlugin {}

pub(crate) struct Device {
    pub index: c_int,
    pub name: String,
    pub bytes_per_us: u32,
    pub latency_ns: u32,
    pub max_message: usize,
}

enum ConnectFunctions {
    V10(Option<abi::Listen10>, Option<abi::Connect10>),
    V11(Option<abi::Listen11>, Option<abi::Connect11>, Object),
}

impl NetPlugin {
    /// Starts the plugin whose symbols `find` gives, unless that has been done. Errors, now and
    /// later, name `origin`: usually a file.
    ///
    /// # Safety
    ///
    /// The symbols implement NCCL's interface, and their code is never unloaded.
    pub unsafe fn start(
        find: impl Fn(&CStr) -> Option<NonNull<c_void>>,
        origin: impl Display,
    ) -> Result<&'static Self> {
        static STARTED: Mutex<BTreeMap<usize, Result<&NetPlugin>>> = Mutex::new(BTreeMap::new());
        let origin = origin.to_string();
        let newer = find(c"ncclNetPlugin_v11");
        let table = newer.or_else(|| find(c"ncclNetPlugin_v10")).ok_or_else(|| {
            let problem = "lacks the symbols ncclNetPlugin_v11 and ncclNetPlugin_v10";
            unavailable(&origin, problem, "use a release of it that supports NCCL 2.26 or 2.28")
        })?;
        let start = || {
            logger::take_warnings();
            // SAFETY: the caller's promise. Some plugins fill in their table only in `init`.
            let plugin = unsafe {
                if newer.is_some() {
                    let (table, mut context) = (table.cast::<abi::Table11>(), ptr::null_mut());
                    let (config, log) = (Box::leak(Box::new(DEFAULT_CONFIG)), logger::logger());
                    let init = table.read().init;
                    check(&origin, "init", init.map(|f| f(&mut context, 1, config, log, profile)))?;
                    let table = table.read();
                    Self::new(
                        origin,
                        table,
                        ConnectFunctions::V11(table.listen, table.connect, context),
                    )
                } else {
                    let table = table.cast::<abi::Table10>();
                    check(
                        &origin,
                        "init",
                        table.read().init.map(|f| f(logger::logger(), profile)),
                    )?;
                    let table = table.read();
                    Self::new(origin, table, ConnectFunctions::V10(table.listen, table.connect))
                }
            };
            Ok(&*Box::leak(Box::new(plugin?)))
        };
        let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
        started.entry(table.addr().get()).or_insert_with(start).clone()
    }

    unsafe fn new<I, L, C>(
        origin: String,
        table: Table<I, L, C>,
        connect_functions: ConnectFunctions,
    ) -> Result<Self> {
        let (mut count, mut devices) = (0, Vec::new());
        // SAFETY: see the top of the file. All zeros are valid properties.
        unsafe {
            check(&origin, "devices", table.devices.map(|devices| devices(&mut count)))?;
            for index in 0..count.min(MAX_DEVICES) {
                let mut found: Properties = std::mem::zeroed();
                check(&origin, "getProperties", table.properties.map(|f| f(index, &mut found)))?;
                devices.extend((found.device_type == abi::HOST_DRIVEN).then(|| Device {
                    index,
                    name: text(found.name),
                    bytes_per_us: (found.megabits / 8).max(0) as u32,
                    latency_ns: (found.latency_us * 1e3) as u32,
                    max_message: if found.max_message == 0 {
                        usize::MAX
                    } else {
                        found.max_message
                    },
                }));
            }
        }
        if devices.is_empty() {
            let problem = format_args!("has {count} devices, and none that the host can drive");
            return Err(unavailable(&origin, problem, REMEDY));
        }
        // SAFETY: see the top of the file.
        let name = unsafe { text(table.name) };
        log::info!("NCCL plugin {origin} is {name}, with {} devices", devices.len());
        Ok(Self { origin, name, devices, functions: table.functions, connect_functions })
    }

    /// The error, if any, of a call to `function`. `None` means that the table lacks it.
    pub(crate) fn check(&self, function: &str, status: Option<Status>) -> Result<()> {
        check(&self.origin, function, status)
    }

    pub(crate) fn error(&self, problem: impl Display) -> Error {
        unavailable(&self.origin, problem, REMEDY)
    }

    pub(crate) fn listen(&self, device: c_int, handle: &mut Handle) -> Result<NonNull<c_void>> {
        let mut listener = ptr::null_mut();
        // SAFETY: see the top of the file.
        let status = unsafe {
            match self.connect_functions {
                ConnectFunctions::V10(listen, _) => {
                    listen.map(|f| f(device, handle, &mut listener))
                }
                ConnectFunctions::V11(listen, _, context) => {
                    listen.map(|f| f(context, device, handle, &mut listener))
                }
            }
        };
        self.check("listen", status)?;
        NonNull::new(listener).ok_or_else(|| self.error("gave no listener"))
    }

    /// With `None`, call again with the same `handle`, where the plugin keeps its progress.
    pub(crate) fn connect(
        &self,
        device: c_int,
        handle: &mut Handle,
    ) -> Result<Option<NonNull<c_void>>> {
        let (mut config, [mut made, mut offload]) = (DEFAULT_CONFIG, [ptr::null_mut(); 2]);
        // SAFETY: see the top of the file.
        let status = unsafe {
            match self.connect_functions {
                ConnectFunctions::V10(_, connect) => {
                    connect.map(|f| f(device, &mut config, handle, &mut made, &mut offload))
                }
                ConnectFunctions::V11(_, connect, context) => {
                    connect.map(|f| f(context, device, handle, &mut made, &mut offload))
                }
            }
        };
        self.check("connect", status).map(|()| NonNull::new(made))
    }
}

const REMEDY: &str = "see its lines with NCCL_DEBUG=INFO, or set NCCL_NET_PLUGIN=none";

#[inline]
fn check(origin: &str, function: &str, status: Option<Status>) -> Result<()> {
    if status == Some(0) { Ok(()) } else { Err(failure(origin, function, status)) }
}

#[cold]
fn failure(origin: &str, function: &str, status: Option<Status>) -> Error {
    const STATUSES: [&str; 7] =
        ["no", "a CUDA", "a system", "an internal", "an argument", "a usage", "a remote"];
    let Some(status) = status else {
        return unavailable(origin, format_args!("has no `{function}` function"), REMEDY);
    };
    let class = STATUSES.get(status as usize).unwrap_or(&"an unknown");
    let warnings: String = logger::take_warnings().iter().map(|line| format!(": {line}")).collect();
    unavailable(
        origin,
        format_args!("had {class} error ({status}) in `{function}`{warnings}"),
        REMEDY,
    )
}

fn unavailable(origin: &str, problem: impl Display, remedy: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("NCCL plugin {origin} {problem}"), remedy)
}

/// # Safety
///
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if string.is_null() { c"" } else { unsafe { CStr::from_ptr(string) } }.to_string_lossy().into()
}

extern "C" fn profile(_: *mut Object, _: c_int, _: Object, _: i64, _: Object) -> Status {
    0
}
