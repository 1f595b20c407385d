//! The control messages between the members of a communicator.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::Table;
use super::agreement::Fact;
use super::deadlock::Probe;
use super::gather::Set;
use super::report::Report;
use super::survey::Topic;
use super::wire::wire_enum;
use crate::types::{CallRecord, Error, Series, Signature};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// The sender is alive.
    Heartbeat,
    WantDirectory,
    Directory {
        peer_infos: Table,
    },
    /// One round of an all-gather among the ranks that are not excluded.
    Blocks {
        set: Set,
        number: u64,
        blocks: Table,
    },
    /// The sender has waited for a while in all-gather `number`.
    Gathering {
        set: Set,
        number: u64,
    },
    /// The answer of a rank that is in the same all-gather: it waits for `late` in turn.
    GatherWaits {
        set: Set,
        number: u64,
        late: usize,
    },
    /// The sender has given up a shrink, and takes no part in attempts before `attempt`.
    GaveUp {
        attempt: u32,
        error: Error,
    },
    /// The communicator has failed. Each member forwards this once.
    Failure {
        error: Error,
    },
    /// The sender is leaving in good order, after `sent` other messages and these calls.
    Goodbye {
        sent: u64,
        finished: Vec<(Series, u32)>,
    },
    /// The receiver is no longer a member, and may not continue alone.
    Expelled,
    /// The sender is no longer a member, and will not continue.
    Withdrawn,
    /// No rank may continue with this communicator. Each member forwards this once.
    Disbanded,
    Facts {
        facts: Vec<Fact>,
    },
    /// The sender's latest collectives, and the call of many ranks that it waits in.
    Recent {
        collectives: Vec<Signature>,
        waiting: Option<CallRecord>,
    },
    Probe {
        probe: Probe,
    },
    /// Asks for the reports of `span` ranks, from the receiver up. `path` leads back to the asker.
    Question {
        query: u64,
        path: Vec<usize>,
        span: usize,
        topic: Topic,
    },
    Answer {
        query: u64,
        path: Vec<usize>,
        report: Box<Report>,
    },
    /// The sender wants a link for one-sided calls, or agrees to one.
    Link {
        address: Vec<u8>,
    },
    WantWindow {
        window: u32,
    },
    /// The length of the sender's window, or `None` once it has been deregistered.
    Window {
        window: u32,
        len: Option<u64>,
    },
}

wire_enum!(Message {
    0 => Heartbeat {},
    1 => WantDirectory {},
    2 => Directory { peer_infos },
    3 => Blocks { set, number, blocks },
    4 => Failure { error },
    5 => Goodbye { sent, finished },
    6 => Expelled {},
    7 => Facts { facts },
    8 => Recent { collectives, waiting },
    9 => Probe { probe },
    10 => Question { query, path, span, topic },
    11 => Answer { query, path, report },
    12 => Disbanded {},
    20 => Withdrawn {},
    40 => Gathering { set, number },
    41 => GatherWaits { set, number, late },
    42 => GaveUp { attempt, error },
    60 => Link { address },
    61 => WantWindow { window },
    62 => Window { window, len },
});
