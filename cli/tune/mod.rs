//! `ccl tune`: measures a job's links and algorithms, and writes a file for `CCL_CONFIG`.

mod algorithms;
mod file;
mod links;
mod merge;

use std::path::PathBuf;
use std::process::ExitCode;

use ccl::planning::Tuning;
use ccl::raw::Collective;
use ccl::{Builder, CallFilter, Error, Result, Settings};

use self::merge::Measured;
use crate::bench::args::size;
use crate::bench::host::check_fits;
use crate::output::print;
use crate::{launch, model};

#[derive(clap::Args)]
pub struct Args {
    /// The collectives whose algorithms to compare
    #[arg(value_name = "COLLECTIVE", value_parser = model::collective, value_delimiter = ',',
        default_value = "all_reduce,all_gather,reduce_scatter,broadcast,reduce,all_to_all")]
    collectives: Vec<Collective>,
    /// Processes to start on this host, where no launcher has [default: 2]
    #[arg(long, value_name = "N", value_parser = launch::rank_count())]
    ranks: Option<usize>,
    /// The largest size to measure
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "32M", value_parser = size)]
    maxbytes: usize,
    /// The file that rank 0 writes. One that exists keeps its other settings
    #[arg(short = 'o', long, value_name = "FILE", default_value = "ccl.toml")]
    output: PathBuf,
    /// Update a tuning that the file has already, or replace a file that is not TOML
    #[arg(long)]
    force: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut settings = Settings::from_env()?;
    if !Builder::is_launched() {
        let ranks = args.ranks.unwrap_or(2);
        check_ranks(ranks, None)?;
        check_fits(ranks, args.maxbytes)?;
        file::check(&args.output, args.force)?;
        return launch::respawn(ranks, true);
    }
    (settings.tuning, settings.algorithms) = (Tuning::default(), CallFilter::default());
    settings.reproducible = false;
    let comm = Builder::new().settings(settings.clone()).build()?;
    check_ranks(comm.size(), args.ranks)?;
    let is_rank_0 = comm.rank() == 0;
    let show = |text: &str| if is_rank_0 { print(text).map(drop) } else { Ok(()) };
    if is_rank_0 {
        file::check(&args.output, args.force)?;
    }

    [settings.tuning.within, settings.tuning.across] = links::measure(&comm)?;
    show(&links::report(&settings.tuning))?;
    let mut collectives = args.collectives.clone();
    collectives.sort();
    collectives.dedup();
    show(algorithms::HEADING)?;
    let comparisons =
        algorithms::run(&comm, &settings, &collectives, args.maxbytes, |comparison| {
            show(&comparison.row())
        })?;
    settings.tuning.rules = algorithms::rules(&comparisons, comm.planner().topology());
    if is_rank_0 {
        let (ranks, hosts) = (comm.size(), comm.planner().topology().hosts());
        let measured =
            Measured { tuning: &settings.tuning, collectives: &collectives, ranks, hosts };
        let uses_verbs = (0..ranks).any(|peer| comm.transport_to(peer) == Some("ib"));
        file::write(&args.output, args.force, &measured, uses_verbs)?;
        let path = args.output.display();
        show(&format!("\nWrote {path}. To use it, set CCL_CONFIG to its path on every rank.\n"))?;
    }
    comm.barrier().map(|()| ExitCode::SUCCESS)
}

fn check_ranks(ranks: usize, asked: Option<usize>) -> Result<()> {
    if let Some(asked) = asked.filter(|&asked| asked != ranks) {
        let problem = format_args!("--ranks is {asked}, but the launcher started {ranks}");
        return Err(Error::invalid(problem, "leave --ranks out under a launcher"));
    }
    if ranks == 1 {
        return Err(Error::invalid("one rank has no links to measure", "start at least two"));
    }
    Ok(())
}
