//! `ccl simulate`: times a collective's real schedules on a modelled network.

use std::process::ExitCode;

use ccl::planning::{Algorithm, Plan, Planner};
use ccl::raw::{Call, Collective, Side};
use ccl::{Error, Result};
use ccl_core::schedule::Layout;
use clap::ValueEnum;

use super::cluster::{Cluster, describe};
use super::graph::ScheduleGraph;
use super::network::Network;
use super::{longer_buffer, replay};
use crate::bench::args::size;
use crate::bench::workload::Workload;
use crate::output::print;

/// The steps and link operands that one size may take, unless two rounds alone take more.
const WORK_LIMIT: usize = 4_000_000;
const MAX_ROUNDS: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// all_reduce, reduce, broadcast, all_gather, reduce_scatter, gather, scatter, all_to_all or
    /// barrier
    #[arg(default_value = "all_reduce", value_parser = super::collective)]
    collective: Collective,
    /// The first size, such as 4096, 64K or 1G [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size)]
    minbytes: Option<usize>,
    /// The last size [default: 1G]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<usize>,
    /// The factor between sizes
    #[arg(short = 'f', long, value_name = "N", default_value = "8", value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: u32,
    /// How to print the results
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Table,
    Csv,
}

impl Args {
    fn sizes(&self) -> Result<impl Iterator<Item = usize>> {
        let first = self.minbytes.unwrap_or(self.maxbytes.map_or(8, |last| last.min(8)));
        let last = self.maxbytes.unwrap_or(first.max(1 << 30));
        if first > last {
            let problem = format_args!("the first size, {first}, is above the last, {last}");
            return Err(Error::invalid(problem, "lower -b or raise -e"));
        }
        let next = |size: &usize| Some(size.checked_mul(self.stepfactor as usize)?.max(1));
        Ok(std::iter::successors(Some(first), next).take_while(move |&size| size <= last))
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (collective, planner) = (args.collective, args.cluster.planner(args.collective)?);
    let ranks = planner.topology().ranks();
    let mut calls: Vec<_> = args.sizes()?.map(|it| super::call(collective, it, ranks)).collect();
    calls.dedup();
    print(&match args.format {
        Format::Csv => {
            "collective,ranks,bytes,algorithm,modelled_time_us,algbw,busbw,method\n".into()
        }
        Format::Table => format!(
            "# Modelled, not measured: {collective} of floats, {}\n#\n\
             # {:>12}  {:<16} {:>13} {:>12} {:>12}  method\n",
            describe(planner.topology()).join("\n# "),
            "size (B)",
            "algorithm",
            "time (us)",
            "algbw (GB/s)",
            "busbw (GB/s)",
        ),
    })?;
    let mut simulator = Simulator { planner: &planner, cached: None };
    for call in calls {
        let Outcome { algorithm, nanos, method } = simulator.time(&call);
        let (bytes, micros) = (longer_buffer(&call, ranks), nanos / 1e3);
        let algbw = if nanos > 0.0 { bytes as f64 / nanos } else { 0.0 };
        let busbw = algbw * Workload::of(collective).bus_factor(ranks);
        let line = match args.format {
            Format::Csv => format!(
                "{collective},{ranks},{bytes},{algorithm},{micros:.3},{algbw:.4},{busbw:.4},{method}\n"
            ),
            Format::Table => format!(
                "{bytes:>14}  {algorithm:<16} {micros:>13.2} {algbw:>12.2} {busbw:>12.2}  {method}\n"
            ),
        };
        if !print(&line)? {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) struct Outcome {
    pub algorithm: Algorithm,
    pub nanos: f64,
    pub method: &'static str,
}

/// Times calls of one collective.
pub(super) struct Simulator<'a> {
    pub planner: &'a Planner,
    /// Consecutive sizes often share their algorithm, and building the graph is half the work.
    pub cached: Option<(Algorithm, Option<ScheduleGraph>)>,
}

impl Simulator<'_> {
    pub fn time(&mut self, call: &Call) -> Outcome {
        let Plan { algorithm, chunk_bytes, stripes, .. } = self.planner.plan(call);
        let topology = self.planner.topology();
        self.cached.take_if(|(cached, _)| *cached != algorithm);
        let build = || (algorithm, ScheduleGraph::new(algorithm, call, topology));
        let (_, Some(graph)) = self.cached.get_or_insert_with(build) else {
            let nanos = self.planner.predict(call).as_nanos() as f64;
            return Outcome { algorithm, nanos, method: "formula" };
        };
        // Stripes move in step, so one copy with wider chunks stands for all.
        let chunk_bytes = chunk_bytes * usize::from(stripes);
        let layout = Layout::new(call, graph.parts, chunk_bytes);
        let rounds = layout.rounds().min((WORK_LIMIT / graph.size()).clamp(2, MAX_ROUNDS));
        let mut network = Network::new(topology);
        let ends = replay::run(graph, layout, rounds, &mut network);
        let nanos = ends.iter().copied().fold(0.0, f64::max);
        if rounds == layout.rounds() {
            return Outcome { algorithm, nanos, method: "simulated" };
        }
        // A deep pipeline has not filled yet, but can go no faster than its busiest part.
        let half = rounds / 2;
        let time_per_round = ((ends[rounds - 1] - ends[half - 1]) / (rounds - half) as f64)
            .max(network.busiest() / rounds as f64);
        let last = layout.chunk(Side::Input, 0, layout.rounds() - 1).len();
        let left = (layout.rounds() - 1 - rounds) as f64 + last as f64 / chunk_bytes as f64;
        Outcome { algorithm, nanos: nanos + time_per_round * left, method: "extrapolated" }
    }
}
