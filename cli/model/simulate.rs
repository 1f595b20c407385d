//! `ccl simulate`: times a collective's real schedules on a modelled network.

use std::process::ExitCode;

use ccl::planning::{Algorithm, Planner};
use ccl::raw::{Call, Collective, Side};
use ccl::{Error, Result};
use ccl_core::plan::gpu::StageCosts;
use ccl_core::schedule::Layout;
use clap::ValueEnum;

use super::cluster::{Cluster, describe};
use super::gpu::Gpus;
use super::graph::ScheduleGraph;
use super::hardware::Hardware;
use super::network::Network;
use super::{longer_buffer, replay};
use crate::bench::args::size;
use crate::bench::workload::Workload;
use crate::output::print;

/// The steps and link operands that one size may take, unless two turns alone take more.
const WORK_LIMIT: usize = 4_000_000;
const MAX_TURNS: usize = 1024;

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
        let (planner, plan) = (self.planner, self.planner.plan(call));
        let (algorithm, topology) = (plan.algorithm, planner.topology());
        let formula = || {
            let nanos = planner.predict(call).as_nanos() as f64;
            Outcome { algorithm, nanos, method: "formula" }
        };
        // A fused kernel runs no schedule.
        if plan.is_fused {
            return formula();
        }
        self.cached.take_if(|(cached, _)| *cached != algorithm);
        let build = || (algorithm, ScheduleGraph::new(algorithm, call, planner));
        let (_, Some(graph)) = self.cached.get_or_insert_with(build) else { return formula() };
        let stripes = usize::from(plan.stripes);
        let (nanos, method) = if planner.gpu_limits().is_some() {
            let gpus = || Gpus::new(topology, plan, graph.lanes.len() * stripes);
            let (nanos, method) = time(graph, call, plan.chunk_bytes, stripes, gpus);
            (f64::from(StageCosts::LAUNCH_NS) + nanos, method)
        } else {
            // A host's stripes move in step, so one copy with wider chunks stands for all.
            time(graph, call, plan.chunk_bytes * stripes, 1, || Network::new(topology))
        };
        Outcome { algorithm, nanos, method }
    }
}

/// The nanoseconds that `call` takes on idle `hardware`, and the method that found them.
fn time<H: Hardware>(
    graph: &ScheduleGraph,
    call: &Call,
    chunk_bytes: usize,
    stripes: usize,
    hardware: impl Fn() -> H,
) -> (f64, &'static str) {
    let layout = Layout::new(call, graph.parts, chunk_bytes);
    let turns = (WORK_LIMIT / (graph.size() * stripes)).clamp(2, MAX_TURNS);
    let (rounds, mut used) = (layout.rounds().min(turns * stripes), hardware());
    let ends = replay::run(graph, layout, rounds, stripes, &mut used);
    let nanos = ends.iter().copied().fold(0.0, f64::max);
    if rounds == layout.rounds() {
        return (nanos, "simulated");
    }
    let half = turns / 2;
    let halfway = match graph.has_passes {
        // The ends are those of the last pass, and the others grow with the call as well.
        true => replay::run(graph, layout, half * stripes, stripes, &mut hardware())[half - 1],
        false => ends[half - 1],
    };
    // A deep pipeline has not filled yet, but can go no faster than its busiest part.
    let time_per_turn =
        ((ends[turns - 1] - halfway) / (turns - half) as f64).max(used.busiest() / turns as f64);
    let last = layout.chunk(Side::Input, 0, layout.rounds() - 1).len();
    let left = (layout.rounds() - 1 - rounds) as f64 + last as f64 / chunk_bytes as f64;
    (nanos + time_per_turn * left / stripes as f64, "extrapolated")
}
