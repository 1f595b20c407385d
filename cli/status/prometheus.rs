//! The report in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use super::sample::{View, statistics};
use crate::running::place;

/// A metric's name and help. One whose name ends in `_total` is a counter.
type Metric = (&'static str, &'static str);

const INFO: Metric = ("ccl_communicator_info", "A running communicator, and its name.");
const RANKS: Metric = ("ccl_communicator_ranks", "The number of ranks.");
const FAILED: Metric = ("ccl_communicator_failed", "Whether the communicator has failed.");
const SLOWEST: Metric = ("ccl_slowest_rank", "The rank that others lost the most time to, or -1.");
const LOST: Metric = ("ccl_time_lost_ratio", "The share of their time that they lost to it.");
const UP: Metric = ("ccl_rank_up", "Whether the rank answers.");
const PLACE: Metric = ("ccl_rank_info", "Where the rank runs.");
const CALLS: Metric = ("ccl_calls_total", "Calls that have started.");
const BYTES: Metric = ("ccl_call_bytes_total", "The sum of each call's longer buffer.");
const TIME: Metric = ("ccl_call_seconds_total", "The time that calls have run for.");
const WAITS: Metric = ("ccl_wait_seconds_total", "The time that calls have waited for a peer.");

/// The lines of each metric, which must stand together.
#[derive(Default)]
struct Metrics(BTreeMap<Metric, String>);

impl Metrics {
    fn add(&mut self, metric: Metric, labels: &[&str], value: impl Display) {
        _ = writeln!(
            self.0.entry(metric).or_default(),
            "{}{{{}}} {value}",
            metric.0,
            labels.join(",")
        );
    }
}

fn label(name: &str, value: impl Display) -> String {
    let escaped = value.to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    // The format has no escape for other control characters.
    format!("{name}=\"{}\"", escaped.replace(char::is_control, "?"))
}

pub fn report(views: &[View<'_>]) -> String {
    let mut metrics = Metrics::default();
    for view in views {
        let id = &label("communicator", format_args!("{:08x}", view.id));
        metrics.add(INFO, &[id, &label("name", view.name)], 1);
        let Ok(survey) = view.survey else { continue };
        metrics.add(RANKS, &[id], survey.size);
        metrics.add(FAILED, &[id], u8::from(survey.failure.is_some()));
        metrics.add(SLOWEST, &[id], view.slowest.map_or(-1, |it| it.rank as i64));
        metrics.add(LOST, &[id], view.slowest.map_or(0.0, |it| it.share_lost));
        for rank in 0..survey.size {
            let (response, rank) = (view.responses.get(&rank), &label("rank", rank));
            let statistics = response.and_then(|it| statistics(it));
            metrics.add(UP, &[id, rank], u8::from(statistics.is_some()));
            if let Some((host, pid)) = response.and_then(|it| place(&it.label)) {
                metrics.add(PLACE, &[id, rank, &label("host", host), &label("pid", pid)], 1);
            }
            for (collective, totals) in statistics.iter().flat_map(|it| it.collectives()) {
                let labels: &[&str] = &[id, rank, &label("collective", collective)];
                metrics.add(CALLS, labels, totals.calls);
                metrics.add(BYTES, labels, totals.bytes);
                metrics.add(TIME, labels, totals.time.as_secs_f64());
            }
            for (peer, time) in statistics.iter().flat_map(|it| it.waits()) {
                metrics.add(WAITS, &[id, rank, &label("peer", peer)], time.as_secs_f64());
            }
        }
    }
    let family = |((name, help), lines): (Metric, String)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}")
    };
    metrics.0.into_iter().map(family).collect()
}
