//! Formats sets of ranks for error messages.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

const MAX_NAMED: usize = 8;

/// "rank 3", "ranks 1, 4" or "ranks 1, 2, ... and 90 more", for the `count` ranks of `ranks`.
pub(super) fn name_ranks(ranks: impl Iterator<Item = usize>, count: usize) -> String {
    let named: Vec<_> = ranks.take(MAX_NAMED).map(|rank| rank.to_string()).collect();
    let list = named.join(", ");
    match count {
        1 => format!("rank {list}"),
        _ if count <= named.len() => format!("ranks {list}"),
        _ => format!("ranks {list} and {} more", count - named.len()),
    }
}
