//! What is posted on a plugin's direct link, so that calls and answers can be checked against it.

use crate::transport::{DIRECT_DEPTH, LinkId};

pub(super) struct DirectLink {
    /// The plugin's own number for it.
    pub id: LinkId,
    pub peer: usize,
    pub max_message: usize,
    /// Sends that are posted and not yet ended.
    pub sends: usize,
    /// The capacities of such receives, in a ring.
    capacities: [usize; DIRECT_DEPTH],
    oldest: usize,
    pub receives: usize,
    /// A length that the plugin reported for a receive that could not have it, and that receive's
    /// capacity. This ends the link.
    pub impossible_length: Option<(usize, usize)>,
}

impl DirectLink {
    pub fn new(id: LinkId, peer: usize, max_message: usize) -> Self {
        let capacities = [0; DIRECT_DEPTH];
        Self {
            id,
            peer,
            max_message,
            sends: 0,
            capacities,
            oldest: 0,
            receives: 0,
            impossible_length: None,
        }
    }

    #[inline]
    pub fn add_receive(&mut self, capacity: usize) {
        self.capacities[(self.oldest + self.receives) % DIRECT_DEPTH] = capacity;
        self.receives += 1;
    }

    /// Ends the oldest receive, for which the plugin reported `len` bytes.
    #[inline]
    pub fn end_receive(&mut self, len: usize) {
        if len == 0 || len > self.capacities[self.oldest] {
            self.impossible_length = Some((len, self.capacities[self.oldest]));
        }
        self.oldest = (self.oldest + 1) % DIRECT_DEPTH;
        self.receives -= 1;
    }
}
