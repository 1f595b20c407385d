//! Wraps a C table as a [`Transport`].
//!
//! Every call into the table relies on the safety contract of [`Plugin::new`].

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::string::{String, ToString};
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::{CStr, c_void};
use core::fmt::Display;
use core::mem::{self, offset_of};
use core::ptr::{self, NonNull};

use super::direct_link::DirectLink;
use super::setup::{OwnedSetup, Setup};
use super::status::{RawError, Status};
use super::table::{
    BORROWS, Connect, Entry, Failure, MAX_ADDRESS, RawCost, RawDirect, RawRegion, Table, This,
    VERSION, copy_known,
};
use crate::transport::{
    Arrival, Borrow, DIRECT_DEPTH, Direct, LinkId, MIN_MESSAGE_LIMIT, Region, Registration,
    Transport,
};
use crate::types::{Error, ErrorKind, LinkClass, LinkCost, Result, Signature};

/// A C table of the right version, with all the functions that a transport needs.
#[derive(Clone, Debug)]
pub struct Plugin {
    table: Table,
    name: String,
    origin: String,
}

impl Plugin {
    /// Checks the table that `entry` gives. Errors, now and later, name `origin`: usually a file.
    ///
    /// # Safety
    ///
    /// `entry` and its table follow `ccl_transport.h`, and their code is never unloaded.
    pub unsafe fn new(entry: Entry, origin: impl Display) -> Result<Self> {
        let origin = origin.to_string();
        let refuse = |problem: &dyn Display| {
            let remedy = format_args!("rebuild it against version {VERSION} of ccl_transport.h");
            Error::new(ErrorKind::Unavailable, format_args!("plugin {origin} {problem}"), remedy)
        };
        // SAFETY: the caller's promise.
        let foreign = unsafe { entry(VERSION) };
        if foreign.is_null() {
            return Err(refuse(&format_args!("has no table for version {VERSION}")));
        }
        // SAFETY: the table of every version begins with these two words.
        let [size, version] = unsafe { foreign.cast::<[u32; 2]>().read() };
        if version != VERSION {
            return Err(refuse(&format_args!("has version {version} of the transport table")));
        }
        if (size as usize) < offset_of!(Table, borrows) || size % align_of::<Table>() as u32 != 0 {
            return Err(refuse(&format_args!("gives its table an impossible size, {size} bytes")));
        }
        // SAFETY: null is valid for every field, and the table is as long as it says.
        let table = unsafe {
            let mut table: Table = mem::zeroed();
            copy_known(foreign, &mut table, size);
            table
        };
        if let Some(function) = table.missing_function() {
            return Err(refuse(&format_args!("has no `{function}` function in its table")));
        }
        if let Some(function) = table.missing_direct_function() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!("plugin {origin} has functions for direct links, but no `{function}`"),
                "give its table all that direct links need, or none of their functions",
            ));
        }
        // SAFETY: a name is a C string.
        let name = if table.name.is_null() { c"" } else { unsafe { CStr::from_ptr(table.name) } };
        let name = name.to_string_lossy().into_owned();
        if name.is_empty()
            || !name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
        {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!("plugin {origin} names its transport {name:?}"),
                "give it a name of lower-case letters, digits, '-' and '_'",
            ));
        }
        Ok(Self { table, name, origin })
    }

    /// The name of its transport.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes the transport for one rank of one communicator.
    ///
    /// Calls that the header rules out return an error and do not reach the plugin: any call after
    /// [`cancel`](Transport::cancel), a [`release`](Transport::release) without a message, and a
    /// [`connect`](Transport::connect) that is repeated or names no rank. Nor does a test of a
    /// direct link with nothing posted, or a post beyond [`DIRECT_DEPTH`]. Those answer "not yet".
    pub fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        let (size, setup) = (setup.identity().size, vec![OwnedSetup::new(setup)]);
        let mut failure = Box::new(RawError::EMPTY);
        let mut this = ptr::null_mut();
        // SAFETY: see the top of the file. The setup stays where it is until after `close`.
        let status = unsafe { checked(self.table.open)(&setup[0].raw, &mut this, &mut *failure) };
        if !failure.decode(status, &self.origin)? {
            return Err(self.misbehaved("left `open` pending"));
        }
        Ok(Box::new(Foreign {
            plugin: self.clone(),
            this,
            failure,
            size,
            links: Vec::new(),
            direct_links: Vec::new(),
            connected: BTreeSet::new(),
            is_cancelled: false,
            _setup: setup,
        }))
    }

    #[cold]
    fn cancelled(&self) -> Error {
        let problem = format_args!("the transport of plugin {} has been cancelled", self.origin);
        Error::new(ErrorKind::Aborted, problem, "drop it and open a new one")
    }

    #[cold]
    fn nothing_to_release(&self) -> Error {
        let problem = format_args!("plugin {} has no message to release on this link", self.origin);
        Error::invalid(problem, "call `release` once for each message that `receive` returns")
    }

    #[cold]
    fn cannot_send(&self, len: usize, limit: usize) -> Error {
        let problem = format_args!("plugin {} cannot send a message of {len} bytes", self.origin);
        Error::invalid(problem, format_args!("post from 1 to {limit} bytes on this link"))
    }

    #[cold]
    fn misbehaved(&self, how: impl Display) -> Error {
        let problem = format_args!("plugin {} {how}", self.origin);
        Error::new(ErrorKind::System, problem, "make it keep to ccl_transport.h")
    }
}

