//! ccl against NCCL, both timed by one program through NCCL's interface.

use std::collections::BTreeMap;

use anyhow::Result;

use super::nccl_timer::{self, Common, PEER, Rounds, file_name, pair};
use super::results::{OURS, Results, geometric_mean, median};
use crate::mps::Mps;
use crate::shell::{Run, command};

#[derive(clap::Args)]
pub struct Args {
    /// COLLECTIVE/TYPE/MEMORY/LAUNCH and optional words, as in xtask/compare/nccl/main.c
    #[arg(value_name = "SERIES", default_values = [
        "all_reduce/f32/plain/eager", "all_reduce/bf16/plain/eager",
        "all_reduce/f32/shareable/eager", "all_reduce/f32/window/graph",
        "all_gather/f32/plain/eager", "reduce_scatter/f32/plain/eager",
        "broadcast/f32/plain/eager", "alltoall/f32/plain/eager", "sendrecv/f32/plain/eager",
    ])]
    series: Vec<String>,
    /// Processes on this host, which take its GPUs in turn
    #[arg(long, default_value = "2,4,8", value_delimiter = ',')]
    ranks: Vec<u8>,
    /// Split the ranks among this many host ids, which talk over loopback TCP
    #[arg(long, default_value = "1")]
    hosts: u8,
    #[command(flatten)]
    common: Common,
}

pub fn run(args: &Args) -> Result<()> {
    let csv = args.common.read_or(|| measure(args))?;
    let report = Report::parse(&csv)?;
    for (name, results) in &report.series {
        results.publish(&file_name("gpu", name))?;
    }
    print!("\n{}", report.summary());
    Ok(())
}

fn measure(args: &Args) -> Result<String> {
    let (timer, libraries) = (nccl_timer::build()?, args.common.libraries()?);

    let (mps, mut csv) = (Mps::start()?, String::new());
    for round in 1..=args.common.rounds {
        for ranks in &args.ranks {
            eprintln!("round {round} of {}: {ranks} ranks", args.common.rounds);
            for (label, library) in [OURS, PEER].iter().zip(&libraries) {
                let flags = [
                    format!("-r{ranks}"),
                    format!("-H{}", args.hosts),
                    format!("-e{}", args.common.last),
                ];
                csv += &mps
                    .serve(&mut command(&timer))
                    .args(flags)
                    .arg(library)
                    .arg(label)
                    .args(&args.series)
                    .read()?;
            }
        }
    }
    Ok(csv)
}

struct Report {
    /// Each with a table for each rank count.
    series: BTreeMap<String, Results>,
    /// Microseconds to make a communicator, by hosts and ranks.
    creation: BTreeMap<(u32, u32), Rounds>,
}

impl Report {
    fn parse(csv: &str) -> Result<Self> {
        let mut report = Self { series: BTreeMap::new(), creation: BTreeMap::new() };
        for ((series, hosts, ranks, bytes), rounds) in pair(csv)? {
            if series.starts_with("create") {
                // Under other settings the name goes on, and the time is not comparable.
                report.creation.extend((series == "create").then_some(((hosts, ranks), rounds)));
                continue;
            }
            let name = if hosts > 1 { format!("{series} over TCP, {hosts} hosts") } else { series };
            let results = report.series.entry(name.clone()).or_insert_with(|| Results::new(name));
            for (library, times) in [OURS, PEER].into_iter().zip(rounds) {
                let times: Vec<_> = times.into_iter().map(|time| (bytes, time)).collect();
                results.add(&format!("{ranks} ranks"), library, &times);
            }
        }
        Ok(report)
    }

    fn summary(&self) -> String {
        let mut text = format!("{PEER}'s time over ours, over all sizes and rank counts\n");
        for (name, results) in &self.series {
            let speedups = results.speedups();
            let mean = geometric_mean(&speedups);
            let worst = speedups.into_iter().fold(f64::INFINITY, f64::min);
            text += &format!("{name:<48} geometric mean {mean:.2}, worst size {worst:.2}\n");
        }
        for ((hosts, ranks), rounds) in &self.creation {
            let [ours, theirs] = rounds.clone().map(|times| median(times) / 1e3);
            text += &format!(
                "creating {ranks} ranks on {hosts} host ids: {OURS} {ours:.0} ms, {PEER} {theirs:.0} ms\n"
            );
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_both_have_timed_is_compared() {
        let csv = "NCCL version 2.32\r\nNCCL,2,1,x,8,8.0\r\n\r\nccl,2,1,x,8,1.0\nccl,2,1,x,64,1.0\n\
                   ccl,4,1,x,8,2.0\nNCCL,4,1,x,8,1.0\nccl,2,1,create,0,2000\nNCCL,2,1,create,0,9000";
        let summary = Report::parse(csv).unwrap().summary();
        assert!(summary.contains("geometric mean 2.00, worst size 0.50"), "{summary}");
        assert!(summary.contains("ccl 2 ms, NCCL 9 ms"), "{summary}");
        assert!(Report::parse("ccl,2,1,x,8").is_err_and(|error| error.to_string().contains("x,8")));
        assert!(Report::parse("ccl,2,1,x,8,1.0").is_err());
    }
}
