//! A discrete-event simulation of a schedule graph on modelled hardware.
//!
//! Each lane of each stripe is a team. Stripes take the rounds in turn, on queues of their own.

use std::collections::BTreeMap;

use ccl::raw::Side;
use ccl_core::schedule::Layout;
use ccl_core::transport::MIN_LINK_DEPTH;

use super::graph::{Ends, ScheduleGraph, Step};
use super::hardware::{Hardware, MAX_DEPTH, Message, Work};

/// With many teams, those that are due within this many nanoseconds run in the order of their
/// numbers. That walks through memory once, and is several times faster.
const COARSE_TICK: f64 = 1000.0;
const MANY_TEAMS: usize = 16_384;
const NO_EDGE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Queue {
    arrivals: [f64; MAX_DEPTH],
    head: u8,
    len: u8,
}

#[derive(Clone, Copy)]
struct Cursor {
    round: u32,
    /// The first steps of the current pass and stage.
    pass: u32,
    stage: u32,
    /// The stage's links before this operand are known to be ready.
    ready: u32,
    waits_for: u32,
    /// Whether the stage has only its slots left to hand over.
    has_worked: bool,
    /// When the team's last stage ended, or the stage's last message arrived.
    time: f64,
}

/// The steps of a stage in one round.
#[derive(Clone, Copy)]
struct Stage<'a> {
    steps: &'a [Step],
    round: u32,
    /// The bytes in the chunks of all blocks before each one.
    offsets: &'a [u64],
}

impl Stage<'_> {
    /// The steps that run, and their bytes. After the first round, empty ones do not.
    fn steps(self) -> impl Iterator<Item = (Step, f64)> {
        let Self { steps, round, offsets } = self;
        let blocks = offsets.len() - 1;
        steps.iter().filter_map(move |&step| {
            let (first, end) = (step.block as usize, (step.block + step.span) as usize);
            let wrapped = offsets[end.saturating_sub(blocks)];
            let bytes = offsets[end.min(blocks)] - offsets[first] + wrapped;
            (round == 0 || bytes > 0).then_some((step, bytes as f64))
        })
    }
}

struct Replay<'a, H> {
    graph: &'a ScheduleGraph,
    hardware: &'a mut H,
    /// [`Stage::offsets`] for each round.
    offsets: &'a [Vec<u64>],
    stripes: usize,
    /// By lane, and then by stripe.
    cursors: Vec<Cursor>,
    /// By edge, and then by stripe.
    queues: Vec<Queue>,
    tick: f64,
    /// The teams that are due at each tick.
    event_queue: BTreeMap<u64, Vec<u32>>,
    ends: Vec<f64>,
}

/// Runs the first `rounds` of a call. A turn is one round of each of the `stripes`. Returns when
/// each turn had ended on all ranks.
pub fn run(
    graph: &ScheduleGraph,
    layout: Layout,
    rounds: usize,
    stripes: usize,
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
    let start = |team: usize| {
        let (round, stage) = ((team % stripes) as u32, graph.lanes[team / stripes].steps.start);
        let waits_for = NO_EDGE;
        Cursor { round, pass: stage, stage, ready: 0, waits_for, has_worked: false, time: 0.0 }
    };
    let teams = graph.lanes.len() * stripes;
    let mut replay = Replay {
        graph,
        hardware,
        offsets: &Vec::from_iter((0..rounds).map(offsets)),
        stripes,
        cursors: (0..teams).map(start).collect(),
        queues: vec![Queue::default(); graph.edges.len() * stripes],
        tick: if teams > MANY_TEAMS { COARSE_TICK } else { 1.0 },
        event_queue: [(0, (0..teams as u32).collect())].into(),
        ends: vec![0.0; rounds.div_ceil(stripes)],
    };
    while let Some((now, mut teams)) = replay.event_queue.pop_first() {
        teams.sort_unstable();
        teams.into_iter().for_each(|team| replay.advance(team as usize, now));
    }
    assert!(replay.cursors.iter().all(|it| it.round as usize >= rounds), "schedules are verified");
    replay.ends
}

