//! What a transport is opened with, in Rust and as C sees it.

use alloc::collections::BTreeMap;
use alloc::ffi::CString;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::ffi::{CStr, c_char};
use core::net::IpAddr;
use core::ptr;

use log::Level;
use spin::Once;

use crate::transport::{Identity, Ticket};

/// What a transport is opened with.
#[derive(Clone)]
pub struct Setup {
    identity: Identity,
    listen: Vec<IpAddr>,
    settings: BTreeMap<String, String>,
}

impl Setup {
    /// For the rank `identity`, which may listen on the addresses `listen`.
    pub fn new(identity: Identity, listen: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { identity, listen: listen.into_iter().collect(), settings: BTreeMap::new() }
    }

    /// Adds a setting, in place of any earlier one of that name.
    #[must_use]
    pub fn with_setting(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// The rank that the transport belongs to.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The addresses on which it may listen, best first.
    pub fn listen(&self) -> &[IpAddr] {
        &self.listen
    }

    /// The value of a `CCL_` or `NCCL_` setting, without surrounding space. An empty one is unset.
    pub fn setting(&self, name: &str) -> Option<&str> {
        let value = self.settings.get(name)?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }
}

impl core::fmt::Debug for Setup {
    // Settings may hold secrets.
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{:?} on {:?}", self.identity, self.listen)
    }
}

type LogLine = unsafe extern "C" fn(level: i32, line: *const c_char);

/// `ccl_transport_setup`.
#[repr(C)]
pub(super) struct RawSetup {
    size: u32,
    rank: u32,
    ranks: u32,
    host: [u8; 16],
    secret: [u8; 16],
    listen: *const *const c_char,
    settings: *const *const c_char,
    ticket: extern "C" fn(&RawSetup, u32, u8, *mut Ticket),
    admit: extern "C" fn(&RawSetup, *const Ticket, *mut u32, *mut u8) -> i32,
    log: LogLine,
}

impl RawSetup {
    fn identity(&self) -> Identity {
        Identity::new(self.rank as usize, self.ranks as usize, self.host, self.secret)
    }

    /// # Safety
    ///
    /// Both lists are as the header describes them.
    pub unsafe fn to_setup(&self) -> Setup {
        // SAFETY: the caller's promise.
        let (listen, settings) = unsafe { (read_list(self.listen), read_list(self.settings)) };
        let setup = Setup::new(self.identity(), listen.iter().filter_map(|ip| ip.parse().ok()));
        let settings = settings.iter().filter_map(|setting| setting.split_once('='));
        settings.fold(setup, |setup, (name, value)| setup.with_setting(name, value))
    }

    /// Forwards log records to the application. A shared library's own `log` crate has no logger.
    pub fn forward_log(&self) {
        static APPLICATION: Relay = Relay(Once::new());
        // A table inside the application already shares its logger, and forwarding would recurse.
        if !ptr::fn_addr_eq(self.log, LOG_LINE) {
            APPLICATION.0.call_once(|| self.log);
            if log::set_logger(&APPLICATION).is_ok() {
                log::set_max_level(log::LevelFilter::Debug);
            }
        }
    }
}

/// A [`RawSetup`] with the text that it points to.
pub(super) struct OwnedSetup {
    pub raw: RawSetup,
    _lists: [List; 2],
}

impl OwnedSetup {
    pub fn new(setup: &Setup) -> Self {
        let listen = List::new(setup.listen.iter().map(IpAddr::to_string));
        let settings = List::new(setup.settings.iter().map(|(name, to)| format!("{name}={to}")));
        let Identity { rank, size, host, secret } = setup.identity;
        let raw = RawSetup {
            size: size_of::<RawSetup>() as u32,
            rank: rank as u32,
            ranks: size as u32,
            host,
            secret,
            listen: listen.pointers.as_ptr(),
            settings: settings.pointers.as_ptr(),
            ticket,
            admit,
            log: LOG_LINE,
        };
        Self { raw, _lists: [listen, settings] }
    }
}

/// C strings, then a null pointer.
struct List {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl List {
    fn new(strings: impl Iterator<Item = String>) -> Self {
        let strings: Vec<_> = strings.filter_map(|string| CString::new(string).ok()).collect();
        let pointers = strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect();
        Self { pointers, _strings: strings }
    }
}

/// # Safety
///
/// `list` points to C strings, then a null pointer.
unsafe fn read_list(list: *const *const c_char) -> Vec<String> {
    // SAFETY: the caller's promise; nothing is read past the null pointer.
    let pointers = (0..).map(|index| unsafe { *list.add(index) }).take_while(|p| !p.is_null());
    // SAFETY: the caller's promise.
    pointers.map(|string| unsafe { CStr::from_ptr(string) }.to_string_lossy().into()).collect()
}

extern "C" fn ticket(setup: &RawSetup, peer: u32, channel: u8, ticket: *mut Ticket) {
    // SAFETY: the plugin passes room for a ticket.
    unsafe { ticket.write_unaligned(setup.identity().ticket(peer as usize, channel)) }
}

extern "C" fn admit(
    setup: &RawSetup,
    ticket: *const Ticket,
    peer: *mut u32,
    channel: *mut u8,
) -> i32 {
    // SAFETY: the plugin passes a ticket, and room for a peer and a channel.
    unsafe {
        let Some(link) = setup.identity().admit(&ticket.read_unaligned()) else { return 0 };
        peer.write(link.0 as u32);
        channel.write(link.1);
    }
    1
}

/// A static, so that the function has one address in each library.
static LOG_LINE: LogLine = log_line;

unsafe extern "C" fn log_line(level: i32, line: *const c_char) {
    let level = Level::iter().find(|known| *known as i32 == level).unwrap_or(Level::Info);
    // SAFETY: the plugin passes a C string.
    let line = unsafe { CStr::from_ptr(line) };
    log::log!(level, "{}", line.to_string_lossy());
}

struct Relay(Once<LogLine>);

impl log::Log for Relay {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        if let (Some(log), Ok(line)) = (self.0.get(), CString::new(record.args().to_string())) {
            // SAFETY: the function takes a C string, and the application outlives its plugins.
            unsafe { log(record.level() as i32, line.as_ptr()) }
        }
    }

    fn flush(&self) {}
}
