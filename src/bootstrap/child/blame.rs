//! Makes the errors of a child's set-up name the rank at fault, as the caller numbers it.

use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind};

use super::Child;
use crate::bootstrap::job::Job;

/// How long the news of a loss may take to cross the parent.
const NEWS_TIME: Duration = Duration::from_millis(400);

impl<C> Child<'_, C> {
    /// A rank that hears of the parent's failure gives its child up, and looks lost itself there.
    /// So that failure counts, if it can be the cause.
    pub(super) fn lost_member(&self, error: Error, is_cause: impl Fn(&Error) -> bool) -> Error {
        if error.kind() != ErrorKind::PeerLost {
            return error;
        }
        let (parent, deadline) = (self.parent, Instant::now() + NEWS_TIME);
        let failure = parent.control.wait(deadline, |state| state.member.failure().cloned());
        failure.filter(is_cause).unwrap_or(error)
    }

    /// The rank of the parent whose loss `failure` reports.
    pub(super) fn lost_rank(&self, failure: &Error) -> Option<usize> {
        let is_loss = failure.kind() == ErrorKind::PeerLost;
        failure.peer().filter(|peer| is_loss && *peer < self.parent.size())
    }

    /// Rewords an error of `job`, a child that never came to be.
    ///
    /// Errors cross the network and the plugin interface as text, so the text is what must change.
    pub(super) fn in_parent(&self, error: &Error, job: &Job) -> Error {
        // An abort comes from the parent, and has its numbers already.
        self.attempt.check().err().unwrap_or_else(|| {
            let problem = renumber_text(error.problem(), job.parent_ranks());
            let peer = error.peer().and_then(|peer| job.parent_ranks().get(peer)).copied();
            let renumbered = Error::new(error.kind(), problem, error.remedy());
            peer.into_iter().fold(renumbered, Error::with_peer)
        })
    }
}

/// Changes the numbers in "rank 3", "ranks 1, 4" and "ranks 1 and 4", but not in "and 9 more".
fn renumber_text(text: &str, parent_ranks: &[usize]) -> String {
    let words: Vec<_> = text.split(' ').collect();
    let (mut expects_rank, mut is_list) = (false, false);
    let renumber_word = |(at, word): (usize, &&str)| {
        let (digits, rest) =
            word.split_at(word.find(|it: char| !it.is_ascii_digit()).unwrap_or(word.len()));
        let is_count = words.get(at + 1).is_some_and(|next| next.starts_with("more"));
        let rank = digits.parse().ok().filter(|_| expects_rank && !is_count);
        if let Some(parent) = rank.and_then(|rank: usize| parent_ranks.get(rank)) {
            expects_rank = is_list && matches!(rest, "," | "");
            return format!("{parent}{rest}");
        }
        match word.trim_start_matches('(') {
            noun @ ("rank" | "ranks") => {
                (expects_rank, is_list) = (at == 0 || words[at - 1] != "local", noun == "ranks");
            }
            other => expects_rank &= is_list && other == "and",
        }
        (*word).to_owned()
    };
    words.iter().enumerate().map(renumber_word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_are_renumbered() {
        for (text, expected) in [
            ("rank 2 died, or rank 0 cannot reach it", "rank 15 died, or rank 11 cannot reach it"),
            ("this side (ranks 0, 1 and 2 more) of 2", "this side (ranks 11, 13 and 2 more) of 2"),
            ("ranks 0 and 1 differ in rank 2's 1 GPU", "ranks 11 and 13 differ in rank 15's 1 GPU"),
            ("2 ranks met, not 1; local rank 1", "2 ranks met, not 1; local rank 1"),
            ("rank 1, 2 s ago, and rank 9", "rank 13, 2 s ago, and rank 9"),
        ] {
            assert_eq!(renumber_text(text, &[11, 13, 15]), expected);
        }
    }
}