#[inline]
fn checked<F>(function: Option<F>) -> F {
    function.expect("`Plugin::new` refuses a table that lacks it")
}

struct ForeignLink {
    /// The plugin's own number for it.
    id: LinkId,
    /// Whether `receive` has returned a message that is not yet released.
    has_arrival: bool,
}

/// An open transport of a plugin. C code relies on the order of calls that the header promises,
/// so the safe methods enforce it.
struct Foreign {
    plugin: Plugin,
    this: This,
    failure: Box<RawError>,
    /// Callers get indices into this, so that they cannot pass the plugin an id it never issued.
    links: Vec<ForeignLink>,
    /// Callers get the complements of indices into this, so that they cannot confuse the two kinds.
    direct_links: Vec<DirectLink>,
    /// The peer and channel of each link of either kind.
    connected: BTreeSet<(usize, u8)>,
    size: usize,
    /// Once set, only `close` reaches the plugin.
    is_cancelled: bool,
    /// One element. Moving a `Box` would invalidate the plugin's pointer to it.
    _setup: Vec<OwnedSetup>,
}

// SAFETY: the header lets any one thread use a transport.
unsafe impl Send for Foreign {}

impl Foreign {
    /// Makes a call that may be pending, and says whether it is done.
    #[inline]
    fn attempt(&mut self, call: impl FnOnce(&Table, This, Failure) -> Status) -> Result<bool> {
        if self.is_cancelled {
            return Err(self.plugin.cancelled());
        }
        let status = call(&self.plugin.table, self.this, &mut *self.failure);
        self.failure.decode(status, &self.plugin.origin)
    }

    /// Makes a call that may not be pending.
    #[inline]
    fn complete(
        &mut self,
        function: &str,
        call: impl FnOnce(&Table, This, Failure) -> Status,
    ) -> Result<()> {
        match self.attempt(call)? {
            true => Ok(()),
            false => Err(self.plugin.misbehaved(format_args!("left `{function}` pending"))),
        }
    }

    /// Opens a link through `connect`, and returns the plugin's number for it.
    fn open_link(
        &mut self,
        (function, connect): (&str, Connect),
        peer: usize,
        channel: u8,
        address: &[u8],
    ) -> Result<LinkId> {
        if peer >= self.size || self.connected.contains(&(peer, channel)) {
            let problem =
                format_args!("link {channel} to rank {peer} is open, or there is no such rank");
            return Err(Error::invalid(
                problem,
                format_args!("call `{function}` once for each link"),
            ));
        }
        let (mut link, to, len) = (0, address.as_ptr(), address.len());
        // SAFETY: see the top of the file.
        self.complete(function, |_, this, failure| unsafe {
            connect(this, peer as u32, channel, to, len, &mut link, failure)
        })?;
        self.connected.insert((peer, channel));
        Ok(link)
    }

    /// The plugin's own description of its direct links, which may break the header's limits.
    fn describe_direct(&self, address: &[u8]) -> Option<Direct> {
        let direct = self.plugin.table.direct.filter(|_| !self.is_cancelled)?;
        let mut raw = RawDirect::new(Direct::new(MIN_MESSAGE_LIMIT));
        // SAFETY: see the top of the file.
        let has_links = unsafe { direct(self.this, address.as_ptr(), address.len(), &mut raw) };
        (has_links != 0).then(|| raw.to_direct())
    }

    /// The direct link `link`, if calls on it may reach the plugin.
    #[inline]
    fn usable(&self, link: LinkId) -> Result<&DirectLink> {
        let link = &self.direct_links[!link];
        match link.impossible_length {
            _ if self.is_cancelled => Err(self.plugin.cancelled()),
            None => Ok(link),
            Some((0, _)) => Err(self.plugin.misbehaved("completed a receive with 0 bytes")),
            Some((len, capacity)) => Err(Error::overflow(link.peer, len, capacity)),
        }
    }
}

