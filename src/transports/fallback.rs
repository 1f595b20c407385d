//! Warns when a job goes on without a transport that is installed or was asked for.

use std::path::Path;

use ccl_core::{Error, Router, Topology};

use super::nccl_net;
use crate::Settings;
use crate::sys::{is_first_mention, warn};

const VERBS: &str = "ib";
const TCP: &str = "tcp";
/// The variables that show that a job expects verbs.
const VERBS_VARIABLES: [&str; 2] = ["NCCL_IB_HCA", "NCCL_IB_GID_INDEX"];

/// What became of the transports that the settings allow, best first.
#[derive(Default)]
pub(super) struct Attempts(pub Vec<(String, Result<(), Error>)>);

struct Loss<'a> {
    transport: &'a str,
    cause: String,
    remedy: &'a str,
}

impl Attempts {
    /// Gives at most one warning, and names each transport once in a process. `routes` is `None` if
    /// set-up has failed.
    pub fn report(&self, settings: &Settings, rank: usize, routes: Option<&(Router, Topology)>) {
        let tcp_peer = routes.and_then(|(router, topology)| {
            let is_remote = |peer: &usize| topology.host_of(*peer) != topology.host_of(rank);
            (0..topology.ranks())
                .filter(is_remote)
                .find(|it| router.transport_name(*it) == Some(TCP))
        });
        let preferred = self.0.iter().take_while(|(name, _)| name != TCP);
        let losses = preferred.filter_map(|(name, outcome)| match outcome {
            Ok(()) => unreached(name, tcp_peer?),
            Err(error) => unopened(name, error, settings, tcp_peer.is_some()),
        });
        let unbuilt = tcp_peer.filter(|_| self.0.iter().all(|(name, _)| name != VERBS));
        let losses = losses.chain(unbuilt.and_then(|_| unbuilt_verbs(settings)));
        let losses: Vec<_> = losses.filter(|loss| is_first_mention(loss.transport)).collect();
        if losses.is_empty() {
            return;
        }
        let clause = |loss: &Loss| format!("`{}`: {}; {}", loss.transport, loss.cause, loss.remedy);
        let clauses: Vec<_> = losses.iter().map(clause).collect();
        let path = tcp_peer.map(|peer| format!(" reaches rank {peer} over TCP, and"));
        let path = path.unwrap_or_default();
        warn(&format!("rank {rank}{path} is going on without {}", clauses.join("; and without ")));
    }
}

/// A transport that opened here, and yet is not the one to `peer`.
fn unreached(transport: &str, peer: usize) -> Option<Loss<'_>> {
    let (lack, remedy) = match transport {
        VERBS => (
            "no usable port, or none on a fabric and InfiniBand subnet that this rank's ports reach",
            "compare `ccl info` on both hosts; other InfiniBand subnets need a router with FLIDs",
        ),
        nccl_net::NAME => ("no usable plugin, or another one", "compare `ccl info` on both hosts"),
        _ => return None,
    };
    Some(Loss { transport, cause: format!("rank {peer} has {lack}"), remedy })
}

fn unopened<'a>(
    transport: &'a str,
    error: &'a Error,
    settings: &Settings,
    uses_tcp: bool,
) -> Option<Loss<'a>> {
    let mut cause = error.problem().to_owned();
    log::info!("`{transport}` is not available: {cause}");
    let asked_by = match transport {
        VERBS => verbs_variable(settings),
        _ => Some(nccl_net::VARIABLE).filter(|it| settings.transport_variables.contains_key(*it)),
    };
    if let Some(variable) = asked_by.filter(|variable| !cause.contains(variable)) {
        cause = format!("{variable} is set, but {cause}");
    }
    // Every package has our verbs plugin, so it alone does not show that verbs are there.
    let is_installed = !cause.contains("libibverbs.so") || has_rdma_device();
    let is_expected = transport != VERBS || asked_by.is_some() || settings.transports.is_some();
    (is_expected || uses_tcp && is_installed).then(|| Loss {
        transport,
        cause,
        remedy: error.remedy(),
    })
}

fn unbuilt_verbs(settings: &Settings) -> Option<Loss<'static>> {
    let sign = match verbs_variable(settings) {
        Some(variable) => format!("{variable} is set"),
        None => has_rdma_device().then(|| "this host has an RDMA device".into())?,
    };
    settings.allows(VERBS).then(|| Loss {
        transport: VERBS,
        cause: format!("{sign}, but this build has no verbs transport"),
        remedy: "use the archive or the wheel, or build with `--features ib`",
    })
}

fn verbs_variable(settings: &Settings) -> Option<&'static str> {
    let [ports, gid] = VERBS_VARIABLES;
    settings.ib_hca.as_ref().map(|_| ports).or(settings.ib_gid_index.map(|_| gid))
}

fn has_rdma_device() -> bool {
    Path::new("/sys/class/infiniband").read_dir().is_ok_and(|mut devices| devices.next().is_some())
}

/// Whether `error` says that this host lacks what one of NCCL's variables names for verbs, where
/// NCCL would go on without them.
pub(super) fn is_lenient(error: &Error, settings: &Settings) -> bool {
    let is_cause = |name: &&str| error.problem().contains(&format!("{name}="));
    VERBS_VARIABLES.into_iter().filter(is_cause).any(|name| settings.provenance.is_lenient(name))
}
