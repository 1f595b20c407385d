//! Times the link between each pair of hosts, and names the slow ones.

use std::time::Instant;

use ccl::{Request, Result};

use super::finding::{Finding, Level};
use super::job::Job;

const TOPIC: &str = "host pairs";
/// Up to 65 hosts, every pair is timed. Beyond that, each host is timed against this many others.
const MAX_ROUNDS: usize = 65;
const MESSAGE_BYTES: usize = 2 << 20;
const REPEATS: usize = 4;
/// Healthy links differ by less than this factor, and a link that fell back to a lower speed by
/// more.
const SLOW_FACTOR: f64 = 3.0;
const MAX_NAMED_PAIRS: usize = 20;

/// The complete findings are on rank 0 only.
pub fn run(job: &Job) -> Result<Vec<Finding>> {
    let (comm, size) = (&job.comm, job.comm.size());
    let mut leader_of = vec![0; size];
    comm.all_gather((&[job.leader() as u32], &mut leader_of))?;
    let leaders: Vec<_> = (0..size).filter(|&rank| leader_of[rank] as usize == rank).collect();
    if leaders.len() < 2 {
        return Ok(Vec::new());
    }
    let rounds = leaders.len().min(MAX_ROUNDS);
    let partner = |rank: usize, round: usize| {
        let index = leaders.binary_search(&rank).ok()?;
        Some(leaders[partner_index(index, round, leaders.len())]).filter(|&peer| peer != rank)
    };

    let mut speeds = vec![0.0; rounds];
    for (round, speed) in speeds.iter_mut().enumerate() {
        if let Some(peer) = partner(comm.rank(), round) {
            *speed = bytes_per_second(job, peer)?;
        }
        comm.barrier()?;
    }
    let mut all = vec![0.0; if comm.rank() == 0 { size * rounds } else { 0 }];
    comm.gather((&speeds, &mut all), 0)?;

    let pair = |(index, &speed): (usize, &f64)| {
        let (rank, round) = (index / rounds, index % rounds);
        let peer = partner(rank, round).filter(|&peer| peer > rank)?;
        let names = format!("{} and {}", job.name(rank), job.name(peer));
        Some((names, speed.min(all[peer * rounds + round])))
    };
    Ok(evaluate(all.iter().enumerate().filter_map(pair).collect()))
}

/// Each round pairs the hosts whose indices add up to the round's number, so each pair occurs once.
fn partner_index(index: usize, round: usize, count: usize) -> usize {
    (round + count - index) % count
}

/// The best of a few exchanges, the first of which also connects.
fn bytes_per_second(job: &Job, peer: usize) -> Result<f64> {
    let (outgoing, mut incoming) = (vec![1u8; MESSAGE_BYTES], vec![0u8; MESSAGE_BYTES]);
    let mut exchange = |len: usize| {
        let (send, receive) = (&outgoing[..len], &mut incoming[..len]);
        job.comm.group([Request::send(send, peer), Request::receive(receive, peer)])
    };
    (0..REPEATS).try_fold(0.0, |best, _| {
        exchange(1)?;
        let start = Instant::now();
        exchange(MESSAGE_BYTES)?;
        // The peer answers only once it has all of the message.
        exchange(1)?;
        Ok(f64::max(best, MESSAGE_BYTES as f64 / start.elapsed().as_secs_f64()))
    })
}

/// One slow host spoils many pairs, so the baseline is the fastest pair and not the median.
fn evaluate(mut pairs: Vec<(String, f64)>) -> Vec<Finding> {
    pairs.sort_by(|a, b| a.1.total_cmp(&b.1));
    let Some((slowest, fastest)) = pairs.first().zip(pairs.last()).map(|(a, b)| (a.1, b.1)) else {
        return Vec::new();
    };
    let megabytes = |speed: f64| (speed / 1e6).round();
    let (count, low, high) = (pairs.len(), megabytes(slowest), megabytes(fastest));
    let summary = format!("{count} reach each other, at {low} to {high} MB/s");
    let slow = pairs.iter().take_while(|(_, speed)| speed * SLOW_FACTOR < fastest);
    let warn = |(names, speed): &(String, f64)| {
        let text = format_args!("{names} are slow: {} MB/s against {high}", megabytes(*speed));
        let fix = "compare their link speeds and transports in `ccl info`, and check the cables";
        Level::Warning.finding(TOPIC, text, fix)
    };
    [Finding::ok(TOPIC, summary)].into_iter().chain(slow.take(MAX_NAMED_PAIRS).map(warn)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_occurs_once() {
        for count in 2..10 {
            for index in 0..count {
                let mut partners: Vec<_> =
                    (0..count).map(|it| partner_index(index, it, count)).collect();
                for (round, &other) in partners.iter().enumerate() {
                    assert_eq!(partner_index(other, round, count), index);
                }
                partners.sort_unstable();
                assert!(partners.into_iter().eq(0..count));
            }
        }
    }

    #[test]
    fn only_a_much_slower_pair_is_named() {
        let pairs = [("a and b", 9e8), ("a and c", 1e8), ("b and c", 4e8)];
        let findings = evaluate(pairs.map(|(names, speed)| (names.into(), speed)).into());
        let texts: Vec<_> = findings.iter().map(|finding| &finding.text).collect();
        let slow = "a and c are slow: 100 MB/s against 900";
        assert_eq!(texts, ["3 reach each other, at 100 to 900 MB/s", slow]);
    }
}
