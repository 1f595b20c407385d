//! The report as one line of JSON.

use serde_json::{Map, Value, json};

use super::sample::{View, statistics};
use crate::running::place;

pub fn report(views: &[View<'_>]) -> String {
    format!("{}\n", json!({ "communicators": views.iter().map(communicator).collect::<Value>() }))
}

fn communicator(view: &View<'_>) -> Value {
    let size = view.survey.ok().map(|survey| survey.size);
    json!({
        "id": format!("{:08x}", view.id),
        "name": Some(view.name).filter(|name| !name.is_empty()),
        "size": size,
        "error": view.survey.err(),
        "failure": view.survey.ok().and_then(|survey| survey.failure.as_ref()),
        "interval_seconds": view.interval(),
        "slowest": view.slowest.map(|it| json!({ "rank": it.rank, "share_lost": it.share_lost })),
        "ranks": (0..size.unwrap_or(0)).map(|it| rank(view, it)).collect::<Value>(),
    })
}

fn rank(view: &View<'_>, rank: usize) -> Value {
    let response = view.responses.get(&rank);
    let (host, pid) = response.and_then(|it| place(&it.label)).unzip();
    let totals = response.and_then(|it| statistics(it)).map(|statistics| {
        let collectives = statistics.collectives().map(|(collective, it)| {
            let seconds = it.time.as_secs_f64();
            let totals = json!({ "calls": it.calls, "bytes": it.bytes, "seconds": seconds });
            (collective.name().into(), totals)
        });
        let waits = statistics.waits();
        let waits = waits.map(|(peer, it)| json!({ "peer": peer, "seconds": it.as_secs_f64() }));
        json!({
            "age_seconds": statistics.age().as_secs_f64(),
            "collectives": collectives.collect::<Map<_, _>>(),
            "waited_seconds": statistics.waited().as_secs_f64(),
            "waits": waits.collect::<Value>(),
        })
    });
    json!({
        "rank": rank,
        "host": host,
        "pid": pid,
        "activity": response.map_or("does not answer", |it| &it.activity),
        "statistics": totals,
    })
}
