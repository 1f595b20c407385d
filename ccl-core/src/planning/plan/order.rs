//! Keeps a collective to algorithms that reduce in one order, so that an element's result depends
//! neither on the call's size nor on its place in the buffer.

use alloc::collections::BTreeSet;

use super::Planner;
use crate::planning::algorithm::Algorithm::{self, *};
use crate::planning::algorithm::{Across, Within};
use crate::types::Collective;

/// One order has to serve all sizes, so it is chosen by its mean time at these.
const SIZES: [usize; 3] = [8 << 10, 512 << 10, 32 << 20];

impl Planner {
    /// Keeps those of the allowed algorithms for `collective` that share the quickest order of
    /// reduction. Unlike that of [`Planner::reproducible`], the order may follow the placement, so
    /// it suits any number of ranks. If no allowed algorithm has one order, nothing changes.
    #[doc(hidden)]
    #[must_use]
    pub fn in_one_order(mut self, collective: Collective) -> Self {
        let methods = &mut self.methods[collective as usize];
        let orders: BTreeSet<_> =
            methods.iter().filter_map(|it| order(it.algorithm, collective)).collect();
        let rating = |&candidate: &Algorithm| {
            let members =
                || methods.iter().filter(|it| order(it.algorithm, collective) == Some(candidate));
            let has_few_peers = members().any(|it| it.has_few_peers);
            let nanoseconds = |bytes| {
                let eligible = members().filter(|it| it.has_few_peers == has_few_peers);
                eligible.map(|it| it.plan(bytes).1 / 1000).fold(u128::MAX, u128::min)
            };
            let is_preferred = match collective {
                // With the others, a row's order also depends on the rank that receives it.
                Collective::ReduceScatter => {
                    matches!(candidate, OneShot | TwoLevel(_, Across::OneShot))
                }
                // The model does not know how quick the fused kernels are.
                _ => candidate == OneShot && self.topology.hosts() == 1,
            };
            let time = SIZES.map(nanoseconds).into_iter().fold(1, u128::saturating_mul);
            (!has_few_peers, !is_preferred, time)
        };
        if let Some(best) = orders.into_iter().min_by_key(rating) {
            methods.retain(|it| order(it.algorithm, collective) == Some(best));
        }
        self
    }

    /// Whether all plans for `collective` reduce in the same order.
    #[doc(hidden)]
    pub fn has_one_order(&self, collective: Collective) -> bool {
        let methods = &self.methods[collective as usize];
        let mut orders = methods.iter().map(|it| order(it.algorithm, collective));
        orders.next().flatten().is_some_and(|first| orders.all(|it| it == Some(first)))
    }
}

/// One algorithm that stands for all whose steps have the same sources, and so round alike. `None`
/// if the parts of a segment have different orders.
fn order(algorithm: Algorithm, collective: Collective) -> Option<Algorithm> {
    match algorithm {
        OneShot | TwoShot | Star => Some(OneShot),
        _ if collective != Collective::AllReduce => Some(algorithm),
        Doubling | Halving => Some(Doubling),
        Binomial => Some(Binomial),
        TwoLevel(Within::Star | Within::Direct, across) => {
            let across = match across {
                Across::OneShot | Across::TwoShot => Across::OneShot,
                Across::Doubling | Across::Halving => Across::Doubling,
                Across::Binomial => Across::Binomial,
                Across::Ring | Across::Tree => return None,
            };
            Some(TwoLevel(Within::Direct, across))
        }
        Ring | Tree | Bruck | Pairwise | TwoLevel(Within::Ring, _) => None,
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;
    use alloc::string::String;
    use alloc::sync::Arc;
    use alloc::vec::Vec;

    use super::*;
    use crate::planning::topology::Proximity;
    use crate::planning::topology::fixtures::{collectives, in_blocks, one_host, round_robin};
    use crate::planning::verify::verify;
    use crate::types::{Call, Counts, DataType};

    #[test]
    fn algorithms_of_one_order_reduce_every_part_by_the_same_steps() {
        let far = |a: usize, b: usize| {
            if a % 2 == b % 2 { Proximity::NumaNode } else { Proximity::OtherNode }
        };
        let clusters = [&[3, 1, 2][..], &[3, 5], &[2; 4], &[2; 5], &[1; 6]].map(in_blocks);
        let others = [round_robin(9, 4), in_blocks(&[4, 4]).with_proximity(far)];
        for topology in [2, 3, 4, 7].map(one_host).into_iter().chain(clusters).chain(others) {
            for collective in collectives().filter(|it| it.reduces()) {
                let mut known = BTreeMap::<_, Vec<String>>::new();
                for algorithm in Algorithm::all().filter(|it| it.applies(collective, &topology)) {
                    let Some(order) = order(algorithm, collective) else { continue };
                    let proof = verify(algorithm, collective, 1, &topology).unwrap();
                    let mut steps: Vec<_> = (0..).map_while(|block| proof.order(block)).collect();
                    steps.dedup();
                    let may_differ = collective == Collective::ReduceScatter
                        && !matches!(algorithm, OneShot | TwoLevel(_, Across::OneShot));
                    assert!(steps.len() == 1 || may_differ, "{algorithm}: {steps:?}");
                    assert_eq!(known.entry(order).or_insert(steps.clone()), &steps, "{algorithm}");
                }
            }
        }
    }

    #[test]
    fn a_job_of_any_size_gets_one_order_with_few_peers() {
        for hosts in [&[8][..], &[100], &[8; 2], &[8; 100], &[1; 1000], &[3, 1, 2]] {
            let topology = Arc::new(in_blocks(hosts));
            let on_gpus = Planner::for_gpus(topology.clone(), 8, |_| true);
            for planner in [Planner::new(topology), on_gpus] {
                for collective in collectives().filter(|it| it.reduces()) {
                    // A reduce-scatter among very many GPUs has only the ring.
                    let has_no_choice = planner.methods[collective as usize].len() == 1;
                    assert_eq!(planner.has_one_order(collective), has_no_choice);
                    let planner = planner.clone().in_one_order(collective);
                    assert!(planner.has_one_order(collective));
                    let order_at = |shift: u32| {
                        let call = Call::new(collective, DataType::BF16, Counts::Even(1 << shift));
                        let chosen = planner.candidates(&call)[0];
                        assert!(!chosen.has_many_peers, "{chosen:?}");
                        order(chosen.plan.algorithm, collective).unwrap()
                    };
                    assert_eq!((0..30).map(order_at).collect::<BTreeSet<_>>().len(), 1);
                }
            }
        }
    }
}
