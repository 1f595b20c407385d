//! Runs one instruction on one chunk. This is where the executor touches memory.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ptr::{self, NonNull};

use super::cached_plan::{CachedPlan, Chunk, Piece};
use super::program::{Instruction, Location};
use crate::transport::Borrow;
use crate::transport::link::Link;
use crate::transport::link::mismatch;
use crate::transport::router::Router;
use crate::types::{Counts, Form, RawBuffers, Result, Side, Signature, Term};

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Memory that steps reuse, so that they do not allocate.
#[derive(Default)]
pub(super) struct Workspace {
    scratch: Vec<CacheLine>,
    terms: Vec<Term>,
    /// For each destination, where its bytes are once the step has run.
    results: Vec<*mut u8>,
    /// Where a transport may be lent the result, and whether it stays there until the call ends.
    lendable: Option<(*const u8, bool)>,
    /// The results that the step has to write.
    writes: Vec<*mut u8>,
    /// The peer of the first link that this poll has found not ready.
    pub awaited: Option<u32>,
}

impl Workspace {
    /// Valid until a larger request. Only collectives use scratch, and they run one at a time.
    #[inline]
    pub fn scratch(&mut self, bytes: usize) -> *mut u8 {
        if bytes > size_of_val(&self.scratch[..]) {
            self.scratch = alloc::vec![CacheLine([0; 64]); bytes.div_ceil(size_of::<CacheLine>())];
        }
        self.scratch.as_mut_ptr().cast()
    }
}

/// The state that all steps of one call share.
pub(super) struct Frame {
    pub plan: Rc<CachedPlan>,
    pub buffers: RawBuffers,
    pub scratch: *mut u8,
    pub signature: Signature,
    /// Whether the input stays as it is until the call ends.
    pub input_is_stable: bool,
    /// Whether final results bypass the cache.
    pub streaming: bool,
    /// Whether the first message was asked for without a target, which then must stay so.
    pub is_probed: bool,
}

impl Frame {
    /// Where piece number `index` of a local operand is.
    #[inline]
    fn local(&self, location: Location, piece: Piece, index: u32) -> Option<*mut u8> {
        match location {
            Location::Input => Some(self.buffers.input.wrapping_add(piece.input).cast_mut()),
            Location::Output => Some(self.buffers.output.wrapping_add(piece.output)),
            Location::Scratch(slot) => {
                Some(self.scratch.wrapping_add((slot + index as usize) * self.plan.chunk_bytes))
            }
            Location::Link(_) => None,
        }
    }

    /// Runs `instruction`, or returns `false` with nothing consumed if a link is not ready.
    ///
    /// # Safety
    ///
    /// The frame's buffers and scratch are valid for the call, and stay so until every link is
    /// flushed or the router is cancelled.
    #[inline]
    pub unsafe fn run(
        &self,
        instruction: &Instruction,
        chunk: &Chunk,
        router: &mut Router,
        workspace: &mut Workspace,
    ) -> Result<bool> {
        if chunk.len == 0 && chunk.round > 0 {
            return Ok(true);
        }
        let signature = match self.plan.call.counts {
            Counts::PerPair { .. } => {
                let segment = (instruction.block / self.plan.program.parts) as usize;
                self.signature.for_segment(&self.plan.call, instruction.side, segment)
            }
            _ => self.signature,
        };
        // SAFETY: passed on from the caller.
        let has_sources =
            unsafe { self.acquire_sources(instruction, chunk, signature, router, workspace)? };
        if !has_sources || !self.acquire_destinations(instruction, chunk, router, workspace)? {
            return Ok(false);
        }
        self.reclaim_output(instruction, chunk, None, router);
        // SAFETY: every operand has just been acquired.
        unsafe { self.compute(instruction, chunk, workspace) };
        // Release before sending. It fails if a sender revoked its zero-copy buffer, and data read
        // from that buffer must not be forwarded.
        for (location, _) in &instruction.sources {
            if let Location::Link(link) = *location {
                router.transport(link).release(link.id)?;
            }
        }
        for (location, data) in instruction.destinations.iter().zip(&workspace.results) {
            if let Location::Link(link) = *location {
                let transport = router.transport(link);
                // SAFETY: `data` is the reserved slot, or stays unchanged while it is borrowed.
                unsafe {
                    match workspace.lendable.filter(|(lendable, _)| ptr::eq(*lendable, *data)) {
                        Some((data, is_stable)) => {
                            transport.lend(link.id, signature, (data, chunk.len), is_stable)?;
                        }
                        None => transport.send(link.id, signature, *data, chunk.len)?,
                    }
                }
            }
        }
        Ok(true)
    }

    /// Takes back from the transports what the step, or the link that is its `writer`, overwrites.
    #[inline]
    fn reclaim_output(
        &self,
        instruction: &Instruction,
        chunk: &Chunk,
        writer: Option<Link>,
        router: &mut Router,
    ) {
        if self.plan.program.has_network && instruction.side == Side::Output {
            let start = self.buffers.output.addr() + chunk.first.output;
            let is_one_piece = instruction.span == 1;
            router.reclaim(
                if is_one_piece { start..start + chunk.len } else { 0..usize::MAX },
                writer,
            );
        }
    }

