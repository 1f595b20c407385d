//! `ccl plan`: which algorithm a call gets, what the others would cost, and what a rank then does.

use std::fmt::{Display, Write};
use std::process::ExitCode;

use ccl::planning::{Candidate, Plan, Planner};
use ccl::raw::{Call, Collective};
use ccl::{Error, Result};
use ccl_core::plan::gpu::{
    ll_schedule, {Pass, passes},
};
use ccl_core::schedule::{Layout, Schedule};
use clap::ValueEnum;

use super::cluster::{Cluster, describe};
use super::{counted, longer_buffer, picture, protocol_and_kernel, size_text};
use crate::bench::args::size;
use crate::output::print;

const MAX_SHOWN_STEPS: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// all_reduce, reduce, broadcast, all_gather, reduce_scatter, gather, scatter, all_to_all or
    /// barrier
    #[arg(default_value = "all_reduce", value_parser = super::collective)]
    collective: Collective,
    /// The size of the longer buffer, such as 4096, 64K or 1G
    #[arg(short = 's', long, visible_alias = "bytes", default_value = "1M", value_parser = size)]
    size: usize,
    /// The rank whose schedule to list
    #[arg(long, default_value = "0")]
    rank: usize,
    /// The root of a rooted collective
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0")]
    root: usize,
    /// Text, or a picture of all ranks' messages
    #[arg(long, default_value = "text", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Svg,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let planner = args.cluster.planner(args.collective)?;
    let ranks = planner.topology().ranks();
    for (flag, rank) in [("--rank", args.rank), ("--root", args.root)] {
        if rank >= ranks {
            let problem = format_args!("{flag} {rank} is not one of the {ranks} ranks");
            return Err(Error::invalid(problem, format_args!("pass 0 to {}", ranks - 1)));
        }
    }
    let call = super::call(args.collective, args.size, ranks).with_root(args.root);
    let mut heading = describe(planner.topology());
    let size = size_text(longer_buffer(&call, ranks));
    heading[0] = format!("{} of {size}, {}", args.collective, heading[0]);
    print(&match args.format {
        Format::Svg => picture::draw(&heading, &planner, &call),
        Format::Text => {
            let table = table(&planner.candidates(&call), planner.gpu_limits().is_some());
            format!("{}\n\n{table}\n{}", heading.join("\n"), listing(&planner, &call, args.rank))
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn table(candidates: &[Candidate], is_for_gpus: bool) -> String {
    let gpu_columns = |blocks: &dyn Display, [protocol, kernel]: [&str; 2]| match is_for_gpus {
        true => format!(" {blocks:>6}  {protocol:<8}  {kernel}"),
        false => String::new(),
    };
    let (time, launch) = ("modelled time (us)", gpu_columns(&"blocks", ["protocol", "kernel"]));
    let mut text = format!("  {:<16} {time:>18} {:>10} stripes{launch}\n", "algorithm", "chunk");
    for (index, Candidate { plan, time, has_many_peers, .. }) in candidates.iter().enumerate() {
        let (micros, chunk) = (time.as_secs_f64() * 1e6, size_text(plan.chunk_bytes));
        let (mark, algorithm, stripes) =
            (if index == 0 { '>' } else { ' ' }, plan.algorithm, plan.stripes);
        let note = match has_many_peers {
            true => "  needs too many links",
            false
                if index == 0
                    && !plan.is_fused
                    && candidates.iter().any(|it| !it.has_many_peers && it.time < *time) =>
            {
                "  set by a tuning rule"
            }
            false => "",
        };
        let launch = gpu_columns(&plan.blocks, protocol_and_kernel(*plan));
        _ = write!(text, "{mark} {algorithm:<16} {micros:>18.2} {chunk:>10} {stripes:>7}");
        _ = writeln!(text, "{launch}{note}");
    }
    text
}

/// What `rank` does in the chosen plan.
fn listing(planner: &Planner, call: &Call, rank: usize) -> String {
    let Plan { algorithm, chunk_bytes, is_fused, .. } = planner.plan(call);
    if is_fused && !ll_schedule::ALGORITHMS.contains(&algorithm) {
        return format!("{algorithm} runs in a fused kernel, which has no stages\n");
    }
    let schedule = algorithm.schedule(call.collective, call.root, planner.topology(), rank);
    let schedule = schedule.expect("the planner's choice applies");
    let rounds = counted(Layout::new(call, schedule.parts, chunk_bytes).rounds(), "round");
    let blocks = counted(schedule.blocks as usize, "block");
    let (blocks, parts, list) = match planner.gpu_limits() {
        Some(_) => (blocks + " of data", "stages", stages(&passes(algorithm, &schedule, rank))),
        None => (blocks, "steps", steps(&schedule)),
    };
    format!("{algorithm} on rank {rank}: {blocks}, in {rounds} of these {parts}\n{list}")
}

fn stages(passes: &[Pass]) -> String {
    let (mut text, lanes) = (String::new(), passes.first().map_or(0, Vec::len));
    for lane in 0..lanes {
        if lanes > 1 {
            _ = writeln!(text, "lane {lane}");
        }
        let mut steps = passes.iter().enumerate().flat_map(|(pass, lanes)| {
            lanes[lane].iter().enumerate().flat_map(move |(stage, steps)| {
                steps.iter().enumerate().map(move |(index, step)| (pass, stage, index, step))
            })
        });
        for (pass, stage, index, step) in steps.by_ref().take(MAX_SHOWN_STEPS) {
            if passes.len() > 1 && (stage, index) == (0, 0) {
                _ = writeln!(text, "pass {pass}");
            }
            let label = if index == 0 { format!("stage {stage}") } else { String::new() };
            _ = writeln!(text, "  {label:<9} {step}");
        }
        if let left @ 1.. = steps.count() {
            _ = writeln!(text, "  and {}", counted(left, "more step"));
        }
    }
    text
}

fn steps(schedule: &Schedule) -> String {
    let mut text = String::new();
    for (index, lane) in schedule.lanes.iter().enumerate() {
        if schedule.lanes.len() > 1 {
            _ = writeln!(text, "lane {index}");
        }
        let mut steps = lane.steps();
        steps.by_ref().take(MAX_SHOWN_STEPS).for_each(|step| _ = writeln!(text, "  {step}"));
        if let left @ 1.. = steps.count() {
            _ = writeln!(text, "  and {left} more");
        }
    }
    text
}
