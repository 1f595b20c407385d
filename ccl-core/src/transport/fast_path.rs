//! Runs a small call as a flat list of actions, which the executor compiled with every offset.
//!
//! Such a call is over in tens of nanoseconds, so walking rounds and lanes would be most of its
//! time. The loop is in this layer so that each transport gets a copy with its methods inlined.

use alloc::vec::Vec;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::link::{Link, mismatch};
use super::{Borrow, Transport};
use crate::reduce::{Reducer, copy};
use crate::types::{BufferSpec, Form, RawBuffers, Result, Signature, Term};

pub(crate) const MAX_SOURCES: usize = 8;
/// Copying a shorter payload is quicker than asking the transport whether it would borrow it.
const MIN_ZERO_COPY: usize = 1 << 10;

/// An address in this rank's memory.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    /// [`INPUT`], [`OUTPUT`] or [`SCRATCH`].
    pub base: u8,
    pub offset: usize,
}

pub(crate) const INPUT: u8 = 0;
pub(crate) const OUTPUT: u8 = 1;
pub(crate) const SCRATCH: u8 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Local(Local),
    Link(Link),
}

pub(crate) enum Action {
    Send { from: Local, link: Link, len: usize, result: Form },
    Receive { link: Link, to: Local, len: usize },
    Copy { from: Local, to: Local, len: usize },
    Reduce { sources: Vec<(Operand, Term)>, to: Local, len: usize, result: Form },
    Flush(Link),
}

/// The precompiled actions of one small call.
pub(crate) struct FastPath {
    pub actions: Vec<Action>,
    /// One of its links, which all belong to one transport.
    pub link: Link,
    pub reducer: Reducer,
    /// Tells whether a call overwrites its input, which then cannot be sent zero-copy.
    pub buffer_spec: BufferSpec,
}

/// Progress of one small call through its precompiled actions.
pub struct FastPathCursor<'a> {
    pub(crate) path: &'a FastPath,
    pub(crate) buffers: RawBuffers,
    pub(crate) scratch: *mut u8,
    pub(crate) signature: Signature,
    pub(crate) actions_done: u32,
    /// The peer whose link was not ready when the polls ran out.
    pub(crate) awaited: u32,
}

