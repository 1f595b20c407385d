//! A call of one round as a flat list of actions, with every offset worked out.
//!
//! A short call is over in tens of nanoseconds, so walking rounds and lanes would be most of it.

use alloc::vec::Vec;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

use super::program::{Instruction, Part, Place};
use super::recipe::{Piece, Recipe};
use super::step::mismatch;
use crate::reduce::{Term, copy};
use crate::router::{Link, Router};
use crate::schedule::Form;
use crate::transport::{Borrow, Transport};
use crate::{Counts, RawBuffers, Result, Signature};

const MAX_SOURCES: usize = 8;
/// A shorter payload is copied sooner than a transport is asked whether it would borrow it.
const MIN_LENT: usize = 1 << 10;

/// A place in this rank's memory.
#[derive(Clone, Copy)]
struct Local {
    /// [`INPUT`], [`OUTPUT`] or [`SCRATCH`].
    base: u8,
    offset: usize,
}

const INPUT: u8 = 0;
const OUTPUT: u8 = 1;
const SCRATCH: u8 = 2;

#[derive(Clone, Copy)]
enum Operand {
    Local(Local),
    Link(Link),
}

enum Action {
    Send { from: Local, link: Link, len: usize, result: Form },
    Receive { link: Link, to: Local, len: usize },
    Copy { from: Local, to: Local, len: usize },
    Reduce { sources: Vec<(Operand, Term)>, to: Local, len: usize, result: Form },
    Flush(Link),
}

pub(super) struct Script {
    actions: Vec<Action>,
    /// One of its links, which all belong to one transport.
    link: Link,
}

/// One call's way through its script.
pub struct Performance<'a> {
    pub(super) recipe: &'a Recipe,
    pub(super) script: &'a Script,
    pub(super) buffers: RawBuffers,
    pub(super) scratch: *mut u8,
    pub(super) signature: Signature,
    /// How many actions are done.
    pub(super) acted: usize,
}

impl Script {
    /// `None` unless the call has one lane, one round and one transport.
    pub fn new(recipe: &Recipe) -> Option<Self> {
        let program = &recipe.program;
        let is_lopsided = matches!(recipe.call.counts, Counts::PerPair { .. });
        let lanes = program.lanes.iter().filter(|lane| lane.part != Part::Tail).count();
        if recipe.rounds != 1 || lanes > 1 || is_lopsided || recipe.has_long_output() {
            return None;
        }
        let places = program.instructions.iter().flat_map(|instruction| {
            instruction.sources.iter().map(|(place, _)| place).chain(&instruction.destinations)
        });
        let mut links = places.filter_map(|place| match place {
            Place::Link(link) => Some(*link),
            _ => None,
        });
        let link = links.next().filter(|first| links.all(|it| it.shares_transport(*first)))?;
        let mut script = Self { actions: Vec::new(), link };
        for (instruction, chunk) in program.instructions.iter().zip(&recipe.first_chunks) {
            script.add(recipe, instruction, chunk.first)?;
        }
        script.actions.extend(program.outgoing.iter().copied().map(Action::Flush));
        Some(script)
    }

    fn add(&mut self, recipe: &Recipe, instruction: &Instruction, piece: Piece) -> Option<()> {
        let (&Instruction { result, span, .. }, len) = (instruction, piece.len);
        if span > 1 || instruction.sources.len() > MAX_SOURCES {
            return None;
        }
        let local = |base, offset| Operand::Local(Local { base, offset });
        let operand = |place| match place {
            Place::Input => local(INPUT, piece.input),
            Place::Output => local(OUTPUT, piece.output),
            Place::Scratch(slot) => local(SCRATCH, slot * recipe.chunk_bytes),
            Place::Link(link) => Operand::Link(link),
        };
        let source = |&(place, form): &(Place, Form)| {
            (operand(place), Term { data: ptr::null(), form, own: place == Place::Input })
        };
        let sources: Vec<_> = instruction.sources.iter().map(source).collect();
        let (mut links, mut locals) = (Vec::new(), Vec::new());
        for place in &instruction.destinations {
            match operand(*place) {
                Operand::Link(link) => links.push(link),
                Operand::Local(local) => locals.push(local),
            }
        }
        let copied = match sources[..] {
            [(source, term)] if recipe.reducer.is_copy(&term, result) => Some(source),
            _ => None,
        };
        // The output goes last, so that it is what is sent on.
        locals.sort_by_key(|local| local.base == OUTPUT);
        let from = if let Some(Operand::Local(from)) = copied {
            from
        } else {
            let to = locals.pop()?;
            self.actions.push(match copied {
                Some(Operand::Link(link)) => Action::Receive { link, to, len },
                _ => Action::Reduce { sources, to, len, result },
            });
            to
        };
        self.actions.extend(links.into_iter().map(|link| Action::Send { from, link, len, result }));
        self.actions.extend(locals.into_iter().map(|to| Action::Copy { from, to, len }));
        Some(())
    }
}

