//! What the program that started this process says about the job.

mod pmi;
mod pmix;
mod progress;
mod slurm;
mod tcp_store;
#[cfg(test)]
mod tests;
mod torch;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use ccl_core::{Error, ErrorKind, Health, Result};
use ccl_socket::system_error;
use ccl_socket::tcp::Key;

pub use self::progress::{Progress, report};
use crate::Settings;
use crate::bootstrap::net::Contact;
use crate::bootstrap::root::{FixedRoot, HostedRoot, RootLocation};
use crate::settings::Variables;
use crate::sys::lock;

/// As many of a root's addresses as fit in the 1,024 bytes of a PMI value.
const ADDRESSES_IN_STORE: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Ccl,
    Torch,
    Pmix,
    Pmi,
    Slurm,
}

/// The variables by which a launcher is known.
pub struct Launcher {
    kind: Kind,
    rank: &'static str,
    size: &'static str,
    /// A variable that only this launcher sets, since its rank and size may have common names.
    marker: &'static str,
    local_ranks: &'static [&'static str],
    /// Together they identify the job.
    tags: &'static [&'static str],
}

/// Launchers run inside each other, so the one that is usually innermost comes first.
const LAUNCHERS: &[Launcher] = &[
    Launcher {
        kind: Kind::Ccl,
        rank: "CCL_RANK",
        size: "CCL_WORLD_SIZE",
        marker: "CCL_RANK",
        local_ranks: &["CCL_LOCAL_RANK"],
        tags: &[],
    },
    Launcher {
        kind: Kind::Torch,
        rank: "RANK",
        size: "WORLD_SIZE",
        marker: "MASTER_ADDR",
        local_ranks: &["LOCAL_RANK"],
        tags: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    },
    Launcher {
        kind: Kind::Pmix,
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        marker: "OMPI_COMM_WORLD_RANK",
        local_ranks: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        tags: &["PMIX_NAMESPACE"],
    },
    Launcher {
        kind: Kind::Pmi,
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        marker: "PMI_FD",
        local_ranks: &["MPI_LOCALRANKID", "SLURM_LOCALID"],
        tags: &["SLURM_JOB_ID"],
    },
    Launcher {
        kind: Kind::Slurm,
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        marker: "SLURM_STEP_NUM_TASKS",
        local_ranks: &["SLURM_LOCALID"],
        tags: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Launcher {
    pub fn detect(variables: Variables) -> Option<&'static Self> {
        let is_set = |name| variables.text(name).is_some();
        LAUNCHERS.iter().find(|launcher| is_set(launcher.rank) && is_set(launcher.marker))
    }

    /// An interactive shell under Slurm is a step of one task, but is not meant as a ccl job.
    pub fn is_deliberate(&self, variables: Variables) -> bool {
        self.kind != Kind::Slurm || variables.number(self.size) != Ok(Some(1))
    }

    pub fn local_rank(&self, variables: Variables) -> Option<usize> {
        self.local_ranks.iter().find_map(|name| variables.number(name).ok()?)
    }

    fn tag(&self, variables: Variables) -> String {
        self.tags.iter().filter_map(|name| variables.text(name)).collect::<Vec<_>>().join(".")
    }
}

/// This process's rank and the job's size.
pub fn position(variables: Variables) -> Result<(usize, usize)> {
    let launcher = Launcher::detect(variables).ok_or_else(no_launcher)?;
    let number = |name| variables.number(name)?.ok_or_else(|| unset(name));
    let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
    if rank >= size {
        let problem = format_args!("{} is {rank}, and {} is {size}", launcher.rank, launcher.size);
        let remedy = "number the ranks from 0 to one below the size";
        return Err(Error::new(ErrorKind::InvalidSetting, problem, remedy));
    }
    Ok((rank, size))
}

/// Where rank `rank` of `size` finds the root. This may wait for the other ranks.
pub fn location(
    variables: Variables,
    (rank, size): (usize, usize),
    (settings, is_elastic): (&Settings, bool),
    health: &Health,
) -> Result<RootLocation> {
    let launcher = Launcher::detect(variables);
    let tag = launcher.map(|launcher| launcher.tag(variables)).unwrap_or_default();
    let at = |address, source| Ok(RootLocation::Address(FixedRoot::new(address, source, &tag)));
    if let Some(root) = named_root(variables) {
        return match root.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("file")) {
            Some((_, path)) => Ok(RootLocation::File(path.trim().into())),
            None => at(root, "CCL_ROOT"),
        };
    }
    if let Some(fixed) = FixedRoot::of_comm_id(settings, &tag) {
        return Ok(RootLocation::Address(fixed));
    }
    let own = || HostedRoot::open(settings, ADDRESSES_IN_STORE).map(Arc::new);
    if size == 1 {
        return own().map(RootLocation::Own);
    }
    let has_pmix = || variables.text("PMIX_RANK").is_some() && pmix::is_available();
    let deadline = Instant::now() + settings.setup_timeout();
    let mut store: Box<dyn Store> = match launcher.ok_or_else(no_launcher)?.kind {
        Kind::Ccl => return Err(no_root(variables)),
        Kind::Torch if torch::has_store(variables) => {
            Box::new(torch::Agent::new(variables, size, deadline)?)
        }
        Kind::Torch => return at(torch::spare_address(variables, &tag, settings)?, "MASTER_ADDR"),
        Kind::Pmi => Box::new(pmi::Pmi::new(variables)?),
        Kind::Pmix => Box::new(pmix::Pmix),
        Kind::Slurm if has_pmix() => Box::new(pmix::Pmix),
        Kind::Slurm => return slurm::root(variables, &tag, settings).map(RootLocation::Address),
    };
    if is_elastic {
        let problem =
            format_args!("a replacement cannot find an elastic job through {}", store.name());
        let remedy = "set CCL_ROOT to rank 0's host:port or to file:PATH, and use a launcher that \
                      keeps the other ranks running, such as `ccl run --restart`";
        return Err(Error::new(ErrorKind::InvalidSetting, problem, remedy));
    }
    let hosted = (rank == 0).then(own).transpose()?;
    let (name, offer) = (store.name(), hosted.as_ref().map(|root| root.contact.to_text()));
    let text = with_timeout(deadline, health, name, move || {
        // The lock also makes a retry wait for an earlier attempt that timed out.
        static BROADCASTS: Mutex<u64> = Mutex::new(0);
        let mut count = lock(&BROADCASTS);
        *count += 1;
        store.broadcast(&format!("ccl-id-{count}"), offer.as_deref())
    })?;
    let contact =
        Contact::from_text(&text).ok_or_else(|| store_failed(name, "it garbled the id"))?;
    Ok(hosted.map_or(RootLocation::Passed(contact), RootLocation::Own))
}

