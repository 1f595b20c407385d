//! `algSelection`: NCCL's syntax for the kernels that one call may use.

use ccl::raw::Collective::{self, AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};

/// NCCL's kernels, with their collectives. The first row's sum every element in one order.
const KERNELS: [(&str, &[Collective]); 7] = [
    (
        "TREE_LL TREE_LL128 TREE_SIMPLE COLLNET_CHAIN_SIMPLE SYMK_AGxLL_R SYMK_AGxLLMC_R",
        &[AllReduce],
    ),
    ("RING_LL RING_LL128 RING_SIMPLE", &[AllReduce, AllGather, ReduceScatter, Broadcast, Reduce]),
    ("COLLNET_DIRECT_SIMPLE NVLS_SIMPLE", &[AllReduce, AllGather, ReduceScatter]),
    ("PAT_SIMPLE", &[AllGather, ReduceScatter]),
    ("NVLSTREE_SIMPLE SYMK_RSxTmaLD_AGxTmaST SYMK_RSxLD_AGxST SYMK_RSxLDMC_AGxSTMC", &[AllReduce]),
    (
        "SYMK_LL SYMK_LLMC SYMK_TmaST SYMK_ST SYMK_TmaSTMC SYMK_STMC SYMK_RailRing_LsaSTMC",
        &[AllGather],
    ),
    (
        "SYMK_LL SYMK_TmaLD SYMK_LD SYMK_LDMC SYMK_RailA2A_LsaLD SYMK_RailA2A_LsaLDMC",
        &[ReduceScatter],
    ),
];

/// A bit for each kernel, in the table's order. At least one is set.
#[derive(Clone, Copy)]
pub struct Selection(u64);

impl Selection {
    /// A word stands for the kernels whose names start with it, and `^` before it for the others.
    /// `+` intersects, and `,` unites. Gives `None` for an unknown word, or if no kernel is left.
    pub fn parse(text: &str, collective: Collective) -> Option<Self> {
        let factor = |word: &str| {
            let start = word.strip_prefix('^').unwrap_or(word);
            let starts = |name: &str| {
                name.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start))
            };
            let named = kernels(|_, name| !start.is_empty() && starts(name));
            (named != 0).then_some(if start == word { named } else { !named })
        };
        let term =
            |term| parts(term, '+').try_fold(u64::MAX, |all, word| Some(all & factor(word)?));
        let text: String = text.split_whitespace().collect();
        let chosen = parts(&text, ',').try_fold(0, |any, text| Some(any | term(text)?))?;
        let usable = chosen & kernels(|row, _| KERNELS[row].1.contains(&collective));
        (usable != 0).then_some(Self(usable))
    }

    pub fn has_one_order(self) -> bool {
        self.0 & kernels(|row, _| row > 0) == 0
    }
}

fn parts(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).filter(|part| !part.is_empty())
}

/// The bits of the kernels that `is_chosen` accepts, given their row and name.
fn kernels(is_chosen: impl Fn(usize, &str) -> bool) -> u64 {
    let rows = KERNELS.iter().enumerate();
    let all = rows.flat_map(|(row, (names, _))| names.split(' ').map(move |name| (row, name)));
    all.enumerate().map(|(bit, (row, name))| u64::from(is_chosen(row, name)) << bit).sum()
}
