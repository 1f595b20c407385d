//! Relates each rank's clock to this host's, from the round trips of questions.

use std::collections::BTreeMap;

/// What a rank's clock is ahead by at least and at most, around `time` on that clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    time: i128,
    least: i128,
    most: i128,
}

impl Bounds {
    /// The rank's clock read `time` between `asked` and `answered` on this host's.
    pub fn of(asked: u64, time: u64, answered: u64) -> Self {
        let [asked, time, answered] = [asked, time, answered].map(i128::from);
        Self { time, least: time - answered, most: time - asked }
    }

    /// What both say, or `None` if they are not of one clock.
    fn and(self, other: Self) -> Option<Self> {
        let (least, most) = (self.least.max(other.least), self.most.min(other.most));
        (least <= most).then_some(Self { least, most, ..self })
    }

    /// Adds another round trip. Where the clocks have drifted too far for both, the later counts.
    pub fn narrow(&mut self, later: Self) {
        *self = later.and(*self).unwrap_or(later);
    }

    /// Clocks count from their hosts' starts, so one that cannot be told from this host's is that.
    fn is_local(self) -> bool {
        (self.least..=self.most).contains(&0)
    }

    fn offset(self) -> i128 {
        if self.is_local() { 0 } else { (self.least + self.most) / 2 }
    }
}

/// Gives the ranks of each host the same bounds, where their answers allow that.
pub fn share_within_hosts<'a>(ranks: impl IntoIterator<Item = (&'a str, &'a mut Bounds)>) {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    ranks.into_iter().for_each(|(host, bounds)| hosts.entry(host).or_default().push(bounds));
    for ranks in hosts.into_values() {
        if let Some(common) = ranks.iter().try_fold(*ranks[0], |common, it| common.and(**it)) {
            ranks.into_iter().for_each(|bounds| *bounds = common);
        }
    }
}

/// A rank's clock, as measured before and after a recording.
#[derive(Default)]
pub struct Clock(pub [Option<Bounds>; 2]);

impl Clock {
    /// This host's time when the rank's was `time`. The clocks may drift at a steady rate.
    pub fn to_local(&self, time: u64) -> Option<i128> {
        let [first, last] = [self.0[0].or(self.0[1])?, self.0[1].or(self.0[0])?];
        let (time, span) = (i128::from(time), (last.time - first.time).max(1));
        let share = ((time - first.time) as f64 / span as f64).clamp(0.0, 1.0);
        Some(time - first.offset() - ((last.offset() - first.offset()) as f64 * share) as i128)
    }

    /// How far off [`to_local`](Self::to_local) may be, in nanoseconds.
    pub fn error(&self) -> u128 {
        let remote = self.0.iter().flatten().filter(|bounds| !bounds.is_local());
        remote.map(|bounds| bounds.most.abs_diff(bounds.least) / 2).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quickest_way_out_and_the_quickest_way_back_give_the_offset() {
        // The rank's clock is 5,000,000 ahead, and later 100 more. Each way takes 10 at best.
        let mut before = Bounds::of(1000, 5_001_010, 1900);
        before.narrow(Bounds::of(2000, 5_002_700, 2710));
        let clock = Clock([Some(before), Some(Bounds::of(12_590, 5_012_700, 12_610))]);
        assert_eq!(clock.to_local(5_002_700), Some(2700));
        assert_eq!(clock.to_local(5_007_700), Some(7650));
        assert_eq!(clock.error(), 10);
    }

    #[test]
    fn ranks_share_a_clock_only_if_their_answers_agree() {
        let (near, far) = (Bounds::of(100, 9110, 120), Bounds::of(100, 9190, 900));
        let mut bounds = [near, far, near, Bounds::of(100, 70_000, 120)];
        share_within_hosts(["a", "a", "b", "b"].into_iter().zip(&mut bounds));
        assert_eq!(bounds.map(Bounds::offset), [9000, 9000, 9000, 69_890]);
        assert_eq!(Bounds::of(100, 110, 900).offset(), 0);
    }
}
