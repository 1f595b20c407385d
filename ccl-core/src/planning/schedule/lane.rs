//! A sequence of steps, with loops that keep it small.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::{fmt, iter};

use super::{Operand, Step};

/// Steps that run one after another.
#[derive(Clone, Default)]
pub struct Lane {
    items: Vec<Item>,
}

type Body = dyn Fn(u32, &mut Lane) + Send + Sync;

#[derive(Clone)]
enum Item {
    Step(Step),
    Loop(Range<u32>, Arc<Body>),
}

impl Lane {
    /// The steps of one round, in order. Loops are unrolled as they are reached, so an executor
    /// should keep what it needs and not call this for every round.
    pub fn steps(&self) -> impl Iterator<Item = Step> + '_ {
        let mut stack = Self { items: self.items.iter().rev().cloned().collect() };
        iter::from_fn(move || {
            loop {
                match stack.items.pop()? {
                    Item::Step(step) => return Some(step),
                    Item::Loop(mut range, body) => {
                        let Some(index) = range.next() else { continue };
                        stack.items.push(Item::Loop(range, body.clone()));
                        let start = stack.items.len();
                        body(index, &mut stack);
                        stack.items[start..].reverse();
                    }
                }
            }
        })
    }

    /// How many chunks of scratch the lane needs.
    pub fn scratch_slots(&self) -> u32 {
        let end = |step: Step| {
            let end = |operand| match operand {
                Operand::Scratch(slot) => slot + step.span,
                _ => 0,
            };
            step.operands().map(end).max()
        };
        self.steps().filter_map(end).max().unwrap_or(0)
    }

    /// Appends a step. A copy of what the previous step wrote becomes part of that step, so that
    /// algorithms can be chained without a second pass over the data.
    pub(crate) fn push(&mut self, step: Step) {
        match self.items.last_mut() {
            Some(Item::Step(last)) if step.only_forwards(last) => {
                last.destinations.extend(step.destinations);
            }
            _ => self.items.push(Item::Step(step)),
        }
    }

    /// Appends what `body` appends for each index, without storing it.
    pub(crate) fn repeat(
        &mut self,
        range: Range<u32>,
        body: impl Fn(u32, &mut Lane) + Send + Sync + 'static,
    ) {
        match range.len() {
            0 => {}
            1 => body(range.start, self),
            _ => self.items.push(Item::Loop(range, Arc::new(body))),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    #[cfg(test)]
    pub(crate) fn stored_items(&self) -> usize {
        self.items.len()
    }
}

impl PartialEq for Lane {
    fn eq(&self, other: &Self) -> bool {
        self.steps().eq(other.steps())
    }
}

impl Eq for Lane {}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.steps()).finish()
    }
}
