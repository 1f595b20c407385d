//! ccl against NCCL on one host, for the many shapes of work that are not one aligned sum.

mod report;
mod rows;

use std::fs;

use anyhow::{Result, ensure};

use self::rows::Row;
use super::nccl_timer::{self, Common, PEER};
use super::results::{OURS, position_or_push};
use crate::mps::Mps;
use crate::shell::{command, target};

/// Each library's label, and the shell variable that holds its path.
const LIBRARIES: [(&str, &str); 2] = [(OURS, "OURS"), (PEER, "THEIRS")];

#[derive(clap::Args)]
pub struct Args {
    /// Time nothing, and print the timer's commands, which take paths from $TIMER, $OURS and $THEIRS
    #[arg(long, conflicts_with_all = ["from", "nccl"])]
    script: bool,
    #[command(flatten)]
    common: Common,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(args.common.last >= rows::FIRST_BYTES, "-e is below {}", rows::FIRST_BYTES);
    let rows = rows::all(args.common.last);
    let script = script(&rows, args.common.rounds);
    if args.script {
        script.iter().for_each(|(_, line)| println!("{line}"));
        return Ok(());
    }
    let mut failures = 0;
    let csv = args.common.read_or(|| measure(&args.common, &script, &mut failures))?;
    print!("{}", report::table(&rows, &csv)?);
    ensure!(failures == 0, "{failures} runs of {OURS} failed");
    Ok(())
}

/// Shell commands, each with its library's label. Rows with the same settings share a command,
/// since making a communicator takes longer than timing most rows.
fn script(rows: &[Row], rounds: u32) -> Vec<(&'static str, String)> {
    let mut runs: Vec<(String, Vec<&str>)> = Vec::new();
    for row in rows {
        let start = row.settings.command();
        let run = position_or_push(&mut runs, |run| run.0 == start, || (start.clone(), Vec::new()));
        runs[run].1.extend(row.series.iter().map(String::as_str));
    }
    let lines = |(start, series): &(String, Vec<&str>)| {
        let series = series.join(" ");
        LIBRARIES.map(|(label, path)| (label, format!("{start} \"${path}\" {label} {series}")))
    };
    (0..rounds).flat_map(|_| runs.iter().flat_map(lines)).collect()
}

/// Goes on after a failed run, and counts those of ours in `failures`.
fn measure(common: &Common, script: &[(&str, String)], failures: &mut u32) -> Result<String> {
    let (timer, libraries) = (nccl_timer::build()?, common.libraries()?);
    let (mps, mut csv) = (Mps::start()?, String::new());
    for (index, (label, line)) in script.iter().enumerate() {
        eprintln!("run {} of {}", index + 1, script.len());
        let mut shell = command("sh");
        mps.serve(&mut shell).args(["-c", line]).env_remove("NCCL_ALGO").env_remove("NCCL_PROTO");
        shell.env("TIMER", &timer).envs(LIBRARIES.iter().map(|it| it.1).zip(&libraries));
        if !nccl_timer::append_output(&mut shell, &mut csv)? {
            eprintln!("{label} failed, so some of its times are missing");
            *failures += u32::from(*label == OURS);
        }
    }
    let path = target("compare")?.join("shapes.csv");
    fs::write(&path, &csv)?;
    eprintln!("wrote {}", path.display());
    Ok(csv)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_libraries_alternate_under_equal_settings() {
        let script = script(&rows::all(256 << 20), 2);
        let lines: Vec<_> = script.iter().map(|(_, line)| line.as_str()).collect();
        for pair in lines.chunks(2) {
            assert_eq!(pair[0].replace("\"$OURS\" ccl", "\"$THEIRS\" NCCL"), pair[1]);
        }
        let tree = r#"NCCL_ALGO=Tree "$TIMER" -r4 -b128 -e268435456 "$OURS" ccl all_reduce/f32/plain/eager"#;
        assert_eq!(lines.iter().filter(|line| **line == tree).count(), 2);
        assert!(
            lines[0].contains("ccl all_reduce/f32/plain/eager all_reduce/f32/plain/eager/group8")
        );
    }
}
