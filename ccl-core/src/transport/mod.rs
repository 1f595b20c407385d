//! The interface between ccl and whatever moves its bytes.

mod direct;
pub(crate) mod fast_path;
mod identity;
pub(crate) mod link;
pub(crate) mod plugin;
mod region;
pub(crate) mod router;

use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::NonNull;

pub use direct::{DIRECT_DEPTH, Direct};
use fast_path::FastPathCursor;
pub use identity::{Identity, Ticket};
pub use region::{Region, Registration};

pub use crate::types::{LinkClass, LinkCost, MIN_LINK_DEPTH, MIN_MESSAGE_LIMIT};
use crate::types::{Result, Signature};

/// A transport's own number for a link.
pub type LinkId = usize;

/// A received message: the oldest on its link that has not been released.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[doc(alias = "received message")]
pub struct Arrival {
    /// The call that it belongs to.
    pub signature: Signature,
    /// Its payload, at any alignment.
    pub data: *const u8,
    /// The payload's length in bytes, which may be 0.
    pub len: usize,
}

/// Whether a transport sends zero-copy from the caller's memory, and for how long it reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "zero-copy")]
pub enum Borrow {
    /// It does not. The caller copies the payload into the reserved slot.
    No,
    /// It reads the memory only during [`Transport::send`].
    Briefly,
    /// It, or the peer, reads the memory until the peer has released the message.
    /// [`Transport::flush`] says when that is so.
    UntilFlushed,
}

/// Ordered, bounded, two-way message links from one rank of one communicator to its peers.
///
/// No method blocks. "Not yet" is `None` or `false`, and the caller asks again later, with calls
/// to [`progress`](Self::progress) in between. One thread at a time uses a transport, and dropping
/// it closes its links. An error is final for its link, and names the peer. What a peer flushed
/// before it closed a link or died is delivered before that error.
///
/// # Safety
///
/// Whatever a peer does, a reserved slot must stay writable until its message is sent, and an
/// arrival's payload readable until it is released, while other links are in use. Memory of the
/// caller's is touched only as each method describes, and never after [`cancel`](Self::cancel).
#[doc(alias = "ncclNet_t")]
pub unsafe trait Transport: Send {
    /// Its name in settings such as `CCL_TRANSPORT`, in lower case.
    fn name(&self) -> &str;

    /// What peers need in order to reach this rank.
    fn address(&self) -> Vec<u8>;

    /// The cost of a link to the rank at `address`, or `None` if there can be none. Both ends must
    /// agree on whether there can be one. It is asked for every peer, so it must be quick.
    fn reach(&self, address: &[u8]) -> Option<LinkCost>;

    /// Starts to open link number `channel` to `peer`. Each end calls this once, the first time
    /// that it needs the link, so the other may come much earlier, much later or never.
    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId>;

    /// Reserves space for the next message, of `len` bytes, and returns the slot for its payload.
    /// Until that message is sent, calling this again returns the same slot.
    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>>;

    /// Whether the `len` bytes at `data` should be sent zero-copy, instead of through the slot.
    fn borrows(&self, link: LinkId, data: *const u8, len: usize) -> Borrow {
        let _ = (link, data, len);
        Borrow::No
    }

    /// Sends the reserved message. Its payload is at `data`: the slot, or memory for which
    /// [`borrows`](Self::borrows) did not answer [`Borrow::No`].
    ///
    /// # Safety
    ///
    /// `len` is the reserved length. Borrowed memory stays valid and unchanged for as long as the
    /// transport asked, or until [`cancel`](Self::cancel).
    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()>;

    /// Returns the oldest message that has not been released. `target` is where the caller would
    /// copy it: if the payload has exactly that length, the transport may put it there directly.
    ///
    /// # Safety
    ///
    /// Every call for one message names the same target, which stays valid for writes and
    /// otherwise untouched until the message has arrived, or until [`cancel`](Self::cancel).
    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>>;

    /// Frees the message that [`receive`](Self::receive) returned. Fails if its payload was read
    /// from zero-copy memory that the sender revoked meanwhile.
    fn release(&mut self, link: LinkId) -> Result<()>;

    /// Whether everything sent on `link` will arrive with no more calls from this rank, even if it
    /// exits, and no memory of the caller's is still borrowed.
    fn flush(&mut self, link: LinkId) -> Result<bool>;

    /// Does pending work: accepts links, moves queued data, wakes peers. It is called after every
    /// batch of other calls, so sends and releases may leave their wake-ups to it.
    fn progress(&mut self) -> Result<()>;

    /// Prepares for the caller to sleep, and returns a file descriptor, the same each time. The
    /// caller then retries all that it waits for, and sleeps only if nothing moved. The descriptor
    /// must become readable once any of those retries could succeed or fail, or `progress` has
    /// work. With `None`, the caller polls at intervals.
    fn arm(&mut self) -> Result<Option<i32>> {
        Ok(None)
    }

    /// Registers long-lived memory, so that messages from and into it are cheaper. `None` means
    /// that the transport has no use for it, or cannot reach it: device memory must then be staged.
    ///
    /// A transport that accepts device memory borrows every payload in it that is not empty, fills
    /// every target in it that has the payload's length, and reports that arrival only once the
    /// GPU can see the bytes. One that has [direct links](Self::direct) may accept it for those
    /// alone.
    ///
    /// # Safety
    ///
    /// The memory is writable and stays allocated until the registration is dropped.
    #[doc(alias = "regMr")]
    unsafe fn register(&mut self, region: Region) -> Result<Option<Registration>> {
        let _ = region;
        Ok(None)
    }

