//! Compiles a call of one round into the actions of the transports' fast path.

use alloc::vec::Vec;
use core::ptr;

use super::cached_plan::{CachedPlan, Piece};
use super::program::{Instruction, Location, Part};
use crate::transport::fast_path::{
    Action, FastPath, INPUT, Local, MAX_SOURCES, OUTPUT, Operand, SCRATCH,
};
use crate::types::{Counts, Form, Term};

/// `None` unless the call has one lane, one round and one transport.
pub(super) fn compile(plan: &CachedPlan) -> Option<FastPath> {
    let program = &plan.program;
    let is_asymmetric = matches!(plan.call.counts, Counts::PerPair { .. });
    let lanes = program.lanes.iter().filter(|lane| lane.part != Part::Tail).count();
    if plan.rounds != 1 || lanes > 1 || is_asymmetric || plan.has_long_output() {
        return None;
    }
    let locations = program.instructions.iter().flat_map(|instruction| {
        instruction.sources.iter().map(|(location, _)| location).chain(&instruction.destinations)
    });
    let mut links = locations.filter_map(|location| match location {
        Location::Link(link) => Some(*link),
        _ => None,
    });
    let link = links.next().filter(|first| links.all(|it| it.shares_transport(*first)))?;
    let mut actions = Vec::new();
    for (instruction, chunk) in program.instructions.iter().zip(&plan.first_chunks) {
        add_actions(&mut actions, plan, instruction, chunk.first)?;
    }
    actions.extend(program.outgoing.iter().copied().map(Action::Flush));
    Some(FastPath { actions, link, reducer: plan.reducer, buffer_spec: plan.buffer_spec })
}

fn add_actions(
    actions: &mut Vec<Action>,
    plan: &CachedPlan,
    instruction: &Instruction,
    piece: Piece,
) -> Option<()> {
    let (&Instruction { result, span, .. }, len) = (instruction, piece.len);
    if span > 1 || instruction.sources.len() > MAX_SOURCES {
        return None;
    }
    let local = |base, offset| Operand::Local(Local { base, offset });
    let operand = |location| match location {
        Location::Input => local(INPUT, piece.input),
        Location::Output => local(OUTPUT, piece.output),
        Location::Scratch(slot) => local(SCRATCH, slot * plan.chunk_bytes),
        Location::Link(link) => Operand::Link(link),
    };
    let source = |&(location, form): &(Location, Form)| {
        (operand(location), Term { data: ptr::null(), form, own: location == Location::Input })
    };
    let sources: Vec<_> = instruction.sources.iter().map(source).collect();
    let (mut links, mut locals) = (Vec::new(), Vec::new());
    for location in &instruction.destinations {
        match operand(*location) {
            Operand::Link(link) => links.push(link),
            Operand::Local(local) => locals.push(local),
        }
    }
    let copied = match sources[..] {
        [(source, term)] if plan.reducer.is_copy(&term, result) => Some(source),
        _ => None,
    };
    // The output sorts last, so it receives the result and the sends read from it.
    locals.sort_by_key(|local| local.base == OUTPUT);
    let from = if let Some(Operand::Local(from)) = copied {
        from
    } else {
        let to = locals.pop()?;
        actions.push(match copied {
            Some(Operand::Link(link)) => Action::Receive { link, to, len },
            _ => Action::Reduce { sources, to, len, result },
        });
        to
    };
    actions.extend(links.into_iter().map(|link| Action::Send { from, link, len, result }));
    actions.extend(locals.into_iter().map(|to| Action::Copy { from, to, len }));
    Some(())
}
