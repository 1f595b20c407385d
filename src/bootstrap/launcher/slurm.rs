//! `srun` with neither PMI nor PMIx, which leaves only its variables.

use ccl_core::Result;

use super::{derived_port, is_allowed, unset};
use crate::Settings;
use crate::bootstrap::root::FixedRoot;
use crate::settings::Variables;

/// The root is on the step's first node, at a port that follows from the step's `tag`.
///
/// No variable tells a task where task 0 runs, and with a host file that is any node. So the first
/// task on the first node hosts the root, whichever rank it is.
pub fn root(variables: Variables, tag: &str, settings: &Settings) -> Result<FixedRoot> {
    const NODES: &str = "SLURM_STEP_NODELIST";
    let host = variables.parse(NODES, "a list such as node[1-4]", first_host)?;
    let host = host.ok_or_else(|| unset(NODES))?;
    let reserved = variables.text("SLURM_STEP_RESV_PORTS");
    let reserved = reserved.and_then(|ports| ports.split(['-', ',']).next()?.parse().ok());
    let port = reserved.filter(|&port| is_allowed(port, settings));
    let port = port.unwrap_or_else(|| derived_port(tag, settings));
    let is_first_task = variables.number("SLURM_LOCALID")?.is_none_or(|id| id == 0);
    let is_first_node =
        variables.text("SLURMD_NODENAME").map(|own| own.eq_ignore_ascii_case(&host));
    let root =
        FixedRoot::new(format!("{host}:{port}"), "the first node of SLURM_STEP_NODELIST", tag);
    Ok(FixedRoot { is_host: is_first_node.map(|is_first| is_first && is_first_task), ..root })
}

/// `a01b3` for `a[01-04,7]b[3,5],c`.
pub fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else { return Some(host) };
        let (numbers, rest) = rest.split_once(']')?;
        host += numbers.split(['-', ',']).next()?;
        list = rest;
    }
}
