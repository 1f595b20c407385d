//! A schedule compiled for the host: loops unrolled, stripes laid out, links opened.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use smallvec::SmallVec;

use crate::planning::schedule::{Operand, Schedule, Step};
use crate::transport::LinkId;
use crate::transport::link::Link;
use crate::transport::router::Router;
use crate::types::{Form, LinkClass, Result, Side};

/// Sends and receives have this channel to themselves, so they never queue behind a collective.
pub(super) const POINT_TO_POINT_CHANNEL: u8 = 0;

/// An [`Operand`] with its link opened, and its scratch slot counted across all lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Location {
    Input,
    Output,
    Scratch(usize),
    Link(Link),
}

#[derive(Debug)]
pub(super) struct Instruction {
    pub sources: SmallVec<[(Location, Form); 2]>,
    pub destinations: SmallVec<[Location; 2]>,
    pub result: Form,
    pub block: u32,
    pub span: u32,
    /// The buffer whose layout gives the lengths.
    pub side: Side,
}

#[derive(Debug)]
pub(super) struct Lane {
    /// Its range in [`Program::instructions`].
    pub instructions: Range<usize>,
    pub first_round: usize,
    pub part: Part,
}

/// A schedule's lane that starts by sending input is split, so that those sends need not wait for
/// the receives of earlier rounds. The tail comes right after its head, and never overtakes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Whole,
    Head,
    Tail,
}

#[derive(Debug, Default)]
pub(super) struct Program {
    pub parts: u32,
    pub blocks: u32,
    /// Each lane runs every `stripes`th round.
    pub stripes: usize,
    pub lanes: Vec<Lane>,
    pub instructions: Vec<Instruction>,
    pub scratch_slots: usize,
    /// Every link that the program sends on.
    pub outgoing: Vec<Link>,
    /// Whether one of them crosses a network.
    pub has_network: bool,
}

impl Program {
    pub fn compile(schedule: &Schedule, stripes: u8, router: &mut Router) -> Result<Self> {
        let mut program = Self::empty(schedule.parts, schedule.blocks, stripes.into());
        for stripe in 0..stripes {
            // Stripes get neighbouring channels, which transports spread over their devices.
            let channel_of = |channel| POINT_TO_POINT_CHANNEL + 1 + channel * stripes + stripe;
            for lane in &schedule.lanes {
                let first_slot = program.scratch_slots;
                let mut location = |operand| match operand {
                    Operand::Input => Ok(Location::Input),
                    Operand::Output => Ok(Location::Output),
                    Operand::Scratch(slot) => Ok(Location::Scratch(first_slot + slot as usize)),
                    Operand::Link { peer, channel } => {
                        router.link(peer as usize, channel_of(channel)).map(Location::Link)
                    }
                };
                let instructions = lane.steps().map(|step| Instruction::new(&step, &mut location));
                program.add_lane(instructions.collect::<Result<_>>()?, stripe.into());
                program.scratch_slots += lane.scratch_slots() as usize;
            }
        }
        program.outgoing.sort_unstable_by_key(|link| key(*link));
        program.outgoing.dedup();
        let mut costs = program.outgoing.iter().filter_map(|link| router.cost(link.peer as usize));
        program.has_network = costs.any(|cost| cost.class == LinkClass::Network);
        Ok(program)
    }

    /// Moves the buffer on `side` to or from `peer`.
    pub fn transfer(side: Side, peer: usize, router: &mut Router) -> Result<Self> {
        let link = Location::Link(router.link(peer, POINT_TO_POINT_CHANNEL)?);
        let (source, destination) = match side {
            Side::Input => (Location::Input, link),
            Side::Output => (link, Location::Output),
        };
        let copy = Instruction {
            sources: [(source, Form::Final)].into_iter().collect(),
            destinations: [destination].into_iter().collect(),
            result: Form::Final,
            block: 0,
            span: 1,
            side,
        };
        let mut program = Self::empty(1, 1, 1);
        program.add_lane(alloc::vec![copy], 0);
        Ok(program)
    }

    fn empty(parts: u32, blocks: u32, stripes: usize) -> Self {
        Self { parts, blocks, stripes, ..Self::default() }
    }

    fn add_lane(&mut self, instructions: Vec<Instruction>, first_round: usize) {
        self.outgoing.extend(instructions.iter().flat_map(Instruction::outgoing));
        let (first, split) = (self.instructions.len(), head_len(&instructions));
        self.instructions.extend(instructions);
        let end = self.instructions.len();
        let mut add =
            |instructions, part| self.lanes.push(Lane { instructions, first_round, part });
        if split > 0 {
            add(first..first + split, Part::Head);
            add(first + split..end, Part::Tail);
        } else if first < end {
            add(first..end, Part::Whole);
        }
    }
}

/// Each peer has one transport, so peer and id identify a link.
fn key(link: Link) -> (u32, LinkId) {
    (link.peer, link.id)
}

/// How many of a lane's first instructions may run ahead of the others, or 0.
fn head_len(instructions: &[Instruction]) -> usize {
    let reads_only_input = |instruction: &&Instruction| {
        instruction.sources.iter().all(|(location, _)| *location == Location::Input)
            && !instruction
                .destinations
                .iter()
                .any(|location| matches!(location, Location::Scratch(_)))
    };
    let (head, tail) =
        instructions.split_at(instructions.iter().take_while(reads_only_input).count());
    // Messages on one link must keep their order.
    let head_links: BTreeSet<_> = head.iter().flat_map(Instruction::outgoing).map(key).collect();
    let is_disjoint =
        !tail.iter().flat_map(Instruction::outgoing).any(|it| head_links.contains(&key(it)));
    if is_disjoint && !head_links.is_empty() && !tail.is_empty() { head.len() } else { 0 }
}

impl Instruction {
    fn outgoing(&self) -> impl Iterator<Item = Link> {
        self.destinations.iter().filter_map(|location| match location {
            Location::Link(link) => Some(*link),
            _ => None,
        })
    }

    fn new(step: &Step, mut location: impl FnMut(Operand) -> Result<Location>) -> Result<Self> {
        let sources =
            step.sources.iter().map(|source| Ok((location(source.operand)?, source.form)));
        let sources = sources.collect::<Result<_>>()?;
        let mut destinations: SmallVec<_> =
            step.destinations.iter().map(|operand| location(*operand)).collect::<Result<_>>()?;
        // The output goes first: only the first destination can get non-temporal stores.
        let output = destinations.iter().position(|location| *location == Location::Output);
        destinations.swap(0, output.unwrap_or(0));
        let side = if output.is_some() { Side::Output } else { Side::Input };
        Ok(Self {
            sources,
            destinations,
            result: step.result,
            block: step.block,
            span: step.span,
            side,
        })
    }
}
