//! `cargo xtask test`: runs suites and sums them up.

use std::time::Instant;
use std::{env, thread};

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::background;
use crate::report::Report;
use crate::suite::Suite;
use crate::suites::SUITES;

#[derive(clap::Args)]
pub struct Args {
    /// The suites to run [default: all but the optional ones]
    #[arg(value_name = "SUITE", value_parser = suite_names(), ignore_case = true)]
    suites: Vec<String>,
}

fn suite_names() -> PossibleValuesParser {
    PossibleValuesParser::new(SUITES.iter().map(|suite| {
        let note = if suite.optional { " (optional)" } else { "" };
        PossibleValue::new(suite.name).help(format!("{}{note}", suite.about))
    }))
}

pub fn run(args: &Args) -> Result<()> {
    let began = Instant::now();
    let chosen: Vec<_> = SUITES.iter().filter(|suite| suite.is_chosen(&args.suites)).collect();
    let has = |only_compiles| chosen.iter().any(|suite| suite.only_compiles == only_compiles);
    // If something cannot be installed, the suites that need it say so.
    let overlaps = has(true) && has(false) && background::prepare().is_ok();
    let (behind, in_front): (Vec<_>, Vec<_>) =
        chosen.into_iter().partition(|suite| overlaps && suite.only_compiles);
    let mut report = Report::default();
    thread::scope(|scope| {
        let behind = scope.spawn(|| behind.into_iter().map(run_behind).collect::<Vec<_>>());
        in_front.into_iter().for_each(|suite| report.add(run_here(suite)));
        for (output, more) in behind.join().expect("running a suite does not panic") {
            print!("{output}");
            report.add(more);
        }
    });
    println!("{}", report.summary(began.elapsed()));
    if report.failed > 0 {
        std::process::exit(1);
    }
    Ok(())
}

fn run_here(suite: &Suite) -> Report {
    let in_ci = env::var("CI").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    println!("\n=== {}: {}", suite.name, suite.about);
    let start = Instant::now();
    Report::new(suite.name, suite.outcome(in_ci), start.elapsed())
}

fn run_behind(suite: &Suite) -> (String, Report) {
    let start = Instant::now();
    background::run(suite).unwrap_or_else(|error| {
        (String::new(), Report::new(suite.name, Err(error), start.elapsed()))
    })
}
