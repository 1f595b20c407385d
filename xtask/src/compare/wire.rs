//! ccl against NCCL across hosts, on the stand-in for RDMA cards in `xtask/compare/wire.cu`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::nccl_timer::{self, Common, PEER, Shape, Timing, file_name};
use super::results::{OURS, Results, geometric_mean, median, size_label};
use crate::install;
use crate::mps::Mps;
use crate::shell::{Run, command, target};

const STAND_IN: &str = "on a stand-in for 400 Gb/s RDMA cards, with all ranks on one GPU";
/// NCCL's tuning does not know the wire, so it also runs with each of these forced.
const PROTOCOLS: [&str; 3] = ["Simple", "LL128", "LL"];
const PORT_BYTES_PER_MICROSECOND: f64 = 50e3;
const LARGE_BYTES: u64 = 256 << 20;
/// The rows of the summary, each with its collectives.
const GROUPS: [(&str, [&str; 3]); 2] = [
    ("All-reduce, all-gather, reduce-scatter", ["all_reduce", "all_gather", "reduce_scatter"]),
    ("All-to-all, send and receive, broadcast", ["alltoall", "sendrecv", "broadcast"]),
];

#[derive(clap::Args)]
pub struct Args {
    /// COLLECTIVE/TYPE/MEMORY/LAUNCH and optional words, as in xtask/compare/nccl/main.c
    #[arg(value_name = "SERIES", default_values = [
        "all_reduce/f32/plain/eager", "all_reduce/f32/plain/eager/avg",
        "all_reduce/bf16/plain/eager", "all_reduce/bf16/plain/eager/avg",
        "reduce_scatter/f32/plain/eager", "reduce_scatter/bf16/plain/eager",
        "all_gather/f32/plain/eager", "all_gather/bf16/plain/eager",
        "alltoall/f32/plain/eager", "sendrecv/f32/plain/eager", "broadcast/f32/plain/eager",
        "all_reduce/f32/plain/single", "all_reduce/f32/plain/delayed",
        "reduce_scatter/f32/plain/eager/avg", "reduce_scatter/bf16/plain/eager/avg",
    ])]
    series: Vec<String>,
    /// Hosts times ranks as in 2x4, or each host's ranks as in 3+1+2
    #[arg(long, default_value = "2x1,2x2,2x4,4x2,8x1", value_delimiter = ',')]
    shapes: Vec<String>,
    /// The first size
    #[arg(short = 'b', value_name = "BYTES", default_value = "128")]
    first: u64,
    /// The ratio of each size to the one before
    #[arg(short = 'f', default_value = "8")]
    factor: u64,
    #[command(flatten)]
    common: Common,
}

pub fn run(args: &Args) -> Result<()> {
    let csv = args.common.read_or(|| measure(args))?;
    let report = Report::parse(&csv)?;
    for (series, results) in report.sweeps() {
        results.publish(&file_name("wire", series))?;
    }
    print!("\n{}", report.summary());
    Ok(())
}

fn build_wire() -> Result<PathBuf> {
    let plugin = target("compare")?.join("libnccl-net-wire.so");
    let mut nvcc = command(install::nvcc()?);
    nvcc.args(["-O2", "-std=c++17", "-arch=native", "-shared", "-Xcompiler", "-fPIC"]);
    // The driver's library has a name without its version only where the toolkit is installed.
    nvcc.args(["xtask/compare/wire.cu", "-l:libcuda.so.1", "-o"]).arg(&plugin).run()?;
    Ok(plugin)
}

fn measure(args: &Args) -> Result<String> {
    let (timer, wire, [ours, nccl]) =
        (nccl_timer::build()?, build_wire()?, args.common.libraries()?);
    let mut runs = vec![(OURS.to_string(), &ours, None), (PEER.to_string(), &nccl, None)];
    runs.extend(PROTOCOLS.map(|protocol| (format!("{PEER} {protocol}"), &nccl, Some(protocol))));
    let sizes = [("-b", args.first), ("-e", args.common.last), ("-f", args.factor)];

    let (mps, mut csv) = (Mps::start()?, String::new());
    for round in 1..=args.common.rounds {
        for shape in &args.shapes {
            eprintln!("round {round} of {}: {shape}", args.common.rounds);
            for (label, library, protocol) in &runs {
                let mut run = command(&timer);
                mps.serve(&mut run).envs(protocol.map(|it| ("NCCL_PROTO", it)));
                run.arg("-w").arg(&wire).args(["-H", shape]);
                run.args(sizes.map(|(flag, value)| format!("{flag}{value}")));
                run.arg(library).arg(label).args(&args.series);
                if label == OURS {
                    csv += &run.read()?;
                    continue;
                }
                if !nccl_timer::append_output(&mut run, &mut csv)? {
                    eprintln!("{label} failed on {shape}, so some of its times are missing");
                }
            }
        }
    }
    Ok(csv)
}

