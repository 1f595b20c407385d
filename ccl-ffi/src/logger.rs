//! Writes ccl's log as `NCCL_DEBUG` and `NCCL_DEBUG_FILE` say, in NCCL's format.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Mutex, Once};

use ccl::Settings;
use log::{Level, LevelFilter, Log, Metadata, Record};
use nix::unistd::{gethostname, gettid};

use crate::backend::Backend;
use crate::status::lock;

/// The target of errors that the caller also gets as results.
pub const RETURNED: &str = "returned";

static SINK: Mutex<Sink> = Mutex::new(Sink::Stderr);
/// Whether errors that the caller gets as results are logged too.
static LOGS_RESULTS: AtomicBool = AtomicBool::new(false);
static DEVICE: AtomicI32 = AtomicI32::new(0);

enum Sink {
    /// Without `NCCL_DEBUG`, warnings go here: a stalled or failed job must not be silent.
    Stderr,
    Stdout,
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
        let lines: String = text.lines().map(|line| format!("{prefix} {line}\n")).collect();
        lock(&SINK).write(&lines);
    }

    fn flush(&self) {}
}

impl Sink {
    fn write(&mut self, lines: &str) {
        // There is nowhere to report that the log cannot be written.
        let _ = match self {
            Self::Stderr => io::stderr().write_all(lines.as_bytes()),
            Self::Stdout => io::stdout().write_all(lines.as_bytes()),
            Self::File(file) => file.write_all(lines.as_bytes()),
        };
    }
}

fn host() -> String {
    let name = gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}

/// Reads the variables, for the first time or again.
pub fn configure() {
    let _ = log::set_logger(&Logger);
    let asked = Settings::variable("NCCL_DEBUG").map(|level| level.to_uppercase());
    let (level, sink) = match asked.as_deref() {
        None => (LevelFilter::Warn, Sink::Stderr),
        Some("NONE") => (LevelFilter::Off, Sink::Stderr),
        Some("VERSION" | "WARN") => (LevelFilter::Warn, Sink::Stdout),
        Some("INFO" | "ABORT") => (LevelFilter::Info, Sink::Stdout),
        Some("TRACE") => (LevelFilter::Trace, Sink::Stdout),
        Some(other) => {
            let remedy = "set it to NONE, VERSION, WARN, INFO or TRACE";
            let _ = writeln!(io::stderr(), "ccl: NCCL_DEBUG is {other:?}; {remedy}");
            (LevelFilter::Warn, Sink::Stderr)
        }
    };
    log::set_max_level(level);
    let is_asked = matches!(sink, Sink::Stdout);
    LOGS_RESULTS.store(is_asked && asked.as_deref() != Some("VERSION"), Ordering::Relaxed);
    let pattern = Settings::variable("NCCL_DEBUG_FILE").filter(|_| is_asked);
    *lock(&SINK) = sink;
    if let Some(pattern) = pattern {
        let path = pattern.replace("%h", &host()).replace("%p", &std::process::id().to_string());
        // Appends, since ranks may share the file.
        match File::options().append(true).create(true).open(&path) {
            Ok(file) => *lock(&SINK) = Sink::File(file),
            Err(cause) => log::error!("cannot open NCCL_DEBUG_FILE {path}: {cause}"),
        }
    }
}

/// Logs the library's version and the ignored variables, before a process's first communicator.
pub fn log_version(device: Option<i32>) {
    static ONCE: Once = Once::new();
    DEVICE.store(device.unwrap_or(0), Ordering::Relaxed);
    ONCE.call_once(|| {
        if let sink @ (Sink::Stdout | Sink::File(_)) = &mut *lock(&SINK) {
            sink.write(concat!("NCCL version 2.27.7+ccl", env!("CARGO_PKG_VERSION"), "\n"));
        }
        log::info!("this is ccl {}, in place of NCCL", env!("CARGO_PKG_VERSION"));
        for variable in Settings::variables().into_iter().flatten() {
            if !variable.is_known {
                log::info!("{} means nothing to ccl, and is ignored", variable.name);
            }
        }
    });
}

/// Logs a new communicator, and the transport to each range of peers that share one.
pub fn log_communicator(backend: &dyn Backend, name: Option<&str>) {
    if !log::log_enabled!(Level::Info) {
        return;
    }
    let (rank, size) = (backend.rank(), backend.size());
    let name = name.map(|name| format!(" {name:?}")).unwrap_or_default();
    let place = backend.ordinal().map_or("the host".into(), |ordinal| format!("GPU {ordinal}"));
    log::info!("ccl communicator{name}: rank {rank} of {size} on {place} - Init COMPLETE");
    let paths: Vec<_> = (0..size).map(|peer| (peer, backend.transport_to(peer))).collect();
    for run in paths.chunk_by(|one, next| one.1 == next.1) {
        match *run {
            [(peer, Some(path))] => log::info!("rank {rank} -> rank {peer} via {path}"),
            [(first, Some(path)), .., (last, _)] => {
                log::info!("rank {rank} -> ranks {first} to {last} via {path}");
            }
            _ => {}
        }
    }
}
