//! A plugin that has been started, and its devices.
//!
//! Every call into the plugin's table relies on the safety contract of [`NetPlugin::start`].

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::mem::zeroed;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use ccl_core::{Error, ErrorKind, Result};

use crate::abi::{self, Config, Object, Properties, Status, Table};
use crate::logger;

const DEFAULT_CONFIG: Config = Config { traffic_class: -1 };
const MAX_DEVICES: c_int = 256;

/// A network plugin for NCCL. It is started once in a process, and never stopped.
#[doc(alias = "ncclNet_t")]
pub struct NetPlugin {
    origin: String,
    pub(crate) name: String,
    pub(crate) devices: Vec<Device>,
    pub(crate) version: u8,
    pub(crate) table: Table,
    /// What `init` returned, from version 11 on.
    pub(crate) context: Object,
    pub(crate) traffic_class: c_int,
    /// `init` as it was before the first call, which may change the table.
    init: abi::Init,
}

// SAFETY: NCCL too calls a plugin from several threads, with one at a time on each connection.
unsafe impl Send for NetPlugin {}
// SAFETY: as above.
unsafe impl Sync for NetPlugin {}

#[derive(Clone)]
pub(crate) struct Device {
    pub index: c_int,
    pub name: String,
    pci_path: Option<PathBuf>,
    pub bytes_per_us: u32,
    pub latency_ns: u32,
    pub max_message: usize,
    pub takes_cuda_memory: bool,
    pub takes_dma_buf: bool,
    /// Whether a receive may complete before its bytes are visible, on any GPU.
    pub forces_flush: bool,
}

