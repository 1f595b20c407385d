//! The algorithms: pure functions from a collective, a topology and a rank to a [`Schedule`].

mod bruck;
mod direct;
mod group;
mod recursive;
mod ring;
#[cfg(test)]
mod tests;
mod tree;
mod two_level;

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;
use core::str::FromStr;

use group::{Group, Shares};
pub(crate) use recursive::corners;
use tree::Tree;
pub(crate) use tree::powers_below;
use two_level::TwoLevel;

use crate::planning::schedule::Operand::{Input, Output};
#[doc(inline)]
pub use crate::planning::schedule::Schedule;
use crate::planning::schedule::{Blocks, Lane, Step};
use crate::planning::topology::Topology;
use crate::types::Form::{Final, Raw};
use crate::types::{Collective, Error, Result, Side};

/// An algorithm for collectives. Each applies to only some of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[doc(alias = "NCCL_ALGO")]
pub enum Algorithm {
    /// Every value goes straight to each rank that needs it, and is reduced there in rank order.
    /// It applies to every collective.
    OneShot,
    /// Rank `r` reduces part `r` in rank order, and sends the result to all.
    TwoShot,
    /// Rank 0 reduces everything in rank order, and sends the result to all.
    Star,
    /// Ranks talk to their two neighbours only. With a root, it is a chain.
    Ring,
    /// A double binary tree: each rank is a leaf in at least one of the two.
    Tree,
    /// One binomial tree.
    Binomial,
    /// Recursive doubling.
    Doubling,
    /// Recursive halving, then doubling.
    #[doc(alias = "Rabenseifner")]
    Halving,
    /// Bruck's all-gather, and its reverse.
    Bruck,
    /// An all-to-all with one partner at a time.
    Pairwise,
    /// One algorithm within hosts and another between them.
    #[doc(alias = "hierarchical")]
    TwoLevel(Within, Across),
}

/// What [`Algorithm::TwoLevel`] does within a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[doc(alias("intra-node", "intranode"))]
pub enum Within {
    /// One leader rank carries all of the host's traffic to other hosts.
    Star,
    /// Each rank carries a slice between hosts, and exchanges it directly with its local peers.
    Direct,
    /// Each rank carries a slice between hosts, which goes round a ring of its local peers.
    Ring,
}

/// What [`Algorithm::TwoLevel`] does between hosts: the [`Algorithm`] of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs)]
#[doc(alias("inter-node", "internode"))]
pub enum Across {
    Doubling,
    Binomial,
    Halving,
    Ring,
    Tree,
    OneShot,
    TwoShot,
}

