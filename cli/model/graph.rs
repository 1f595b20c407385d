//! All ranks' schedules as one compact graph: unrolled lanes, joined by an edge for each direction
//! of a link.

use std::ops::Range;

use ccl::planning::{Algorithm, Planner};
use ccl::raw::Call;
use ccl_core::plan::gpu::passes;
use ccl_core::schedule::{self, Operand, Schedule};

/// The most steps and link operands of a round. It bounds memory to about 1 GiB, or 2 GiB with a
/// GPU's stripes.
const MAX_SIZE: usize = 30_000_000;

/// What a step is the last of. On hosts each step is a stage, and each lane is one pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ends {
    Nothing,
    Stage,
    Pass,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub block: u32,
    pub span: u32,
    /// How many values it combines.
    pub sources: u32,
    /// Its links in [`ScheduleGraph::operands`]: incoming from `first`, outgoing from `middle` to
    /// `end`.
    pub first: u32,
    pub middle: u32,
    pub end: u32,
    pub ends: Ends,
}

/// One lane of one rank's schedule.
pub struct Node {
    pub rank: u32,
    pub lanes_on_rank: u32,
    pub steps: Range<u32>,
}

/// One direction of a link, by the lanes at its ends.
#[derive(Clone, Copy)]
pub struct Edge {
    pub sender: u32,
    pub receiver: u32,
    pub channel: u8,
}

#[derive(Default)]
pub struct ScheduleGraph {
    pub parts: u32,
    pub blocks: u32,
    pub channels: u8,
    /// Whether some lane has more than one pass.
    pub has_passes: bool,
    pub lanes: Vec<Node>,
    pub steps: Vec<Step>,
    /// Indices into `edges`.
    pub operands: Vec<u32>,
    pub edges: Vec<Edge>,
}

impl ScheduleGraph {
    /// `None` if the algorithm does not apply, or if the schedules are too long to hold.
    pub fn new(algorithm: Algorithm, call: &Call, planner: &Planner) -> Option<Self> {
        let (mut graph, topology) = (Self::default(), planner.topology());
        let ranks = topology.ranks();
        // For each edge, the peer and channel by which its sender names it; sorted within a rank.
        let (mut names, mut starts, mut outgoing) = (Vec::new(), vec![0], Vec::new());
        for rank in 0..ranks {
            let schedule = algorithm.schedule(call.collective, call.root, topology, rank)?;
            (graph.parts, graph.blocks) = (schedule.parts, schedule.blocks);
            graph.channels = schedule.channels();
            match planner.gpu_limits() {
                Some(_) => graph.add_stages(algorithm, &schedule, rank, &mut outgoing),
                None => graph.add_steps(&schedule, rank, &mut outgoing),
            }
            outgoing.sort_unstable();
            outgoing.dedup();
            for (name, sender) in outgoing.drain(..) {
                names.push(name);
                graph.edges.push(Edge { sender, receiver: sender, channel: name as u8 });
            }
            starts.push(names.len());
            if graph.size() > MAX_SIZE {
                return None;
            }
        }
        let find = |sender: u32, name: u32| {
            let (start, end) = (starts[sender as usize], starts[sender as usize + 1]);
            (start + names[start..end].partition_point(|&other| other < name)) as u32
        };
        for (index, lane) in graph.lanes.iter().enumerate() {
            for step in &graph.steps[lane.steps.start as usize..lane.steps.end as usize] {
                for operand in &mut graph.operands[step.first as usize..step.middle as usize] {
                    *operand = find(*operand >> 8, link_name(lane.rank, *operand as u8));
                    graph.edges[*operand as usize].receiver = index as u32;
                }
                for operand in &mut graph.operands[step.middle as usize..step.end as usize] {
                    *operand = find(lane.rank, *operand);
                }
            }
        }
        Some(graph)
    }

    /// A measure of the work in simulating one round.
    pub fn size(&self) -> usize {
        self.steps.len() + self.operands.len()
    }

    /// The ranks that send and receive on `edge`.
    pub fn ends(&self, edge: u32) -> [usize; 2] {
        let Edge { sender, receiver, .. } = self.edges[edge as usize];
        [sender, receiver].map(|lane| self.lanes[lane as usize].rank as usize)
    }

    /// The steps of the stage that starts with step `first`.
    pub fn stage(&self, first: u32) -> &[Step] {
        let mut stages =
            self.steps[first as usize..].split_inclusive(|it| it.ends != Ends::Nothing);
        stages.next().unwrap_or_default()
    }

    /// Adds `rank`'s lanes as a host runs them.
    fn add_steps(&mut self, schedule: &Schedule, rank: usize, outgoing: &mut Vec<(u32, u32)>) {
        for lane in &schedule.lanes {
            let start = self.steps.len();
            lane.steps().for_each(|step| self.add_step(&step, Ends::Stage, outgoing));
            self.end(Ends::Pass);
            self.add_lane(rank, schedule.lanes.len(), start);
        }
    }

    /// Adds `rank`'s lanes as a GPU runs them.
    fn add_stages(
        &mut self,
        algorithm: Algorithm,
        schedule: &Schedule,
        rank: usize,
        outgoing: &mut Vec<(u32, u32)>,
    ) {
        let passes = passes(algorithm, schedule, rank);
        self.has_passes |= passes.len() > 1;
        let lanes = passes.first().map_or(0, Vec::len);
        for lane in 0..lanes {
            let start = self.steps.len();
            for pass in &passes {
                for stage in &pass[lane] {
                    stage.iter().for_each(|step| self.add_step(step, Ends::Nothing, outgoing));
                    self.end(Ends::Stage);
                }
                self.end(Ends::Pass);
            }
            self.add_lane(rank, lanes, start);
        }
    }

    fn end(&mut self, ends: Ends) {
        self.steps.last_mut().into_iter().for_each(|last| last.ends = ends);
    }

    /// Makes a lane of the steps from `start` on.
    fn add_lane(&mut self, rank: usize, lanes_on_rank: usize, start: usize) {
        let steps = start as u32..self.steps.len() as u32;
        self.lanes.push(Node { rank: rank as u32, lanes_on_rank: lanes_on_rank as u32, steps });
    }

    /// Stores link names in `operands`, which [`new`](Self::new) later replaces by edge indices.
    fn add_step(&mut self, step: &schedule::Step, ends: Ends, outgoing: &mut Vec<(u32, u32)>) {
        let name = |operand: &Operand| match *operand {
            Operand::Link { peer, channel } => Some(link_name(peer, channel)),
            _ => None,
        };
        let (lane, first) = (self.lanes.len() as u32, self.operands.len() as u32);
        self.operands.extend(step.sources.iter().filter_map(|source| name(&source.operand)));
        let middle = self.operands.len() as u32;
        self.operands.extend(step.destinations.iter().filter_map(name));
        outgoing.extend(self.operands[middle as usize..].iter().map(|&name| (name, lane)));
        let (sources, end) = (step.sources.len() as u32, self.operands.len() as u32);
        let schedule::Step { block, span, .. } = *step;
        self.steps.push(Step { block, span, sources, first, middle, end, ends });
    }
}

fn link_name(peer: u32, channel: u8) -> u32 {
    peer << 8 | u32::from(channel)
}
