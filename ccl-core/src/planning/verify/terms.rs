//! Symbols for values: which ranks' contributions, combined in which order.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec;
use alloc::vec::Vec;

use smallvec::SmallVec;

use super::{Flaw, FlawKind};

/// Numbers below the rank count are that rank's contribution. Equal terms have equal numbers.
pub(super) type TermId = u32;

pub(super) type Operands = SmallVec<[TermId; 4]>;

#[derive(Debug)]
pub(super) struct Terms {
    ranks: usize,
    folds: Vec<Operands>,
    numbers: BTreeMap<Operands, TermId>,
}

impl Terms {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, folds: Vec::new(), numbers: BTreeMap::new() }
    }

    /// The term for reducing `operands` in one step.
    pub fn fold(&mut self, operands: Operands) -> TermId {
        *self.numbers.entry(operands).or_insert_with_key(|operands| {
            self.folds.push(operands.clone());
            (self.ranks + self.folds.len() - 1) as TermId
        })
    }

    fn operands(&self, term: TermId) -> Option<&Operands> {
        self.folds.get((term as usize).checked_sub(self.ranks)?)
    }

    /// Checks that `term` has each rank's contribution exactly once.
    pub fn check_complete(&self, term: TermId) -> Result<(), Flaw> {
        let (mut seen, mut pending) = (vec![false; self.ranks], vec![term]);
        while let Some(term) = pending.pop() {
            if let Some(operands) = self.operands(term) {
                pending.extend_from_slice(operands);
            } else if core::mem::replace(&mut seen[term as usize], true) {
                let text = format_args!("rank {term} contributes twice");
                return Err(Flaw::new(FlawKind::Doubled, text));
            }
        }
        match seen.iter().position(|seen| !seen) {
            Some(rank) => {
                Err(Flaw::new(FlawKind::Lost, format_args!("rank {rank} does not contribute")))
            }
            None => Ok(()),
        }
    }

    /// Works without recursion, since a ring's terms are as deep as the ring is long.
    pub fn to_text(&self, term: TermId) -> String {
        enum Piece {
            Term(TermId),
            Text(&'static str),
        }
        let (mut text, mut pending) = (String::new(), vec![Piece::Term(term)]);
        while let Some(piece) = pending.pop() {
            match piece {
                Piece::Text(piece) => text += piece,
                Piece::Term(term) => match self.operands(term) {
                    None => text += &term.to_string(),
                    Some(operands) => {
                        text.push('(');
                        for (index, &operand) in operands.iter().rev().enumerate() {
                            let after = if index == 0 { ")" } else { " + " };
                            pending.extend([Piece::Text(after), Piece::Term(operand)]);
                        }
                    }
                },
            }
        }
        text
    }
}
