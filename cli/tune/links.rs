//! Measures one link within a host and one between hosts, while the other ranks wait.

use std::time::{Duration, Instant};

use ccl::planning::{LinkSpeed, Topology, Tuning};
use ccl::{Communicator, Op, Request, Result};

const BATCHES: usize = 5;
const BATCH_TIME: Duration = Duration::from_millis(20);
/// Long enough to hide the latency, and to exhaust the burst allowance of a rate-limited link.
const LONG_MESSAGE: usize = 4 << 20;
/// Few enough for any link to take them without waiting for the receiver.
const BURST: usize = ccl::transports::MIN_LINK_DEPTH;

/// The speeds within and between hosts. All ranks call this together, and get the same.
pub fn measure(comm: &Communicator) -> Result<[LinkSpeed; 2]> {
    let [within, across] = pairs(comm.planner().topology());
    Ok([measure_pair(comm, within)?, measure_pair(comm, across)?])
}

pub fn report(tuning: &Tuning) -> String {
    let line = |(place, speed): (&str, LinkSpeed)| {
        let figures = [speed.latency_ns?, speed.overhead_ns?, speed.bytes_per_us?];
        let [latency, overhead, bandwidth] = figures.map(|figure| f64::from(figure) / 1e3);
        Some(format!(
            "{place} hosts: latency {latency} us, overhead {overhead} us, {bandwidth} GB/s\n"
        ))
    };
    [("within", tuning.within), ("between", tuning.across)].into_iter().filter_map(line).collect()
}

/// The first two ranks that share a host, and the first two that do not.
fn pairs(topology: &Topology) -> [Option<[usize; 2]>; 2] {
    let mut firsts = vec![None; topology.hosts()];
    let within = (0..topology.ranks())
        .find_map(|rank| firsts[topology.host_of(rank)].replace(rank).map(|first| [first, rank]));
    let across = (1..topology.ranks()).find(|&rank| topology.host_of(rank) != topology.host_of(0));
    [within, across.map(|rank| [0, rank])]
}

fn measure_pair(comm: &Communicator, pair: Option<[usize; 2]>) -> Result<LinkSpeed> {
    let (mut speed, mut figures) = (LinkSpeed::default(), [0_u32; 3]);
    let Some(pair) = pair else { return Ok(speed) };
    if let Some(index) = pair.iter().position(|&rank| rank == comm.rank()) {
        let measured = Pair { comm, peer: pair[1 - index], leads: index == 0 }.figures()?;
        if index == 0 {
            figures = measured.map(|figure| (figure.round() as u32).max(1));
        }
    }
    comm.all_reduce(&mut figures, Op::Max)?;
    [speed.latency_ns, speed.overhead_ns, speed.bytes_per_us] = figures.map(Some);
    Ok(speed)
}

struct Pair<'a> {
    comm: &'a Communicator,
    peer: usize,
    leads: bool,
}

impl Pair<'_> {
    /// The latency and the overhead in nanoseconds, and the bytes per microsecond.
    fn figures(&self) -> Result<[f64; 3]> {
        let (comm, peer) = (self.comm, self.peer);
        let latency = self.median(|| self.round_trip(1).map(drop))? / 2.0;
        let mut sending = (0..101).map(|_| self.round_trip(BURST)).collect::<Result<Vec<_>>>()?;
        sending.sort();
        let overhead = sending[sending.len() / 2].as_nanos() as f64 / BURST as f64;
        // Collectives send and receive at once.
        let (outgoing, mut incoming) = (vec![1_u8; LONG_MESSAGE], vec![1_u8; LONG_MESSAGE]);
        let swap = self.median(|| {
            comm.group([Request::send(&outgoing, peer), Request::receive(&mut incoming, peer)])
        })?;
        Ok([latency, overhead.min(latency / 2.0), LONG_MESSAGE as f64 * 1e3 / swap])
    }

    /// The leader sends some short messages and gets one back. Returns how long it was sending.
    fn round_trip(&self, messages: usize) -> Result<Duration> {
        let (comm, peer, mut word) = (self.comm, self.peer, [0_u64]);
        if !self.leads {
            (0..messages).try_for_each(|_| comm.receive(&mut word, peer))?;
            return comm.send(&word, peer).map(|()| Duration::ZERO);
        }
        let start = (messages > 1).then(Instant::now);
        (0..messages).try_for_each(|_| comm.send(&word, peer))?;
        let sending = start.map(|start| start.elapsed()).unwrap_or_default();
        comm.receive(&mut word, peer).map(|()| sending)
    }

    /// Nanoseconds for one `action`, which both ranks make equally often.
    fn median(&self, mut action: impl FnMut() -> Result<()>) -> Result<f64> {
        action()?;
        let (mut repeats, mut times) = (1_u32, Vec::new());
        while times.len() < BATCHES {
            let start = Instant::now();
            (0..repeats).try_for_each(|_| action())?;
            let (ours, mut theirs) = ([start.elapsed().as_secs_f64()], [0.0]);
            self.comm.group([
                Request::send(&ours, self.peer),
                Request::receive(&mut theirs, self.peer),
            ])?;
            let seconds = ours[0].max(theirs[0]);
            if times.is_empty() && seconds < BATCH_TIME.as_secs_f64() {
                repeats *= 2;
            } else {
                times.push(seconds * 1e9 / f64::from(repeats));
            }
        }
        times.sort_by(f64::total_cmp);
        Ok(times[BATCHES / 2])
    }
}
