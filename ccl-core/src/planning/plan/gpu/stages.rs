//! Groups a schedule's steps as the GPU's interpreter runs them.

use alloc::vec;
use alloc::vec::Vec;

use super::PARTNERS;
use crate::planning::algorithm::Algorithm;
use crate::planning::schedule::{Operand, Schedule, Step};

/// The most steps in a stage.
const MAX_STEPS: usize = 64;

/// Independent steps of equal span. They start once all their links are ready, and end together.
pub type Stage = Vec<Step>;

/// Each lane's stages. A pass runs all its rounds before the next one starts.
pub type Pass = Vec<Vec<Stage>>;

/// The passes of `rank`'s schedule. Only a pairwise exchange has several, so that it needs slots
/// for just a few peers at a time.
pub fn passes(algorithm: Algorithm, schedule: &Schedule, rank: usize) -> Vec<Pass> {
    let group = |steps: &mut dyn Iterator<Item = Step>| stages(steps, schedule.blocks);
    if algorithm != Algorithm::Pairwise {
        return vec![schedule.lanes.iter().map(|lane| group(&mut lane.steps())).collect()];
    }
    // Partners meet in the same turn, so they agree on its pass.
    let pass = |step: &Step| (step.block as usize + rank) % schedule.blocks as usize / PARTNERS;
    let mut steps: Vec<_> = schedule.lanes.iter().flat_map(|lane| lane.steps()).collect();
    steps.sort_by_key(|step| (pass(step), receives(step), !sends(step)));
    let passes = steps.chunk_by(|a, b| pass(a) == pass(b));
    passes.map(|steps| vec![group(&mut steps.iter().cloned())]).collect()
}

fn stages(steps: &mut dyn Iterator<Item = Step>, blocks: u32) -> Vec<Stage> {
    let mut stages: Vec<Stage> = Vec::new();
    for step in steps {
        match stages.last_mut() {
            Some(stage)
                if stage.len() < MAX_STEPS
                    && stage.iter().all(|it| can_join(it, &step, blocks)) =>
            {
                stage.push(step);
            }
            _ => stages.push(vec![step]),
        }
    }
    stages
}

fn receives(step: &Step) -> bool {
    step.sources.iter().any(|source| source.operand.as_link().is_some())
}

fn sends(step: &Step) -> bool {
    step.destinations.iter().any(|operand| operand.as_link().is_some())
}

/// A send never waits for another step's receive, which could deadlock.
fn can_join(a: &Step, b: &Step, blocks: u32) -> bool {
    let overlap = |x: u32, y: u32, wrap: u32| {
        (x + wrap - y) % wrap < a.span || (y + wrap - x) % wrap < a.span
    };
    let clash = |x: Operand, y: Operand| match (x, y) {
        // In place, the input is the output.
        (Operand::Input | Operand::Output, Operand::Input | Operand::Output) => {
            overlap(a.block, b.block, blocks)
        }
        (Operand::Scratch(x), Operand::Scratch(y)) => x.abs_diff(y) < a.span,
        _ => x == y,
    };
    let disturbs = |writer: &Step, other: &Step| {
        let taken = writer.sources.iter().map(|it| it.operand).filter(|it| it.as_link().is_some());
        let mut changed = writer.destinations.iter().copied().chain(taken);
        changed.any(|x| other.operands().any(|y| clash(x, y)))
    };
    let is_alike = (a.span, receives(a), sends(a)) == (b.span, receives(b), sends(b));
    is_alike && !(receives(a) && sends(a) || disturbs(a, b) || disturbs(b, a))
}
