//! The choice of algorithms, and the `[tuning]` section of the file of settings.

use ccl_core::algorithm::Algorithm;
use ccl_core::plan::{LinkSpeed, Rule, Tuning};
use ccl_core::{Collective, Error, ErrorKind, Result};

use super::CallFilter;
use super::file::Table;
use super::order::{self, Pin};
use super::variables::Variables;

/// NCCL's names for Bruck's algorithm, and for those that need support in switches.
const NCCL_NAMES: [&str; 5] = ["PAT", "NVLS", "NVLSTree", "CollnetDirect", "CollnetChain"];

pub(super) fn algorithms(variables: Variables) -> Result<CallFilter> {
    let words: Vec<_> = Algorithm::all().map(Algorithm::name).chain(NCCL_NAMES).collect();
    let ours = variables.call_filter("CCL_ALGO", &words)?;
    let mut nccl = variables.call_filter("NCCL_ALGO", &words)?;
    nccl.pin = Pin::of(&nccl, order::max_channels(variables)?);
    Ok(if ours == CallFilter::default() { nccl } else { ours })
}

pub(super) fn read(section: Option<Table<'_>>) -> Result<Tuning> {
    let mut tuning = Tuning::default();
    let Some(mut section) = section else { return Ok(tuning) };
    tuning.within = link(section.table("within")?)?;
    tuning.across = link(section.table("across")?)?;
    tuning.rules = section.tables("rule")?.into_iter().map(rule).collect::<Result<_>>()?;
    section.finish().map(|()| tuning)
}

fn link(table: Option<Table<'_>>) -> Result<LinkSpeed> {
    let mut speed = LinkSpeed::default();
    let Some(mut table) = table else { return Ok(speed) };
    let mut figure = |key| {
        let positive = |text: &str| text.parse().ok().filter(|&number: &u32| number > 0);
        table.value(key, "a whole number from 1 to 4294967295", positive)
    };
    speed.latency_ns = figure("latency_ns")?;
    speed.overhead_ns = figure("overhead_ns")?;
    speed.bytes_per_us = figure("bytes_per_us")?;
    table.finish().map(|()| speed)
}

fn rule(mut table: Table<'_>) -> Result<Rule> {
    let location = table.location("collective");
    let scheduled =
        |text: &str| text.parse().ok().filter(|it: &Collective| !it.is_point_to_point());
    let collective = table.value("collective", "a name such as \"all_reduce\"", scheduled)?;
    let names: Vec<_> = Algorithm::all().map(Algorithm::name).collect();
    let names = format!("one of {}", names.join(", "));
    let algorithm = table.value("algorithm", &names, |text| text.parse().ok())?;
    let mut number = |key| table.value(key, "a whole number", |text| text.parse().ok());
    let (ranks, hosts, max_bytes) = (number("ranks")?, number("hosts")?, number("max_bytes")?);
    table.finish()?;
    let (Some(collective), Some(algorithm), Some(ranks), Some(hosts)) =
        (collective, algorithm, ranks, hosts)
    else {
        let problem = format_args!("{location}: this rule is incomplete");
        let remedy = "give it a collective, an algorithm, ranks and hosts";
        return Err(Error::new(ErrorKind::InvalidSetting, problem, remedy));
    };
    let mut rule = Rule::new(collective, ranks, hosts, algorithm);
    rule.max_bytes = max_bytes.unwrap_or(rule.max_bytes);
    Ok(rule)
}