/// One size of one series on one shape.
struct Point<'a> {
    series: &'a str,
    shape: Shape,
    bytes: u64,
    /// The rounds of ccl, and of NCCL under the protocol with the least median.
    rounds: [Vec<f64>; 2],
}

impl Point<'_> {
    fn medians(&self) -> [f64; 2] {
        self.rounds.clone().map(median)
    }

    fn speedup(&self) -> f64 {
        let [ours, theirs] = self.medians();
        theirs / ours
    }

    fn collective(&self) -> &str {
        self.series.split('/').next().unwrap_or_default()
    }

    /// Whether it is part of a sweep of sizes, and not a single call.
    fn is_swept(&self) -> bool {
        !matches!(self.series.split(['/', ' ']).nth(3), None | Some("single" | "delayed"))
    }
}

/// What both libraries have timed on the wire, in the order of series, shapes and sizes.
struct Report<'a>(Vec<Point<'a>>);

impl<'a> Report<'a> {
    fn parse(csv: &'a str) -> Result<Self> {
        let mut times = BTreeMap::<_, (Vec<f64>, BTreeMap<&str, Vec<f64>>)>::new();
        for timing in Timing::parse_all(csv)?.into_iter().filter(|it| it.is_on_wire) {
            // The label already tells the protocols apart.
            let series = timing.series.split(" NCCL_PROTO=").next().unwrap_or_default();
            let key = (series, timing.shape.clone(), timing.bytes);
            let (ours, theirs) = times.entry(key).or_default();
            let rounds =
                if timing.is_ours() { ours } else { theirs.entry(timing.label).or_default() };
            rounds.push(timing.microseconds);
        }
        let mut points = Vec::new();
        for ((series, shape, bytes), (ours, theirs)) in times {
            let by_median =
                |a: &Vec<f64>, b: &Vec<f64>| median(a.clone()).total_cmp(&median(b.clone()));
            if let Some(best) = theirs.into_values().min_by(by_median).filter(|_| !ours.is_empty())
            {
                points.push(Point { series, shape, bytes, rounds: [ours, best] });
            }
        }
        ensure!(
            !points.is_empty(),
            "nothing was timed on the wire under both labels, {OURS} and {PEER}"
        );
        Ok(Self(points))
    }

    fn swept(&self) -> impl Iterator<Item = &Point<'a>> + Clone {
        self.0.iter().filter(|point| point.is_swept())
    }

    /// For each series, a table for each shape.
    fn sweeps(&self) -> BTreeMap<&'a str, Results> {
        let mut sweeps = BTreeMap::new();
        for Point { series, shape, bytes, rounds } in self.swept() {
            let method =
                || Results::new(format!("{series} {STAND_IN}. {PEER} has its best protocol."));
            let results = sweeps.entry(*series).or_insert_with(method);
            for (library, times) in [OURS, PEER].into_iter().zip(rounds) {
                let times: Vec<_> = times.iter().map(|time| (*bytes, *time)).collect();
                results.add(&shape.name(), library, &times);
            }
        }
        sweeps
    }

    fn summary(&self) -> String {
        let heading = format!("Measured {STAND_IN}. It is not InfiniBand.\n\n");
        heading + &self.speedups() + &self.shares_of_limit() + &self.delays()
    }

    fn speedups(&self) -> String {
        let shapes: BTreeSet<_> = self.swept().map(|point| &point.shape).collect();
        let mut text = format!(
            "{PEER}'s best time over ours: geometric mean/worst size\n{:40}{:>12}",
            "", "all"
        );
        text.extend(shapes.iter().map(|shape| format!("{:>12}", shape.name())));
        text += "\n";
        let row = |name: &str, belongs: &dyn Fn(&Point) -> bool| {
            let points = self.swept().filter(|point| belongs(point));
            let Some(worst) = points.clone().min_by(|a, b| a.speedup().total_cmp(&b.speedup()))
            else {
                return String::new();
            };
            let of_shape = |shape: &&Shape| cell(points.clone().filter(|it| it.shape == **shape));
            let cells = cell(points.clone()) + &shapes.iter().map(of_shape).collect::<String>();
            let place = format!(
                "{} of {} on {}",
                size_label(worst.bytes),
                worst.series,
                worst.shape.name()
            );
            format!("{name:40}{cells}   worst: {place}\n")
        };
        for (name, collectives) in GROUPS {
            text += &row(name, &|point| collectives.contains(&point.collective()));
        }
        text += "\n";
        for series in self.swept().map(|point| point.series).collect::<BTreeSet<_>>() {
            text += &row(series, &|point| point.series == series);
        }
        text
    }

    /// A host sends 2(H - 1)/H of the buffer over its ports, of which it has one for each rank.
    fn shares_of_limit(&self) -> String {
        let is_large =
            |it: &&Point| it.series == "all_reduce/f32/plain/eager" && it.bytes == LARGE_BYTES;
        let line = |point: &Point| {
            let Shape { hosts, sizes, .. } = &point.shape;
            let ports = sizes.iter().copied().fold(u32::MAX, u32::min);
            let sent = 2.0 * f64::from(hosts - 1) / f64::from(*hosts) * point.bytes as f64;
            let least = sent / f64::from(ports) / PORT_BYTES_PER_MICROSECOND;
            let [ours, theirs] = point.medians().map(|time| 100.0 * least / time);
            format!("{:8}{OURS} {ours:.1}%, {PEER} {theirs:.1}%\n", point.shape.name())
        };
        let title =
            format!("All-reduce of {} as a share of the wire's limit", size_label(LARGE_BYTES));
        section(&title, self.0.iter().filter(is_large).map(line).collect())
    }

    fn delays(&self) -> String {
        let line = |delayed: &Point| {
            let Point { series, shape, bytes, .. } = delayed;
            let twin =
                series.contains("/delayed").then(|| series.replace("/delayed", "/single"))?;
            let warm = self
                .0
                .iter()
                .find(|it| (it.series, &it.shape, it.bytes) == (&*twin, shape, *bytes))?;
            let [ours, theirs] = [0, 1].map(|library| {
                let (delayed, warm) = (delayed.medians()[library], warm.medians()[library]);
                format!("{delayed:.1} - {warm:.1} = {:.1}", delayed - warm)
            });
            let call = format!("{} of {}", delayed.collective(), size_label(*bytes));
            Some(format!("{:8}{call}: {OURS} {ours}, {PEER} {theirs}\n", shape.name()))
        };
        let title = "A call after 50 ms of another kernel, minus a warm one, in microseconds";
        section(title, self.0.iter().filter_map(line).collect())
    }
}

