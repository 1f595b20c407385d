//! The flags of `ccl bench`.

use ccl::{DataType, Error, Op, Result};
use clap::ValueEnum;

use super::workload::Workload;
use crate::launch::rank_count;

/// More rows than this come from a mistake in `-i`.
const MAX_SIZES: usize = 100_000;

#[derive(clap::Args)]
pub struct Args {
    /// all_reduce, reduce, broadcast, all_gather, reduce_scatter, gather, scatter, alltoall,
    /// sendrecv, all_gatherv, reduce_scatterv, alltoallv, barrier, or all
    #[arg(value_name = "COLLECTIVE", default_value = "all_reduce", value_parser = workloads, value_delimiter = ',')]
    collectives: Vec<&'static [Workload]>,
    /// Processes to start on this host, where no launcher has [default: 2]
    #[arg(long, value_name = "N", value_parser = rank_count())]
    pub ranks: Option<usize>,
    /// Where the buffers are
    #[arg(long, default_value = "cpu", ignore_case = true)]
    pub device: Device,
    /// GPU ranks in each process, driven from one thread
    #[arg(short = 'g', long, value_name = "N", default_value = "1", value_parser = rank_count())]
    pub ngpus: usize,
    /// The allowed transports, best first, as in CCL_TRANSPORT
    #[arg(long, value_name = "NAME")]
    pub transport: Option<String>,
    /// Who allocates the buffers
    #[arg(long, default_value = "plain", ignore_case = true)]
    pub memory: Memory,
    /// The first size, such as 4096, 64K or 1G [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size)]
    minbytes: Option<usize>,
    /// The last size [default: 128M, or 2M with several types or ops]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<usize>,
    /// The factor between sizes [default: 4, or 8 with several types or ops]
    #[arg(short = 'f', long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: Option<u32>,
    /// The step between sizes, in place of a factor
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// Calls in each timed batch [default: as many as give a steady time]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub iters: Option<u64>,
    /// Calls before the timed batches
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "N", default_value = "1")]
    pub warmup_iters: u64,
    /// int8, uint8, int16, uint16, int32, uint32, int64, uint64, half, bfloat16, float, double,
    /// f8e4m3, f8e5m2, or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = data_types, value_delimiter = ',')]
    datatype: Vec<&'static [DataType]>,
    /// sum, prod, max, min, avg, mulsum, or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = reductions, value_delimiter = ',')]
    op: Vec<&'static [Reduction]>,
    /// The root of rooted collectives
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0")]
    pub root: usize,
    /// Whether the output overwrites the input, where a collective allows both
    #[arg(long, default_value = "both", ignore_case = true)]
    in_place: InPlace,
    /// How to print the results
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Device {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    /// The heap, or cudaMalloc
    Plain,
    /// ccl's allocator, whose memory peers can reach directly
    Ccl,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum InPlace {
    No,
    Yes,
    Both,
}

/// An [`Op`] without its scalar, which depends on the rank and type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Plain(Op),
    MulSum,
}

impl Reduction {
    pub const ALL: &[Self] = &[
        Self::Plain(Op::Sum),
        Self::Plain(Op::Prod),
        Self::Plain(Op::Max),
        Self::Plain(Op::Min),
        Self::Plain(Op::Avg),
        Self::MulSum,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain(op) => op.name(),
            Self::MulSum => "mulsum",
        }
    }
}

impl Args {
    pub fn workloads(&self) -> Vec<Workload> {
        self.collectives.concat()
    }

    pub fn data_types(&self) -> Vec<DataType> {
        self.datatype.concat()
    }

    pub fn reductions(&self) -> Vec<Reduction> {
        self.op.concat()
    }

    /// The values of "in place" to run.
    pub fn placements(&self, workload: Workload) -> &'static [bool] {
        match (self.in_place, workload.has_in_place_form()) {
            (InPlace::No, _) | (_, false) => &[false],
            (InPlace::Yes, true) => &[true],
            (InPlace::Both, true) => &[false, true],
        }
    }

    /// Whether the run is more for checking many combinations than for timing a few.
    pub fn is_survey(&self) -> bool {
        self.data_types().len() * self.reductions().len() >= Reduction::ALL.len()
    }

    /// The sizes in bytes, ascending. There is at least one.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        let (usual_last, usual_factor) =
            if self.is_survey() { (2 << 20, 8) } else { (128 << 20, 4) };
        let first = self.minbytes.unwrap_or(self.maxbytes.map_or(8, |last| last.min(8)));
        let last = self.maxbytes.unwrap_or(first.max(usual_last));
        if first > last {
            return Err(Error::invalid(
                format_args!("the first size, {first}, is above the last, {last}"),
                "lower -b or raise -e",
            ));
        }
        let factor = self.stepfactor.unwrap_or(usual_factor) as usize;
        let next = |&size: &usize| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => Some(size.checked_mul(factor)?.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        if sizes.len() > MAX_SIZES {
            return Err(Error::invalid(format_args!("that is over {MAX_SIZES} sizes"), "raise -i"));
        }
        Ok(sizes)
    }

    /// Rejects flags that do not fit a job of `processes`.
    pub fn check(&self, processes: usize) -> Result<()> {
        if self.ngpus > 1 && self.device != Device::Cuda {
            return Err(Error::invalid("-g counts GPU ranks", "add --device cuda, or use --ranks"));
        }
        if let Some(ranks) = self.ranks.filter(|&ranks| ranks != processes) {
            return Err(Error::invalid(
                format_args!("--ranks is {ranks}, but the launcher started {processes}"),
                "leave --ranks out under a launcher",
            ));
        }
        let ranks = processes * self.ngpus;
        if self.root >= ranks {
            return Err(Error::invalid(
                format_args!("root {} is not one of the {ranks} ranks", self.root),
                format_args!("pass -r from 0 to {}", ranks - 1),
            ));
        }
        self.sizes().map(drop)
    }
}

fn workloads(text: &str) -> Result<&'static [Workload], String> {
    let text = text.trim().to_ascii_lowercase();
    choose(text.strip_suffix("_perf").unwrap_or(&text), Workload::ALL, |workload| workload.name)
}

fn data_types(text: &str) -> Result<&'static [DataType], String> {
    choose(text, DataType::ALL, DataType::name)
}

fn reductions(text: &str) -> Result<&'static [Reduction], String> {
    choose(text, Reduction::ALL, Reduction::name)
}

/// The choice that `text` names, whatever its case and punctuation, or all of them for `all`.
fn choose<T: Copy>(
    text: &str,
    choices: &'static [T],
    name: fn(T) -> &'static str,
) -> Result<&'static [T], String> {
    let plain = |text: &str| text.trim().replace(['_', '-'], "").to_ascii_lowercase();
    if plain(text) == "all" {
        return Ok(choices);
    }
    choices.chunks(1).find(|choice| plain(name(choice[0])) == plain(text)).ok_or_else(|| {
        let names: Vec<_> = choices.iter().copied().map(name).collect();
        format!("use {}, or all", names.join(", "))
    })
}

/// Units are binary, as in nccl-tests, which also takes fractions.
pub fn size(text: &str) -> Result<usize, String> {
    const LIMIT: f64 = (1_u64 << 50) as f64;
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        "T" | "TB" | "TIB" => Some(40),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(shift);
    match bytes.map(|(number, shift)| number * 2_f64.powi(shift)) {
        Some(bytes @ 0.0..=LIMIT) => Ok(bytes as usize),
        Some(LIMIT..) => Err("no machine has that much memory; use a smaller size".into()),
        _ => Err("use a number of bytes, with K, M, G or T if you like".into()),
    }
}
