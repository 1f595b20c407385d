//! Which ranks form P2P domains, and the path between each pair within one.
//!
//! All ranks work this out from the same inputs, and again after each path that has failed.

use std::collections::{HashMap, HashSet};

use ccl_core::transport::LinkClass;

/// The most ranks in a P2P domain that spans hosts.
const MAX_FABRIC_RANKS: usize = 72;

/// Names the GPUs that an NVLink fabric joins: the UUID of their cluster, and their partition of it.
pub type Clique = [u8; 20];

/// What the paths are chosen from.
pub struct Hardware<'a> {
    /// Each rank's host, named by its lowest rank.
    pub hosts: &'a [usize],
    /// Each rank's clique, if it may use that.
    pub cliques: Vec<Option<Clique>>,
    /// For two ranks of a host, the link over which they should use peer access, if they should.
    pub peer_link: &'a dyn Fn(usize, usize) -> Option<LinkClass>,
    pub allows_host_memory: bool,
}

/// What set-up has given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Fabric,
    PeerAccess,
}

pub struct Paths<'a> {
    hardware: Hardware<'a>,
    /// The pairs whose peer access has failed, lower rank first. A rank that is paired with itself
    /// has no device memory to share.
    failed: HashSet<[usize; 2]>,
    /// The ranks of each P2P domain, in order.
    domains: Vec<Vec<usize>>,
    domain_of: Vec<usize>,
}

impl<'a> Paths<'a> {
    pub fn new(hardware: Hardware<'a>) -> Self {
        let mut paths =
            Self { hardware, failed: HashSet::new(), domains: Vec::new(), domain_of: Vec::new() };
        paths.form_domains();
        paths
    }

    /// The ranks of the P2P domain of `rank`, in order.
    pub fn domain(&self, rank: usize) -> &[usize] {
        &self.domains[self.domain_of[rank]]
    }

    /// The ranks in the largest P2P domain.
    pub fn most_ranks(&self) -> usize {
        self.domains.iter().map(Vec::len).max().unwrap_or(1)
    }

    pub fn shares_host(&self, a: usize, b: usize) -> bool {
        self.hardware.hosts[a] == self.hardware.hosts[b]
    }

    /// Whether the P2P domain of `rank` spans hosts.
    pub fn uses_fabric(&self, rank: usize) -> bool {
        self.domain(rank).iter().any(|peer| !self.shares_host(rank, *peer))
    }

    /// The link between two ranks of a P2P domain, or from a rank to itself.
    pub fn link(&self, a: usize, b: usize) -> LinkClass {
        let (a, b) = (a.min(b), a.max(b));
        if [[a, a], [b, b], [a, b]].iter().any(|pair| self.failed.contains(pair)) {
            LinkClass::HostMemory
        } else if a == b {
            LinkClass::SameCard
        } else if self.shares_host(a, b) {
            (self.hardware.peer_link)(a, b).unwrap_or(LinkClass::HostMemory)
        } else {
            LinkClass::NvLink
        }
    }

    /// The slowest link among `ranks`.
    pub fn slowest_among(&self, ranks: &[usize]) -> LinkClass {
        let from =
            |(index, a): (usize, &usize)| ranks[index..].iter().map(|b| self.link(*a, *b)).max();
        ranks.iter().enumerate().filter_map(from).max().unwrap_or(LinkClass::SameCard)
    }

    /// The slowest link within any P2P domain.
    pub fn slowest(&self) -> LinkClass {
        self.domains.iter().map(|it| self.slowest_among(it)).max().unwrap_or(LinkClass::SameCard)
    }

    /// Stops using device memory between each of `pairs`. The result has what each has cost, or
    /// `None` if the pair was not using it.
    pub fn give_up(&mut self, pairs: &[[usize; 2]]) -> Vec<Option<Loss>> {
        let loss = |&[a, b]: &[usize; 2]| {
            let is_used =
                self.domain_of[a] == self.domain_of[b] && self.link(a, b) != LinkClass::HostMemory;
            is_used.then(|| if self.uses_fabric(a) { Loss::Fabric } else { Loss::PeerAccess })
        };
        let losses: Vec<_> = pairs.iter().map(loss).collect();
        for (&[a, b], loss) in pairs.iter().zip(&losses) {
            match loss {
                // No host memory joins hosts, so the whole domain falls apart into them.
                Some(Loss::Fabric) => {
                    let domain = &self.domains[self.domain_of[a]];
                    domain.iter().for_each(|rank| self.hardware.cliques[*rank] = None);
                }
                Some(Loss::PeerAccess) => _ = self.failed.insert([a.min(b), a.max(b)]),
                None => {}
            }
        }
        self.form_domains();
        losses
    }

