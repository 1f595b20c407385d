//! The calls that no executor posts: splits, shrinks and grows, and the replays that wait.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::hash::Hasher;

use siphasher::sip::SipHasher13;

use super::record::{CallRecord, ChildKind, Series, has_reached};
use crate::types::Signature;

const ENDED_KEPT: usize = 16;

/// A call that makes a communicator from another.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ChildCall<'a> {
    /// By all ranks.
    Split,
    /// By all ranks, to this size.
    Grow(usize),
    /// By the survivors.
    Shrink,
    /// By the ranks that are not in this list.
    ShrinkExcluding(&'a [usize]),
    /// By all ranks. It makes no communicator, but gathers as those calls do.
    Suspend,
    /// Likewise.
    Resume,
    /// By all ranks, for the processes that wait to join.
    Admit,
}

/// A graph's replay that has waited long for one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplayWait {
    series: Series,
    signature: [u64; 2],
    peer: usize,
}

impl ReplayWait {
    /// `sends` counts only if `signature` is that of a message.
    pub fn new(signature: Signature, peer: usize, sends: bool) -> Self {
        let series = match (signature.is_message(), sends) {
            _ if signature.is_one_sided() => Series::OneSided { peer },
            (false, _) => Series::Collectives,
            (true, true) => Series::Sends { peer },
            (true, false) => Series::Receives { peer },
        };
        Self { series, signature: bytemuck::cast(signature.for_whole_call()), peer }
    }
}

#[derive(Default)]
pub(super) struct RareCalls {
    pub ended: VecDeque<CallRecord>,
    pub child: Option<CallRecord>,
    /// The ranks that take no part in `child`, in order.
    pub excluded: Vec<usize>,
    /// The sequence number of each series' latest child.
    pub sequences: BTreeMap<Series, u32>,
    pub replays: Vec<CallRecord>,
    /// The ranks that `replays` wait for.
    pub awaited: Vec<usize>,
}

impl RareCalls {
    pub fn start_child(&mut self, call: ChildCall<'_>, number: u64, caller: u64) {
        self.excluded.clear();
        let (kind, count, set) = match call {
            ChildCall::Split => (ChildKind::Split, 0, 0),
            ChildCall::Grow(size) => (ChildKind::Grow, size, 0),
            ChildCall::Admit => (ChildKind::Admit, 0, 0),
            ChildCall::Suspend => (ChildKind::Suspend, 0, 0),
            ChildCall::Resume => (ChildKind::Resume, 0, 0),
            ChildCall::Shrink => (ChildKind::Shrink, 0, 1),
            ChildCall::ShrinkExcluding(excluded) => {
                self.excluded.extend(excluded);
                self.excluded.sort_unstable();
                self.excluded.dedup();
                let mut hasher = SipHasher13::new();
                self.excluded.iter().for_each(|rank| hasher.write_usize(*rank));
                (ChildKind::Shrink, self.excluded.len(), hasher.finish() as u32 | 2)
            }
        };
        let series = Series::Children { set };
        let sequence = self.sequences.entry(series).or_default();
        *sequence = sequence.wrapping_add(1);
        let signature = Signature::from_parts((*sequence, kind as u32, count as u64));
        self.child =
            Some(CallRecord { number, signature, series, is_finished: false, caller, launch: 0 });
    }

    pub fn end_child(&mut self, has_succeeded: bool) {
        if let Some(child) = self.child.take() {
            self.add_ended(CallRecord { is_finished: has_succeeded, ..child });
        }
    }

    pub fn set_replays(&mut self, waits: impl Iterator<Item = ReplayWait>, number: u64) {
        let mut latest = BTreeMap::<Series, (Signature, Vec<usize>)>::new();
        for ReplayWait { series, signature, peer } in waits {
            let signature: Signature = bytemuck::cast(signature);
            let known = latest.entry(series).or_insert((signature, Vec::new()));
            if !has_reached(known.0.sequence(), signature.sequence()) {
                *known = (signature, Vec::new());
            }
            known.1.extend((known.0 == signature).then_some(peer));
        }
        let mut before: BTreeMap<_, _> = self.replays.drain(..).map(|it| (it.series, it)).collect();
        self.awaited.clear();
        for (series, (signature, peers)) in latest {
            let (caller, launch) = (0, CallRecord::REPLAY);
            let call = CallRecord { number, signature, series, is_finished: false, caller, launch };
            let goes_on = before.get(&series).is_some_and(|it| it.is_like(&call));
            self.replays.push(goes_on.then(|| before.remove(&series)).flatten().unwrap_or(call));
            self.awaited.extend(peers);
        }
        // A wait whose reports were held up may have been taken for ended.
        self.ended.retain(|it| !it.is_replay() || !self.replays.iter().any(|on| on.is_like(it)));
        before.into_values().for_each(|it| self.add_ended(CallRecord { is_finished: true, ..it }));
        self.awaited.sort_unstable();
        self.awaited.dedup();
    }

    fn add_ended(&mut self, call: CallRecord) {
        if self.ended.len() == ENDED_KEPT {
            self.ended.pop_front();
        }
        self.ended.push_back(call);
    }
}
