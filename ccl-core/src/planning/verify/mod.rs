//! Proves an algorithm correct by symbolic execution of all ranks' schedules.
//!
//! Lanes block on their links and never choose between them, so a run without races gives the
//! same values and the same deadlocks in whatever order lanes take turns. One run therefore
//! covers all timings.

mod memory;
mod run;
mod terms;
#[cfg(test)]
mod tests;
mod wiring;

use alloc::string::{String, ToString};
use alloc::vec;
use alloc::vec::Vec;
use core::fmt::{self, Display};

use crate::planning::algorithm::Algorithm;
use crate::planning::schedule::Schedule;
use crate::planning::topology::Topology;
use crate::types::{
    AcceptedCounts, CHUNK_ALIGN, Call, Collective, Counts, DataType, MIN_LINK_DEPTH,
};
use terms::{TermId, Terms};
use wiring::Wiring;

/// Enough rounds to fill a link and to wait for room on it.
const ROUNDS: usize = MIN_LINK_DEPTH + 2;

/// What is wrong with a set of schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlawKind {
    /// A rule of the schedule format is broken, or there is no schedule.
    Malformed,
    /// A result lacks a rank's contribution.
    Lost,
    /// A result has a rank's contribution twice.
    Doubled,
    /// A value is missing or in the wrong place, in place or out of place.
    Misplaced,
    /// A value is not of the form that a step names, so it would be scaled wrongly.
    WrongForm,
    /// Ranks reduce one block in different orders, so their bits may differ.
    Disagreement,
    /// Lanes wait for each other, or a message is never received.
    Deadlock,
    /// The outcome depends on timing.
    Race,
}

/// The first fault that the verifier met.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flaw {
    kind: FlawKind,
    text: String,
}

impl Flaw {
    fn new(kind: FlawKind, text: impl Display) -> Self {
        Self { kind, text: text.to_string() }
    }

    fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.text))
    }

    /// The class of fault.
    pub fn kind(&self) -> FlawKind {
        self.kind
    }
}

impl Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl core::error::Error for Flaw {}

/// What the verifier established.
#[derive(Debug)]
pub struct Proof {
    terms: Terms,
    results: Vec<Option<TermId>>,
}

impl Proof {
    /// How every rank's result for `block` is reduced, such as `((0 + 1) + (2 + 3))`. Each pair of
    /// brackets is one step. `None` if the call does not reduce, or has no such block.
    pub fn order(&self, block: usize) -> Option<String> {
        Some(self.terms.to_text((*self.results.get(block)?)?))
    }
}

/// Checks that `algorithm` carries out `collective`: in place and out of place, in several
/// chunks over links of the least depth, and with blocks of unequal length. It takes time and
/// memory in proportion to all ranks' steps.
pub fn verify(
    algorithm: Algorithm,
    collective: Collective,
    root: usize,
    topology: &Topology,
) -> Result<Proof, Flaw> {
    let schedules: Option<Vec<_>> = (0..topology.ranks())
        .map(|rank| algorithm.schedule(collective, root, topology, rank))
        .collect();
    let missing =
        || Flaw::new(FlawKind::Malformed, format_args!("{algorithm} cannot run this {collective}"));
    check(collective, root, &schedules.ok_or_else(missing)?)
}

fn check(collective: Collective, root: usize, schedules: &[Schedule]) -> Result<Proof, Flaw> {
    use Collective::*;
    let wiring = Wiring::new(schedules)?;
    let mut proof =
        Proof { terms: Terms::new(schedules.len()), results: vec![None; wiring.blocks as usize] };
    let collective = match collective {
        // A barrier holds if each rank's result depends on all the others.
        Barrier => AllReduce,
        AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter
        | AllToAll | Send | Receive => collective,
    };
    let (ranks, parts) = (schedules.len(), wiring.parts as usize);
    for ragged in [false, true] {
        let call = |rank| {
            let counts = if ragged {
                ragged_counts(collective, parts, ranks, rank)
            } else {
                Counts::Even(parts * ROUNDS * CHUNK_ALIGN)
            };
            Call::new(collective, DataType::U8, counts).with_root(root)
        };
        run::run(&wiring, &(0..ranks).map(call).collect::<Vec<_>>(), &mut proof)?;
    }
    Ok(proof)
}

/// Counts with which some blocks run out in each round, and some are empty from the start.
fn ragged_counts(collective: Collective, parts: usize, ranks: usize, rank: usize) -> Counts {
    let list = |seed: &dyn Fn(usize) -> usize| {
        (0..ranks).map(|peer| seed(peer) * 7 % 11 * ROUNDS * CHUNK_ALIGN / 10).collect::<Vec<_>>()
    };
    match collective.accepted_counts() {
        AcceptedCounts::EvenOrPerRank => Counts::per_rank(&list(&|peer| peer)),
        AcceptedCounts::EvenOrPerPair => {
            Counts::per_pair(&list(&|peer| 3 * rank + peer), &list(&|peer| 3 * peer + rank))
        }
        AcceptedCounts::Zero | AcceptedCounts::Even => {
            Counts::Even(parts * (ROUNDS - 1) * CHUNK_ALIGN + 1)
        }
    }
}
