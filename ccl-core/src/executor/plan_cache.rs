//! Caches plans and compiled programs, so that a repeated call neither plans nor allocates.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;

use super::cached_plan::CachedPlan;
use super::program::Program;
use crate::planning::algorithm::Algorithm;
use crate::planning::plan::Planner;
use crate::reduce::Reducer;
use crate::transport::router::Router;
use crate::types::{BufferSpec, Call, Collective, Error, ErrorKind, Meter, Result};

/// The program cache is cleared when it has this many. Each root needs its own program.
const MAX_PROGRAMS: usize = 512;
const PLAN_SLOTS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
struct ProgramKey {
    collective: Collective,
    root: usize,
    /// The algorithm and its stripes. Sends and receives have none.
    method: Option<(Algorithm, u8)>,
}

pub(super) struct PlanCache {
    rank: usize,
    planner: Planner,
    programs: Vec<(ProgramKey, Rc<Program>)>,
    plans: [Option<Rc<CachedPlan>>; PLAN_SLOTS],
    /// The queue for each peer's sends or receives. They start at 1: collectives share queue 0.
    pair_queues: BTreeMap<(usize, Collective), usize>,
}

impl PlanCache {
    pub fn new(rank: usize, planner: Planner) -> Self {
        let plans = [const { None }; PLAN_SLOTS];
        Self { rank, planner, programs: Vec::new(), plans, pair_queues: BTreeMap::new() }
    }

    /// The cached plan for `call`. Only checked calls are cached, so a hit needs no new check.
    #[inline(always)]
    pub fn find(&self, call: &Call) -> Option<&Rc<CachedPlan>> {
        let plan = self.plans[slot(call)].as_ref()?;
        (plan.call == *call).then_some(plan)
    }

    /// The plan for `call`, right after [`find`](Self::find) hit or [`prepare`](Self::prepare) ran.
    #[inline]
    pub fn found(&self, call: &Call) -> &Rc<CachedPlan> {
        self.plans[slot(call)].as_ref().expect("the call's plan is cached")
    }

    /// Plans and caches a checked call, and opens the links that it needs.
    #[inline(never)]
    pub fn prepare(&mut self, call: &Call, router: &mut Router, meter: &Meter) -> Result<()> {
        let Call { collective, root, .. } = *call;
        let topology = self.planner.topology();
        let ranks = topology.ranks();
        let (method, chunk_bytes, queue) = if collective.is_point_to_point() {
            let chunk_bytes = topology.transfer_chunk(self.rank, root);
            (None, chunk_bytes, self.pair_queue(root, collective))
        } else {
            let plan = self.planner.plan(call);
            (Some((plan.algorithm, plan.stripes)), plan.chunk_bytes, 0)
        };
        let program = self.program(ProgramKey { collective, root, method }, router)?;
        let reducer = Reducer::new(call.data_type, call.op, ranks);
        let reducer = if self.planner.is_reproducible() { reducer.pairwise() } else { reducer };
        let buffer_spec = BufferSpec::new(call, self.rank, ranks);
        let chunk_bytes = chunk_bytes - chunk_bytes % call.granule();
        let plan = CachedPlan::new(call, buffer_spec, reducer, program, queue, chunk_bytes, meter);
        self.plans[slot(call)] = Some(Rc::new(plan));
        Ok(())
    }

    /// The queue of the sends to `peer`, or of the receives from it.
    pub fn pair_queue(&mut self, peer: usize, direction: Collective) -> usize {
        let unused = self.pair_queues.len() + 1;
        *self.pair_queues.entry((peer, direction)).or_insert(unused)
    }

    fn program(&mut self, key: ProgramKey, router: &mut Router) -> Result<Rc<Program>> {
        if let Some((_, program)) = self.programs.iter().rfind(|(known, _)| *known == key) {
            return Ok(program.clone());
        }
        if self.programs.len() == MAX_PROGRAMS {
            self.programs.clear();
        }
        let program = Rc::new(self.compile(key, router)?);
        self.programs.push((key, program.clone()));
        Ok(program)
    }

    fn compile(&self, key: ProgramKey, router: &mut Router) -> Result<Program> {
        if let Some(side) = key.collective.point_to_point_side() {
            return Program::transfer(side, key.root, router);
        }
        let (algorithm, stripes) = key.method.expect("every collective is planned");
        let schedule =
            algorithm.schedule(key.collective, key.root, self.planner.topology(), self.rank);
        let schedule = schedule.ok_or_else(|| {
            let problem = format_args!("{algorithm:?} cannot run this call");
            Error::new(ErrorKind::InvalidSetting, problem, "allow another algorithm")
        })?;
        Program::compile(&schedule, stripes, router)
    }
}

#[inline]
fn slot(call: &Call) -> usize {
    let kind = call.collective as u64 | (call.data_type as u64) << 8;
    let count = if let crate::types::Counts::Even(count) = call.counts { count as u64 } else { 0 };
    let mixed = count ^ (call.root as u64) << 32 ^ (kind | u64::from(call.op.code()) << 4) << 50;
    (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - PLAN_SLOTS.ilog2())) as usize
}
