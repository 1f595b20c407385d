//! The id of a work request, which its completion carries back.

use ccl_core::transport::LinkId;

use crate::verbs::Completion;

/// A link, one of its slots, and a kind. Each kind of link numbers its own kinds.
#[derive(Clone, Copy)]
pub struct Request(pub u64);

impl Request {
    pub fn new(link: LinkId, slot: usize, kind: u8) -> Self {
        Self((link as u64) << 16 | u64::from(slot as u8) << 8 | u64::from(kind))
    }

    pub fn of(completion: &Completion) -> Self {
        Self(completion.id())
    }

    pub fn link(self) -> LinkId {
        (self.0 >> 16) as LinkId
    }

    pub fn slot(self) -> usize {
        usize::from((self.0 >> 8) as u8)
    }

    pub fn kind(self) -> u8 {
        self.0 as u8
    }
}
