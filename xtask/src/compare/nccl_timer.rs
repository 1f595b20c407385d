//! Builds the program that times libraries through NCCL's interface, and reads its output.

use std::collections::BTreeMap;
use std::fs;
use std::path::{self, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::results::OURS;
use crate::c_interface::{install_nccl, release_library};
use crate::shell::{Run, command, target};

pub const PEER: &str = "NCCL";

/// The flags that all comparisons with NCCL have.
#[derive(clap::Args)]
pub struct Common {
    /// How often each library runs
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// The last size
    #[arg(short = 'e', value_name = "BYTES", default_value = "268435456")]
    pub last: u64,
    /// Time this libnccl.so.2, and do not install NCCL
    #[arg(long, value_name = "PATH")]
    nccl: Option<PathBuf>,
    /// Time nothing, and read the timer's output from these files
    #[arg(long, value_name = "CSV", num_args = 1..)]
    from: Vec<PathBuf>,
}

impl Common {
    /// The timer's output, from the files if there are any.
    pub fn read_or(&self, measure: impl FnOnce() -> Result<String>) -> Result<String> {
        let read = |path: &PathBuf| {
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        match self.from.is_empty() {
            true => measure(),
            false => Ok(self.from.iter().map(read).collect::<Result<Vec<_>>>()?.join("\n")),
        }
    }

    /// Our library and NVIDIA's.
    pub fn libraries(&self) -> Result<[PathBuf; 2]> {
        let nccl = self.nccl.as_ref().map_or_else(install_nccl, |it| Ok(path::absolute(it)?))?;
        Ok([release_library()?, nccl])
    }
}

pub fn build() -> Result<PathBuf> {
    let timer = target("compare")?.join("nccl_timer");
    let script = r#"cc -std=gnu11 -O2 xtask/compare/nccl/*.c -ldl -o "$1""#;
    command("sh").args(["-c", script, "sh"]).arg(&timer).run()?;
    Ok(timer)
}

/// Runs the timer, and says whether it worked. What it printed counts even if it did not.
pub fn append_output(timer: &mut Command, csv: &mut String) -> Result<bool> {
    let output = timer.stderr(Stdio::inherit()).output()?;
    *csv += &String::from_utf8_lossy(&output.stdout);
    Ok(output.status.success())
}

/// How ranks are spread over hosts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub hosts: u32,
    pub ranks: u32,
    /// The ranks of each host.
    pub sizes: Vec<u32>,
}

impl Shape {
    /// `hosts` is a count of equal hosts, or their sizes as in `3+1+2`.
    fn parse(ranks: &str, hosts: &str) -> Option<Self> {
        let positive = |text: &str| text.parse::<u16>().ok().filter(|it| *it > 0).map(u32::from);
        let (ranks, numbers) = (positive(ranks)?, hosts.split('+').map(positive));
        let sizes = match numbers.collect::<Option<Vec<_>>>()? {
            // Hosts that are given by a count differ by one rank at most.
            count if count.len() == 1 => (0..count[0]).map(|it| (ranks + it) / count[0]).collect(),
            sizes => sizes,
        };
        (sizes.iter().sum::<u32>() == ranks).then_some(Self {
            hosts: sizes.len() as u32,
            ranks,
            sizes,
        })
    }

    /// As the timer's `-H` takes it.
    pub fn name(&self) -> String {
        match self.sizes.iter().all(|size| *size == self.sizes[0]) {
            true => format!("{}x{}", self.hosts, self.sizes[0]),
            false => self.sizes.iter().map(u32::to_string).collect::<Vec<_>>().join("+"),
        }
    }
}

/// One line: `label,ranks,hosts,series,bytes,microseconds`, and then `,wire` if it was on that.
pub struct Timing<'a> {
    /// [`OURS`], or [`PEER`] and perhaps a word for its settings.
    pub label: &'a str,
    pub shape: Shape,
    pub series: &'a str,
    pub bytes: u64,
    pub microseconds: f64,
    pub is_on_wire: bool,
}

impl<'a> Timing<'a> {
    pub fn parse_all(csv: &'a str) -> Result<Vec<Self>> {
        // Libraries may log to the same stream.
        let has_label = |line: &&str| {
            let label = line.split_once(',').map_or("", |(label, _)| label.trim());
            let words: Vec<_> = label.split(' ').collect();
            label.eq_ignore_ascii_case(OURS)
                || words.len() <= 2 && words[0].eq_ignore_ascii_case(PEER)
        };
        let parse = |line: &'a str| {
            Self::parse(line).with_context(|| format!("`{line}` is not a line of nccl_timer's"))
        };
        csv.lines().map(str::trim).filter(has_label).map(parse).collect()
    }

    fn parse(line: &'a str) -> Option<Self> {
        let on_wire = line.strip_suffix(",wire");
        let fields: Vec<_> = on_wire.unwrap_or(line).split(',').map(str::trim).collect();
        let [label, ranks, hosts, series, bytes, time] = fields[..] else { return None };
        Some(Self {
            label,
            shape: Shape::parse(ranks, hosts)?,
            series,
            bytes: bytes.parse().ok()?,
            microseconds: time.parse().ok().filter(|it: &f64| it.is_normal() && *it > 0.0)?,
            is_on_wire: on_wire.is_some(),
        })
    }

    pub fn is_ours(&self) -> bool {
        self.label.eq_ignore_ascii_case(OURS)
    }
}

/// The rounds of each library, ours first.
pub type Rounds = [Vec<f64>; 2];

/// By series, hosts, ranks and bytes.
pub type Paired = BTreeMap<(String, u32, u32, u64), Rounds>;

/// What both have timed off the wire, with NCCL under its plain label.
pub fn pair(csv: &str) -> Result<Paired> {
    let mut times = Paired::new();
    for timing in Timing::parse_all(csv)? {
        let Timing { label, shape, series, bytes, microseconds, is_on_wire } = timing;
        let column = [OURS, PEER].iter().position(|name| name.eq_ignore_ascii_case(label));
        if let Some(column) = column.filter(|_| !is_on_wire) {
            let key = (series.into(), shape.hosts, shape.ranks, bytes);
            times.entry(key).or_default()[column].push(microseconds);
        }
    }
    times.retain(|_, rounds| rounds.iter().all(|times| !times.is_empty()));
    ensure!(!times.is_empty(), "nothing was timed under both labels, {OURS} and {PEER}");
    Ok(times)
}

/// The name of the files for `series`.
pub fn file_name(prefix: &str, series: &str) -> String {
    format!("{prefix}-{}", series.replace(|c: char| !c.is_alphanumeric(), "-"))
}
