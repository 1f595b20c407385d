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

use super::place::{Hosted, Place};
use super::service::lock;
use super::unique_id::UniqueId;
use crate::Settings;
use crate::settings::Variables;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Ccl,
    Torch,
    Pmix,
    Pmi,
    Slurm,
}

/// The variables by which a launcher is known.
pub(super) struct Launcher {
    kind: Kind,
    rank: &'static str,
    size: &'static str,
    /// Set by this launcher, where its rank and size are too common to tell.
    mark: &'static str,
    local_ranks: &'static [&'static str],
    /// Together they tell the job from all others.
    tags: &'static [&'static str],
}

/// Launchers run inside each other, so the one that is usually innermost comes first.
const LAUNCHERS: &[Launcher] = &[
    Launcher {
        kind: Kind::Ccl,
        rank: "CCL_RANK",
        size: "CCL_WORLD_SIZE",
        mark: "CCL_RANK",
        local_ranks: &["CCL_LOCAL_RANK"],
        tags: &[],
    },
    Launcher {
        kind: Kind::Torch,
        rank: "RANK",
        size: "WORLD_SIZE",
        mark: "MASTER_ADDR",
        local_ranks: &["LOCAL_RANK"],
        tags: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    },
    Launcher {
        kind: Kind::Pmix,
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        mark: "OMPI_COMM_WORLD_RANK",
        local_ranks: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        tags: &["PMIX_NAMESPACE"],
    },
    Launcher {
        kind: Kind::Pmi,
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        mark: "PMI_FD",
        local_ranks: &["MPI_LOCALRANKID", "SLURM_LOCALID"],
        tags: &["SLURM_JOB_ID"],
    },
    Launcher {
        kind: Kind::Slurm,
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        mark: "SLURM_STEP_NUM_TASKS",
        local_ranks: &["SLURM_LOCALID"],
        tags: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Launcher {
    pub fn detect(variables: Variables) -> Option<&'static Self> {
        let is_set = |name| variables.text(name).is_some();
        LAUNCHERS.iter().find(|launcher| is_set(launcher.rank) && is_set(launcher.mark))
    }

    /// An interactive shell under Slurm is a step of one task, but no job of ours.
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
pub(super) fn position(variables: Variables) -> Result<(usize, usize)> {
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

/// Where rank `rank` of `size` meets the others. This may wait for them.
pub(super) fn place(
    variables: Variables,
    (rank, size): (usize, usize),
    settings: &Settings,
    health: &Health,
) -> Result<Place> {
    let launcher = Launcher::detect(variables);
    let tag = launcher.map(|launcher| launcher.tag(variables)).unwrap_or_default();
    let at = |address, source| Ok(Place::Address { address, source, tag: tag.clone() });
    if let Some(root) = variables.text("CCL_ROOT") {
        return match root.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("file")) {
            Some((_, path)) => Ok(Place::File(path.trim().into())),
            None => at(root, "CCL_ROOT"),
        };
    }
    if let Some(address) = &settings.comm_id {
        return at(address.clone(), "NCCL_COMM_ID");
    }
    if size == 1 {
        return Hosted::with_id(settings).map(|(root, id)| Place::Own(Arc::new(root), id));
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
    let hosted = (rank == 0).then(|| Hosted::with_id(settings)).transpose()?;
    let (name, offer) = (store.name(), hosted.as_ref().map(|(_, id)| id.to_hex()));
    let text = within_limits(settings, health, name, move || {
        // Also keeps a second attempt behind one that was given up.
        static BROADCASTS: Mutex<u64> = Mutex::new(0);
        let mut count = lock(&BROADCASTS);
        *count += 1;
        store.broadcast(&format!("ccl-id-{count}"), rank, offer.as_deref())
    })?;
    let id = UniqueId::from_hex(&text).ok_or_else(|| store_failed(name, "it garbled the id"))?;
    Ok(hosted.map_or(Place::Ids(vec![id]), |(root, _)| Place::Own(Arc::new(root), id)))
}

/// A launcher's own way to pass a value between ranks.
trait Store: Send {
    fn name(&self) -> &'static str;

    /// Returns on every rank what rank 0 offers.
    fn broadcast(&mut self, key: &str, rank: usize, offer: Option<&str>) -> io::Result<String>;
}

/// Launchers' calls block for as long as they like, so they run on a thread that can be left behind.
fn within_limits(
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
