//! What the members of a communicator say to each other.

use super::Table;
use super::wire::wire_enum;
use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// The sender is alive.
    Beat,
    /// Asks for a `Pong`.
    Ping,
    /// The sender is alive, and has already reported any failure that it knows of.
    Pong,
    WantDirectory,
    Directory {
        cards: Table,
    },
    /// One round of an all-gather.
    Blocks {
        number: u64,
        blocks: Table,
    },
    /// The communicator has failed. Each member passes this on once.
    Failure {
        error: Error,
    },
    /// The sender is leaving of its own accord.
    Goodbye,
    /// The sender has given the receiver up for silent.
    Expelled,
}

wire_enum!(Message {
    0 => Beat {},
    1 => Ping {},
    2 => Pong {},
    3 => WantDirectory {},
    4 => Directory { cards },
    5 => Blocks { number, blocks },
    6 => Failure { error },
    7 => Goodbye {},
    8 => Expelled {},
});
