//! The device API's teams, and the resources that its barriers and exchanges need.

use std::ffi::c_int;

use super::non_negative;
use crate::backend::Backend;
use crate::boundary::{enter, export, export_twice};
use crate::device_api::{Resource, Team};
use crate::handles::Handle;
use crate::pointers::Out;
use crate::status::Result;

/// The bytes of a slot in a low-latency exchange, and of its payload.
const SLOT_BYTES: usize = 16;
const SLOT_PAYLOAD: u32 = 8;
const ALONE: Team = Team { ranks: 1, rank: 0, stride: 1 };

pub fn world_team(backend: &dyn Backend) -> Team {
    Team { ranks: backend.size() as c_int, rank: backend.rank() as c_int, stride: 1 }
}

pub fn lsa_team(backend: &dyn Backend) -> Team {
    let team = backend.lsa_team();
    Team { ranks: team.len() as c_int, rank: (backend.rank() - team.start) as c_int, stride: 1 }
}

/// The ranks that have this one's place in their LSA teams.
fn rail_team(backend: &dyn Backend) -> Team {
    let (world, stride) = (world_team(backend), lsa_team(backend).ranks);
    Team { ranks: world.ranks / stride, rank: world.rank / stride, stride }
}

/// For the calls that have no result code. An error is only recorded.
fn ask<T>(name: &'static str, comm: Handle, question: impl FnOnce(&dyn Backend) -> T) -> Option<T> {
    let mut answer = None;
    enter(name, || {
        answer = Some(question(comm.comm()?.ready()?));
        Ok(())
    });
    answer
}

export_twice! {
    fn ncclTeamWorld(comm: Handle) -> Team {
        ask("ncclTeamWorld", comm, world_team).unwrap_or_default()
    }

    fn ncclTeamLsa(comm: Handle) -> Team {
        ask("ncclTeamLsa", comm, lsa_team).unwrap_or_default()
    }

    fn ncclTeamRail(comm: Handle) -> Team {
        ask("ncclTeamRail", comm, rail_team).unwrap_or_default()
    }

    fn ncclTeamCft(comm: Handle, _mode: c_int) -> Team {
        ask("ncclTeamCft", comm, |_| ALONE).unwrap_or_default()
    }

    fn ncclTeamCftMultimem(comm: Handle) -> Team {
        ask("ncclTeamCftMultimem", comm, |_| ALONE).unwrap_or_default()
    }

    fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int {
        ask("ncclTeamRankToWorld", comm, world_team).map_or(-1, |it| team.translate(rank, it.rank))
    }

    fn ncclTeamRankToLsa(comm: Handle, team: Team, rank: c_int) -> c_int {
        ask("ncclTeamRankToLsa", comm, lsa_team).map_or(-1, |it| team.translate(rank, it.rank))
    }

    fn ncclLLA2ACalcSlots(elements: c_int, element_bytes: c_int) -> c_int {
        elements.saturating_mul((element_bytes.max(0) as u32).div_ceil(SLOT_PAYLOAD) as c_int)
    }
}

export! {
    twice

    fn ncclLsaBarrierCreateRequirement(team: Team, count: c_int, handle: Out<u32>, out: Out<Resource>) {
        require(Resource::barriers(team, non_negative("nBarriers", count)?), count, handle, out)
    }

    /// Each block has a slot for its epoch, and two sets of the others.
    fn ncclLLA2ACreateRequirement(blocks: c_int, slots: c_int, handle: Out<u32>, out: Out<Resource>) {
        let each = (1 + 2 * non_negative("nSlots", slots)?) * SLOT_BYTES;
        let mut resource = Resource::default();
        resource.bytes = each.saturating_mul(non_negative("nBlocks", blocks)?);
        resource.alignment = SLOT_BYTES;
        require(resource, slots, handle, out)
    }

    /// `ncclDevCommCreate` refuses the result, as NCCL's does where there is no GIN.
    fn ncclGinBarrierCreateRequirement(
        _comm: Handle, team: Team, count: c_int, handle: Out<u32>, out: Out<Resource>,
    ) {
        let mut resource = Resource::default();
        (resource.gin_signals, resource.first_gin_signal) = (count.saturating_mul(team.ranks), handle);
        out.slot("outReq").map(|slot| slot.set(resource))
    }
}

/// Such a handle is that of its buffer, and then a count.
fn require(
    mut resource: Resource,
    count: c_int,
    handle: Out<u32>,
    out: Out<Resource>,
) -> Result<()> {
    let (fields, out) = (handle.slots("outHandle", 2)?, out.slot("outReq")?);
    resource.handle = handle;
    fields[1].set(count as u32);
    out.set(resource);
    Ok(())
}