impl FastPathCursor<'_> {
    /// The body of [`Transport::perform`]. Runs actions until they have had to wait
    /// `polls` + 1 times, and returns whether all are done.
    ///
    /// # Safety
    ///
    /// `transport` owns the path's links. The buffers and scratch are valid for the call, and stay
    /// so until the last action is done or the transport is cancelled.
    #[inline]
    pub(super) unsafe fn run<T: Transport + ?Sized>(
        &mut self,
        transport: &mut T,
        mut polls: u32,
    ) -> Result<bool> {
        for action in &self.path.actions[self.actions_done as usize..] {
            // SAFETY: passed on from the caller.
            while let Some(peer) = unsafe { self.act(action, transport)? } {
                if polls == 0 {
                    self.awaited = peer;
                    return Ok(false);
                }
                polls -= 1;
                transport.progress()?;
            }
            self.actions_done += 1;
        }
        Ok(true)
    }

    /// If a link is not ready, nothing is consumed and its peer is returned, here and in the methods
    /// below. For safety, the addresses that they are given must be valid for `len` bytes.
    #[inline]
    unsafe fn act(
        &self,
        action: &Action,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<Option<u32>> {
        // SAFETY: every address lies within its buffer by the layout.
        unsafe {
            match *action {
                Action::Send { from, link, len, result } => {
                    self.send(from, link, len, result, transport)
                }
                Action::Receive { link, to, len } => self.receive(link, to, len, transport),
                Action::Copy { from, to, len } => {
                    copy(self.at(from), self.reclaim(to, len, transport), len);
                    Ok(None)
                }
                Action::Reduce { ref sources, to, len, result } => {
                    self.reduce(sources, to, len, result, transport)
                }
                Action::Flush(link) => Ok((!transport.flush(link.id)?).then_some(link.peer)),
            }
        }
    }

    #[inline(always)]
    fn at(&self, local: Local) -> *mut u8 {
        let base = match local.base {
            INPUT => self.buffers.input.cast_mut(),
            OUTPUT => self.buffers.output,
            _ => self.scratch,
        };
        base.wrapping_add(local.offset)
    }

    /// The address of `len` bytes that are about to be written.
    #[inline(always)]
    fn reclaim(&self, to: Local, len: usize, transport: &mut (impl Transport + ?Sized)) -> *mut u8 {
        let start = self.at(to);
        transport.reclaim(start.addr()..start.addr() + len);
        start
    }

    #[inline(always)]
    unsafe fn send(
        &self,
        from: Local,
        link: Link,
        len: usize,
        result: Form,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<Option<u32>> {
        let Some(slot) = transport.reserve(link.id, len)? else {
            return Ok(Some(link.peer));
        };
        let data = self.at(from);
        let is_stable = || match from.base {
            INPUT => !self.path.buffer_spec.overwrites_input(self.buffers),
            OUTPUT => result == Form::Final,
            _ => false,
        };
        let borrow =
            if len < MIN_ZERO_COPY { Borrow::No } else { transport.borrows(link.id, data, len) };
        // SAFETY: the slot holds `len` bytes, and zero-copy data is unchanged while borrowed.
        unsafe {
            match borrow {
                Borrow::Briefly if from.base == SCRATCH => {
                    transport.send(link.id, self.signature, data, len)?;
                }
                _ if borrow == Borrow::Briefly || borrow == Borrow::UntilFlushed && is_stable() => {
                    transport.lend(link.id, self.signature, (data, len), is_stable())?;
                }
                _ => {
                    copy(data, slot.as_ptr(), len);
                    transport.send(link.id, self.signature, slot.as_ptr(), len)?;
                }
            }
        }
        Ok(None)
    }

    #[inline(always)]
    unsafe fn receive(
        &self,
        link: Link,
        to: Local,
        len: usize,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<Option<u32>> {
        let target = NonNull::new(self.at(to)).map(|it| NonNull::slice_from_raw_parts(it, len));
        // SAFETY: the target is this action's own destination, the same on every retry.
        let Some(data) = (unsafe { self.arrival(link, target, len, transport)? }) else {
            return Ok(Some(link.peer));
        };
        // SAFETY: the arrival has `len` bytes, and is either the target or apart from it.
        unsafe { copy(data, self.reclaim(to, len, transport), len) };
        transport.release(link.id).map(|()| None)
    }

    #[inline(always)]
    unsafe fn reduce(
        &self,
        sources: &[(Operand, Term)],
        to: Local,
        len: usize,
        result: Form,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<Option<u32>> {
        let mut terms = [MaybeUninit::<Term>::uninit(); MAX_SOURCES];
        for (index, &(source, term)) in sources.iter().enumerate() {
            let data = match source {
                Operand::Local(local) => self.at(local).cast_const(),
                // SAFETY: there is no target.
                Operand::Link(link) => match unsafe { self.arrival(link, None, len, transport)? } {
                    Some(data) => data,
                    None => return Ok(Some(link.peer)),
                },
            };
            terms[index].write(Term { data, ..term });
        }
        // SAFETY: a term has been written for each source, and each has `len` bytes.
        unsafe {
            let terms = core::slice::from_raw_parts(terms.as_ptr().cast(), sources.len());
            self.path.reducer.run(terms, &[self.reclaim(to, len, transport)], len, result, false);
        }
        for (source, _) in sources {
            if let Operand::Link(link) = *source {
                transport.release(link.id)?;
            }
        }
        Ok(None)
    }

    /// The payload of the next message, which is checked to be this call's and `len` bytes long.
    #[inline(always)]
    unsafe fn arrival(
        &self,
        link: Link,
        target: Option<NonNull<[u8]>>,
        len: usize,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<Option<*const u8>> {
        // SAFETY: the caller vouches for the target.
        match unsafe { transport.receive(link.id, target)? } {
            Some(arrival) if arrival.signature != self.signature || arrival.len != len => {
                Err(mismatch(link, &arrival, self.signature))
            }
            arrival => Ok(arrival.map(|arrival| arrival.data)),
        }
    }
}
