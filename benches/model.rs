//! How far `ccl simulate` is from `ccl bench`, on hosts that are joined by slowed links.
//! The hosts are network namespaces, so this needs root.

#[path = "../tests/support/mod.rs"]
mod support;

use std::process::Command;

use support::{Hosts, Process};
use tempfile::TempDir;

const CCL: &str = env!("CARGO_BIN_EXE_ccl");
const COLLECTIVES: [&str; 5] =
    ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "alltoall"];
const SIZES: &str = "-b 512 -e 2M -f 16 --format csv";
const SIZE_NAMES: [&str; 4] = ["512 B", "8 KiB", "128 KiB", "2 MiB"];
/// The ranks on each host, and each host's megabits per second.
const CLUSTERS: [(&[usize], u32); 4] =
    [(&[1, 1], 200), (&[2, 2], 400), (&[1, 1, 1, 1], 1000), (&[3, 1, 2], 400)];

struct Cluster {
    hosts: Hosts,
    sizes: &'static [usize],
    folder: TempDir,
}

impl Cluster {
    /// What rank 0 prints. The first job measures the links, and the later ones use its file.
    fn job(&self, words: &str) -> String {
        let places = self.sizes.iter().enumerate().flat_map(|(host, &size)| vec![host; size]);
        let rendezvous = TempDir::new().unwrap();
        let start = |(rank, host): (usize, usize)| {
            let mut command = self.hosts.command(host, CCL);
            command
                .env("CCL_RANK", rank.to_string())
                .env("CCL_WORLD_SIZE", self.ranks().to_string());
            command.env("CCL_ROOT", format!("file:{}/root", rendezvous.path().display()));
            Process::start(self.prepare(&mut command, words))
        };
        let ranks: Vec<_> = places.enumerate().map(start).collect();
        ranks.into_iter().map(|mut rank| rank.wait().success()).collect()
    }

    fn simulate(&self, collective: &str) -> String {
        let cores = std::thread::available_parallelism().unwrap().get();
        let words = format!(
            "simulate {collective} {SIZES} --preset cpu --ranks-per-host {} --ranks-per-core {}",
            self.layout(","),
            self.ranks().div_ceil(cores),
        );
        Process::run(self.prepare(&mut Command::new(CCL), &words)).success()
    }

    fn prepare<'a>(&self, command: &'a mut Command, words: &str) -> &'a mut Command {
        if self.folder.path().join("ccl.toml").exists() {
            command.env("CCL_CONFIG", "ccl.toml");
        }
        command.current_dir(&self.folder).args(words.split_whitespace())
    }

    fn ranks(&self) -> usize {
        self.sizes.iter().sum()
    }

    fn layout(&self, separator: &str) -> String {
        self.sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(separator)
    }
}

fn column<'a>(csv: &'a str, name: &str) -> Vec<&'a str> {
    let index = csv.lines().next().unwrap().split(',').position(|it| it == name).unwrap();
    csv.lines().skip(1).map(|line| line.split(',').nth(index).unwrap()).collect()
}

fn main() {
    // For each size, the error of every case.
    let mut errors = SIZE_NAMES.map(|_| Vec::new());
    println!("ranks,megabits,collective,bytes,algorithm,measured_us,modelled_us,error");
    for (sizes, megabits) in CLUSTERS {
        let hosts = Hosts::new(sizes.len()).slow("eth0", megabits);
        let cluster = Cluster { hosts, sizes, folder: TempDir::new().unwrap() };
        cluster.job("tune barrier");
        for collective in COLLECTIVES {
            let real = cluster.job(&format!("bench {collective} {SIZES} --in-place no"));
            let model = cluster.simulate(collective);
            let [bytes, algorithms, modelled] =
                ["bytes", "algorithm", "modelled_time_us"].map(|name| column(&model, name));
            for (row, measured) in column(&real, "time_us").into_iter().enumerate() {
                let [measured, modelled] =
                    [measured, modelled[row]].map(|it| it.parse::<f64>().unwrap());
                let error = modelled / measured - 1.0;
                errors[row].push(error.abs());
                let case = format!("{},{megabits},{collective}", cluster.layout("+"));
                let (bytes, algorithm) = (bytes[row], algorithms[row]);
                println!("{case},{bytes},{algorithm},{measured:.1},{modelled:.1},{error:+.3}");
            }
        }
    }
    for (size, mut errors) in SIZE_NAMES.into_iter().zip(errors) {
        errors.sort_by(f64::total_cmp);
        let [median, worst] = [errors.len() / 2, errors.len() - 1].map(|at| 100.0 * errors[at]);
        let close = errors.iter().filter(|&&error| error <= 0.25).count();
        eprintln!(
            "{size}: median error {median:.0}%, worst {worst:.0}%, {close} of {} within 25%",
            errors.len(),
        );
    }
}
