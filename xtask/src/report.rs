//! The summary at the end of `cargo xtask test`.

use std::time::Duration;

use anyhow::Result;

use crate::suite::Outcome;

const HEADING: &str = "\n=== summary\n";

/// How some suites have ended.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// A line for each suite.
    rows: String,
    passed: usize,
    pub failed: usize,
    skipped: usize,
}

impl Report {
    pub fn new(name: &str, outcome: Result<Outcome>, time: Duration) -> Self {
        let (passed, failed, skipped, detail) = match outcome {
            Ok(Outcome::Ran { passed, failed }) => {
                (passed, failed, 0, format!("{passed} of {}", passed + failed))
            }
            Ok(Outcome::Skipped(why)) => (0, 0, 1, why),
            Err(error) => (0, 1, 0, format!("{error:#}")),
        };
        let verdict = match (failed, skipped) {
            (0, 0) => "ok",
            (0, _) => "skipped",
            _ => "FAILED",
        };
        let rows = format!("{name:<12} {verdict:<8} {:>4} s  {detail}\n", time.as_secs());
        Self { rows, passed, failed, skipped }
    }

    pub fn add(&mut self, other: Self) {
        self.rows += &other.rows;
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
    }

    pub fn summary(&self, time: Duration) -> String {
        let Self { rows, passed, failed, skipped } = self;
        let total = format!("{:<21} {:>4} s", "in all", time.as_secs());
        format!("{HEADING}{rows}{total}\n\n{passed} passed, {failed} failed, {skipped} skipped")
    }

    /// Reads back the [`summary`](Self::summary) that ends `output`, and gives what came before.
    pub fn split_off(output: &str) -> Option<(&str, Self)> {
        let (before, summary) = output.rsplit_once(HEADING)?;
        let (rows, rest) = summary.rsplit_once("in all ")?;
        let mut counts = rest.lines().last()?.split(' ').step_by(2).map(str::parse);
        let mut count = || counts.next()?.ok();
        let (passed, failed, skipped) = (count()?, count()?, count()?);
        Some((before, Self { rows: rows.into(), passed, failed, skipped }))
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_summary_is_read_back_only_if_it_is_whole() {
        let time = Duration::from_secs(3);
        let mut report = Report::new("a", Ok(Outcome::Ran { passed: 5, failed: 1 }), time);
        report.add(Report::new("b", Err(anyhow!("in all cases\nit broke")), time));
        report.add(Report::new("c", Ok(Outcome::Skipped("no GPU".into())), time));
        let output = format!("text\n{}\n", report.summary(time));
        assert!(output.ends_with("5 passed, 2 failed, 1 skipped\n"), "{output}");
        assert_eq!(Report::split_off(&output), Some(("text\n", report)));
        assert_eq!(Report::split_off(&output[..output.len() - 12]), None);
    }
}
