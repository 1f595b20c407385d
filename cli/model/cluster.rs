//! The flags that describe a cluster.

use std::iter::repeat_n;

use ccl::machine::Proximity;
use ccl::planning::{self, Algorithm, Planner, Topology};
use ccl::raw::{Collective, MAX_RANKS};
use ccl::transports::{LinkClass, LinkCost};
use ccl::{Error, Result, Settings};
use clap::builder::RangedU64ValueParser;

use super::counted;
use super::preset::Preset;

/// Ordering a host's GPUs takes time that grows with the square of their number.
const MAX_PCIE_GPUS: usize = 64;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// The kind of hosts and network
    #[arg(long, default_value = "infiniband", ignore_case = true)]
    preset: Preset,
    /// The number of hosts
    #[arg(long, value_name = "H", default_value = "1", value_parser = count())]
    hosts: usize,
    /// The ranks on each host, or a list such as 3,1,2 with a number for each
    #[arg(long, visible_alias = "ranks-per-host", value_name = "G", default_value = "8", value_parser = count(), value_delimiter = ',')]
    gpus_per_host: Vec<usize>,
    /// Assign ranks to hosts round-robin, and not in blocks
    #[arg(long)]
    round_robin: bool,
    /// The network's latency, in microseconds
    #[arg(long, value_name = "US", value_parser = thousandths)]
    latency: Option<u32>,
    /// Each NIC's bandwidth in one direction, in GB/s
    #[arg(long, value_name = "GB/S", value_parser = thousandths)]
    bandwidth: Option<u32>,
    /// The NICs of each host
    #[arg(long, value_name = "N", value_parser = count())]
    nics: Option<usize>,
    /// The ranks that take turns on one core
    #[arg(long, value_name = "N", default_value = "1", value_parser = count())]
    ranks_per_core: usize,
    /// The most thread blocks in a GPU's launch [default: 32, within NCCL_MIN_CTAS and
    /// NCCL_MAX_CTAS]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=64))]
    blocks: Option<u32>,
    /// Use this algorithm, in place of the planner's choice
    #[arg(long, value_name = "NAME")]
    algorithm: Option<Algorithm>,
}

impl Cluster {
    /// The planner that a job on this cluster would have, under this process's settings.
    pub fn planner(&self, collective: Collective) -> Result<Planner> {
        let mut settings = Settings::from_env()?;
        let across = &mut settings.tuning.across;
        across.latency_ns = self.latency.or(across.latency_ns);
        across.bytes_per_us = self.bandwidth.or(across.bytes_per_us);
        settings.min_ctas = self.blocks.or(settings.min_ctas);
        settings.max_ctas = self.blocks.or(settings.max_ctas);
        let planner = match self.preset {
            Preset::Cpu if self.blocks.is_some() => {
                return Err(Error::invalid("the cpu preset has no GPUs", "leave --blocks out"));
            }
            Preset::Cpu => planning::host_planner(self.topology()?, &settings),
            _ => planning::gpu_planner(self.topology()?, &settings),
        };
        let Some(algorithm) = self.algorithm else { return Ok(planner) };
        let planner = planner.unrestricted();
        let candidates = planner.candidates(&super::call(collective, 0, 1));
        let names: Vec<_> = candidates.iter().map(|it| it.plan.algorithm.name()).collect();
        if !names.contains(&algorithm.name()) {
            let problem = format_args!("{algorithm} cannot run {collective} on this cluster");
            return Err(Error::invalid(problem, format_args!("use one of {}", names.join(", "))));
        }
        Ok(planner.with_algorithm(algorithm))
    }

    fn topology(&self) -> Result<Topology> {
        let sizes = self.sizes()?;
        let placements =
            sizes.iter().enumerate().flat_map(|(host, &size)| repeat_n(host, size).zip(0..));
        let mut placements: Vec<(usize, usize)> = placements.collect();
        if self.round_robin {
            placements.sort_by_key(|&(_, local_rank)| local_rank);
        }
        let names: Vec<_> =
            placements.iter().map(|&(host, _)| (host as u128).to_be_bytes()).collect();
        let [within, across] = self.preset.links(&sizes);
        let topology = Topology::new(&names, within, across)
            .with_nics_per_host(self.nics.unwrap_or(self.preset.nics(&sizes)))
            .with_ranks_per_core(self.ranks_per_core);
        if within.class != LinkClass::Pcie {
            return Ok(topology);
        }
        if sizes.iter().any(|&size| size > MAX_PCIE_GPUS) {
            let problem = format_args!("a PCIe server has at most {MAX_PCIE_GPUS} GPUs");
            return Err(Error::invalid(problem, "lower --gpus-per-host"));
        }
        Ok(topology.with_proximity(|a, b| {
            let ((host, a), (_, b)) = (placements[a], placements[b]);
            match socket(a, sizes[host]) == socket(b, sizes[host]) {
                true if a / 2 == b / 2 => Proximity::PcieSwitch,
                true => Proximity::NumaNode,
                false => Proximity::OtherNode,
            }
        }))
    }

    /// The ranks on each host.
    fn sizes(&self) -> Result<Vec<usize>> {
        let sizes = match self.gpus_per_host[..] {
            [size] => vec![size; self.hosts],
            ref sizes if [1, sizes.len()].contains(&self.hosts) => sizes.to_vec(),
            ref sizes => {
                let problem =
                    format_args!("there are {} counts for {} hosts", sizes.len(), self.hosts);
                return Err(Error::invalid(problem, "leave --hosts out"));
            }
        };
        match sizes.iter().sum() {
            ..=MAX_RANKS => Ok(sizes),
            ranks => Err(Error::invalid(
                format_args!("that is {ranks} ranks, and a job has at most {MAX_RANKS}"),
                "lower --hosts or --gpus-per-host",
            )),
        }
    }
}

/// The CPU socket of `local_rank`'s GPU, in a PCIe server with so many `gpus`.
pub fn socket(local_rank: usize, gpus: usize) -> usize {
    2 * local_rank / gpus
}

/// A line on the ranks, and one on each kind of link that joins them.
pub fn describe(topology: &Topology) -> Vec<String> {
    let speed = |link: LinkCost| {
        let [latency, bandwidth] =
            [link.latency_ns, link.bytes_per_us].map(|it| f64::from(it) / 1e3);
        format!("{latency} us, {bandwidth} GB/s")
    };
    let (ranks, hosts) = (topology.ranks(), topology.hosts());
    let mut lines = vec![format!("{} on {}", counted(ranks, "rank"), counted(hosts, "host"))];
    if ranks > hosts {
        let medium = match topology.within().class {
            LinkClass::SameCard => "one GPU",
            LinkClass::NvLink => "NVLink",
            LinkClass::Pcie => "PCIe",
            _ => "shared memory",
        };
        lines.push(format!("within hosts: {medium}, {}", speed(topology.within())));
    }
    if hosts > 1 {
        let nics = counted(topology.nics_per_host(), "NIC");
        lines.push(format!("between hosts: {nics} on each, {} a NIC", speed(topology.across())));
    }
    lines
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_RANKS as u64)
}

fn thousandths(text: &str) -> Result<u32, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(number @ 0.001..=1e6) => Ok((number * 1e3).round() as u32),
        _ => Err("use a number from 0.001 to 1000000"),
    }
}
