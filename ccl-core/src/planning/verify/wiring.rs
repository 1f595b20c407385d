//! Joins all ranks' lanes by their links, and checks the static rules of the schedule format.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use smallvec::SmallVec;

use super::{Flaw, FlawKind};
use crate::planning::schedule::{Operand, Schedule, Step};

pub(super) struct Wiring {
    pub parts: u32,
    pub blocks: u32,
    pub lanes: Vec<WiredLane>,
    /// One for each direction of each link.
    pub wires: Vec<Wire>,
}

pub(super) struct WiredLane {
    pub rank: usize,
    pub steps: Vec<WiredStep>,
    /// Whether the rank has other lanes, which this one could race with.
    pub has_siblings: bool,
}

pub(super) struct WiredStep {
    pub step: Step,
    /// The wires of the sources that are links, in order.
    pub incoming: SmallVec<[usize; 2]>,
    /// The wires of the destinations that are links, in order.
    pub outgoing: SmallVec<[usize; 2]>,
}

/// The lanes at the two ends, if any step names it there.
#[derive(Clone, Copy, Default)]
pub(super) struct Wire {
    pub sender: Option<usize>,
    pub receiver: Option<usize>,
}

/// Sender, receiver and channel.
type WireNumbers = BTreeMap<(u32, u32, u8), usize>;

impl Wiring {
    pub fn new(schedules: &[Schedule]) -> Result<Self, Flaw> {
        let shape = |schedule: &Schedule| (schedule.parts, schedule.blocks, schedule.channels());
        let (parts, blocks, channels) = shape(&schedules[0]);
        let mut wiring = Self { parts, blocks, lanes: Vec::new(), wires: Vec::new() };
        let mut numbers = WireNumbers::new();
        for (rank, schedule) in schedules.iter().enumerate() {
            if shape(schedule) != (parts, blocks, channels) {
                let text = format_args!("rank {rank} counts blocks or channels unlike rank 0");
                return Err(Flaw::new(FlawKind::Malformed, text));
            }
            for lane in &schedule.lanes {
                let wire = |step: Step| {
                    let wired = check_step(&step, schedule, rank, schedules.len())
                        .and_then(|()| wiring.wire(step.clone(), rank as u32, &mut numbers));
                    wired.map_err(|rule| {
                        Flaw::new(FlawKind::Malformed, format_args!("rank {rank}: {step}: {rule}"))
                    })
                };
                let steps = lane.steps().map(wire).collect::<Result<_, _>>()?;
                wiring.lanes.push(WiredLane {
                    rank,
                    steps,
                    has_siblings: schedule.lanes.len() > 1,
                });
            }
        }
        Ok(wiring)
    }

    fn wire(
        &mut self,
        step: Step,
        rank: u32,
        numbers: &mut WireNumbers,
    ) -> Result<WiredStep, &'static str> {
        let (lane, wires) = (self.lanes.len(), &mut self.wires);
        let mut claim = |(peer, channel), sends: bool| {
            let ends = if sends { (rank, peer, channel) } else { (peer, rank, channel) };
            let number = *numbers.entry(ends).or_insert_with(|| {
                wires.push(Wire::default());
                wires.len() - 1
            });
            let Wire { sender, receiver } = &mut wires[number];
            let owner = *if sends { sender } else { receiver }.get_or_insert(lane);
            if owner == lane { Ok(number) } else { Err("another lane uses the same link") }
        };
        let incoming = step.sources.iter().filter_map(|source| source.operand.as_link());
        let incoming =
            incoming.map(|link| claim(link, false)).collect::<Result<SmallVec<_>, _>>()?;
        let outgoing = step.destinations.iter().filter_map(|operand| operand.as_link());
        let outgoing =
            outgoing.map(|link| claim(link, true)).collect::<Result<SmallVec<_>, _>>()?;
        if repeats(&incoming) || repeats(&outgoing) {
            return Err("it names one link twice");
        }
        Ok(WiredStep { step, incoming, outgoing })
    }
}

fn check_step(
    step: &Step,
    schedule: &Schedule,
    rank: usize,
    ranks: usize,
) -> Result<(), &'static str> {
    let exists = |(peer, channel): (u32, u8)| {
        (peer as usize) < ranks && peer as usize != rank && channel < schedule.channels()
    };
    if step.sources.is_empty() || step.destinations.is_empty() {
        Err("it needs a source and a destination")
    } else if step.destinations.contains(&Operand::Input) {
        Err("it writes the input")
    } else if step.block >= schedule.blocks || !(1..=schedule.blocks).contains(&step.span) {
        Err("there are no such blocks")
    } else if !step.operands().filter_map(Operand::as_link).all(exists) {
        Err("there is no such link")
    } else {
        Ok(())
    }
}

fn repeats(wires: &[usize]) -> bool {
    let mut sorted = SmallVec::<[usize; 4]>::from_slice(wires);
    sorted.sort_unstable();
    sorted.windows(2).any(|pair| pair[0] == pair[1])
}