    fn form_domains(&mut self) {
        let (mut domains, mut open) = (Vec::<Vec<usize>>::new(), HashMap::<Clique, usize>::new());
        for group in self.groups_within_hosts() {
            let clique = self.clique_of(&group);
            let has_room = |index: &usize| domains[*index].len() + group.len() <= MAX_FABRIC_RANKS;
            match clique.and_then(|clique| open.get(&clique).copied()).filter(has_room) {
                Some(index) => domains[index].extend(group),
                None => {
                    open.extend(clique.map(|clique| (clique, domains.len())));
                    domains.push(group);
                }
            }
        }
        self.domain_of = vec![0; self.hardware.hosts.len()];
        for (index, domain) in domains.iter_mut().enumerate() {
            domain.sort_unstable();
            domain.iter().for_each(|rank| self.domain_of[*rank] = index);
        }
        self.domains = domains;
    }

    /// A host is one group, unless pairs without peer access may not share host memory either.
    fn groups_within_hosts(&self) -> Vec<Vec<usize>> {
        let (mut groups, mut by_host) = (Vec::<Vec<usize>>::new(), HashMap::<_, Vec<usize>>::new());
        for (rank, host) in self.hardware.hosts.iter().enumerate() {
            let reaches = |peer: &usize| self.link(rank, *peer) != LinkClass::HostMemory;
            let suits = |index: &&usize| {
                self.hardware.allows_host_memory || groups[**index].iter().all(reaches)
            };
            let on_host = by_host.entry(host).or_default();
            match on_host.iter().find(suits) {
                Some(&index) => groups[index].push(rank),
                None => {
                    on_host.push(groups.len());
                    groups.push(vec![rank]);
                }
            }
        }
        groups
    }

    /// The clique that all of `group` can join.
    fn clique_of(&self, group: &[usize]) -> Option<Clique> {
        let cliques = &self.hardware.cliques;
        cliques[group[0]].filter(|clique| {
            group.iter().all(|rank| cliques[*rank] == Some(*clique))
                && self.slowest_among(group) <= LinkClass::NvLink
        })
    }
}

#[cfg(test)]
mod tests {
    use super::LinkClass::*;
    use super::*;

    fn racks<'a>(hosts: &'a [usize], clique: impl Fn(usize) -> u8) -> Paths<'a> {
        let cliques = (0..hosts.len()).map(|rank| Some([clique(rank); 20])).collect();
        let peer_link = &|_, _| Some(NvLink);
        Paths::new(Hardware { hosts, cliques, peer_link, allows_host_memory: true })
    }

    fn sizes(paths: &Paths<'_>) -> Vec<usize> {
        paths.domains.iter().map(Vec::len).collect()
    }

    #[test]
    fn a_clique_is_one_domain_of_up_to_72_ranks() {
        let hosts: Vec<_> = (0..152).map(|rank| rank / 4 * 4).collect();
        assert_eq!(sizes(&racks(&hosts, |_| 1)), [72, 72, 8]);
        assert_eq!(sizes(&racks(&hosts[..72], |rank| (rank / 4 % 2) as u8)), [36, 36]);
        assert_eq!(racks(&hosts, |_| 1).slowest(), NvLink);
    }

    #[test]
    fn a_fabric_that_fails_costs_only_its_own_domain() {
        let hosts: Vec<_> = (0..16).map(|rank| rank % 4).collect();
        let mut paths = racks(&hosts, |rank| (rank % 4 / 2) as u8);
        assert_eq!(paths.domain(0), [0, 1, 4, 5, 8, 9, 12, 13]);
        assert_eq!(paths.give_up(&[[3, 2], [0, 2]]), [Some(Loss::Fabric), None]);
        assert_eq!((sizes(&paths), paths.slowest()), (vec![8, 4, 4], NvLink));
    }

    #[test]
    fn giving_a_pair_up_twice_gains_nothing() {
        let mut paths = racks(&[0; 4], |_| 1);
        assert_eq!(paths.give_up(&[[2, 1]]), [Some(Loss::PeerAccess)]);
        assert_eq!([paths.link(1, 2), paths.link(1, 3)], [HostMemory, NvLink]);
        assert_eq!(paths.give_up(&[[1, 2], [3, 3]]), [None, Some(Loss::PeerAccess)]);
        assert_eq!([paths.link(0, 3), paths.link(0, 1)], [HostMemory, NvLink]);
    }
}
