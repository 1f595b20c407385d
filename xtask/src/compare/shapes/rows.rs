//! What is timed for each row of the table.

use std::iter;

use crate::compare::results::size_label;

pub const FIRST_BYTES: u64 = 128;
/// The timer's own ratio of each size to the one before.
const FACTOR: u64 = 8;
/// Where the timer ends a sweep of groups.
const GROUP_BYTES: u64 = 4 << 20;
const ELEMENTS_BYTES: u64 = 64 << 20;
pub const F32_SUM: &str = "all_reduce/f32/plain/eager";
const TYPES: [&str; 12] =
    ["i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64", "bf16", "e4m3", "e5m2"];
/// The timer's names have no word for the sum.
const OPERATORS: [&str; 6] = ["", "/avg", "/max", "/min", "/prod", "/premul"];
/// One of each width.
const UNALIGNED_TYPES: [&str; 4] = ["u8", "bf16", "f32", "f64"];
/// With the tree, ccl sums in one order, by its usual algorithms.
const FORCED: [&str; 3] = ["NCCL_ALGO=Ring", "NCCL_ALGO=Tree", "NCCL_PROTO=Simple"];
/// What vLLM sets for batch invariance, with a list of algorithms that a CSV field can hold.
const VLLM: &str = "NCCL_ALGO=allreduce:tree NCCL_PROTO=Simple NCCL_MIN_NCHANNELS=1 \
    NCCL_MAX_NCHANNELS=1 NCCL_NTHREADS=1 NCCL_SOCKET_NTHREADS=1 NCCL_NVLS_ENABLE=0 \
    NCCL_COLLNET_ENABLE=0 NCCL_P2P_NET_DISABLE=1";
/// The timer adds these to the names of its series.
const NAMED_VARIABLES: [&str; 2] = ["NCCL_ALGO", "NCCL_PROTO"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Calls,
    Groups,
    /// Its series are also compared with the aligned f32 sum.
    Elements,
    /// It times matrix products, and not the calls.
    Late,
}

/// What is the same for all series in a run of the timer.
#[derive(Clone, Copy)]
pub struct Settings {
    pub ranks: u32,
    first: u64,
    last: u64,
    blocks: Option<&'static str>,
    /// As `NAME=value`, with spaces between them.
    variables: Option<&'static str>,
}

impl Settings {
    /// A shell command, up to the library's path.
    pub fn command(&self) -> String {
        let Self { ranks, first, last, blocks, variables } = self;
        let variables = variables.map(|it| format!("{it} ")).unwrap_or_default();
        let blocks = blocks.map(|it| format!(" -c {it}")).unwrap_or_default();
        format!("{variables}\"$TIMER\" -r{ranks} -b{first} -e{last}{blocks}")
    }

    /// What the timer calls `series` in its output.
    pub fn name_of(&self, series: &str) -> String {
        let blocks = self.blocks.map(|it| format!(" blocks={it}")).unwrap_or_default();
        let is_named = |it: &&str| NAMED_VARIABLES.iter().any(|name| it.starts_with(name));
        let variables = self.variables.unwrap_or_default().split(' ').filter(is_named);
        variables.fold(format!("{series}{blocks}"), |name, variable| format!("{name} {variable}"))
    }
}

pub struct Row {
    pub name: String,
    pub kind: Kind,
    pub settings: Settings,
    pub series: Vec<String>,
}

impl Row {
    /// In bytes, before the timer rounds them down to whole blocks.
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        let Settings { first, last, .. } = self.settings;
        let last = if self.kind == Kind::Groups { last.min(GROUP_BYTES) } else { last };
        iter::successors(Some(first), |size| size.checked_mul(FACTOR))
            .take_while(move |size| *size <= last)
    }
}

/// No size is above `last`.
pub fn all(last: u64) -> Vec<Row> {
    let sweep = |ranks| Settings { ranks, first: FIRST_BYTES, last, blocks: None, variables: None };
    let only = |ranks, bytes| Settings { first: bytes, last: bytes, ..sweep(ranks) };
    let mut rows = Vec::new();
    let mut add = |name: &str, kind, settings, series: &[String]| {
        rows.push(Row { name: name.into(), kind, settings, series: series.into() });
    };

    for ranks in [2, 4, 8] {
        add("all_reduce", Kind::Calls, sweep(ranks), &[F32_SUM.into()]);
    }
    for collective in ["all_reduce", "all_gather", "reduce_scatter", "alltoall"] {
        for ranks in [9, 12, 16] {
            add(collective, Kind::Calls, sweep(ranks), &[format!("{collective}/f32/plain/eager")]);
        }
    }
    for group in ["group8", "group64", "mixed8", "mixed64"] {
        for launch in ["eager", "graph"] {
            let series = [format!("all_reduce/f32/plain/{launch}/{group}")];
            for ranks in [2, 4, 8] {
                add(&format!("{group}, {launch}"), Kind::Groups, sweep(ranks), &series);
            }
        }
    }
    let bytes = last.min(ELEMENTS_BYTES);
    for (name, series) in [
        ("types and operators", all_reduces(&TYPES, &OPERATORS)),
        ("offset and skewed", all_reduces(&UNALIGNED_TYPES, &["/offset", "/skewed"])),
    ] {
        for ranks in [2, 4] {
            let name = format!("{name}, {}", size_label(bytes));
            add(&name, Kind::Elements, only(ranks, bytes), &series);
        }
    }
    for variable in FORCED {
        for ranks in [2, 4, 8] {
            let settings = Settings { variables: Some(variable), ..sweep(ranks) };
            add(variable, Kind::Calls, settings, &[F32_SUM.into()]);
        }
    }
    // Any other count of blocks would make NCCL use that many channels.
    for (name, blocks) in [("vLLM's invariant mode", "default"), ("the same in 1 block", "1")] {
        for ranks in [2, 4, 8] {
            let settings = Settings { variables: Some(VLLM), blocks: Some(blocks), ..sweep(ranks) };
            add(name, Kind::Calls, settings, &["all_reduce/bf16/plain/eager".into()]);
        }
    }
    let large = |blocks| Settings { blocks: Some(blocks), ..only(2, last) };
    for blocks in ["2", "3", "4"] {
        let name = format!("{blocks} blocks, {}", size_label(last));
        add(&name, Kind::Calls, large(blocks), &[F32_SUM.into()]);
        // Staging doubles the stores, which are all that limits so few blocks.
        let direct = ["all_reduce/f32/shareable/eager".into()];
        add(&format!("{blocks} blocks, ncclMemAlloc"), Kind::Calls, large(blocks), &direct);
    }
    for collective in ["all_gather", "all_reduce"] {
        let series = [format!("{collective}/bf16/plain/late")];
        add(&format!("late peer, {collective}"), Kind::Late, large("default"), &series);
    }
    rows
}

fn all_reduces(types: &[&str], endings: &[&str]) -> Vec<String> {
    let of_type = |name| endings.iter().map(move |it| format!("all_reduce/{name}/plain/eager{it}"));
    types.iter().flat_map(of_type).collect()
}
