//! Each algorithm as a list of phases for the cost model. All hosts count as the fullest one.

use alloc::vec::Vec;

use super::cost::{CostSum, Estimate, Flow, Media, Medium, Phase};
use crate::planning::algorithm::{Across, Algorithm, Within, corners, powers_below};
use crate::planning::topology::Topology;
use crate::types::Collective::{self, *};

/// Groups of ranks that run one algorithm side by side.
#[derive(Clone, Copy)]
struct Level {
    /// The members of each group.
    size: u32,
    /// How many of them share a host.
    together: u32,
    groups: u32,
    /// The groups that have members on one host.
    groups_per_host: u32,
}

struct Model<'a> {
    media: &'a Media,
    phases: Vec<Phase>,
    /// Whether the phases being added reduce, and the blocks in each of their messages.
    folds: bool,
    span: u32,
}

pub(super) fn estimate(
    algorithm: Algorithm,
    collective: Collective,
    topology: &Topology,
    media: &Media,
) -> Estimate {
    let mut sum = CostSum::new(media);
    list(algorithm, collective, topology, media).into_iter().for_each(|phase| sum.add(phase));
    sum.finish(flow(algorithm, collective, topology), topology)
}

pub(super) fn list(
    algorithm: Algorithm,
    collective: Collective,
    topology: &Topology,
    media: &Media,
) -> Vec<Phase> {
    let mut model = Model { media, phases: Vec::new(), folds: collective.reduces(), span: 1 };
    match algorithm {
        Algorithm::TwoLevel(within, across) => {
            model.two_level(within, across, collective, topology)
        }
        _ => model.flat(algorithm, collective, topology),
    }
    model.phases.retain(|phase| phase.fan > 0 && phase.repeats > 0);
    model.phases
}

pub(super) fn flow(algorithm: Algorithm, collective: Collective, topology: &Topology) -> Flow {
    let pipelined = match algorithm {
        // Ranks that share a core cannot keep four lanes busy.
        Algorithm::Tree | Algorithm::TwoLevel(_, Across::Tree) => topology.ranks_per_core() == 1,
        Algorithm::TwoShot => false,
        _ => collective.is_rooted(),
    };
    if pipelined { Flow::Pipelined } else { Flow::Lockstep }
}