impl Device {
    /// `None` for a device that needs code of its own on the GPU.
    ///
    /// # Safety
    ///
    /// `found` is the layout that the table's version fills.
    unsafe fn read<const FLUSH: usize, const FUSED: usize>(
        origin: &str,
        table: &Table,
        index: c_int,
        mut found: Properties<FLUSH, FUSED>,
    ) -> Result<Option<Self>> {
        // SAFETY: see the top of the file, and the caller's promise.
        let status = table.properties.map(|f| unsafe { f(index, (&raw mut found).cast()) });
        check(origin, "getProperties", status)?;
        // SAFETY: see the top of the file.
        let (name, pci_path) = unsafe { (text(found.name), text(found.pci_path)) };
        Ok((found.device_type == abi::HOST_DRIVEN).then(|| Self {
            index,
            name,
            pci_path: (!pci_path.is_empty()).then(|| pci_path.into()),
            bytes_per_us: (found.megabits / 8).max(0) as u32,
            latency_ns: (found.latency_us * 1e3) as u32,
            max_message: match found.max_message {
                0 => abi::MAX_MESSAGE,
                limit => limit.min(abi::MAX_MESSAGE),
            },
            takes_cuda_memory: found.memory_kinds & abi::CUDA_MEMORY != 0,
            takes_dma_buf: found.memory_kinds & abi::DMA_BUF != 0
                && table.register_dma_buf.is_some(),
            forces_flush: found.force_flush.iter().any(|&flag| flag != 0),
        }))
    }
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
        let newest = abi::VERSIONS.iter().find_map(|&(version, it)| Some((version, find(it)?)));
        let (version, table) = newest.ok_or_else(|| {
            let problem = "lacks the symbols ncclNetPlugin_v8 to ncclNetPlugin_v12";
            unavailable(&origin, problem, "use a release of it that supports NCCL 2.20 or later")
        })?;
        let start = || {
            // SAFETY: the caller's promise.
            let plugin = unsafe { Self::new(origin, version, table.cast()) }?;
            Ok(&*Box::leak(Box::new(plugin)))
        };
        let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
        started.entry(table.addr().get()).or_insert_with(start).clone()
    }

    /// The name of each device, and its folder in sysfs if the plugin gives one.
    #[doc(alias = "pciPath")]
    pub fn devices(&self) -> impl Iterator<Item = (&str, Option<&Path>)> {
        self.devices.iter().map(|device| (device.name.as_str(), device.pci_path.as_deref()))
    }

    unsafe fn new(origin: String, version: u8, table: NonNull<Table>) -> Result<Self> {
        let (mut context, mut count, mut devices) = (ptr::null_mut(), 0, Vec::new());
        logger::take_warnings();
        // SAFETY: see the top of the file. All zeros are valid properties.
        let (table, name, init) = unsafe {
            let (init, log) = (table.read().init, logger::logger());
            let status = match version {
                ..10 => init.v8.map(|f| f(log)),
                10 => init.v10.map(|f| f(log, profile)),
                11.. => {
                    let config = Box::leak(Box::new(DEFAULT_CONFIG));
                    init.v11.map(|f| f(&mut context, 1, config, log, profile))
                }
            };
            check(&origin, "init", status)?;
            // Some plugins fill in their table only in `init`.
            let table = table.read();
            check(&origin, "devices", table.devices.map(|devices| devices(&mut count)))?;
            for index in 0..count.min(MAX_DEVICES) {
                devices.extend(match version {
                    ..9 => Device::read(&origin, &table, index, zeroed::<abi::Properties8>()),
                    9..12 => Device::read(&origin, &table, index, zeroed::<abi::Properties9>()),
                    12.. => Device::read(&origin, &table, index, zeroed::<abi::Properties12>()),
                }?);
            }
            (table, text(table.name), init)
        };
        if devices.is_empty() {
            let problem = format_args!("has {count} devices, and none that the host can drive");
            return Err(unavailable(&origin, problem, REMEDY));
        }
        let count = devices.len();
        log::info!("NCCL plugin {origin} is {name}, in version {version}, with {count} devices");
        let traffic_class = DEFAULT_CONFIG.traffic_class;
        Ok(Self { origin, name, devices, version, table, context, traffic_class, init })
    }

    /// The same plugin, for connections of another traffic class. From version 11 on, that belongs
    /// to a context, of which NCCL makes one for each communicator.
    pub(crate) fn with_traffic_class(&'static self, traffic_class: c_int) -> Result<&'static Self> {
        static MADE: Mutex<BTreeMap<(usize, c_int), &NetPlugin>> = Mutex::new(BTreeMap::new());
        let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (ptr::from_ref(self).addr(), traffic_class);
        if let Some(plugin) = made.get(&key) {
            return Ok(plugin);
        }
        let mut context = self.context;
        if self.version >= 11 {
            let (config, id) =
                (Box::leak(Box::new(Config { traffic_class })), 2 + made.len() as u64);
            // SAFETY: see the top of the file.
            let status = unsafe {
                self.init.v11.map(|f| f(&mut context, id, config, logger::logger(), profile))
            };
            self.check("init", status)?;
        }
        let (origin, name, devices) =
            (self.origin.clone(), self.name.clone(), self.devices.clone());
        let plugin = Self { origin, name, devices, context, traffic_class, ..*self };
        Ok(made.entry(key).or_insert(Box::leak(Box::new(plugin))))
    }

    /// The error, if any, of a call to `function`. `None` means that the table lacks it.
    #[inline]
    pub(crate) fn check(&self, function: &str, status: Option<Status>) -> Result<()> {
        check(&self.origin, function, status)
    }

    pub(crate) fn error(&self, problem: impl Display) -> Error {
        unavailable(&self.origin, problem, REMEDY)
    }
}

const REMEDY: &str = "see its lines with NCCL_DEBUG=INFO, or set NCCL_NET_PLUGIN=none";

#[inline]
fn check(origin: &str, function: &str, status: Option<Status>) -> Result<()> {
    if status == Some(0) { Ok(()) } else { Err(failure(origin, function, status)) }
}

#[cold]
fn failure(origin: &str, function: &str, status: Option<Status>) -> Error {
    const INVALID_USAGE: Status = 5;
    const STATUSES: [&str; 7] =
        ["no", "a CUDA", "a system", "an internal", "an argument", "a usage", "a remote"];
    let Some(status) = status else {
        return unavailable(origin, format_args!("has no `{function}` function"), REMEDY);
    };
    let class = STATUSES.get(status as usize).unwrap_or(&"an unknown");
    let warnings: String = logger::take_warnings().iter().map(|line| format!(": {line}")).collect();
    let problem = format_args!("had {class} error ({status}) in `{function}`{warnings}");
    let error = unavailable(origin, problem, REMEDY);
    // This is how NCCL's socket plugin reports a message that is longer than its receive.
    if (function, status) == ("test", INVALID_USAGE) {
        return Error::new(ErrorKind::Mismatch, error.problem(), error.remedy());
    }
    error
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
