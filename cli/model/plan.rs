//! `ccl plan`: which algorithm a call gets, what the others would cost, and what a rank then does.

use std::fmt::Write;
use std::process::ExitCode;

use ccl::planning::{Candidate, Planner};
use ccl::raw::{Call, Collective};
use ccl::{Error, Result};
use ccl_core::schedule::Layout;
use clap::ValueEnum;

use super::cluster::{Cluster, describe};
use super::{counted, longer_buffer, picture, size_text};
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
            let (table, steps) =
                (table(&planner.candidates(&call)), steps(&planner, &call, args.rank));
            format!("{}\n\n{table}\n{steps}", heading.join("\n"))
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn table(candidates: &[Candidate]) -> String {
    let mut text =
        format!("  {:<16} {:>18} {:>10} stripes\n", "algorithm", "modelled time (us)", "chunk");
    for (index, Candidate { plan, time, has_many_peers, .. }) in candidates.iter().enumerate() {
        let (micros, chunk) = (time.as_secs_f64() * 1e6, size_text(plan.chunk_bytes));
        let (mark, algorithm, stripes) =
            (if index == 0 { '>' } else { ' ' }, plan.algorithm, plan.stripes);
        let note = match has_many_peers {
            true => "  needs too many links",
            false
                if index == 0
                    && candidates.iter().any(|it| !it.has_many_peers && it.time < *time) =>
            {
                "  set by a tuning rule"
            }
            false => "",
        };
        _ = writeln!(text, "{mark} {algorithm:<16} {micros:>18.2} {chunk:>10} {stripes:>7}{note}");
    }
    text
}

fn steps(planner: &Planner, call: &Call, rank: usize) -> String {
    let plan = planner.plan(call);
    let schedule = plan.algorithm.schedule(call.collective, call.root, planner.topology(), rank);
    let schedule = schedule.expect("the planner's choice applies");
    let rounds = counted(Layout::new(call, schedule.parts, plan.chunk_bytes).rounds(), "round");
    let blocks = counted(schedule.blocks as usize, "block");
    let mut text =
        format!("{} on rank {rank}: {blocks}, in {rounds} of these steps\n", plan.algorithm);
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