impl Model<'_> {
    fn flat(&mut self, algorithm: Algorithm, collective: Collective, topology: &Topology) {
        use Algorithm::*;
        let placement = &topology.placement;
        let all = Level {
            size: placement.ranks(),
            together: placement.most,
            groups: 1,
            groups_per_host: 1,
        };
        let scattered = Level { together: 1, groups_per_host: placement.most, ..all };
        // Rank order keeps neighbours on one host only if the launcher did.
        let by_rank = if placement.is_in_blocks() { all } else { scattered };
        // A hypercube's short edges stay within hosts only if each host is a face of it.
        let is_aligned = placement.fewest == placement.most && placement.most.is_power_of_two();
        let cube = if is_aligned || placement.hosts() == 1 { all } else { scattered };
        let inapplicable = || unreachable!("{algorithm} does not apply to {collective}");
        match collective {
            AllReduce | Barrier => match algorithm {
                OneShot => self.direct(all, 1),
                TwoShot => self.reduce_then_copy(|model| model.direct(all, 1)),
                Star => self.reduce_then_copy(|model| model.star(all, 1)),
                Ring => self.reduce_then_copy(|model| model.ring(all, 1)),
                Tree => self.reduce_then_copy(|model| model.double_tree(all)),
                Binomial => self.reduce_then_copy(|model| model.binomial(cube, false)),
                Doubling => self.doubling(cube),
                Halving => self.reduce_then_copy(|model| model.halving(cube)),
                Bruck | Pairwise | TwoLevel(..) => inapplicable(),
            },
            Broadcast | Reduce => match algorithm {
                OneShot => self.star(all, 1),
                TwoShot => {
                    self.direct(all, 1);
                    self.without_folding().star(all, 1);
                }
                Ring => self.chain(all, 1),
                Binomial => self.binomial(cube, false),
                _ => inapplicable(),
            },
            AllGather | ReduceScatter => match algorithm {
                OneShot => self.direct(all, 1),
                Ring => self.ring(all, 1),
                Bruck => self.bruck(by_rank),
                _ => inapplicable(),
            },
            Gather | Scatter => match algorithm {
                OneShot => self.star(all, 1),
                Ring => self.chain(all, all.size - 1),
                Binomial => self.binomial(by_rank, true),
                _ => inapplicable(),
            },
            AllToAll => match algorithm {
                OneShot => self.direct(all, 1),
                Pairwise => self.pairwise(all),
                _ => inapplicable(),
            },
            Send | Receive => inapplicable(),
        }
    }

    fn two_level(
        &mut self,
        within: Within,
        across: Across,
        collective: Collective,
        topology: &Topology,
    ) {
        let placement = &topology.placement;
        let (hosts, most) = (placement.hosts(), placement.most);
        let local = Level { size: most, together: most, groups: hosts, groups_per_host: 1 };
        let rails =
            |count| Level { size: hosts, together: 1, groups: count, groups_per_host: count };
        let spread = |model: &mut Self, times| match within {
            Within::Star => model.star(local, times),
            Within::Direct => model.direct(local, times),
            Within::Ring => model.ring(local, times),
        };
        match collective {
            Broadcast | Reduce => {
                match within {
                    Within::Star => self.star(local, 1),
                    Within::Ring => self.chain(local, 1),
                    Within::Direct => {
                        self.star(local, 1);
                        self.direct(local, 1);
                    }
                }
                let rails = rails(if within == Within::Direct { placement.fewest } else { 1 });
                match across {
                    Across::Ring => self.chain(rails, 1),
                    Across::OneShot => self.star(rails, 1),
                    _ => self.binomial(rails, false),
                }
            }
            AllGather | ReduceScatter => {
                spread(self, hosts);
                match across {
                    Across::OneShot => self.direct(rails(most), 1),
                    _ => self.ring(rails(placement.fewest), most.div_ceil(placement.fewest)),
                }
            }
            Gather | Scatter | AllToAll | Send | Receive => {
                unreachable!("no two-level algorithm applies to {collective}")
            }
            AllReduce | Barrier => {
                let (rails, (width, span)) =
                    (rails(within.slices(placement)), across.blocks_and_span(hosts));
                self.reduce_then_copy(|model| {
                    model.span = span;
                    spread(model, width / span);
                    model.span = 1;
                    match across {
                        Across::Ring => model.ring(rails, 1),
                        Across::Halving => model.halving(rails),
                        Across::Binomial => model.binomial(rails, false),
                        Across::Tree => model.double_tree(rails),
                        Across::TwoShot => model.direct(rails, 1),
                        Across::Doubling | Across::OneShot => {}
                    }
                });
                match across {
                    Across::Doubling => self.doubling(rails),
                    Across::OneShot => self.direct(rails, 1),
                    _ => {}
                }
            }
        }
    }

    /// Adds `half` twice: once reducing, and once in reverse, only copying.
    fn reduce_then_copy(&mut self, half: impl Fn(&mut Self)) {
        let folds = self.folds;
        half(self);
        half(self.without_folding());
        self.folds = folds;
    }

    fn without_folding(&mut self) -> &mut Self {
        self.folds = false;
        self
    }

    /// Every member sends `fan` messages and receives as many.
    fn exchange(&self, level: Level, medium: Medium, fan: u32) -> Phase {
        let each = |ranks: u32, groups: u32| u64::from(fan) * u64::from(ranks) * u64::from(groups);
        Phase {
            duplex: true,
            per_host: each(level.together, level.groups_per_host),
            in_job: each(level.size, level.groups),
            ..self.one_way(level, medium, fan)
        }
    }

    /// One member of each group sends `fan` messages, or receives them.
    fn one_way(&self, level: Level, medium: Medium, fan: u32) -> Phase {
        Phase {
            medium,
            fan,
            duplex: false,
            folds: self.folds,
            span: self.span,
            repeats: 1,
            turns: 1,
            per_host: u64::from(fan) * u64::from(level.groups_per_host),
            in_job: u64::from(fan) * u64::from(level.groups),
        }
    }

    /// The media and numbers of a member's peers. Waits for both overlap, so only one counts.
    fn peers(&self, level: Level) -> [(Medium, u32); 2] {
        let (mut near, remote) = (self.media.any, level.size - level.together);
        near.wait *= u128::from(remote == 0);
        [(near, level.together - 1), (self.media.across, remote)]
    }

    /// The medium between members that are `distance` apart.
    fn at(&self, level: Level, distance: u32, near: Medium) -> Medium {
        let is_near = level.size == level.together || 2 * distance <= level.together;
        if is_near { near } else { self.media.across }
    }

    fn direct(&mut self, level: Level, times: u32) {
        for (medium, fan) in self.peers(level) {
            self.phases.push(Phase {
                repeats: times,
                turns: times,
                ..self.exchange(level, medium, fan)
            });
        }
    }

    fn star(&mut self, level: Level, times: u32) {
        for (medium, fan) in self.peers(level) {
            self.phases.push(Phase {
                repeats: times,
                turns: times,
                ..self.one_way(level, medium, fan)
            });
        }
    }

    fn pairwise(&mut self, level: Level) {
        let remote = level.size - level.together;
        for (medium, peers) in [(self.media.any, level.together - 1), (self.media.across, remote)] {
            let fan = self.media.partners.min(peers);
            let turns = peers.div_ceil(fan.max(1));
            self.phases.push(Phase { repeats: turns, turns, ..self.exchange(level, medium, fan) });
        }
    }

    /// The slowest link limits the bandwidth, but every link adds its latency.
    fn ring(&mut self, level: Level, laps: u32) {
        let (near, hosts) = (self.media.ring, level.size.div_ceil(level.together));
        let mut medium = if hosts > 1 { self.media.across } else { near };
        let waits = medium.wait * u128::from(hosts) + near.wait * u128::from(level.size - hosts);
        medium.wait = waits / u128::from(level.size);
        let (turns, per_host) = (laps * (level.size - 1), level.groups_per_host.into());
        self.phases.push(Phase {
            repeats: turns,
            turns,
            per_host,
            ..self.exchange(level, medium, 1)
        });
    }

    /// The first link carries `turns` messages in each round.
    fn chain(&mut self, level: Level, turns: u32) {
        let hosts = level.size.div_ceil(level.together);
        for (medium, repeats) in
            [(self.media.ring, level.size - hosts), (self.media.across, hosts - 1)]
        {
            let hop = self.one_way(level, medium, 1);
            let in_job = hop.in_job * u64::from(turns.div_ceil(2));
            self.phases.push(Phase { duplex: level.size > 2, repeats, turns, in_job, ..hop });
        }
    }

    /// With `grows`, a message holds a segment for each rank below it.
    fn binomial(&mut self, level: Level, grows: bool) {
        let near = if grows { self.media.any } else { self.media.cube };
        for distance in powers_below(level.size) {
            let hop = self.one_way(level, self.at(level, distance, near), 1);
            let span = if grows { distance.min(level.size - distance) } else { 1 };
            let in_job = hop.in_job * u64::from((level.size + distance - 1) / (2 * distance));
            self.phases.push(Phase { span, in_job, ..hop });
        }
    }

    /// One direction of both trees. A member has two children in one, and is a leaf of the other.
    fn double_tree(&mut self, level: Level) {
        let depth = level.size.ilog2();
        let near = if level.size == level.together { depth } else { level.together.ilog2() };
        for (medium, repeats) in [(self.media.any, near), (self.media.across, depth - near)] {
            let hop = self.one_way(level, medium, 2);
            let in_job = hop.in_job * u64::from(level.size - 1) / u64::from(depth);
            // Tree edges span all distances, so a host's ranks have about two edges to other hosts.
            let per_host = hop.per_host * u64::from(level.together.min(2));
            self.phases.push(Phase { duplex: true, repeats, in_job, per_host, ..hop });
        }
    }

    fn doubling(&mut self, level: Level) {
        self.reduce_then_copy(|model| model.spare_members(level, 1));
        for distance in powers_below(corners(level.size)) {
            self.phases.push(self.exchange(level, self.at(level, distance, self.media.cube), 1));
        }
    }

    fn halving(&mut self, level: Level) {
        let corners = corners(level.size);
        self.spare_members(level, corners);
        for distance in powers_below(corners) {
            let medium = self.at(level, distance, self.media.cube);
            self.phases
                .push(Phase { span: corners / distance / 2, ..self.exchange(level, medium, 1) });
        }
    }

    /// The members that do not fit in a hypercube hand over their `span` blocks.
    fn spare_members(&mut self, level: Level, span: u32) {
        let spare = level.size - corners(level.size);
        let hop = self.one_way(level, self.at(level, 1, self.media.cube), spare.min(1));
        self.phases.push(Phase { span, in_job: hop.in_job * u64::from(spare), ..hop });
    }

    fn bruck(&mut self, level: Level) {
        let medium = self.at(level, level.size, self.media.any);
        for distance in powers_below(level.size) {
            let span = distance.min(level.size - distance);
            let per_host = u64::from(level.together.min(distance) * level.groups_per_host);
            self.phases.push(Phase { span, per_host, ..self.exchange(level, medium, 1) });
        }
    }
}
