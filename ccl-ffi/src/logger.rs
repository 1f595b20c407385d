//! What the library logs of itself and of its communicators.

use std::sync::Once;

use ccl::Settings;
use ccl::logging::{self, Client};
use log::Level;

use crate::backend::Backend;

/// Reads `NCCL_DEBUG` and `NCCL_DEBUG_FILE`, for the first time or again.
pub fn configure() {
    logging::configure(Client::Libnccl);
}

/// Logs the library's version and the ignored variables, before a process's first communicator.
pub fn log_version(device: Option<i32>) {
    static ONCE: Once = Once::new();
    logging::set_device(device.unwrap_or(0));
    ONCE.call_once(|| {
        logging::write_banner(concat!("NCCL version 2.32.3+ccl", env!("CARGO_PKG_VERSION")));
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
