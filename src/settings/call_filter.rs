//! NCCL's syntax for allowing algorithms or protocols, for each collective.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ccl_core::Collective;

use super::order::Pin;
use super::variables::items;

/// The algorithms or protocols allowed for each collective, as in `LL,Simple;allreduce:^LL`: a list
/// for all collectives, then lists for single ones. A leading `^` excludes. The default allows
/// everything.
#[doc(alias("NCCL_ALGO", "NCCL_PROTO"))]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallFilter {
    lists: BTreeMap<Option<Collective>, Words>,
    /// Only `NCCL_ALGO` sets this, so `CCL_ALGO=tree` means ccl's own tree.
    pub(super) pin: Pin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Words {
    excludes: bool,
    words: BTreeSet<&'static str>,
}

impl CallFilter {
    /// Whether `word` is allowed in calls of `collective`.
    pub fn allows(&self, collective: Collective, word: &str) -> bool {
        self.allows_any(collective, &[word])
    }

    /// The same, for something that goes by several `names`.
    pub(crate) fn allows_any(&self, collective: Collective, names: &[&str]) -> bool {
        let is_name = |listed: &&str| names.iter().any(|name| name.eq_ignore_ascii_case(listed));
        self.lists
            .get(&Some(collective))
            .or(self.lists.get(&None))
            .is_none_or(|list| list.words.iter().any(is_name) != list.excludes)
    }

    /// Gives `None` if `text` has a word that is not among the `known` ones.
    pub(super) fn parse(text: &str, known: &[&'static str]) -> Option<Self> {
        let mut lists = BTreeMap::new();
        for part in text.split(';').filter(|part| !part.trim().is_empty()) {
            let (calls, list) = match part.split_once(':') {
                Some((call, list)) => (collectives(call)?, list.trim()),
                None => (vec![None], part.trim()),
            };
            let find = |word: &String| known.iter().find(|it| it.eq_ignore_ascii_case(word));
            let words = items(list.trim_start_matches('^'))?;
            let words = words.iter().map(|word| find(word).copied()).collect::<Option<_>>()?;
            let words = Words { excludes: list.starts_with('^'), words };
            lists.extend(calls.into_iter().map(|call| (call, words.clone())));
        }
        Some(Self { lists, pin: Pin::None })
    }
}

fn collectives(name: &str) -> Option<Vec<Option<Collective>>> {
    if name.trim().replace('_', "").eq_ignore_ascii_case("sendrecv") {
        return Some(vec![Some(Collective::Send), Some(Collective::Receive)]);
    }
    Some(vec![Some(name.parse().ok()?)])
}

impl fmt::Display for CallFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |(call, list): (&Option<Collective>, &Words)| {
            let call = call.map(|call| format!("{call}:")).unwrap_or_default();
            let excludes = if list.excludes { "^" } else { "" };
            format!("{call}{excludes}{}", Vec::from_iter(list.words.iter().copied()).join(","))
        };
        f.write_str(&self.lists.iter().map(part).collect::<Vec<_>>().join(";"))
    }
}
