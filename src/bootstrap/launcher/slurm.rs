//! `srun` with neither PMI nor PMIx, which leaves only its variables.

use ccl_core::Result;
use ccl_socket::tcp::Key;

use super::unset;
use crate::settings::Variables;

/// Below the range from which Linux picks ports by itself.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

/// The step's first node, where rank 0 runs, and a port that follows from the step's `tag`.
pub fn address(variables: Variables, tag: &str) -> Result<String> {
    const NODES: &str = "SLURM_STEP_NODELIST";
    let host = variables.parse(NODES, "a list such as node[1-4]", first_host)?;
    let reserved = variables.text("SLURM_STEP_RESV_PORTS");
    let reserved = reserved.and_then(|ports| ports.split(['-', ',']).next()?.parse().ok());
    let [low, high, ..] = Key::PUBLIC.derive("port", &[tag]).0;
    let port =
        reserved.unwrap_or(PORTS.start + u16::from_le_bytes([low, high]) % PORTS.len() as u16);
    Ok(format!("{}:{port}", host.ok_or_else(|| unset(NODES))?))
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
