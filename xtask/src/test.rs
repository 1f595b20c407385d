//! `cargo xtask test`: runs suites and sums them up.

use std::env;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::shell::{Run, command};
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

/// A named set of tests, which installs what it needs.
pub struct Suite {
    name: &'static str,
    about: &'static str,
    run: fn() -> Result<Outcome>,
    optional: bool,
    needs_gpu: bool,
}

impl Suite {
    /// An error from `run` counts as one failure.
    pub const fn new(
        name: &'static str,
        about: &'static str,
        run: fn() -> Result<Outcome>,
    ) -> Self {
        Self { name, about, run, optional: false, needs_gpu: false }
    }

    /// Runs only when it is named.
    pub const fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Is skipped where there is no GPU, which CI accepts.
    pub const fn needs_gpu(self) -> Self {
        Self { needs_gpu: true, ..self }
    }

    fn outcome(&self, in_ci: bool) -> Result<Outcome> {
        if self.needs_gpu && !has_gpu() {
            return Ok(Outcome::Skipped("there is no GPU".into()));
        }
        let outcome = (self.run)()?;
        if let Outcome::Skipped(why) = &outcome {
            ensure!(!in_ci, "CI must run this suite, but {why}");
        }
        Ok(outcome)
    }

    fn is_chosen(&self, names: &[String]) -> bool {
        names.iter().any(|name| name.eq_ignore_ascii_case(self.name))
            || (names.is_empty() && !self.optional)
    }
}

fn has_gpu() -> bool {
    command("nvidia-smi").arg("--list-gpus").succeeds()
}

/// How a suite ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Ran {
        passed: usize,
        failed: usize,
    },
    /// It cannot run here, for this reason.
    Skipped(String),
}

impl Outcome {
    /// For a suite that is one check.
    pub const PASSED: Self = Self::Ran { passed: 1, failed: 0 };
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

#[cfg(test)]
mod tests {
    use super::*;

    const UNRUNNABLE: Suite =
        Suite::new("a", "", || Ok(Outcome::Skipped("we are not root".into())));

    #[test]
    fn a_skip_is_a_failure_only_in_ci() {
        assert_eq!(UNRUNNABLE.outcome(false).unwrap(), Outcome::Skipped("we are not root".into()));
        assert!(UNRUNNABLE.outcome(true).unwrap_err().to_string().contains("not root"));
    }

    #[test]
    fn ci_accepts_a_missing_gpu() {
        let outcome = Suite::new("a", "", || Ok(Outcome::PASSED)).needs_gpu().outcome(true);
        assert_eq!(outcome.unwrap() == Outcome::PASSED, has_gpu());
    }

    #[test]
    fn an_optional_suite_runs_only_by_name() {
        assert!(UNRUNNABLE.is_chosen(&[]));
        assert!(!UNRUNNABLE.is_chosen(&["b".into()]));
        assert!(!UNRUNNABLE.optional().is_chosen(&[]));
        assert!(UNRUNNABLE.optional().is_chosen(&["A".into()]));
    }
}
