//! A discrete-event simulation of a schedule graph on modelled hardware.

use std::collections::BTreeMap;

use ccl::raw::Side;
use ccl_core::schedule::Layout;

use super::graph::{ScheduleGraph, Step};
use super::network::Hardware;

/// The messages that a link holds before its sender has to wait.
const DEPTH: usize = 4;
/// With many lanes, those that are due within this many nanoseconds run in the order of their
/// numbers. That walks through memory once, and is several times faster.
const COARSE_TICK: f64 = 1000.0;
const MANY_LANES: usize = 16_384;
const NO_EDGE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Queue {
    arrivals: [f64; DEPTH],
    head: u8,
    len: u8,
}

#[derive(Clone, Copy)]
struct Cursor {
    round: u32,
    step: u32,
    /// How many of the step's links are known to be ready.
    ready_links: u32,
    waits_for: u32,
    /// When the lane's last step ended, or the step's last message arrived.
    time: f64,
}

struct Replay<'a, H> {
    graph: &'a ScheduleGraph,
    hardware: &'a mut H,
    /// For each round, the bytes in the chunks of all blocks before each one.
    offsets: Vec<Vec<u64>>,
    cursors: Vec<Cursor>,
    queues: Vec<Queue>,
    tick: f64,
    /// The lanes that are due at each tick.
    event_queue: BTreeMap<u64, Vec<u32>>,
    ends: Vec<f64>,
}

/// Runs the first `rounds` of a call, and returns when each had ended on all ranks.
pub fn run(
    graph: &ScheduleGraph,
    layout: Layout,
    rounds: usize,
    hardware: &mut impl Hardware,
) -> Vec<f64> {
    let offsets = |round| {
        let mut offsets = vec![0];
        for block in 0..graph.blocks {
            let len = layout.chunk(Side::Input, block, round).len();
            offsets.push(offsets[block as usize] + len as u64);
        }
        offsets
    };
    let start = |step| Cursor { round: 0, step, ready_links: 0, waits_for: NO_EDGE, time: 0.0 };
    let mut replay = Replay {
        graph,
        hardware,
        offsets: (0..rounds).map(offsets).collect(),
        cursors: graph.lanes.iter().map(|lane| start(lane.steps.start)).collect(),
        queues: vec![Queue::default(); graph.edges.len()],
        tick: if graph.lanes.len() > MANY_LANES { COARSE_TICK } else { 1.0 },
        event_queue: [(0, (0..graph.lanes.len() as u32).collect())].into(),
        ends: vec![0.0; rounds],
    };
    while let Some((now, mut lanes)) = replay.event_queue.pop_first() {
        lanes.sort_unstable();
        lanes.into_iter().for_each(|lane| replay.advance(lane as usize, now));
    }
    assert!(replay.cursors.iter().all(|it| it.round as usize == rounds), "schedules are verified");
    replay.ends
}

impl<H: Hardware> Replay<'_, H> {
    /// Runs `lane` until it has to wait, or has got past the tick `now`.
    fn advance(&mut self, lane: usize, now: u64) {
        let steps = self.graph.lanes[lane].steps.clone();
        while (self.cursors[lane].round as usize) < self.ends.len() {
            let Cursor { round, step, .. } = self.cursors[lane];
            let step = self.graph.steps[step as usize];
            let bytes = self.bytes(step, round);
            if round == 0 || bytes > 0 {
                if !self.is_ready(lane, step) {
                    return;
                }
                if self.due(lane) > now {
                    return self.postpone(lane);
                }
                self.execute(lane, step, bytes as f64);
            }
            let cursor = &mut self.cursors[lane];
            (cursor.step, cursor.ready_links) = (cursor.step + 1, 0);
            if cursor.step == steps.end {
                self.ends[round as usize] = self.ends[round as usize].max(cursor.time);
                (cursor.step, cursor.round) = (steps.start, round + 1);
            }
        }
    }

    fn bytes(&self, step: Step, round: u32) -> u64 {
        let (offsets, blocks) = (&self.offsets[round as usize], self.graph.blocks as usize);
        let (first, end) = (step.block as usize, (step.block + step.span) as usize);
        offsets[end.min(blocks)] - offsets[first] + offsets[end.saturating_sub(blocks)]
    }

    /// Whether all of the step's messages are on their way and all its links have room.
    fn is_ready(&mut self, lane: usize, step: Step) -> bool {
        let cursor = &mut self.cursors[lane];
        for operand in step.first + cursor.ready_links..step.end {
            let edge = self.graph.operands[operand as usize];
            let (queue, is_incoming) = (&self.queues[edge as usize], operand < step.middle);
            if usize::from(queue.len) == if is_incoming { 0 } else { DEPTH } {
                cursor.waits_for = edge;
                return false;
            }
            if is_incoming {
                cursor.time = cursor.time.max(queue.arrivals[usize::from(queue.head)]);
            }
            cursor.ready_links += 1;
        }
        true
    }

    fn execute(&mut self, lane: usize, step: Step, bytes: f64) {
        let graph = self.graph;
        let rank = graph.lanes[lane].rank as usize;
        let incoming = &graph.operands[step.first as usize..step.middle as usize];
        let outgoing = &graph.operands[step.middle as usize..step.end as usize];
        let senders = incoming.iter().map(|&edge| graph.ends(edge)[0]);
        let peers = senders.chain(outgoing.iter().map(|&edge| graph.ends(edge)[1]));
        let reduced = if step.sources > 1 { f64::from(step.sources) * bytes } else { 0.0 };
        let done = self.hardware.work(rank, peers, reduced, self.cursors[lane].time);
        self.cursors[lane].time = done;
        for &edge in incoming {
            let queue = &mut self.queues[edge as usize];
            (queue.head, queue.len) = ((queue.head + 1) % DEPTH as u8, queue.len - 1);
            self.wake(graph.edges[edge as usize].sender, edge, done);
        }
        for &edge in outgoing {
            let arrival = self.hardware.transfer(rank, graph.ends(edge)[1], bytes, done);
            let queue = &mut self.queues[edge as usize];
            queue.arrivals[usize::from(queue.head + queue.len) % DEPTH] = arrival;
            queue.len += 1;
            self.wake(graph.edges[edge as usize].receiver, edge, arrival);
        }
    }

    fn wake(&mut self, lane: u32, edge: u32, time: f64) {
        let cursor = &mut self.cursors[lane as usize];
        if cursor.waits_for == edge {
            (cursor.waits_for, cursor.time) = (NO_EDGE, cursor.time.max(time));
            self.postpone(lane as usize);
        }
    }

    fn due(&self, lane: usize) -> u64 {
        (self.cursors[lane].time / self.tick) as u64
    }

    fn postpone(&mut self, lane: usize) {
        self.event_queue.entry(self.due(lane)).or_default().push(lane as u32);
    }
}
