//! What a suite is, and how it can end.

use anyhow::{Result, ensure};

use crate::shell::{Run, command};

/// A named set of tests, which installs what it needs.
pub struct Suite {
    pub name: &'static str,
    pub about: &'static str,
    run: fn() -> Result<Outcome>,
    pub optional: bool,
    pub only_compiles: bool,
    needs_gpu: bool,
}

impl Suite {
    /// An error from `run` counts as one failure.
    pub const fn new(
        name: &'static str,
        about: &'static str,
        run: fn() -> Result<Outcome>,
    ) -> Self {
        Self { name, about, run, optional: false, only_compiles: false, needs_gpu: false }
    }

    /// Runs only when it is named.
    pub const fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Has no deadline and needs no GPU kernel, so it may run in the [background](crate::background).
    pub const fn only_compiles(self) -> Self {
        Self { only_compiles: true, ..self }
    }

    /// Is skipped where there is no GPU, which CI accepts.
    pub const fn needs_gpu(self) -> Self {
        Self { needs_gpu: true, ..self }
    }

    pub fn outcome(&self, in_ci: bool) -> Result<Outcome> {
        if self.needs_gpu && !has_gpu() {
            return Ok(Outcome::Skipped("there is no GPU".into()));
        }
        let outcome = (self.run)()?;
        if let Outcome::Skipped(why) = &outcome {
            ensure!(!in_ci, "CI must run this suite, but {why}");
        }
        Ok(outcome)
    }

    pub fn is_chosen(&self, names: &[String]) -> bool {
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
