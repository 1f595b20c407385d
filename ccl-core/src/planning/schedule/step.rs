//! The one kind of step that schedules are made of.

use core::fmt;

use smallvec::SmallVec;

use crate::types::Form;

/// What a step reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operand {
    /// The step's blocks of the caller's input. Never a destination.
    Input,
    /// The step's blocks of the caller's output.
    Output,
    /// The lane's own scratch, from this slot on. A slot holds one chunk.
    Scratch(u32),
    /// The next message from or to a peer. It holds the step's chunks back to back.
    Link {
        /// The rank at the other end.
        peer: u32,
        /// Tells links to one peer apart. Each direction of a link belongs to one lane.
        channel: u8,
    },
}

/// A value that a step reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Where it is.
    pub operand: Operand,
    /// Its form. In calls that only move data, everything is [`Form::Final`]. A barrier is an
    /// all-reduce of no elements.
    pub form: Form,
}

/// Reduces the sources, in order, into every destination. With one source, it is a copy.
///
/// A step starts once all its incoming messages have arrived and all its outgoing links have
/// room. A destination may be one of the sources. No link is twice a source or twice a destination,
/// but a step may receive and send on the same one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// What is read.
    pub sources: SmallVec<[Source; 3]>,
    /// What is written.
    pub destinations: SmallVec<[Operand; 3]>,
    /// The form of what is written.
    pub result: Form,
    /// The first block that the step is about.
    pub block: u32,
    /// How many blocks it covers, wrapping around after the last one.
    pub span: u32,
}

/// Blocks that follow each other, wrapping around after the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Blocks {
    pub first: u32,
    pub span: u32,
}

impl Blocks {
    pub const fn one(first: u32) -> Self {
        Self { first, span: 1 }
    }
}

impl Operand {
    /// The peer and channel, if this is a link.
    pub(crate) fn as_link(self) -> Option<(u32, u8)> {
        match self {
            Self::Link { peer, channel } => Some((peer, channel)),
            _ => None,
        }
    }

    pub(crate) const fn holding(self, form: Form) -> Source {
        Source { operand: self, form }
    }
}

impl Step {
    pub(crate) fn reduce(
        blocks: Blocks,
        sources: impl IntoIterator<Item = Source>,
        destinations: impl IntoIterator<Item = Operand>,
        result: Form,
    ) -> Self {
        Self {
            sources: sources.into_iter().collect(),
            destinations: destinations.into_iter().collect(),
            result,
            block: blocks.first,
            span: blocks.span,
        }
    }

    pub(crate) fn copy(
        blocks: Blocks,
        source: Source,
        destinations: impl IntoIterator<Item = Operand>,
    ) -> Self {
        Self::reduce(blocks, [source], destinations, source.form)
    }

    /// Copies a final value to one place.
    pub(crate) fn deliver(blocks: Blocks, from: Operand, to: Operand) -> Self {
        Self::copy(blocks, from.holding(Form::Final), [to])
    }

    pub(crate) fn operands(&self) -> impl Iterator<Item = Operand> + '_ {
        self.sources.iter().map(|source| source.operand).chain(self.destinations.iter().copied())
    }

    /// Whether this step just copies what `previous` stored, to places that it did not write.
    pub(super) fn only_forwards(&self, previous: &Step) -> bool {
        let written = |operand: &Operand| previous.destinations.contains(operand);
        let [source] = self.sources[..] else { return false };
        (self.block, self.span, self.result) == (previous.block, previous.span, previous.result)
            && source.operand.as_link().is_none()
            && written(&source.operand)
            && !self.destinations.iter().any(written)
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input => f.write_str("input"),
            Self::Output => f.write_str("output"),
            Self::Scratch(slot) => write!(f, "scratch {slot}"),
            Self::Link { peer, channel: 0 } => write!(f, "rank {peer}"),
            Self::Link { peer, channel } => write!(f, "rank {peer} (channel {channel})"),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.span {
            1 => write!(f, "block {}:", self.block)?,
            span => write!(f, "{span} blocks from {}:", self.block)?,
        }
        for (index, source) in self.sources.iter().enumerate() {
            write!(f, "{} {}", if index == 0 { "" } else { " +" }, source.operand)?;
        }
        for (index, destination) in self.destinations.iter().enumerate() {
            write!(f, "{} {destination}", if index == 0 { " ->" } else { "," })?;
        }
        Ok(())
    }
}
