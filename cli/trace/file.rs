//! Writes recordings in the JSON trace event format, which Perfetto opens.
//!
//! A communicator is a process there, and each of its ranks a thread.

use std::cmp::Reverse;
use std::io::{self, Write};

use ccl::raw::Collective;
use ccl_core::Activity;
use serde_json::{Value, json};

use super::recording::{Rank, Recording};

/// A rank's calls that overlap beyond this many tracks share the last.
const MAX_TRACKS: usize = 64;

/// A span on this host's clock.
type Slice = (i128, i128, Activity);

pub fn write(recordings: &[Recording], out: &mut dyn Write) -> io::Result<()> {
    let ranks = recordings.iter().flat_map(|it| it.ranks.values());
    let origin = ranks.flat_map(slices).map(|(start, ..)| start).min().unwrap_or(0);
    let microseconds = |nanoseconds: i128| nanoseconds as f64 / 1000.0;
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "\n";
    let mut emit =
        |event: Value| write!(out, "{}{event}", std::mem::replace(&mut separator, ",\n"));
    let named = |what: &str, pid: usize, tid: usize, name: &str| json!({ "ph": "M", "name": what, "pid": pid, "tid": tid, "args": { "name": name } });
    // Processes and threads take their numbers from one range, in the order in which they are shown.
    let mut last_id = 0;
    for recording in recordings {
        last_id += 1;
        let pid = last_id;
        emit(named("process_name", pid, pid, &recording.title))?;
        for (number, rank) in &recording.ranks {
            let mut slices: Vec<_> = slices(rank).collect();
            let is_wait = |activity| matches!(activity, Activity::Wait { .. });
            slices.sort_by_key(|&(start, end, it)| (start, Reverse(end), is_wait(it)));
            let mut tracks = vec![Vec::new()];
            for (start, end, activity) in slices {
                let tid = last_id + 1 + nest(&mut tracks, start, end);
                let (name, category, args) = describe(activity);
                let (ts, dur) = (microseconds(start - origin), microseconds(end - start));
                emit(json!({
                    "ph": "X", "pid": pid, "tid": tid, "ts": ts, "dur": dur,
                    "name": name, "cat": category, "args": args,
                }))?;
            }
            for track in 0..tracks.len() {
                last_id += 1;
                let which = if track == 0 { &rank.label } else { "overlapping calls" };
                emit(named("thread_name", pid, last_id, &format!("rank {number} ({which})")))?;
            }
        }
    }
    out.write_all(b"\n]}\n")
}

fn slices(Rank { spans, clock, .. }: &Rank) -> impl Iterator<Item = Slice> {
    spans.iter().filter_map(|span| {
        let start = clock.to_local(span.start)?;
        Some((start, clock.to_local(span.end)?.max(start), span.activity))
    })
}

/// Slices of one track must nest, so this finds the first where the next does. Each track holds
/// the ends of its open slices.
fn nest(tracks: &mut Vec<Vec<i128>>, start: i128, end: i128) -> usize {
    let fits = |open: &mut Vec<i128>| {
        while open.pop_if(|last| *last <= start).is_some() {}
        open.last().is_none_or(|last| end <= *last)
    };
    let track = tracks.iter_mut().position(fits).unwrap_or(tracks.len()).min(MAX_TRACKS - 1);
    tracks.resize_with(tracks.len().max(track + 1), Vec::new);
    tracks[track].push(end);
    track
}

fn describe(activity: Activity) -> (String, &'static str, Value) {
    match activity {
        Activity::Wait { peer } => {
            (format!("wait for rank {peer}"), "wait", json!({ "peer": peer }))
        }
        Activity::Messages => ("sends and receives".into(), "call", json!({})),
        Activity::Call { collective, signature, peer } => {
            let name = match (collective, peer) {
                (Collective::Send, Some(peer)) => format!("send to rank {peer}"),
                (_, Some(peer)) => format!("{collective} from rank {peer}"),
                (_, None) => collective.to_string(),
            };
            (name, "call", json!({ "call": signature.to_string(), "number": signature.sequence() }))
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn slices_that_cross_get_another_track() {
        let mut tracks = Vec::new();
        let slices = [(0, 10), (1, 4), (3, 6), (4, 10), (5, 12), (10, 11)];
        let placed = slices.map(|(start, end)| super::nest(&mut tracks, start, end));
        assert_eq!(placed, [0, 0, 1, 0, 2, 0]);
    }
}