impl Algorithm {
    /// Every algorithm. Of two that cost the same, the planner takes the earlier.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        use Algorithm::*;
        let flat =
            [OneShot, TwoShot, Star, Ring, Tree, Binomial, Doubling, Halving, Bruck, Pairwise];
        let across =
            [Across::Doubling, Across::Binomial, Across::Halving, Across::Ring, Across::Tree];
        let pairs = [Within::Star, Within::Direct, Within::Ring]
            .into_iter()
            .flat_map(move |within| across.map(|across| TwoLevel(within, across)));
        let direct = [Across::OneShot, Across::TwoShot].map(|it| TwoLevel(Within::Direct, it));
        flat.into_iter().chain(pairs).chain(direct)
    }

    /// Such as `two-shot`, or `direct+ring` for [`Algorithm::TwoLevel`].
    pub fn name(self) -> &'static str {
        const TWO_LEVEL: [[&str; 3]; 7] = [
            ["star+doubling", "direct+doubling", "ring+doubling"],
            ["star+binomial", "direct+binomial", "ring+binomial"],
            ["star+halving", "direct+halving", "ring+halving"],
            ["star+ring", "direct+ring", "ring+ring"],
            ["star+tree", "direct+tree", "ring+tree"],
            ["star+one-shot", "direct+one-shot", "ring+one-shot"],
            ["star+two-shot", "direct+two-shot", "ring+two-shot"],
        ];
        match self {
            Self::OneShot => "one-shot",
            Self::TwoShot => "two-shot",
            Self::Star => "star",
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::Binomial => "binomial",
            Self::Doubling => "doubling",
            Self::Halving => "halving",
            Self::Bruck => "bruck",
            Self::Pairwise => "pairwise",
            Self::TwoLevel(within, across) => TWO_LEVEL[across as usize][within as usize],
        }
    }

    /// Whether [`Algorithm::schedule`] gives a schedule.
    pub fn applies(self, collective: Collective, topology: &Topology) -> bool {
        use Collective::*;
        let has_enough_ranks = match self {
            Self::OneShot => true,
            Self::TwoLevel(..) => topology.ranks() > 1 && topology.placement.has_two_levels(),
            _ => topology.ranks() > 1,
        };
        let is_implemented = match collective {
            AllReduce => match self {
                Self::Bruck | Self::Pairwise => false,
                Self::TwoLevel(within, Across::OneShot | Across::TwoShot) => {
                    within == Within::Direct
                }
                _ => true,
            },
            Barrier => matches!(
                self,
                Self::OneShot
                    | Self::Star
                    | Self::Binomial
                    | Self::Doubling
                    | Self::TwoLevel(Within::Star, Across::Doubling | Across::Binomial)
            ),
            Broadcast | Reduce => matches!(
                self,
                Self::OneShot
                    | Self::TwoShot
                    | Self::Ring
                    | Self::Binomial
                    | Self::TwoLevel(_, Across::Ring | Across::Binomial)
                    | Self::TwoLevel(Within::Direct, Across::OneShot)
            ),
            AllGather | ReduceScatter => match self {
                Self::OneShot | Self::Ring | Self::Bruck => true,
                Self::TwoLevel(Within::Direct | Within::Ring, Across::Ring) => true,
                Self::TwoLevel(Within::Direct, Across::OneShot) => topology.placement.is_even(),
                _ => false,
            },
            Gather | Scatter => matches!(self, Self::OneShot | Self::Ring | Self::Binomial),
            AllToAll => matches!(self, Self::OneShot | Self::Pairwise),
            Send | Receive => false,
        };
        has_enough_ranks && is_implemented
    }

    /// Whether each element is reduced in a single step, with all ranks as its sources in rank
    /// order. The result is then the same for every size and placement.
    pub fn reduces_in_rank_order(self) -> bool {
        matches!(self, Self::OneShot | Self::TwoShot | Self::Star)
    }

    /// Whether on `topology`, each step joins neighbouring subtrees of the balanced binary tree
    /// over the ranks. That needs far fewer links than a single step does.
    pub(crate) fn reduces_in_subtrees(self, topology: &Topology) -> bool {
        let placement = match self {
            Self::Doubling | Self::Halving => &topology.cube,
            Self::TwoLevel(
                Within::Star | Within::Direct,
                Across::Doubling | Across::Halving | Across::OneShot | Across::TwoShot,
            ) if topology.placement.is_even() => &topology.placement,
            _ => return false,
        };
        placement.ranks().is_power_of_two() && placement.order.is_sorted()
    }

    pub(crate) fn channels(self) -> u8 {
        match self {
            Self::TwoLevel(_, Across::Tree) => 4,
            Self::Tree => 2,
            _ => 1,
        }
    }

    /// The blocks per segment.
    pub(crate) fn parts(self, collective: Collective, topology: &Topology) -> u32 {
        use Collective::*;
        let placement = &topology.placement;
        match collective {
            AllReduce => match self {
                Self::TwoShot | Self::Ring => placement.ranks(),
                Self::Tree => 2,
                Self::Halving => corners(placement.ranks()),
                Self::TwoLevel(within, across) => {
                    within.slices(placement) * across.blocks_and_span(placement.hosts()).0
                }
                _ => 1,
            },
            Broadcast | Reduce if self == Self::TwoShot => placement.ranks(),
            Broadcast | Reduce if matches!(self, Self::TwoLevel(Within::Direct, _)) => {
                placement.fewest
            }
            Broadcast | Reduce | AllGather | ReduceScatter | Gather | Scatter | AllToAll
            | Barrier | Send | Receive => 1,
        }
    }

    /// What `rank` does, or `None` if the algorithm does not apply or there is no such rank or
    /// root. The schedule is right both in place and out of place.
    pub fn schedule(
        self,
        collective: Collective,
        root: usize,
        topology: &Topology,
        rank: usize,
    ) -> Option<Schedule> {
        let ranks = topology.ranks();
        if !self.applies(collective, topology) || rank >= ranks || root >= ranks {
            return None;
        }
        let root = if collective.is_rooted() { root as u32 } else { 0 };
        let mut lanes = self.lanes(collective, root, topology, rank as u32)?;
        lanes.retain(|lane| !lane.is_empty());
        let per_rank = collective.is_per_rank(Side::Input) || collective.is_per_rank(Side::Output);
        let parts = self.parts(collective, topology);
        let blocks = parts * if per_rank { ranks as u32 } else { 1 };
        Some(Schedule { parts, blocks, lanes, channels: self.channels() })
    }

    /// `None` if the algorithm has no implementation of `collective`.
    fn lanes(
        self,
        collective: Collective,
        root: u32,
        topology: &Topology,
        rank: u32,
    ) -> Option<Vec<Lane>> {
        use Collective::*;
        let placement = &topology.placement;
        let by_rank = &Group::by_rank(placement.ranks(), rank);
        let from_root = &by_rank.starting_at(root);
        let order = &match self {
            Self::Ring => Group::in_ring(topology, rank, root),
            _ => Group::in_cube(topology, rank, root),
        };
        let (whole, result) = (Blocks::one(0), Output.holding(Final));
        let parts = |at| Shares::consecutive(0, at);
        let spanning = |algorithm| match algorithm {
            Self::Ring => Tree::Chain,
            Self::OneShot => Tree::Star,
            _ => Tree::Binomial,
        };
        let levels = |within| TwoLevel::new(placement, rank, within);

        let mut only = Lane::default();
        let lane = &mut only;
        if by_rank.len == 1 {
            let form = match collective {
                AllReduce | Reduce | ReduceScatter | Barrier => Raw,
                Broadcast | AllGather | Gather | Scatter | AllToAll => Final,
                Send | Receive => return None,
            };
            lane.push(Step::reduce(whole, [Input.holding(form)], [Output], Final));
            return Some(vec![only]);
        }
        match collective {
            AllReduce | Barrier => match self {
                Self::OneShot => direct::all_reduce(lane, by_rank, 0, Input),
                Self::TwoShot => direct::all_reduce_in_parts(lane, by_rank, 0, Input),
                Self::Star => Tree::Star.all_reduce(lane, by_rank, whole, Input),
                Self::Ring => ring::all_reduce(lane, order, 0, Input),
                Self::Tree => return Some(tree::double_all_reduce(order).collect()),
                Self::Binomial => Tree::Binomial.all_reduce(lane, order, whole, Input),
                Self::Doubling => recursive::doubling(lane, order, 0, Input),
                Self::Halving => recursive::halving(lane, order, 0, Input),
                Self::TwoLevel(within, across) => return Some(levels(within).all_reduce(across)),
                Self::Bruck | Self::Pairwise => return None,
            },
            Reduce => match self {
                Self::OneShot => direct::reduce(lane, by_rank, root),
                Self::TwoShot => direct::reduce_in_parts(lane, by_rank, root),
                Self::Ring | Self::Binomial => {
                    spanning(self).reduce(lane, order, whole, Input, result)
                }
                Self::TwoLevel(within, across) => {
                    levels(within).reduce(lane, root, spanning(across.flat()))
                }
                _ => return None,
            },
            Broadcast => match self {
                Self::OneShot => Tree::Star.broadcast(lane, from_root, whole, Input),
                Self::TwoShot => direct::broadcast_in_parts(lane, from_root),
                Self::Ring | Self::Binomial => spanning(self).broadcast(lane, order, whole, Input),
                Self::TwoLevel(within, across) => {
                    levels(within).broadcast(lane, root, spanning(across.flat()))
                }
                _ => return None,
            },
            AllGather => match self {
                Self::OneShot => direct::all_gather(lane, by_rank, &parts(Input)),
                Self::Ring => ring::all_gather(lane, order, &Shares::segments(order)),
                Self::Bruck => bruck::all_gather(lane, by_rank),
                Self::TwoLevel(within, across) => levels(within).all_gather(lane, across),
                _ => return None,
            },
            ReduceScatter => match self {
                Self::OneShot => direct::reduce_scatter(lane, by_rank, &parts(Input), result),
                Self::Ring => ring::reduce_scatter(lane, order, &Shares::segments(order), result),
                Self::Bruck => bruck::reduce_scatter(lane, by_rank),
                Self::TwoLevel(within, across) => levels(within).reduce_scatter(lane, across),
                _ => return None,
            },
            Gather => match self {
                Self::OneShot => direct::gather(lane, from_root),
                Self::Ring => ring::gather(lane, order),
                Self::Binomial => tree::binomial_gather(lane, from_root),
                _ => return None,
            },
            Scatter => match self {
                Self::OneShot => direct::scatter(lane, from_root),
                Self::Ring => ring::scatter(lane, order),
                Self::Binomial => tree::binomial_scatter(lane, from_root),
                _ => return None,
            },
            AllToAll => match self {
                Self::OneShot => direct::all_to_all(lane, by_rank),
                Self::Pairwise => direct::pairwise(lane, by_rank),
                _ => return None,
            },
            Send | Receive => return None,
        }
        Some(vec![only])
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Takes an [`Algorithm::name`], in any letter case.
impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::all().find(|it| it.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| {
            let names: Vec<_> = Self::all().map(Self::name).collect();
            Error::invalid(
                format_args!("there is no algorithm {text:?}"),
                format_args!("name one of {}", names.join(", ")),
            )
        })
    }
}