/// The geometric mean and the least of the points' speedups.
fn cell<'a>(points: impl Iterator<Item = &'a Point<'a>>) -> String {
    let speedups: Vec<_> = points.map(Point::speedup).collect();
    let figures = |worst| format!("{:.2}/{worst:.2}", geometric_mean(&speedups));
    format!("{:>12}", speedups.iter().copied().reduce(f64::min).map_or("-".into(), figures))
}

fn section(title: &str, lines: String) -> String {
    if lines.is_empty() { lines } else { format!("\n{title}\n{lines}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(lines: &[&str]) -> String {
        let csv: String = lines.iter().map(|line| format!("{line},wire\n")).collect();
        let summary = Report::parse(&csv).unwrap().summary();
        summary.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_peer_is_the_best_protocol_at_each_size() {
        let summary = summary(&[
            "ccl,2,2,all_gather/f32/plain/eager,128,1",
            "NCCL,2,2,all_gather/f32/plain/eager,128,9",
            "NCCL LL,2,2,all_gather/f32/plain/eager NCCL_PROTO=LL,128,8",
            "ccl,2,2,all_gather/f32/plain/eager,1024,10",
            "NCCL,2,2,all_gather/f32/plain/eager,1024,5",
            "NCCL Simple,2,2,all_gather/f32/plain/eager,1024,7",
            "ccl,6,3+1+2,sendrecv/f32/plain/eager,128,1",
            "NCCL,6,3+1+2,sendrecv/f32/plain/eager,128,3",
            "ccl,6,3+1+2,sendrecv/f32/plain/eager,1024,100",
            "ccl,2,2,create,0,1",
            "NCCL,2,2,create,0,100",
        ]);
        for row in [
            "stand-in",
            "all 2x1 3+1+2\n",
            "reduce-scatter 2.00/0.50 2.00/0.50 - worst: 1 KiB of all_gather/f32/plain/eager on 2x1\n",
            "broadcast 3.00/3.00 - 3.00/3.00 worst",
        ] {
            assert!(summary.contains(row), "{row}: {summary}");
        }
        assert!(Report::parse("ccl,2,2,x,8,1\nNCCL,2,2,x,8,1").is_err());
    }

    #[test]
    fn the_limit_and_the_delay_stay_out_of_the_means() {
        let summary = summary(&[
            "ccl,8,4,all_reduce/f32/plain/eager,268435456,5033.165",
            "NCCL,8,4,all_reduce/f32/plain/eager,268435456,10066.33",
            "ccl,8,4,all_reduce/f32/plain/single,128,20",
            "ccl,8,4,all_reduce/f32/plain/delayed,128,45",
            "NCCL,8,4,all_reduce/f32/plain/single,128,30",
            "NCCL,8,4,all_reduce/f32/plain/delayed,128,31",
        ]);
        for row in [
            "reduce-scatter 2.00/2.00 2.00/2.00",
            "4x2 ccl 80.0%, NCCL 40.0%",
            "4x2 all_reduce of 128 B: ccl 45.0 - 20.0 = 25.0, NCCL 31.0 - 30.0 = 1.0",
        ] {
            assert!(summary.contains(row), "{row}: {summary}");
        }
    }
}
