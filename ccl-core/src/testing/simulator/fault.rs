//! What goes wrong in a job, and when.

use alloc::vec::Vec;
use core::time::Duration;

use super::random::Random;
use super::world::{Event, PEER_TIMEOUT, Status, World};
use crate::types::{Error, ErrorKind};

/// A freeze or a partition up to this long must go unnoticed, even if several follow each other.
const BRIEF: Duration = Duration::from_millis(300);

/// How bad a fault is, which decides the invariants that the job must still keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// No rank may see an error.
    #[default]
    None,
    /// Survivors must name a rank that crashed, and go on.
    Crash,
    /// Some ranks may have to give up.
    Severe,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash,
    Abort,
    /// For this long, or for good.
    Freeze(Option<Duration>),
    Partition(Option<Duration>),
}

#[derive(Default)]
pub struct Faults {
    /// Each with the number of the event that it precedes, last first. Counting events, and not
    /// time, aims them at the moments when much is going on.
    planned: Vec<(u64, Fault)>,
    /// A process, and the step at which it makes another call than the rest.
    pub mistake: Option<(usize, usize)>,
    pub injected: usize,
    pub severity: Severity,
}

impl Faults {
    pub fn random(random: &mut Random, size: usize) -> Self {
        let only_crashes = random.one_in(3);
        // About the events of one all-gather. Set-up takes eight times that, and the calls as much.
        let unit = 3 * size * (size.ilog2() as usize + 1);
        let (mut planned, mut event) = (Vec::new(), random.pick(&[0, 6, 6, 6]) * unit);
        for number in 0..random.below(6) {
            let units = if number == 0 { 10 } else { random.pick(&[1, 4, 12]) };
            event += random.below(units * unit);
            let length = match random.below(3) {
                0 => Some(random.time(BRIEF)),
                1 => Some(PEER_TIMEOUT * random.below(300) as u32 / 100),
                _ => None,
            };
            let (freeze, partition) = (Fault::Freeze(length), Fault::Partition(length));
            let any = random.pick(&[
                Fault::Crash,
                Fault::Crash,
                Fault::Abort,
                freeze,
                partition,
                partition,
            ]);
            planned.insert(0, (event as u64, if only_crashes { Fault::Crash } else { any }));
        }
        let errs = !only_crashes && random.one_in(5);
        let mistake = errs.then(|| (random.below(size), random.below(3)));
        Self { planned, mistake, ..Self::default() }
    }

    pub fn count(&mut self, severity: Severity) {
        (self.injected, self.severity) = (self.injected + 1, self.severity.max(severity));
    }
}

impl World {
    /// Injects a fault, if one is due. Returns the process that it has killed.
    pub(super) fn inject_fault(&mut self) -> Option<usize> {
        let (_, fault) = self.faults.planned.pop_if(|(event, _)| *event <= self.events)?;
        let process = self.random.below(self.processes.len());
        // Rank 0 leads every agreement, so it is the most interesting victim.
        let first = self.processes.iter().position(|it| it.status == Status::Running)?;
        let process = if self.random.one_in(4) { first } else { process };
        if self.processes[process].status != Status::Running {
            return None;
        }
        self.note(format_args!("FAULT {fault:?} at process {process}"));
        let passes = |length: Option<Duration>| length.is_some_and(|length| length <= BRIEF);
        self.faults.count(match fault {
            Fault::Crash => Severity::Crash,
            Fault::Freeze(length) | Fault::Partition(length) if passes(length) => Severity::None,
            _ => Severity::Severe,
        });
        match fault {
            Fault::Crash => self.crash(process),
            Fault::Abort => self.abort(process),
            Fault::Freeze(length) => self.freeze(process, length),
            Fault::Partition(length) => self.partition(process, length),
        }
        matches!(fault, Fault::Crash).then_some(process)
    }

    fn crash(&mut self, process: usize) {
        self.processes[process].status = Status::Crashed;
        self.awaited -= 1;
        for node in self.processes[process].nodes.clone() {
            self.lose_last_frames(node);
            self.close_node(node);
        }
    }

    fn abort(&mut self, process: usize) {
        let error = Error::new(ErrorKind::Aborted, "the application aborted", "start again");
        self.processes[process].abort.fail(error.clone());
        for node in self.processes[process].nodes.clone() {
            self.nodes[node].health.fail(error.clone());
            self.act(node, |_| ());
        }
        self.wake(process);
    }

    fn freeze(&mut self, process: usize, length: Option<Duration>) {
        match length {
            Some(length) => self.schedule(self.now + length, Event::Thaw { process }),
            None => self.awaited -= 1,
        }
        self.processes[process].status = length.map_or(Status::Stopped, |_| Status::Frozen);
    }

    pub(super) fn thaw(&mut self, process: usize) {
        self.note(format_args!("process {process} is thawed"));
        self.processes[process].status = Status::Running;
        self.release_held();
    }

    /// Partitions `process` and some others from the rest. Partitions add up until one heals.
    fn partition(&mut self, process: usize, length: Option<Duration>) {
        let rarity = self.random.pick(&[2, 100]);
        for (index, other) in self.processes.iter_mut().enumerate() {
            other.side = other.side << 1 | u8::from(index == process || self.random.one_in(rarity));
        }
        let sides: Vec<_> = self.processes.iter().map(|it| it.side).collect();
        self.note(format_args!("the sides are {sides:?}"));
        if let Some(length) = length {
            self.schedule(self.now + length, Event::Heal);
        }
    }

    pub(super) fn heal(&mut self) {
        self.note(format_args!("the partition has healed"));
        self.processes.iter_mut().for_each(|process| process.side = 0);
        self.release_held();
    }
}
