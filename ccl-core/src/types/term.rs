//! The operands of a reduction, as schedules, reducers and custom operators all see them.

/// How far a value has been reduced, which decides the scaling that it still needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// One rank's contribution.
    Raw,
    /// Several ranks' contributions combined, but not all.
    Partial,
    /// The call's result. Once it is in the output, it is not written again.
    Final,
}

/// One source of a step.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    /// Where its elements start.
    pub data: *const u8,
    /// How far it has been reduced.
    pub form: Form,
    /// Whether it is this rank's input.
    pub own: bool,
}
