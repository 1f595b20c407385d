//! Writes ccl's log as `NCCL_DEBUG` and `NCCL_DEBUG_FILE` say, in NCCL's format.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, Once};

use ccl::Settings;
use log::{Level, LevelFilter, Log, Metadata, Record};
use nix::unistd::{gethostname, gettid};

use crate::backend::Backend;
use crate::status::lock;

/// The target of errors that the caller also gets as results.
pub const RETURNED: &str = "returned";

static SINK: Mutex<Sink> = Mutex::new(Sink::Unasked);
static DEVICE: AtomicI32 = AtomicI32::new(0);

enum Sink {
    /// Without `NCCL_DEBUG`, what no result tells the caller goes to standard error: a stalled or
    /// failed job must not be silent.
    Unasked,
    Stdout,
    File(File),
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let level = match record.level() {
            Level::Error | Level::Warn => "WARN",
            Level::Info => "INFO",
            Level::Debug | Level::Trace => "TRACE",
        };
        let (process, device) = (std::process::id(), DEVICE.load(Ordering::Relaxed));
        let prefix = format!("{}:{process}:{} [{device}] NCCL {level}", host(), gettid());
        let text = record.args().to_string();
        let lines: String = text.lines().map(|line| format!("{prefix} {line}\n")).collect();
        write(&lines, record.target() != RETURNED);
    }

    fn flush(&self) {}
}

fn write(lines: &str, even_unasked: bool) {
    // There is nowhere to report that the log cannot be written.
    let _ = match &mut *lock(&SINK) {
        Sink::Unasked if even_unasked => io::stderr().write_all(lines.as_bytes()),
        Sink::Unasked => Ok(()),
        Sink::Stdout => io::stdout().write_all(lines.as_bytes()),
        Sink::File(file) => file.write_all(lines.as_bytes()),
    };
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
        None => (LevelFilter::Warn, Sink::Unasked),
        Some("NONE") => (LevelFilter::Off, Sink::Unasked),
        Some("VERSION") => (LevelFilter::Error, Sink::Stdout),
        Some("WARN") => (LevelFilter::Warn, Sink::Stdout),
        Some("INFO" | "ABORT") => (LevelFilter::Info, Sink::Stdout),
        Some("TRACE") => (LevelFilter::Trace, Sink::Stdout),
        Some(other) => {
            let remedy = "set it to NONE, VERSION, WARN, INFO or TRACE";
            let _ = writeln!(io::stderr(), "ccl: NCCL_DEBUG is {other:?}; {remedy}");
            (LevelFilter::Warn, Sink::Unasked)
        }
    };
    log::set_max_level(level);
    let pattern = Settings::variable("NCCL_DEBUG_FILE").filter(|_| matches!(sink, Sink::Stdout));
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

/// Says, before a process's first communicator, which library this is and what it ignores.
pub fn introduce(device: Option<i32>) {
    static ONCE: Once = Once::new();
    DEVICE.store(device.unwrap_or(0), Ordering::Relaxed);
    ONCE.call_once(|| {
        write(concat!("NCCL version 2.27.7+ccl", env!("CARGO_PKG_VERSION"), "\n"), false);
        log::info!("this is ccl {}, in place of NCCL", env!("CARGO_PKG_VERSION"));
        for variable in Settings::variables().into_iter().flatten() {
            if !variable.is_known {
                log::info!("{} means nothing to ccl, and is ignored", variable.name);
            }
        }
    });
}

/// Logs a new communicator, and the path to each run of peers that share one.
pub fn describe(backend: &dyn Backend, name: Option<&str>) {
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