// SAFETY: the header asks of a plugin what this trait asks of a transport.
unsafe impl Transport for Foreign {
    fn name(&self) -> &str {
        &self.plugin.name
    }

    fn address(&self) -> Vec<u8> {
        if self.is_cancelled {
            return Vec::new();
        }
        let mut address = vec![0; MAX_ADDRESS];
        // SAFETY: see the top of the file.
        let len = unsafe { checked(self.plugin.table.address)(self.this, address.as_mut_ptr()) };
        address.truncate(len);
        address
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        if self.is_cancelled {
            return None;
        }
        let mut cost = RawCost::new(LinkCost::typical(LinkClass::Network));
        let reach = checked(self.plugin.table.reach);
        // SAFETY: see the top of the file.
        let reached = unsafe { reach(self.this, address.as_ptr(), address.len(), &mut cost) };
        (reached != 0).then(|| cost.to_cost())
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let connect = ("connect", checked(self.plugin.table.connect));
        let id = self.open_link(connect, peer, channel, address)?;
        self.links.push(ForeignLink { id, has_arrival: false });
        Ok(self.links.len() - 1)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        let link = self.links[link].id;
        let mut slot = ptr::null_mut();
        // SAFETY: see the top of the file.
        let reserved = self.attempt(|table, this, failure| unsafe {
            checked(table.reserve)(this, link, len, &mut slot, failure)
        })?;
        let non_null =
            || NonNull::new(slot).ok_or_else(|| self.plugin.misbehaved("returned a null slot"));
        reserved.then(non_null).transpose()
    }

    fn borrows(&self, link: LinkId, data: *const u8, len: usize) -> Borrow {
        let link = self.links[link].id;
        let Some(borrows) = self.plugin.table.borrows.filter(|_| !self.is_cancelled) else {
            return Borrow::No;
        };
        // SAFETY: see the top of the file.
        let answer = unsafe { borrows(self.this, link, data, len) };
        BORROWS.get(answer as usize).copied().unwrap_or(Borrow::No)
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        let link = self.links[link].id;
        // SAFETY: see the top of the file, and the caller's promise.
        self.complete("send", |table, this, failure| unsafe {
            checked(table.send)(this, link, &signature, data, len, failure)
        })
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let id = self.links[link].id;
        let (target, len) = target.map_or((ptr::null_mut(), 0), |t| (t.as_ptr().cast(), t.len()));
        let mut arrival = Arrival { signature: Signature::default(), data: ptr::null(), len: 0 };
        // SAFETY: see the top of the file, and the caller's promise.
        let arrived = self.attempt(|table, this, failure| unsafe {
            checked(table.receive)(this, id, target, len, &mut arrival, failure)
        })?;
        if arrived && arrival.data.is_null() {
            if arrival.len > 0 {
                return Err(self.plugin.misbehaved("returned a null payload"));
            }
            arrival.data = ptr::dangling();
        }
        self.links[link].has_arrival |= arrived;
        Ok(arrived.then_some(arrival))
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        let ForeignLink { id, ref mut has_arrival } = self.links[link];
        if !mem::take(has_arrival) {
            return Err(self.plugin.nothing_to_release());
        }
        // SAFETY: see the top of the file. The link has a message to release.
        self.complete("release", |table, this, failure| unsafe {
            checked(table.release)(this, id, failure)
        })
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        let link = self.links[link].id;
        // SAFETY: see the top of the file.
        self.attempt(|table, this, failure| unsafe { checked(table.flush)(this, link, failure) })
    }

    fn progress(&mut self) -> Result<()> {
        // SAFETY: see the top of the file.
        self.attempt(|table, this, failure| unsafe { checked(table.progress)(this, failure) })?;
        Ok(())
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        let Some(arm) = self.plugin.table.arm else { return Ok(None) };
        let mut descriptor = -1;
        // SAFETY: see the top of the file.
        self.attempt(|_, this, failure| unsafe { arm(this, &mut descriptor, failure) })?;
        Ok((descriptor >= 0).then_some(descriptor))
    }

    unsafe fn register(&mut self, region: Region) -> Result<Option<Registration>> {
        let Some(register) = self.plugin.table.register_memory else { return Ok(None) };
        let (region, mut handle) = (RawRegion::new(region), ptr::null_mut());
        // SAFETY: see the top of the file, and the caller's promise.
        self.complete("register_memory", |_, this, failure| unsafe {
            register(this, &region, &mut handle, failure)
        })?;
        let deregister = checked(self.plugin.table.deregister_memory);
        Ok(NonNull::new(handle).map(|handle| Box::new(Registered { handle, deregister }) as _))
    }

