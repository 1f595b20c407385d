//! What a one-sided message carries in place of a call's signature.

use crate::types::Signature;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub window: u32,
    pub offset: usize,
    pub signal: Option<u8>,
}

/// The header of the last message in each direction. It is no [`Header`].
pub(super) fn closing() -> Signature {
    Signature::from_parts((0, u32::MAX, 0))
}

impl Header {
    pub fn encode(self) -> Signature {
        let signal = self.signal.map_or(0, |index| u32::from(index) + 1);
        Signature::from_parts((self.window, signal, self.offset as u64))
    }

    pub fn decode(signature: Signature) -> Option<Self> {
        let (window, signal, offset) = signature.parts();
        let signal = signal.checked_sub(1).map(u8::try_from).transpose().ok()?;
        Some(Self { window, offset: offset.try_into().ok()?, signal })
    }
}
