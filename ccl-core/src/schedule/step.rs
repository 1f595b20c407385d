//! The one kind of step that schedules are made of.

use smallvec::SmallVec;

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

/// How far along a value is, which says what scaling it still needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// One rank's contribution.
    Raw,
    /// Several ranks' contributions combined, but not all.
    Partial,
    /// The call's result. Once it is in the output, it is not written again.
    Final,
}

/// A value that a step reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Where it is.
    pub operand: Operand,
    /// What it is. In calls that do not reduce, everything is [`Form::Final`].
    pub form: Form,
}

/// Reduces the sources, in order, into every destination. With one source, it is a copy.
///
/// A step starts once all its incoming messages have arrived and all its outgoing links have
/// room. A destination may be one of the sources.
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
