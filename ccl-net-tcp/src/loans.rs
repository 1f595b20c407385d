//! The payloads that links have borrowed, and that their call will overwrite.
//!
//! By then the peer's host has usually acknowledged them, so that they need no copy.

use std::ops::Range;

use ccl_core::transport::LinkId;

use crate::link::Link;

/// How many loans are added between two searches for those that have been acknowledged.
const PRUNING_INTERVAL: usize = 32;

struct Loan {
    addresses: Range<usize>,
    link: LinkId,
    /// Where the message ends on its link.
    end: u64,
}

impl Loan {
    fn overlaps(&self, addresses: &Range<usize>) -> bool {
        self.addresses.start < addresses.end && addresses.start < self.addresses.end
    }
}

#[derive(Default)]
pub(crate) struct Loans(Vec<Loan>);

impl Loans {
    /// Records the payload of the latest message on `link`.
    pub fn add(&mut self, addresses: Range<usize>, link: LinkId, links: &[Link]) {
        if self.0.len().is_multiple_of(PRUNING_INTERVAL) {
            self.0.retain(|loan| links[loan.link].acknowledged() < loan.end);
        }
        self.0.push(Loan { addresses, link, end: links[link].end() });
    }

    #[inline]
    pub fn overlap(&self, addresses: &Range<usize>) -> bool {
        self.0.iter().any(|loan| loan.overlaps(addresses))
    }

    pub fn reclaim(&mut self, addresses: &Range<usize>, links: &mut [Link]) {
        for loan in self.0.extract_if(.., |loan| loan.overlaps(addresses)) {
            links[loan.link].return_payload(loan.end);
        }
    }

    /// Forgets the loans of a link that has returned them.
    #[inline]
    pub fn forget(&mut self, link: LinkId) {
        self.0.retain(|loan| loan.link != link);
    }
}
