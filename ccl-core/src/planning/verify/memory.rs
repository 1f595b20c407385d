//! One rank's input and output. They are kept apart, as out of place, and each access is also
//! checked against the overlap that they have in place.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use super::terms::TermId;
use super::{Flaw, FlawKind};
use crate::planning::schedule::Layout;
use crate::types::{Call, Collective, Form, Side};

/// One chunk's worth of data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value {
    pub term: TermId,
    /// The block of the inputs that it was made from.
    pub block: u32,
    pub round: u8,
    pub form: Form,
}

/// The lane that accesses memory, with its vector clock for race detection.
#[derive(Clone, Copy)]
pub(super) struct Accessor<'a> {
    pub lane: usize,
    /// For each lane, how many of its steps came before. Empty if no rank has two lanes.
    pub clock: &'a [u32],
}

struct Access {
    lane: usize,
    time: u32,
    writes: bool,
}

pub(super) struct Memory<'a> {
    pub layout: Layout<'a>,
    call: &'a Call,
    rank: usize,
    parts: u32,
    rounds: usize,
    /// By block and round.
    output: Vec<Option<Value>>,
    accesses: BTreeMap<usize, Vec<Access>>,
}

impl<'a> Memory<'a> {
    pub fn new(call: &'a Call, layout: Layout<'a>, rank: usize, parts: u32, blocks: u32) -> Self {
        let held = if call.collective.is_per_rank(Side::Output) { blocks } else { parts };
        let held = if call.uses(Side::Output, rank) { held as usize } else { 0 };
        let (rounds, accesses) = (layout.rounds(), BTreeMap::new());
        Self { layout, call, rank, parts, rounds, output: vec![None; held * rounds], accesses }
    }

    pub fn read_input(&mut self, block: u32, round: usize, by: Accessor) -> Result<Value, Flaw> {
        self.check_holds(Side::Input, block)?;
        if self.overwrites_input() && self.holds(Side::Output, block) {
            self.record_access(block, round, by, false)?;
            if self.output[self.cell(block, round)].is_some() {
                return Err(Flaw::new(FlawKind::Misplaced, "in place, the input is gone by now"));
            }
        }
        let form = if self.call.collective.reduces() { Form::Raw } else { Form::Final };
        Ok(Value { term: self.rank as TermId, block, round: round as u8, form })
    }

    pub fn read_output(&mut self, block: u32, round: usize, by: Accessor) -> Result<Value, Flaw> {
        self.check_holds(Side::Output, block)?;
        self.record_access(block, round, by, false)?;
        let unwritten = || Flaw::new(FlawKind::Misplaced, "the output has not been written yet");
        self.output[self.cell(block, round)].ok_or_else(unwritten)
    }

    /// `copies_input` says that the step's only source is the input.
    pub fn write_output(
        &mut self,
        block: u32,
        value: Value,
        copies_input: bool,
        by: Accessor,
    ) -> Result<(), Flaw> {
        let round = value.round.into();
        self.check_holds(Side::Output, block)?;
        self.record_access(block, round, by, true)?;
        // Peers may read a final output late, and an input that the call has no need to change.
        if !self.overwrites_input() && !copies_input && self.holds(Side::Input, block) {
            return Err(Flaw::new(FlawKind::Race, "in place, a peer may still be reading this"));
        }
        let cell = self.cell(block, round);
        if self.output[cell].replace(value).is_some_and(|old| old.form == Form::Final) {
            return Err(Flaw::new(FlawKind::Race, "a peer may still be reading this final value"));
        }
        if !self.belongs(value, block) {
            return Err(Flaw::new(FlawKind::Misplaced, "the value belongs somewhere else"));
        }
        Ok(())
    }

    /// Checks that every chunk of the output has its result.
    pub fn check_finished(&self) -> Result<(), Flaw> {
        let first =
            if self.is_own_segment(Side::Output) { self.rank as u32 * self.parts } else { 0 };
        for (cell, value) in self.output.iter().enumerate() {
            let (block, round) = (first + (cell / self.rounds) as u32, cell % self.rounds);
            let exists = round == 0 || !self.layout.chunk(Side::Output, block, round).is_empty();
            if exists && value.is_none_or(|value| value.form != Form::Final) {
                let text = format_args!("rank {}: block {block} never gets its result", self.rank);
                return Err(Flaw::new(FlawKind::Misplaced, text));
            }
        }
        Ok(())
    }

    /// The collective's postcondition: whether output `block` may hold `value`. What a reduction
    /// must contain is checked where it becomes final.
    fn belongs(&self, value: Value, block: u32) -> bool {
        use Collective::*;
        let (segment, part) = (block / self.parts, block % self.parts);
        let (origin, made_from) = match self.call.collective {
            Broadcast | Scatter => (self.call.root as TermId, block),
            AllGather | Gather => (segment, block),
            AllToAll => (segment, self.rank as u32 * self.parts + part),
            AllReduce | Reduce | ReduceScatter | Barrier => (value.term, block),
            Send | Receive => return false,
        };
        (value.term, value.block) == (origin, made_from)
    }

    fn overwrites_input(&self) -> bool {
        self.call.collective.overwrites_input_in_place()
    }

    /// Whether the buffer on `side` is this rank's segment of the other one.
    fn is_own_segment(&self, side: Side) -> bool {
        let per_rank = |side| self.call.collective.is_per_rank(side);
        !per_rank(side) && (per_rank(Side::Input) || per_rank(Side::Output))
    }

    fn holds(&self, side: Side, block: u32) -> bool {
        self.call.uses(side, self.rank)
            && (!self.is_own_segment(side) || (block / self.parts) as usize == self.rank)
    }

    fn check_holds(&self, side: Side, block: u32) -> Result<(), Flaw> {
        if self.holds(side, block) {
            return Ok(());
        }
        Err(Flaw::new(
            FlawKind::Misplaced,
            format_args!("this rank's {side:?} has no block {block}"),
        ))
    }

    fn cell(&self, block: u32, round: usize) -> usize {
        let index = if self.is_own_segment(Side::Output) { block % self.parts } else { block };
        index as usize * self.rounds + round
    }

    fn record_access(
        &mut self,
        block: u32,
        round: usize,
        by: Accessor,
        writes: bool,
    ) -> Result<(), Flaw> {
        let Some(&time) = by.clock.get(by.lane) else { return Ok(()) };
        let accesses = self.accesses.entry(self.cell(block, round)).or_default();
        if accesses
            .iter()
            .any(|other| (writes || other.writes) && by.clock[other.lane] < other.time)
        {
            return Err(Flaw::new(FlawKind::Race, "another lane may touch this at the same time"));
        }
        accesses.push(Access { lane: by.lane, time, writes });
        Ok(())
    }
}
