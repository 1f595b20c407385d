//! What goes wrong in a job, and when.

use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use super::random::Random;
use super::world::{Event, PEER_TIMEOUT, Status, World};
use crate::types::{Error, ErrorKind};

/// Freezes and partitions up to this long must not even hinder the recovery from a crash.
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
    /// A partition in which connections fail at once, and so do dials.
    Outage(Option<Duration>),
    /// The same, but a firewall answers for the other hosts, as if their ranks had died.
    Firewall(Option<Duration>),
    /// Of one control connection of the process, or of all.
    Reset,
}

/// What the present partition does to a dial.
#[derive(Clone, Copy, Default)]
pub enum Blockage {
    #[default]
    Drops,
    GivesErrors,
    Rejects,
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
    pub blockage: Blockage,
    /// The latest run of freezes and partitions with too little time between them to catch up.
    disturbance: Option<Range<Duration>>,
    has_long_disturbance: bool,
    /// Until then, some ranks may have no connection that works.
    reconnected_at: Duration,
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
            let length = match random.below(4) {
                0 => Some(random.time(BRIEF)),
                2 => Some(PEER_TIMEOUT * random.below(100) as u32 / 100),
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
                Fault::Outage(length),
                Fault::Firewall(length),
                Fault::Reset,
                Fault::Reset,
            ]);
            planned.insert(0, (event as u64, if only_crashes { Fault::Crash } else { any }));
        }
        let errs = !only_crashes && random.one_in(5);
        let mistake = errs.then(|| (random.below(size), random.below(3)));
        Self { planned, mistake, ..Self::default() }
    }

    pub fn count(&mut self, severity: Severity) {
        (self.injected, self.severity) = (self.injected + 1, self.severity.max(severity));
        // After a long silence, a rank that has crashed cannot be told from one that has gone on.
        if self.severity == Severity::Crash && self.has_long_disturbance {
            self.severity = Severity::Severe;
        }
    }

    /// A process that exits cannot send its goodbye again, and then looks as if it died.
    pub fn note_goodbye(&mut self, now: Duration) {
        if now < self.reconnected_at {
            self.severity = Severity::Severe;
        }
    }

    fn lacks_lifelines(&self, now: Duration) -> bool {
        !self.reconnected_at.is_zero() && now < self.reconnected_at + PEER_TIMEOUT / 5
    }

    /// The severity of a freeze or a partition that starts `now`.
    fn disturb(&mut self, now: Duration, length: Option<Duration>) -> Severity {
        let Some(length) = length else { return Severity::Severe };
        let earlier = self.disturbance.take().filter(|run| now < run.end + PEER_TIMEOUT);
        let Range { start, end } = earlier.unwrap_or(now..now);
        let end = end.max(now + length);
        self.disturbance = Some(start..end);
        if now < self.reconnected_at {
            self.reconnected_at += length;
        }
        self.has_long_disturbance |= length > BRIEF;
        let passes = !self.has_long_disturbance || end - start < PEER_TIMEOUT;
        if passes { Severity::None } else { Severity::Severe }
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
        let severity = match fault {
            // Until its lifelines are back, a rank that crashes is only silent.
            Fault::Crash if self.faults.lacks_lifelines(self.now) => Severity::Severe,
            Fault::Crash => Severity::Crash,
            Fault::Abort | Fault::Firewall(_) => Severity::Severe,
            Fault::Freeze(length) | Fault::Partition(length) | Fault::Outage(length) => {
                self.faults.disturb(self.now, length)
            }
            Fault::Reset => Severity::None,
        };
        self.faults.count(severity);
        match fault {
            Fault::Crash => self.crash(process),
            Fault::Abort => self.abort(process),
            Fault::Freeze(length) => self.freeze(process, length),
            Fault::Partition(length) => self.partition(process, length),
            Fault::Outage(length) => self.outage(process, length, Blockage::GivesErrors),
            Fault::Firewall(length) => self.outage(process, length, Blockage::Rejects),
            Fault::Reset => self.reset(process),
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

    fn outage(&mut self, process: usize, length: Option<Duration>, blockage: Blockage) {
        self.partition(process, length);
        self.faults.blockage = blockage;
        self.crossing_connections().into_iter().for_each(|it| self.break_connection(it));
        self.expect_reconnection(length.unwrap_or_default() + PEER_TIMEOUT / 5);
    }

    fn reset(&mut self, process: usize) {
        let is_its = |node: &usize| self.nodes[*node].process == process;
        let mut chosen = self.live_connections();
        chosen.retain(|connection| self.connections[*connection].nodes.iter().any(is_its));
        if !chosen.is_empty() && self.random.one_in(2) {
            chosen = [self.random.pick(&chosen)].into();
        }
        chosen.into_iter().for_each(|connection| self.break_connection(connection));
        let disturbed = self.faults.disturbance.as_ref().map(|it| it.end.saturating_sub(self.now));
        self.expect_reconnection(disturbed.unwrap_or_default() + 6 * (self.latency + self.jitter));
    }

    fn expect_reconnection(&mut self, within: Duration) {
        self.faults.reconnected_at = self.faults.reconnected_at.max(self.now + within);
    }

    fn crossing_connections(&self) -> Vec<usize> {
        let crosses = |connection: &usize| self.is_partitioned(self.connections[*connection].nodes);
        self.live_connections().into_iter().filter(crosses).collect()
    }

    /// TCP doubles its wait after each loss, so a connection may stay quiet for as long again.
    pub(super) fn heal(&mut self) {
        self.note(format_args!("the partition has healed"));
        let start = self.faults.disturbance.as_ref().map_or(self.now, |run| run.start);
        if self.faults.has_long_disturbance && self.random.one_in(2) {
            for connection in self.crossing_connections() {
                self.connections[connection].is_backing_off = true;
                self.schedule(self.now + (self.now - start), Event::Retransmit { connection });
            }
            self.expect_reconnection(PEER_TIMEOUT / 2);
        }
        self.processes.iter_mut().for_each(|process| process.side = 0);
        self.faults.blockage = Blockage::Drops;
        self.release_held();
    }

    pub(super) fn retransmit(&mut self, connection: usize) {
        self.connections[connection].is_backing_off = false;
        self.release_held();
    }
}
