//! Writes ccl's log as `NCCL_DEBUG` and `NCCL_DEBUG_FILE` say, in NCCL's format.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use log::{Level, LevelFilter, Log, Metadata, Record};
use nix::unistd::{gethostname, gettid};

use crate::Settings;
use crate::sys::{lock, print};

/// The target of errors that the caller also gets as results.
pub const RETURNED: &str = "returned";
/// The target of a communicator's failure, which a program reports by itself.
pub(crate) const FAILURE: &str = "ccl::bootstrap::job::report";

static SINK: Mutex<Sink> = Mutex::new(Sink::Unasked(Client::Program));
/// Whether errors that the caller gets as results are logged too.
static LOGS_RESULTS: AtomicBool = AtomicBool::new(false);
static DEVICE: AtomicI32 = AtomicI32::new(0);

/// Whose log it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    /// It leaves standard output to the program's results.
    Program,
    /// It writes to standard output, as NCCL does.
    Libnccl,
}

enum Sink {
    /// Without `NCCL_DEBUG`, warnings go to standard error: a stalled job must not be silent.
    Unasked(Client),
    Asked(Client),
    File(File),
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() != RETURNED || LOGS_RESULTS.load(Ordering::Relaxed)
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let level = match record.level() {
            Level::Error | Level::Warn => "WARN",
            Level::Info => "INFO",
            Level::Debug | Level::Trace => "TRACE",
        };
        let (process, device) = (std::process::id(), DEVICE.load(Ordering::Relaxed));
        let prefix = format!("{}:{process}:{} [{device}] NCCL {level}", host(), gettid());
        let text = record.args().to_string();
        match &mut *lock(&SINK) {
            Sink::Unasked(Client::Program) if record.target() == FAILURE => {}
            Sink::Unasked(Client::Program) => print(&text),
            sink => {
                sink.write(&text.lines().map(|it| format!("{prefix} {it}\n")).collect::<String>())
            }
        }
    }

    fn flush(&self) {}
}

impl Sink {
    fn write(&mut self, lines: &str) {
        // There is nowhere to report that the log cannot be written.
        let _ = match self {
            Self::Asked(Client::Libnccl) => io::stdout().write_all(lines.as_bytes()),
            Self::Asked(_) | Self::Unasked(_) => io::stderr().write_all(lines.as_bytes()),
            Self::File(file) => file.write_all(lines.as_bytes()),
        };
    }
}

fn host() -> String {
    let name = gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}

/// Installs a logger for the `log` crate that follows `NCCL_DEBUG` and `NCCL_DEBUG_FILE`, and
/// writes to standard error. It does nothing in a program that has a logger already.
#[doc(alias = "NCCL_DEBUG")]
pub fn init_logger() {
    if log::set_logger(&Logger).is_ok() {
        configure(Client::Program);
    }
}

/// Reads the variables, for the first time or again.
pub fn configure(client: Client) {
    let _ = log::set_logger(&Logger);
    let asked = Settings::variable("NCCL_DEBUG").map(|level| level.to_uppercase());
    let (level, is_asked) = match asked.as_deref() {
        None => (LevelFilter::Warn, false),
        Some("NONE") => (LevelFilter::Off, false),
        Some("VERSION" | "WARN") => (LevelFilter::Warn, true),
        Some("INFO" | "ABORT") => (LevelFilter::Info, true),
        Some("TRACE") => (LevelFilter::Trace, true),
        Some(other) => {
            let remedy = "set it to NONE, VERSION, WARN, INFO or TRACE";
            print(&format!("NCCL_DEBUG is {other:?}; {remedy}"));
            (LevelFilter::Warn, false)
        }
    };
    log::set_max_level(level);
    LOGS_RESULTS.store(is_asked && asked.as_deref() != Some("VERSION"), Ordering::Relaxed);
    *lock(&SINK) = if is_asked { Sink::Asked(client) } else { Sink::Unasked(client) };
    if let Some(pattern) = Settings::variable("NCCL_DEBUG_FILE").filter(|_| is_asked) {
        let path = pattern.replace("%h", &host()).replace("%p", &std::process::id().to_string());
        // Appends, since ranks may share the file.
        match crate::sys::open_log_file(path.as_ref()) {
            Ok(file) => *lock(&SINK) = Sink::File(file),
            Err(cause) => log::error!("cannot open NCCL_DEBUG_FILE {path}: {cause}"),
        }
    }
}

/// Sets the GPU that later lines name.
pub fn set_device(ordinal: i32) {
    DEVICE.store(ordinal, Ordering::Relaxed);
}

/// Writes `line` without a prefix, if `NCCL_DEBUG` asks for a log.
pub fn write_banner(line: &str) {
    if let sink @ (Sink::Asked(_) | Sink::File(_)) = &mut *lock(&SINK) {
        sink.write(&format!("{line}\n"));
    }
}
