//! Remembers plans and programs, so that a repeated call neither plans nor allocates.

use alloc::vec::Vec;

use super::program::Program;
use crate::algorithm::Algorithm;
use crate::plan::Planner;
use crate::router::Router;
use crate::{Call, Collective, Counts, DataType, Error, ErrorKind, Result};

/// More programs than this are thrown away whenever no call is running. Each root has its own.
const MAX_IDLE_PROGRAMS: usize = 512;
const RECENT_CALLS: usize = 64;

/// How to run one call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Recipe {
    pub program: usize,
    pub chunk_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct ProgramKey {
    collective: Collective,
    root: usize,
    /// The algorithm and its stripes. Sends and receives have none.
    method: Option<(Algorithm, u8)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct CallKey {
    count: usize,
    root: usize,
    collective: Collective,
    data_type: DataType,
    op: u8,
}

pub(super) struct Library {
    rank: usize,
    planner: Planner,
    keys: Vec<ProgramKey>,
    programs: Vec<Program>,
    recent: [Option<(CallKey, Recipe)>; RECENT_CALLS],
}

impl Library {
    pub fn new(rank: usize, planner: Planner) -> Self {
        Self { rank, planner, keys: Vec::new(), programs: Vec::new(), recent: [None; RECENT_CALLS] }
    }

    #[inline]
    pub fn program(&self, recipe: Recipe) -> &Program {
        &self.programs[recipe.program]
    }

    #[inline]
    pub fn recipe(&mut self, call: &Call, router: &mut Router) -> Result<Recipe> {
        let Counts::Even(count) = call.counts else {
            return self.prepare(call, router);
        };
        let Call { root, collective, data_type, .. } = *call;
        let key = CallKey { count, root, collective, data_type, op: call.op.code() };
        let mixed = count as u64 ^ (root as u64) << 32 ^ (collective as u64) << 52;
        let slot = (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize % RECENT_CALLS;
        match self.recent[slot] {
            Some((known, recipe)) if known == key => Ok(recipe),
            _ => {
                let recipe = self.prepare(call, router)?;
                self.recent[slot] = Some((key, recipe));
                Ok(recipe)
            }
        }
    }

    /// Bounds the memory held. No recipe may be in use.
    #[inline]
    pub fn trim(&mut self) {
        if self.programs.len() > MAX_IDLE_PROGRAMS {
            self.keys.clear();
            self.programs.clear();
            self.recent.fill(None);
        }
    }

    #[inline(never)]
    fn prepare(&mut self, call: &Call, router: &mut Router) -> Result<Recipe> {
        let Call { collective, root, .. } = *call;
        let (method, chunk_bytes) = if collective.is_point_to_point() {
            let cost = self.planner.topology().cost(self.rank, root);
            let chunk_bytes = cost.max_message as usize;
            (None, chunk_bytes - chunk_bytes % crate::schedule::CHUNK_ALIGN)
        } else {
            let plan = self.planner.plan(call);
            (Some((plan.algorithm, plan.stripes)), plan.chunk_bytes)
        };
        let key = ProgramKey { collective, root, method };
        let program = match self.keys.iter().rposition(|known| *known == key) {
            Some(program) => program,
            None => {
                self.programs.push(self.compile(key, router)?);
                self.keys.push(key);
                self.keys.len() - 1
            }
        };
        Ok(Recipe { program, chunk_bytes })
    }

    fn compile(&self, key: ProgramKey, router: &mut Router) -> Result<Program> {
        let Some((algorithm, stripes)) = key.method else {
            return Program::transfer(super::transfer_side(key.collective), key.root, router);
        };
        let schedule =
            algorithm.schedule(key.collective, key.root, self.planner.topology(), self.rank);
        let schedule = schedule.ok_or_else(|| {
            let problem = format_args!("{algorithm:?} cannot run this call");
            Error::new(ErrorKind::InvalidSetting, problem, "allow another algorithm")
        })?;
        Program::compile(&schedule, stripes, router)
    }
}