impl<H: Hardware> Replay<'_, H> {
    /// Runs `team` until it has to wait, or has got past the tick `now`.
    fn advance(&mut self, team: usize, now: u64) {
        while let Some(offsets) = self.offsets.get(self.cursors[team].round as usize) {
            let Cursor { round, stage, has_worked, .. } = self.cursors[team];
            let stage = Stage { steps: self.graph.stage(stage), round, offsets };
            if stage.steps().next().is_some() {
                if !has_worked {
                    if !self.is_ready(team, stage) {
                        return;
                    }
                    if self.due(team) > now {
                        return self.postpone(team);
                    }
                    self.work(team, stage);
                    if H::HAS_LONG_STAGES && self.due(team) > now {
                        return self.postpone(team);
                    }
                }
                self.hand_over(team, stage);
            }
            self.leave(team, stage.steps);
        }
    }

    /// Moves on from the stage with these `steps`. A pass runs all its rounds before the next.
    fn leave(&mut self, team: usize, steps: &[Step]) {
        let cursor = &mut self.cursors[team];
        cursor.stage += steps.len() as u32;
        (cursor.ready, cursor.has_worked) = (0, false);
        if steps.last().is_some_and(|last| last.ends != Ends::Pass) {
            return;
        }
        let end = &mut self.ends[cursor.round as usize / self.stripes];
        *end = end.max(cursor.time);
        cursor.round += self.stripes as u32;
        if (cursor.round as usize) < self.offsets.len() {
            cursor.stage = cursor.pass;
        } else if cursor.stage < self.graph.lanes[team / self.stripes].steps.end {
            (cursor.pass, cursor.round) = (cursor.stage, (team % self.stripes) as u32);
        }
    }

    /// Whether all of the stage's messages are on their way and all its links have room.
    fn is_ready(&mut self, team: usize, stage: Stage) -> bool {
        let (cursor, stripe) = (&mut self.cursors[team], team % self.stripes);
        for (step, _) in stage.steps() {
            for operand in step.first.max(cursor.ready)..step.end {
                let edge = self.graph.operands[operand as usize];
                let queue = &self.queues[edge as usize * self.stripes + stripe];
                let (len, is_incoming) = (usize::from(queue.len), operand < step.middle);
                let is_full = || {
                    let [from, to] = self.graph.ends(edge);
                    len == self.hardware.depth(from, to)
                };
                if if is_incoming { len == 0 } else { len >= MIN_LINK_DEPTH && is_full() } {
                    cursor.waits_for = edge;
                    return false;
                }
                if is_incoming {
                    cursor.time = cursor.time.max(queue.arrivals[usize::from(queue.head)]);
                }
                cursor.ready = operand + 1;
            }
        }
        true
    }

    fn work(&mut self, team: usize, stage: Stage) {
        let (graph, stripe) = (self.graph, team % self.stripes);
        let lane = &graph.lanes[team / self.stripes];
        let (rank, teams) = (lane.rank as usize, lane.lanes_on_rank * self.stripes as u32);
        let mut work = Work { rank, team, teams, reduced: 0.0, moved: 0.0 };
        for (step, bytes) in stage.steps() {
            work.reduced += if step.sources > 1 { f64::from(step.sources) * bytes } else { 0.0 };
            work.moved += f64::from((step.end - step.first).max(1)) * bytes;
        }
        let messages = stage.steps().flat_map(|(step, bytes)| {
            let edges = graph.operands[step.first as usize..step.end as usize].iter();
            edges.map(move |&edge| message(graph, edge, stripe, step, bytes))
        });
        let cursor = &mut self.cursors[team];
        (cursor.time, cursor.has_worked) = (self.hardware.work(work, messages, cursor.time), true);
    }

    /// Frees the slots that the stage has read, and sends those that it has written.
    fn hand_over(&mut self, team: usize, stage: Stage) {
        let (graph, stripe, done) = (self.graph, team % self.stripes, self.cursors[team].time);
        for (step, bytes) in stage.steps() {
            for &edge in &graph.operands[step.first as usize..step.middle as usize] {
                let queue = &mut self.queues[edge as usize * self.stripes + stripe];
                (queue.head, queue.len) = ((queue.head + 1) % MAX_DEPTH as u8, queue.len - 1);
                self.wake(graph.edges[edge as usize].sender, stripe, edge, done);
            }
            for &edge in &graph.operands[step.middle as usize..step.end as usize] {
                let message = message(graph, edge, stripe, step, bytes);
                let arrival = self.hardware.transfer(message, done);
                let queue = &mut self.queues[edge as usize * self.stripes + stripe];
                queue.arrivals[usize::from(queue.head + queue.len) % MAX_DEPTH] = arrival;
                queue.len += 1;
                self.wake(graph.edges[edge as usize].receiver, stripe, edge, arrival);
            }
        }
    }

    fn wake(&mut self, lane: u32, stripe: usize, edge: u32, time: f64) {
        let team = lane as usize * self.stripes + stripe;
        let cursor = &mut self.cursors[team];
        if cursor.waits_for == edge {
            (cursor.waits_for, cursor.time) = (NO_EDGE, cursor.time.max(time));
            self.postpone(team);
        }
    }

    fn due(&self, team: usize) -> u64 {
        (self.cursors[team].time / self.tick) as u64
    }

    fn postpone(&mut self, team: usize) {
        self.event_queue.entry(self.due(team)).or_default().push(team as u32);
    }
}

fn message(graph: &ScheduleGraph, edge: u32, stripe: usize, step: Step, bytes: f64) -> Message {
    let [from, to] = graph.ends(edge);
    let channel = graph.edges[edge as usize].channel;
    let queue = stripe * usize::from(graph.channels) + usize::from(channel);
    Message { from, to, queue, bytes, span: step.span }
}
