//! Executes all ranks' lanes symbolically, as an executor would on data.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec;
use alloc::vec::Vec;

use smallvec::SmallVec;

use super::memory::{Accessor, Memory, Value};
use super::wiring::{WiredStep, Wiring};
use super::{Flaw, FlawKind, Proof};
use crate::planning::schedule::{Layout, Operand, Step};
use crate::types::{CHUNK_ALIGN, Call, Form, MIN_LINK_DEPTH, Side};

/// One block's chunk: its length, and its value unless it is past the block's end.
type Piece = (usize, Option<Value>);

#[derive(Clone)]
struct Message {
    pieces: SmallVec<[Piece; 1]>,
    clock: Vec<u32>,
}

#[derive(Clone, Default)]
struct Cursor {
    round: usize,
    step: usize,
    scratch: BTreeMap<u32, Value>,
    /// A vector clock. Only messages order lanes: a full link does not, as links may be deeper.
    clock: Vec<u32>,
}

struct Run<'a> {
    wiring: &'a Wiring,
    proof: &'a mut Proof,
    reduces: bool,
    memories: Vec<Memory<'a>>,
    cursors: Vec<Cursor>,
    queues: Vec<VecDeque<Message>>,
}

/// Runs rank `r`'s lanes for `calls[r]`, and records the reductions in `proof`.
pub(super) fn run(wiring: &Wiring, calls: &[Call], proof: &mut Proof) -> Result<(), Flaw> {
    let Wiring { parts, blocks, ref lanes, ref wires } = *wiring;
    let memory = |(rank, call)| {
        Memory::new(call, Layout::new(call, parts, CHUNK_ALIGN), rank, parts, blocks)
    };
    let clocks = if lanes.iter().any(|lane| lane.has_siblings) { lanes.len() } else { 0 };
    let mut run = Run {
        wiring,
        proof,
        reduces: calls[0].collective.reduces(),
        memories: calls.iter().enumerate().map(memory).collect(),
        cursors: vec![Cursor { clock: vec![0; clocks], ..Cursor::default() }; lanes.len()],
        queues: vec![VecDeque::new(); wires.len()],
    };
    let mut ready: Vec<usize> = (0..lanes.len()).collect();
    while let Some(lane) = ready.pop() {
        run.advance(lane, &mut ready)?;
    }
    run.check_drained()?;
    run.memories.iter().try_for_each(Memory::check_finished)
}

impl<'a> Run<'a> {
    /// Runs `lane` until it has to wait, and lists the lanes that it may have unblocked.
    fn advance(&mut self, lane: usize, ready: &mut Vec<usize>) -> Result<(), Flaw> {
        let wiring = self.wiring;
        while let Some(wired @ WiredStep { step, incoming, outgoing }) = self.next_step(lane) {
            let (rank, round) = (wiring.lanes[lane].rank, self.cursors[lane].round);
            let skipped = round > 0 && self.chunks(rank, step, round).all(|(_, len)| len == 0);
            if !skipped {
                if incoming.iter().any(|&wire| self.queues[wire].is_empty())
                    || outgoing.iter().any(|&wire| self.queues[wire].len() == MIN_LINK_DEPTH)
                {
                    break;
                }
                self.execute(lane, wired)
                    .map_err(|flaw| flaw.at(format_args!("rank {rank}, round {round}: {step}")))?;
                ready.extend(incoming.iter().filter_map(|&wire| wiring.wires[wire].sender));
                ready.extend(outgoing.iter().filter_map(|&wire| wiring.wires[wire].receiver));
            }
            let cursor = &mut self.cursors[lane];
            cursor.step += 1;
            if cursor.step == wiring.lanes[lane].steps.len() {
                (cursor.step, cursor.round) = (0, round + 1);
            }
        }
        Ok(())
    }

