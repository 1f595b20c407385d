//! What the program that started this process says about the job.

mod pmi;
mod pmix;
mod slurm;
#[cfg(test)]
mod tests;
mod torch;

use std::fmt::Display;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use ccl_core::{Error, ErrorKind, Health, Result};
use ccl_socket::system_error;

use crate::Settings;
use crate::bootstrap::root::{HostedRoot, RootLocation, UniqueId};
use crate::settings::Variables;
use crate::sys::lock;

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
    settings: &Settings,
    health: &Health,
) -> Result<RootLocation> {
    let launcher = Launcher::detect(variables);
    let tag = launcher.map(|launcher| launcher.tag(variables)).unwrap_or_default();
    let at = |address, source| Ok(RootLocation::Address { address, source, tag: tag.clone() });
    if let Some(root) = variables.text("CCL_ROOT") {
        return match root.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("file")) {
            Some((_, path)) => Ok(RootLocation::File(path.trim().into())),
            None => at(root, "CCL_ROOT"),
        };
    }
    if let Some(address) = &settings.comm_id {
        return at(address.clone(), "NCCL_COMM_ID");
    }
    if size == 1 {
        return HostedRoot::with_id(settings)
            .map(|(root, id)| RootLocation::Own(Arc::new(root), id));
    }
    let has_pmix = || variables.text("PMIX_RANK").is_some() && pmix::is_available();
    let mut store: Box<dyn Store> = match launcher.ok_or_else(no_launcher)?.kind {
        Kind::Ccl => return Err(unset("CCL_ROOT")),
        Kind::Torch if torch::has_store(variables) => Box::new(torch::Agent::new(variables, size)?),
        Kind::Torch => return at(torch::spare_address(variables)?, "MASTER_ADDR:MASTER_PORT+1"),
        Kind::Pmi => Box::new(pmi::Pmi::new(variables)?),
        Kind::Pmix => Box::new(pmix::Pmix),
        Kind::Slurm if has_pmix() => Box::new(pmix::Pmix),
        Kind::Slurm => return at(slurm::address(variables, &tag)?, "SLURM_STEP_NODELIST"),
    };
    let hosted = (rank == 0).then(|| HostedRoot::with_id(settings)).transpose()?;
    let (name, offer) = (store.name(), hosted.as_ref().map(|(_, id)| id.to_hex()));
    let text = with_timeout(settings, health, name, move || {
        // The lock also makes a retry wait for an earlier attempt that timed out.
        static BROADCASTS: Mutex<u64> = Mutex::new(0);
        let mut count = lock(&BROADCASTS);
        *count += 1;
        store.broadcast(&format!("ccl-id-{count}"), rank, offer.as_deref())
    })?;
    let id = UniqueId::from_hex(&text).ok_or_else(|| store_failed(name, "it garbled the id"))?;
    Ok(hosted
        .map_or(RootLocation::Ids(vec![id]), |(root, _)| RootLocation::Own(Arc::new(root), id)))
}

/// A launcher's own way to pass a value between ranks.
trait Store: Send {
    fn name(&self) -> &'static str;

    /// Returns on every rank what rank 0 offers.
    fn broadcast(&mut self, key: &str, rank: usize, offer: Option<&str>) -> io::Result<String>;
}

/// A launcher's calls have no timeout, so they run on a thread that can be abandoned.
fn with_timeout(
    settings: &Settings,
    health: &Health,
    name: &str,
    call: impl FnOnce() -> io::Result<String> + Send + 'static,
) -> Result<String> {
    let deadline = Instant::now() + settings.setup_timeout();
    let (sender, receiver) = channel();
    (thread::Builder::new().name("ccl-launcher".into()).spawn(move || sender.send(call())))
        .map_err(|cause| system_error("start a thread", cause))?;
    while Instant::now() < deadline {
        match receiver.recv_timeout(Duration::from_millis(100)) {
            Ok(result) => return result.map_err(|cause| store_failed(name, cause)),
            Err(RecvTimeoutError::Timeout) => health.check()?,
            Err(cause) => return Err(store_failed(name, cause)),
        }
    }
    Err(Error::new(
        ErrorKind::Timeout,
        format_args!("some ranks did not join, and {name} does not say which"),
        "raise CCL_TIMEOUT, or set CCL_ROOT to have them named",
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
