//! Chooses between the eager and the CMA rendezvous protocol for a link's large payloads, by timing
//! both.
//!
//! A CMA read saves a copy, but pins each page. So it wins on huge pages and loses on small ones,
//! by margins that differ between machines. The tuner alternates between a long run of the faster
//! protocol and a short trial of the slower.

use std::time::Duration;

/// Below this, two copies cost less than the system call that saves one.
pub const MIN_CMA: usize = 16 << 10;
/// Eager copies reach their steady speed only after one lap of the ring.
const EAGER_TRIAL_BYTES: usize = 3 << 20;
const RENDEZVOUS_TRIAL_PAYLOADS: usize = 2;
/// The faster protocol runs this many times as long as the next trial of the slower.
const RUN_TO_TRIAL_RATIO: usize = 128;
/// A trial of a much slower protocol loses more time, so the run grows by up to this factor.
const MAX_RUN_FACTOR: u64 = 4;
/// An eager trial loses about as much time as this many bytes take.
const MAX_TRIAL_COST: usize = 1 << 20;
/// Reading the clock would show in the time of short payloads, so copies are timed only this often.
const BYTES_PER_TIMING: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The payload is copied through the ring.
    Eager,
    /// The receiver reads this process's memory.
    Rendezvous,
}

/// The cost of moving `len` bytes in `time`, in nanoseconds per MiB.
pub fn ns_per_mib(time: Duration, len: usize) -> u32 {
    (time.as_nanos() as u64)
        .saturating_mul(1 << 20)
        .checked_div(len as u64)
        .map_or(u32::MAX, |cost| cost.try_into().unwrap_or(u32::MAX))
}

/// The tuning state for payloads of similar length.
#[derive(Clone, Copy)]
struct SizeClass {
    /// The latest costs of each protocol. The lowest counts, since any measurement may have been
    /// preempted.
    costs: [[u32; 4]; 2],
    protocol: Protocol,
    is_trial: bool,
    /// Until the trial ends, or the next starts.
    bytes_left: usize,
    untimed_bytes: usize,
}

impl SizeClass {
    fn lowest_costs(&self) -> [u64; 2] {
        self.costs.map(|costs| costs.into_iter().min().map_or(0, u64::from))
    }

    /// By how much the next run is lengthened.
    fn run_factor(&self) -> usize {
        let [eager, rendezvous] = self.lowest_costs();
        let (faster, slower) = (eager.min(rendezvous).max(1), eager.max(rendezvous));
        (2 * slower / faster).saturating_sub(1).clamp(1, MAX_RUN_FACTOR) as usize
    }

    fn faster(&self) -> Protocol {
        let [eager, rendezvous] = self.lowest_costs();
        // A near tie goes to the eager protocol, which frees the sender sooner.
        if 9 * rendezvous < 8 * eager { Protocol::Rendezvous } else { Protocol::Eager }
    }
}

pub struct ProtocolTuner {
    classes: [SizeClass; 3],
}

impl Default for ProtocolTuner {
    fn default() -> Self {
        let class = SizeClass {
            costs: [[u32::MAX; 4]; 2],
            protocol: Protocol::Eager,
            is_trial: false,
            bytes_left: EAGER_TRIAL_BYTES,
            untimed_bytes: 0,
        };
        Self { classes: [class; 3] }
    }
}

/// Every length is at least [`MIN_CMA`].
impl ProtocolTuner {
    /// The protocol for the next payload.
    pub fn protocol(&self, len: usize) -> Protocol {
        self.classes[class_index(len)].protocol
    }

    /// Counts a payload, and returns whether to time it if it is sent eagerly.
    pub fn count(&mut self, len: usize) -> bool {
        let class = &mut self.classes[class_index(len)];
        class.bytes_left = class.bytes_left.saturating_sub(len);
        if class.bytes_left == 0 {
            let trial_bytes = |protocol| match protocol {
                Protocol::Eager => EAGER_TRIAL_BYTES,
                Protocol::Rendezvous => RENDEZVOUS_TRIAL_PAYLOADS * len,
            };
            let faster = class.faster();
            let slower =
                if faster == Protocol::Eager { Protocol::Rendezvous } else { Protocol::Eager };
            class.is_trial = !class.is_trial;
            (class.protocol, class.bytes_left) = match class.is_trial {
                true => (slower, trial_bytes(slower)),
                false => {
                    let trial_cost = trial_bytes(slower).min(MAX_TRIAL_COST) * class.run_factor();
                    (faster, RUN_TO_TRIAL_RATIO * trial_cost)
                }
            };
        }
        class.untimed_bytes = class.untimed_bytes.saturating_add(len);
        class.untimed_bytes >= BYTES_PER_TIMING
    }

    /// `cost` is what a payload has cost both ends.
    pub fn record(&mut self, len: usize, protocol: Protocol, cost: u32) {
        let class = &mut self.classes[class_index(len)];
        class.costs[protocol as usize].rotate_right(1);
        class.costs[protocol as usize][0] = cost;
        class.untimed_bytes = 0;
        if !class.is_trial {
            class.protocol = class.faster();
        }
    }
}

/// Each size class spans a factor of four, and the last has no upper limit.
#[inline]
fn class_index(len: usize) -> usize {
    ((len / MIN_CMA).max(1).ilog2() as usize / 2).min(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 128 << 10;

    /// How many of 10,000 payloads use each protocol, when the protocols have these costs.
    fn shares(tuner: &mut ProtocolTuner, costs: [u32; 2]) -> [usize; 2] {
        let mut shares = [0; 2];
        for _ in 0..10_000 {
            let protocol = tuner.protocol(LEN);
            if tuner.count(LEN) {
                tuner.record(LEN, protocol, costs[protocol as usize]);
            }
            shares[protocol as usize] += 1;
        }
        shares
    }

    #[test]
    fn a_much_slower_protocol_is_tried_less_often() {
        let trials = |costs| shares(&mut ProtocolTuner::default(), costs)[1];
        let (close, distant) = (trials([80, 90]), trials([80, 320]));
        assert!(0 < distant && 3 * distant < close, "{distant} trials against {close}");
    }

    #[test]
    fn the_faster_protocol_takes_over_whenever_the_machine_changes() {
        let mut tuner = ProtocolTuner::default();
        for (costs, faster) in [([80, 200], 0), ([80, 50], 1), ([30, 50], 0), ([400, 50], 1)] {
            let shares = shares(&mut tuner, costs);
            assert!(shares[faster] > 9_000, "{costs:?} gave {shares:?}");
        }
    }
}