    /// What *direct links* to the rank at `address` can do, or `None` if there are none. Both ends
    /// must agree on whether there are. It is asked for every peer, so it must be quick.
    ///
    /// A direct link has no slots of its own. The receiver posts registered memory ahead of time,
    /// and each message goes from registered memory into the oldest posted receive. GPU
    /// communicators use such links wherever they can. A transport that has them accepts all host
    /// memory in [`register`](Self::register).
    fn direct(&self, address: &[u8]) -> Option<Direct> {
        let _ = address;
        None
    }

    /// Like [`connect`](Self::connect), for a direct link. Only the methods below apply to it,
    /// and both ends open a channel in the same way.
    fn connect_direct(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let _ = (peer, channel, address);
        Err(direct::unsupported(self.name()))
    }

    /// Whether all CUDA calls that opening `link` takes have been made. Those can block behind a
    /// running kernel, so no kernel that needs the link is launched before. This must become true
    /// even if the peer never connects its end.
    fn is_ready(&mut self, link: LinkId) -> Result<bool> {
        let _ = link;
        Ok(true)
    }

    /// Starts to send `len` bytes, which are more than 0. `false` means not yet, as when the peer
    /// has not posted a receive. After `true`, the send may still need the peer to post one, so
    /// the caller keeps the transport until the send has completed.
    ///
    /// # Safety
    ///
    /// The bytes lie in one region that was registered before the link was opened. They stay
    /// unchanged until the send has completed, or until [`cancel`](Self::cancel).
    #[doc(alias = "isend")]
    unsafe fn post_send(&mut self, link: LinkId, data: *const u8, len: usize) -> Result<bool> {
        let _ = (link, data, len);
        Err(direct::unsupported(self.name()))
    }

    /// Offers room for one message of up to `capacity` bytes. `false` means not yet. A longer
    /// message fails the link, with [`Error::overflow`](crate::Error::overflow) if the transport
    /// can tell. Receives may still be posted when the transport is dropped.
    ///
    /// # Safety
    ///
    /// The room lies in one region that was registered before the link was opened. Nothing else
    /// writes to it until the receive has completed, or until [`cancel`](Self::cancel).
    #[doc(alias = "irecv")]
    unsafe fn post_receive(
        &mut self,
        link: LinkId,
        data: *mut u8,
        capacity: usize,
    ) -> Result<bool> {
        let _ = (link, data, capacity);
        Err(direct::unsupported(self.name()))
    }

    /// Whether the oldest posted send has completed, which ends it. Its memory is then free, and
    /// the message arrives even if this process exits.
    fn test_send(&mut self, link: LinkId) -> Result<bool> {
        let _ = link;
        Err(direct::unsupported(self.name()))
    }

    /// The length of the message in the oldest posted receive, once that has completed, which ends
    /// it. Where [`Region::needs_flush`] is set, the transport has flushed the bytes by then.
    fn test_receive(&mut self, link: LinkId) -> Result<Option<usize>> {
        let _ = link;
        Err(direct::unsupported(self.name()))
    }

    /// Stops using all borrowed memory and receive targets, without waiting for peers. After
    /// this, the transport is only dropped.
    fn cancel(&mut self) {}

    /// [`send`](Self::send), of a payload that stays as it is for longer than the transport asked.
    /// One that may have to send it again then needs no copy yet.
    ///
    /// # Safety
    ///
    /// As for `send` with [`Borrow::UntilFlushed`]. Unless the payload `is_stable`, the transport
    /// has answered [`Borrow::Briefly`], and the payload may also be overwritten after
    /// [`reclaim`](Self::reclaim), or as a target of this transport's.
    #[doc(hidden)]
    #[inline]
    unsafe fn lend(
        &mut self,
        link: LinkId,
        signature: Signature,
        (data, len): (*const u8, usize),
        is_stable: bool,
    ) -> Result<()> {
        let _ = is_stable;
        // SAFETY: passed on from the caller.
        unsafe { self.send(link, signature, data, len) }
    }

    /// Stops using lent payloads at these addresses, which are about to be overwritten.
    #[doc(hidden)]
    #[inline]
    fn reclaim(&mut self, addresses: Range<usize>) {
        let _ = addresses;
    }

    /// Whether [`receive`](Self::receive) without a target has a message, where none may ever come.
    /// Later calls for that message name no target either.
    #[doc(hidden)]
    fn probe(&mut self, link: LinkId) -> Result<bool> {
        // SAFETY: there is no target.
        unsafe { self.receive(link, None) }.map(|arrival| arrival.is_some())
    }

    /// Repairs links while no call runs, since a peer may wait for that. It is called from another
    /// thread a few times a second, and soon again if it returns `true`.
    #[doc(hidden)]
    fn maintain(&mut self) -> bool {
        false
    }

    /// Runs the fast path of a small call. Each transport gets a copy of this body, with its own
    /// methods inlined. It cannot be overridden, as its argument has no name outside this crate.
    #[doc(hidden)]
    unsafe fn perform(&mut self, cursor: &mut FastPathCursor<'_>, polls: u32) -> Result<bool> {
        // SAFETY: only the executor can make the argument, and it vouches for the buffers.
        unsafe { cursor.run(self, polls) }
    }
}