impl Performance<'_> {
    /// Goes on until an action has had to wait `polls` + 1 times. Returns whether all are done.
    ///
    /// # Safety
    ///
    /// The buffers and scratch are valid for the call, and stay so until the script has ended or
    /// the router is cancelled.
    #[inline]
    pub(super) unsafe fn resume(&mut self, router: &mut Router, polls: u32) -> Result<bool> {
        // SAFETY: passed on from the caller.
        unsafe { router.transport(self.script.link).perform(self, polls) }
    }

    /// The body of [`Transport::perform`].
    ///
    /// # Safety
    ///
    /// As for [`resume`](Self::resume), with the script's transport.
    #[inline]
    pub(crate) unsafe fn on<T: Transport + ?Sized>(
        &mut self,
        transport: &mut T,
        mut polls: u32,
    ) -> Result<bool> {
        for action in &self.script.actions[self.acted..] {
            // SAFETY: passed on from the caller.
            while !unsafe { self.act(action, transport)? } {
                if polls == 0 {
                    return Ok(false);
                }
                polls -= 1;
                transport.progress()?;
            }
            self.acted += 1;
        }
        Ok(true)
    }

    /// Returns `false` with nothing consumed if a link is not ready. So do the methods below, and
    /// for safety their places must be valid for `len` bytes.
    #[inline]
    unsafe fn act(
        &self,
        action: &Action,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<bool> {
        // SAFETY: every place lies within its buffer by the layout.
        unsafe {
            match *action {
                Action::Send { from, link, len, result } => {
                    self.send(from, link, len, result, transport)
                }
                Action::Receive { link, to, len } => self.receive(link, to, len, transport),
                Action::Copy { from, to, len } => {
                    copy(self.at(from), self.at(to), len);
                    Ok(true)
                }
                Action::Reduce { ref sources, to, len, result } => {
                    self.reduce(sources, to, len, result, transport)
                }
                Action::Flush(link) => transport.flush(link.id),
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

    #[inline(always)]
    unsafe fn send(
        &self,
        from: Local,
        link: Link,
        len: usize,
        result: Form,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<bool> {
        let Some(slot) = transport.reserve(link.id, len)? else { return Ok(false) };
        let mut data = self.at(from);
        let is_lent = len >= MIN_LENT
            && match transport.borrows(link.id, data, len) {
                Borrow::No => false,
                Borrow::Briefly => true,
                Borrow::UntilFlushed => match from.base {
                    INPUT => !self.recipe.overwrites_input(self.buffers),
                    OUTPUT => result == Form::Final,
                    _ => false,
                },
            };
        // SAFETY: the slot holds `len` bytes, and what is lent stays as the transport asked.
        unsafe {
            if !is_lent {
                copy(data, slot.as_ptr(), len);
                data = slot.as_ptr();
            }
            transport.send(link.id, self.signature, data, len)?;
        }
        Ok(true)
    }

    #[inline(always)]
    unsafe fn receive(
        &self,
        link: Link,
        to: Local,
        len: usize,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<bool> {
        let to = self.at(to);
        let target = NonNull::new(to).map(|start| NonNull::slice_from_raw_parts(start, len));
        // SAFETY: the target is this action's own destination, the same on every retry.
        let Some(data) = (unsafe { self.arrival(link, target, len, transport)? }) else {
            return Ok(false);
        };
        // SAFETY: the arrival has `len` bytes, and is either the target or apart from it.
        unsafe { copy(data, to, len) };
        transport.release(link.id).map(|()| true)
    }

    #[inline(always)]
    unsafe fn reduce(
        &self,
        sources: &[(Operand, Term)],
        to: Local,
        len: usize,
        result: Form,
        transport: &mut (impl Transport + ?Sized),
    ) -> Result<bool> {
        let mut terms = [MaybeUninit::<Term>::uninit(); MAX_SOURCES];
        for (index, &(source, term)) in sources.iter().enumerate() {
            let data = match source {
                Operand::Local(local) => self.at(local).cast_const(),
                // SAFETY: there is no target.
                Operand::Link(link) => match unsafe { self.arrival(link, None, len, transport)? } {
                    Some(data) => data,
                    None => return Ok(false),
                },
            };
            terms[index].write(Term { data, ..term });
        }
        // SAFETY: a term has been written for each source, and each has `len` bytes.
        unsafe {
            let terms = core::slice::from_raw_parts(terms.as_ptr().cast(), sources.len());
            self.recipe.reducer.run(terms, &[self.at(to)], len, result, false);
        }
        for (source, _) in sources {
            if let Operand::Link(link) = *source {
                transport.release(link.id)?;
            }
        }
        Ok(true)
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
