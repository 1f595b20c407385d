//! `cargo xtask test`: runs suites and sums them up.

use std::env;
use std::time::Instant;

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::suite::Outcome;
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
    let in_ci = env::var("CI").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    let (mut all_passed, mut all_failed, mut skipped) = (0, 0, 0);
    let (mut summary, began) = (String::new(), Instant::now());
    for suite in SUITES.iter().filter(|suite| suite.is_chosen(&args.suites)) {
        println!("\n=== {}: {}", suite.name, suite.about);
        let start = Instant::now();
        let (verdict, detail) = match suite.outcome(in_ci) {
            Ok(Outcome::Ran { passed, failed }) => {
                all_passed += passed;
                all_failed += failed;
                (
                    if failed == 0 { "ok" } else { "FAILED" },
                    format!("{passed} of {}", passed + failed),
                )
            }
            Ok(Outcome::Skipped(why)) => {
                skipped += 1;
                ("skipped", why)
            }
            Err(error) => {
                all_failed += 1;
                ("FAILED", format!("{error:#}"))
            }
        };
        let seconds = start.elapsed().as_secs();
        summary += &format!("{:<12} {verdict:<8} {seconds:>4} s  {detail}\n", suite.name);
    }
    summary += &format!("{:<21} {:>4} s\n", "in all", began.elapsed().as_secs());
    println!(
        "\n=== summary\n{summary}\n{all_passed} passed, {all_failed} failed, {skipped} skipped"
    );
    if all_failed > 0 {
        std::process::exit(1);
    }
    Ok(())
}