    fn next_step(&self, lane: usize) -> Option<&'a WiredStep> {
        let (cursor, lane) = (&self.cursors[lane], &self.wiring.lanes[lane]);
        let has_rounds = cursor.round < self.memories[lane.rank].layout.rounds();
        lane.steps.get(cursor.step).filter(|_| has_rounds)
    }

    /// Each block of `step`, and the length of its chunk.
    fn chunks(
        &self,
        rank: usize,
        step: &Step,
        round: usize,
    ) -> impl Iterator<Item = (u32, usize)> + use<'a> {
        let (layout, blocks) = (self.memories[rank].layout, self.wiring.blocks);
        let writes_output = step.destinations.contains(&Operand::Output);
        let side = if writes_output { Side::Output } else { Side::Input };
        (step.block..step.block + step.span)
            .map(move |block| (block % blocks, layout.chunk(side, block % blocks, round).len()))
    }

    fn execute(&mut self, lane: usize, wired: &WiredStep) -> Result<(), Flaw> {
        let WiredStep { step, incoming, outgoing } = wired;
        let (rank, round) = (self.wiring.lanes[lane].rank, self.cursors[lane].round);
        let arrived: SmallVec<[Message; 2]> =
            incoming.iter().filter_map(|&wire| self.queues[wire].pop_front()).collect();
        let clock = &mut self.cursors[lane].clock;
        for message in &arrived {
            clock.iter_mut().zip(&message.clock).for_each(|(own, seen)| *own = (*own).max(*seen));
        }
        if let Some(time) = clock.get_mut(lane) {
            *time += 1;
        }

        let lengths = || self.chunks(rank, step, round).map(|(_, len)| len);
        if arrived.iter().any(|message| !message.pieces.iter().map(|piece| piece.0).eq(lengths())) {
            return Err(Flaw::new(FlawKind::Misplaced, "the message holds other chunks"));
        }
        let mut pieces = SmallVec::new();
        for (index, (block, len)) in self.chunks(rank, step, round).enumerate() {
            let theirs = arrived.iter().map(|message| message.pieces[index].1);
            let exists = round == 0 || len > 0;
            let value = exists.then(|| self.compute(lane, step, index as u32, block, theirs));
            pieces.push((len, value.transpose()?));
        }
        let message = Message { pieces, clock: self.cursors[lane].clock.clone() };
        outgoing.iter().for_each(|&wire| self.queues[wire].push_back(message.clone()));
        Ok(())
    }

    /// Reads, reduces and stores chunk number `index` of a step.
    fn compute(
        &mut self,
        lane: usize,
        step: &Step,
        index: u32,
        block: u32,
        mut arrived: impl Iterator<Item = Option<Value>>,
    ) -> Result<Value, Flaw> {
        let Cursor { round, ref mut scratch, ref clock, .. } = self.cursors[lane];
        let ranks = self.memories.len();
        let (memory, by) =
            (&mut self.memories[self.wiring.lanes[lane].rank], Accessor { lane, clock });
        let mut values = SmallVec::<[Value; 4]>::new();
        for source in &step.sources {
            let value = match source.operand {
                Operand::Input => Some(memory.read_input(block, round, by)?),
                Operand::Output => Some(memory.read_output(block, round, by)?),
                Operand::Scratch(slot) => scratch.get(&(slot + index)).copied(),
                Operand::Link { .. } => arrived.next().flatten(),
            };
            let fits = |value: &Value| {
                usize::from(value.round) == round && (!self.reduces || value.block == block)
            };
            let Some(value) = value.filter(fits) else {
                let text = format_args!("{} does not hold this chunk", source.operand);
                return Err(Flaw::new(FlawKind::Misplaced, text));
            };
            if value.form != source.form {
                let text =
                    format_args!("{} is {:?}, not {:?}", source.operand, value.form, source.form);
                return Err(Flaw::new(FlawKind::WrongForm, text));
            }
            values.push(value);
        }

        let value = combine(&values, step.result, ranks, self.proof)?;
        let copies_input = matches!(step.sources[..], [only] if only.operand == Operand::Input);
        for destination in &step.destinations {
            match destination {
                Operand::Output => memory.write_output(block, value, copies_input, by)?,
                Operand::Scratch(slot) => _ = scratch.insert(slot + index, value),
                _ => {}
            }
        }
        Ok(value)
    }

    fn check_drained(&self) -> Result<(), Flaw> {
        for (lane, cursor) in self.cursors.iter().enumerate() {
            if let Some(WiredStep { step, .. }) = self.next_step(lane) {
                let (rank, round) = (self.wiring.lanes[lane].rank, cursor.round);
                let text = format_args!("rank {rank}, round {round}: {step}: it waits for ever");
                return Err(Flaw::new(FlawKind::Deadlock, text));
            }
        }
        let unread =
            self.queues.iter().zip(&self.wiring.wires).find(|(queue, _)| !queue.is_empty());
        match unread.and_then(|(_, wire)| wire.sender) {
            Some(lane) => Err(Flaw::new(
                FlawKind::Deadlock,
                format_args!(
                    "a message of rank {} is never received",
                    self.wiring.lanes[lane].rank
                ),
            )),
            None => Ok(()),
        }
    }
}

/// What a step makes of `values`. A reduction's result is checked in the step that makes it final.
fn combine(values: &[Value], form: Form, ranks: usize, proof: &mut Proof) -> Result<Value, Flaw> {
    let first = values[0];
    let term = match values {
        [_] if form == first.form => return Ok(first),
        [_] if ranks == 1 && form == Form::Final => first.term,
        [_, _, ..] if form != Form::Raw && values.iter().all(|it| it.form != Form::Final) => {
            proof.terms.fold(values.iter().map(|value| value.term).collect())
        }
        _ => {
            let text = format_args!("these sources cannot make a {form:?} value");
            return Err(Flaw::new(FlawKind::WrongForm, text));
        }
    };
    let result = &mut proof.results[first.block as usize];
    if form == Form::Final && *result != Some(term) {
        proof.terms.check_complete(term)?;
        if let Some(other) = result.replace(term) {
            let [here, there] = [term, other].map(|term| proof.terms.to_text(term));
            let text = format_args!("the result is {here} here, but {there} elsewhere");
            return Err(Flaw::new(FlawKind::Disagreement, text));
        }
    }
    Ok(Value { term, form, ..first })
}