/// The port at which PyTorch may open a store of its own.
pub fn store_port(variables: Variables) -> Option<u16> {
    variables.text("MASTER_PORT")?.parse().ok()
}

/// A port that all ranks of the job `tag` can work out.
fn derived_port(tag: &str, settings: &Settings) -> u16 {
    /// Below the range from which Linux picks ports by itself.
    const USUAL_PORTS: (u16, u16) = (20_000, 12_000);
    // Other listeners fill a range from its top.
    let lowest_quarter = |range: &RangeInclusive<u16>| (*range.start(), range.len() as u16 / 4);
    let (first, count) = settings.port_range.as_ref().map_or(USUAL_PORTS, lowest_quarter);
    let [low, high, ..] = Key::PUBLIC.derive("port", &[tag]).0;
    first + u16::from_le_bytes([low, high]) % count.max(1)
}

fn is_allowed(port: u16, settings: &Settings) -> bool {
    settings.port_range.as_ref().is_none_or(|range| range.contains(&port))
}

/// `CCL_ROOT`, unless it is a folder. Intel's oneAPI sets it to that of oneCCL, and may do so in a
/// script that `ccl run` has started, which therefore gives its root a second name.
fn named_root(variables: Variables) -> Option<String> {
    let root = variables.text("CCL_ROOT")?;
    let is_folder = root.starts_with('/') || !root.contains(':') && Path::new(&root).is_dir();
    if is_folder { variables.text("CCL_RUN_ROOT") } else { Some(root) }
}

fn no_root(variables: Variables) -> Error {
    let Some(folder) = variables.text("CCL_ROOT") else { return unset("CCL_ROOT") };
    Error::new(
        ErrorKind::InvalidSetting,
        format_args!(
            "CCL_ROOT is the path {folder:?}, as Intel's oneAPI sets it, and so names no root"
        ),
        "set NCCL_COMM_ID to rank 0's host:port, or CCL_ROOT to that or to file:PATH",
    )
}

/// A launcher's own way to pass a value between ranks.
trait Store: Send {
    fn name(&self) -> &'static str;

    /// Returns on every rank what rank 0 offers.
    fn broadcast(&mut self, key: &str, offer: Option<&str>) -> io::Result<String>;
}

/// A launcher's calls have no timeout, so they run on a thread that can be abandoned.
fn with_timeout(
    deadline: Instant,
    health: &Health,
    name: &str,
    call: impl FnOnce() -> io::Result<String> + Send + 'static,
) -> Result<String> {
    let (sender, receiver) = channel();
    (thread::Builder::new().name("ccl-launcher".into()).spawn(move || sender.send(call())))
        .map_err(|cause| system_error("start a thread", cause))?;
    while Instant::now() < deadline {
        match receiver.recv_timeout(Duration::from_millis(100)) {
            Ok(result) => {
                return result
                    .map_err(|cause| cause.downcast().unwrap_or_else(|it| store_failed(name, it)));
            }
            Err(RecvTimeoutError::Timeout) => health.check()?,
            Err(cause) => return Err(store_failed(name, cause)),
        }
    }
    Err(Error::new(
        ErrorKind::Timeout,
        format_args!("some ranks did not join, and {name} does not say which"),
        "raise CCL_SETUP_TIMEOUT, or set CCL_ROOT to have them named",
    ))
}

fn store_failed(name: &str, cause: impl Display) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format_args!("cannot find rank 0 through {name}: {cause}"),
        "set CCL_ROOT to rank 0's host:port, or to file:PATH in a shared folder",
    )
}

fn unset(name: &str) -> Error {
    let remedy = format_args!("set {name} on every rank");
    Error::new(ErrorKind::InvalidSetting, format_args!("{name} is not set"), remedy)
}

fn no_launcher() -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        "this process was not started as part of a job",
        "start it with `ccl run`, mpirun, srun or torchrun, or set CCL_RANK, CCL_WORLD_SIZE and \
         CCL_ROOT",
    )
}