    /// Fills `workspace.terms`.
    #[inline]
    unsafe fn acquire_sources(
        &self,
        instruction: &Instruction,
        chunk: &Chunk,
        signature: Signature,
        router: &mut Router,
        workspace: &mut Workspace,
    ) -> Result<bool> {
        workspace.terms.clear();
        for &(location, form) in &instruction.sources {
            let mut term = Term { data: ptr::null(), form, own: location == Location::Input };
            if let Location::Link(link) = location {
                let was_probed = self.is_probed && chunk.round == 0;
                let target = (self.is_plain_copy(instruction, &term) && !was_probed)
                    .then(|| self.local(instruction.destinations[0], chunk.first, 0))
                    .flatten()
                    .and_then(NonNull::new)
                    .map(|start| NonNull::slice_from_raw_parts(start, chunk.len));
                if target.is_some() {
                    self.reclaim_output(instruction, chunk, Some(link), router);
                }
                // SAFETY: the target is this step's own destination, the same on every retry.
                let Some(arrival) = (unsafe { router.transport(link).receive(link.id, target)? })
                else {
                    workspace.awaited.get_or_insert(link.peer);
                    return Ok(false);
                };
                if arrival.signature != signature || arrival.len != chunk.len {
                    return Err(mismatch(link, &arrival, signature));
                }
                term.data = arrival.data;
            } else if let Some(data) = self.local(location, chunk.first, 0) {
                term.data = data;
            }
            workspace.terms.push(term);
        }
        Ok(true)
    }

    /// Fills `workspace.results` and `workspace.writes`.
    #[inline]
    fn acquire_destinations(
        &self,
        instruction: &Instruction,
        chunk: &Chunk,
        router: &mut Router,
        workspace: &mut Workspace,
    ) -> Result<bool> {
        let Workspace { terms, results, writes, lendable, awaited, .. } = workspace;
        results.clear();
        writes.clear();
        let is_copy = self.is_plain_copy(instruction, &terms[0]);
        let in_buffers =
            self.result_in_buffers(instruction, chunk, is_copy.then_some(terms[0].data));
        *lendable = in_buffers.filter(|(_, is_stable)| *is_stable || self.plan.program.has_network);
        for &location in &instruction.destinations {
            let (result, needs_no_write) = if let Location::Link(link) = location {
                let transport = router.transport(link);
                let Some(slot) = transport.reserve(link.id, chunk.len)? else {
                    awaited.get_or_insert(link.peer);
                    return Ok(false);
                };
                let zero_copy = in_buffers.filter(|&(data, is_stable)| {
                    match transport.borrows(link.id, data, chunk.len) {
                        Borrow::No => false,
                        // After non-temporal stores, the send would have to reload from DRAM.
                        Borrow::Briefly => !self.streams(instruction) || data == terms[0].data,
                        Borrow::UntilFlushed => is_stable,
                    }
                });
                zero_copy.map_or((slot.as_ptr(), false), |(data, _)| (data.cast_mut(), true))
            } else {
                let result = self.local(location, chunk.first, 0).unwrap_or(ptr::null_mut());
                (result, is_copy && ptr::eq(result, terms[0].data))
            };
            results.push(result);
            if !needs_no_write {
                writes.push(result);
            }
        }
        Ok(true)
    }

    #[inline]
    fn streams(&self, instruction: &Instruction) -> bool {
        self.streaming && instruction.side == Side::Output && instruction.result == Form::Final
    }

    #[inline]
    fn is_plain_copy(&self, instruction: &Instruction, source: &Term) -> bool {
        instruction.sources.len() == 1
            && instruction.span == 1
            && self.plan.reducer.is_copy(source, instruction.result)
    }

    /// Where the step's result will be in the caller's buffers, if anywhere, and whether it stays
    /// there until the call ends. `copied` is the source of a plain copy.
    #[inline]
    fn result_in_buffers(
        &self,
        instruction: &Instruction,
        chunk: &Chunk,
        copied: Option<*const u8>,
    ) -> Option<(*const u8, bool)> {
        let is_final = instruction.result == Form::Final;
        match (copied, instruction.sources[0].0) {
            (Some(data), Location::Input) => Some((data, self.input_is_stable)),
            (Some(data), Location::Output) => Some((data, is_final)),
            _ if instruction.side == Side::Output && instruction.span == 1 => {
                Some((self.buffers.output.wrapping_add(chunk.first.output), is_final))
            }
            _ => None,
        }
    }

    /// # Safety
    ///
    /// `workspace` holds the acquired operands of `instruction`.
    #[inline]
    unsafe fn compute(&self, instruction: &Instruction, chunk: &Chunk, workspace: &mut Workspace) {
        let Workspace { terms, writes, .. } = workspace;
        let Instruction { result, span, .. } = *instruction;
        let streaming = self.streams(instruction);
        let mut piece = chunk.first;
        for index in 1..=span {
            if piece.len != 0 && !writes.is_empty() {
                // SAFETY: local operands lie within the call's buffers by their layout, and each
                // message was checked or reserved to hold all the pieces.
                unsafe { self.plan.reducer.run(terms, writes, piece.len, result, streaming) };
            }
            if index == span {
                break;
            }
            // Several pieces are never zero-copy or skipped, so `writes` has every destination.
            let done =
                core::mem::replace(&mut piece, self.plan.piece(instruction, index, chunk.round));
            let next = |location, data: *mut u8| {
                self.local(location, piece, index).unwrap_or(data.wrapping_add(done.len))
            };
            for (term, (location, _)) in terms.iter_mut().zip(&instruction.sources) {
                term.data = next(*location, term.data.cast_mut());
            }
            for (write, location) in writes.iter_mut().zip(&instruction.destinations) {
                *write = next(*location, *write);
            }
        }
    }
}