    /// A limit that is too low is left to `connect_direct`, which can report it.
    fn direct(&self, address: &[u8]) -> Option<Direct> {
        let direct = self.describe_direct(address)?;
        Some(Direct { max_message: direct.max_message.max(MIN_MESSAGE_LIMIT), ..direct })
    }

    fn connect_direct(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        if self.is_cancelled {
            return Err(self.plugin.cancelled());
        }
        let Some(Direct { max_message, .. }) = self.describe_direct(address) else {
            let problem =
                format_args!("plugin {} has no direct links to rank {peer}", self.plugin.origin);
            return Err(Error::new(ErrorKind::Unavailable, problem, "ask `direct` first"));
        };
        if max_message < MIN_MESSAGE_LIMIT {
            return Err(self.plugin.misbehaved(format_args!(
                "limits direct messages to {max_message} bytes, and must allow {MIN_MESSAGE_LIMIT}"
            )));
        }
        let connect = ("connect_direct", checked(self.plugin.table.connect_direct));
        let id = self.open_link(connect, peer, channel, address)?;
        self.direct_links.push(DirectLink::new(id, peer, max_message));
        Ok(!(self.direct_links.len() - 1))
    }

    fn is_ready(&mut self, link: LinkId) -> Result<bool> {
        let id = self.usable(link)?.id;
        let Some(is_ready) = self.plugin.table.is_ready else { return Ok(true) };
        // SAFETY: see the top of the file.
        self.attempt(|_, this, failure| unsafe { is_ready(this, id, failure) })
    }

    unsafe fn post_send(&mut self, link: LinkId, data: *const u8, len: usize) -> Result<bool> {
        let &DirectLink { id, sends, max_message, .. } = self.usable(link)?;
        if len == 0 || len > max_message {
            return Err(self.plugin.cannot_send(len, max_message));
        }
        // SAFETY: see the top of the file, and the caller's promise.
        let is_posted = sends < DIRECT_DEPTH
            && self.attempt(|table, this, failure| unsafe {
                checked(table.post_send)(this, id, data, len, failure)
            })?;
        self.direct_links[!link].sends += usize::from(is_posted);
        Ok(is_posted)
    }

    unsafe fn post_receive(
        &mut self,
        link: LinkId,
        data: *mut u8,
        capacity: usize,
    ) -> Result<bool> {
        let &DirectLink { id, receives, .. } = self.usable(link)?;
        // SAFETY: see the top of the file, and the caller's promise.
        let is_posted = receives < DIRECT_DEPTH
            && self.attempt(|table, this, failure| unsafe {
                checked(table.post_receive)(this, id, data, capacity, failure)
            })?;
        if is_posted {
            self.direct_links[!link].add_receive(capacity);
        }
        Ok(is_posted)
    }

    fn test_send(&mut self, link: LinkId) -> Result<bool> {
        let &DirectLink { id, sends, .. } = self.usable(link)?;
        // SAFETY: see the top of the file. A send is posted.
        let is_complete = sends > 0
            && self.attempt(|table, this, failure| unsafe {
                checked(table.test_send)(this, id, failure)
            })?;
        self.direct_links[!link].sends -= usize::from(is_complete);
        Ok(is_complete)
    }

    fn test_receive(&mut self, link: LinkId) -> Result<Option<usize>> {
        let (&DirectLink { id, receives, .. }, mut len) = (self.usable(link)?, 0);
        // SAFETY: see the top of the file. A receive is posted.
        let is_complete = receives > 0
            && self.attempt(|table, this, failure| unsafe {
                checked(table.test_receive)(this, id, &mut len, failure)
            })?;
        if !is_complete {
            return Ok(None);
        }
        self.direct_links[!link].end_receive(len);
        self.usable(link).map(|_| Some(len))
    }

    fn cancel(&mut self) {
        let was_cancelled = mem::replace(&mut self.is_cancelled, true);
        if let Some(cancel) = self.plugin.table.cancel.filter(|_| !was_cancelled) {
            // SAFETY: see the top of the file.
            unsafe { cancel(self.this) }
        }
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: see the top of the file.
        unsafe { checked(self.plugin.table.close)(self.this) }
    }
}

struct Registered {
    handle: NonNull<c_void>,
    deregister: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: the header lets any thread deregister, and nothing else is done with the handle.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: see the top of the file.
        unsafe { (self.deregister)(self.handle.as_ptr()) }
    }
}
