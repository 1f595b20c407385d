//! Turns a ring's or a tree's schedule into a launch of the LL kernel for those.

use std::collections::HashMap;

use bytemuck::Zeroable;
use ccl_core::plan::{Plan, Planner};
use ccl_core::schedule::{Layout, Operand, Schedule};
use ccl_core::{Call, Error, Result, Side};

use crate::kernel::Grid;
use crate::kernel::abi::{self, BUFFER_REF_BYTES, LL_ROW_BYTES, MAX_THREADS, WARP, location};
use crate::launch::interpreted::{append, form, is_copy};
use crate::launch::{Links, fused};

/// A launch without the call's buffers, signature, arithmetic and completion record.
pub struct Launch {
    pub arguments: abi::LlSchedule,
    pub program: Vec<u8>,
    pub grid: Grid,
}

/// The link of each message that a rank receives, in the order in which they lie in its buffer.
fn incoming(schedule: &Schedule) -> Vec<Operand> {
    let sources = schedule.lanes.iter().flat_map(|it| it.steps()).flat_map(|it| it.sources);
    sources.map(|it| it.operand).filter(|it| matches!(it, Operand::Link { .. })).collect()
}

impl Launch {
    pub fn new(call: &Call, plan: Plan, planner: &Planner, links: &Links) -> Result<Self> {
        let unfit = || {
            let problem = format_args!("the schedule of {} does not fit its plan", plan.algorithm);
            Error::invalid(problem, "allow other algorithms with CCL_ALGO")
        };
        let (own, ranks) = (links.local_rank as u32, links.domain.len());
        let schedule_of = |rank: u32| {
            plan.algorithm.schedule(call.collective, call.root, planner.topology(), rank as usize)
        };
        let schedule = schedule_of(own).ok_or_else(unfit)?;
        let layout = Layout::new(call, schedule.parts, plan.chunk_bytes);

        // For each direction of each link, the places of its remaining messages.
        let mut places = HashMap::new();
        let mut place = |owner: u32, peer: u32, channel: u8| {
            let all = places.entry((owner, peer, channel)).or_insert_with(|| {
                let all = schedule_of(owner).as_ref().map(incoming).unwrap_or_default();
                let is_on_link =
                    move |(_, link): &(usize, _)| *link == Operand::Link { peer, channel };
                all.into_iter().enumerate().filter(is_on_link)
            });
            let (start, room) = (all.next()?.0 * 2 * plan.chunk_bytes, links.layout.ll_bytes() / 2);
            (start + 2 * plan.chunk_bytes <= room).then_some(start)
        };
        let (mut lane_starts, mut steps, mut operands) = (vec![0_u16], Vec::new(), Vec::new());
        for lane in &schedule.lanes {
            for step in lane.steps() {
                let bytes = |side| layout.chunk(side, step.block, 0);
                steps.push(abi::LlStep {
                    bytes: bytes(Side::Input).len() as u32,
                    operands: operands.len() as u16,
                    sources: step.sources.len() as u8,
                    destinations: step.destinations.len() as u8,
                    result: form(step.result),
                    copies: is_copy(&step, call, ranks).into(),
                    unused: 0,
                });
                let sources = step.sources.iter().map(|it| (it.operand, Some(form(it.form))));
                for (operand, form) in sources.chain(step.destinations.iter().map(|it| (*it, None)))
                {
                    let (location, offset, owner, peer) = match operand {
                        Operand::Input => (location::INPUT, Some(bytes(Side::Input).start), 0, 0),
                        Operand::Output => {
                            (location::OUTPUT, Some(bytes(Side::Output).start), 0, 0)
                        }
                        Operand::Link { peer, channel } if step.span == 1 => {
                            let (owner, sender) =
                                if form.is_some() { (own, peer) } else { (peer, own) };
                            (location::LINK, place(owner, sender, channel), owner, peer)
                        }
                        _ => return Err(unfit()),
                    };
                    operands.push(abi::LlOperand {
                        offset: offset.ok_or_else(unfit)? as u32,
                        location,
                        form: form.unwrap_or_default(),
                        owner: owner as u8,
                        peer: peer as u8,
                    });
                }
            }
            lane_starts.push(steps.len() as u16);
        }

        let (mut program, lanes) = (Vec::new(), schedule.lanes.len() as u32);
        append(&mut program, &lane_starts);
        let arguments = abi::LlSchedule {
            domain: fused::domain(links),
            input_bytes: (call.len(Side::Input, own as usize, ranks) * call.data_type.size())
                as u32,
            lanes: lanes as u16,
            operands: operands.len() as u16,
            steps_at: append(&mut program, &steps),
            operands_at: append(&mut program, &operands),
            ..Zeroable::zeroed()
        };
        // Each lane has as many warps, and the last warp only does the handshake.
        let blocks = u32::from(plan.blocks);
        let rows = (plan.chunk_bytes.div_ceil(LL_ROW_BYTES) as u32).div_ceil(blocks);
        let threads = (rows.min((MAX_THREADS / WARP - 1) / lanes) * lanes + 1) * WARP;
        let shared_bytes = (operands.len() * BUFFER_REF_BYTES) as u32;
        Ok(Self { arguments, program, grid: Grid { blocks, threads, shared_bytes } })
    }
}
