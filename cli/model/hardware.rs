//! What a replay needs from the hardware that it models. Times are in nanoseconds.

/// The most messages that any link holds before its sender has to wait.
pub const MAX_DEPTH: usize = 4;

#[derive(Clone, Copy)]
pub struct Message {
    pub from: usize,
    pub to: usize,
    /// Tells the links between two ranks apart, by stripe and channel.
    pub queue: usize,
    pub bytes: f64,
    /// The chunks in it.
    pub span: u32,
}

/// One stage of a team, which is one lane of one stripe.
#[derive(Clone, Copy)]
pub struct Work {
    pub rank: usize,
    /// The team's number in the whole job, and how many teams its rank has.
    pub team: usize,
    pub teams: u32,
    /// The bytes in the sources of its reductions.
    pub reduced: f64,
    /// The bytes in its messages, and in its steps that have none.
    pub moved: f64,
}

/// Calls come in order of time.
pub trait Hardware {
    /// Whether stages overlap by so much that their messages must be sent in the order in which
    /// they end, and not in that in which they start.
    const HAS_LONG_STAGES: bool = false;

    /// The messages that a link holds: from 2 to [`MAX_DEPTH`].
    fn depth(&self, _from: usize, _to: usize) -> usize {
        MAX_DEPTH
    }

    /// Does `work`, which receives or sends each of `messages`, as soon after `now` as it can.
    /// Returns when it has done so.
    fn work(&mut self, work: Work, messages: impl Iterator<Item = Message>, now: f64) -> f64;

    /// Returns when a message that leaves `now` has arrived.
    fn transfer(&mut self, message: Message, now: f64) -> f64;

    /// For how long its busiest part has been in use.
    fn busiest(&self) -> f64 {
        0.0
    }
}
