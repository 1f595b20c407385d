//! Reads what a program asks of a device communicator, and places its buffers.

use std::ffi::c_int;

use super::{Barriers, Layout, Team};
use crate::config::MAGIC;
use crate::pointers::{In, Out, SelfSized, Versioned};
use crate::status::{Failure, Result, non_negative};

/// Handles count in units of this many bytes.
const HANDLE_UNIT: usize = 128;
/// A longer list is taken to be a cycle.
const MAX_LIST: usize = 1 << 16;

/// `ncclDevResourceRequirements_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Resource {
    next: In<Resource>,
    pub bytes: usize,
    pub alignment: usize,
    pub handle: Out<u32>,
    pub gin_signals: c_int,
    gin_counters: c_int,
    pub first_gin_signal: Out<u32>,
    first_gin_counter: Out<u32>,
}

impl Resource {
    /// For `count` barriers of `team`: three words each, and one for each rank.
    pub fn barriers(team: Team, count: usize) -> Self {
        let words = count.saturating_mul(team.ranks.max(0) as usize + 3);
        Self { bytes: words.saturating_mul(4), alignment: 4, ..Self::default() }
    }
}

/// The start of an `ncclTeamRequirements_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct TeamRequest {
    next: In<TeamRequest>,
    team: Team,
    multimem: u8,
}

/// All of 2.28's `ncclDevCommRequirements_t`, and the middle of later ones.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Common {
    resources: In<Resource>,
    teams: In<TeamRequest>,
    multimem: u8,
    hybrid_barriers: c_int,
    barriers: c_int,
    rail_gin_barriers: c_int,
    unused: [c_int; 2],
    forces_gin: u8,
    gin_contexts: c_int,
    gin_signals: c_int,
    gin_counters: c_int,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Request {
    size: usize,
    magic: u32,
    version: u32,
    common: Common,
    gin_connection: c_int,
    gin_tuning: [c_int; 3],
    world_gin_barriers: c_int,
    gin_options: [c_int; 3],
    uses_runtime_version: u8,
    fabric_transfers: c_int,
}

// SAFETY: it starts with its size, and has only numbers and pointers.
unsafe impl SelfSized for Request {}

impl Request {
    fn read(words: In<u64>) -> Result<Self> {
        let [first, second] = words.slice("reqs", 2)?.try_into().expect("there are two");
        if second as u32 == MAGIC {
            return Ok(Versioned::from(words).read_over(Self::default()).unwrap_or_default());
        }
        // 2.28 had no header, and starts with two pointers. A later struct that was only zeroed
        // asks for nothing in that reading.
        let is_pointer = |word: u64| word == 0 || word.is_multiple_of(8) && word >= 1 << 16;
        let common = (is_pointer(first) && is_pointer(second)).then(|| words.cast::<Common>());
        match common.map(|it| it.slice("reqs", 1).map(|it| it[0])).transpose()? {
            Some(common) if first != 0 || common.barriers > 0 => {
                Ok(Self { version: Layout::UNVERSIONED, common, ..Self::default() })
            }
            _ => {
                let remedy = "start from NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER";
                Err(Failure::usage("`reqs` has not been initialised", remedy))
            }
        }
    }
}

/// A request that ccl can meet.
pub struct Requirements {
    pub version: u32,
    pub layout: Layout,
    /// The length of the resource window.
    pub bytes: usize,
    pub barriers: Barriers,
    pub hybrid_barriers: Barriers,
    /// The program's own buffers, each with where its handle goes.
    pub handles: Vec<(Out<u32>, u32)>,
}

impl Requirements {
    pub fn read(words: In<u64>, world: Team, lsa: Team) -> Result<Self> {
        let request = Request::read(words)?;
        let version = match request.uses_runtime_version {
            0 => request.version,
            _ => crate::config::NCCL_VERSION as u32,
        };
        let (layout, common) = (Layout::of(version)?, request.common);
        let resources = list(common.resources, |it| it.next)?;
        // Before 2.29.4 these needed no GIN within a host, and PyTorch 2.11 always asks for them.
        let rail_barriers = if version < 22904 { 0 } else { common.rail_gin_barriers };
        let barriers_across_teams =
            if lsa.ranks < world.ranks { common.hybrid_barriers } else { 0 };
        let wants_gin = [
            common.forces_gin.into(),
            request.gin_connection,
            common.gin_signals,
            common.gin_counters,
        ]
        .into_iter()
        .chain([rail_barriers, barriers_across_teams, request.world_gin_barriers])
        .chain(resources.iter().flat_map(|it| [it.gin_signals, it.gin_counters]))
        .any(|count| count > 0);
        let wants_multimem = common.multimem != 0
            || list(common.teams, |it| it.next)?.iter().any(|it| it.multimem != 0);
        let missing = [
            ("GIN", wants_gin),
            ("multimem", wants_multimem),
            ("CFT", request.fabric_transfers != 0),
        ];
        if let Some((name, _)) = missing.iter().find(|it| it.1) {
            let remedy = "ask only for what ncclCommQueryProperties reports";
            return Err(Failure::argument(format_args!("ccl has no {name}"), remedy));
        }

        let mut bytes = 0;
        let mut barriers = |count: c_int| {
            let count = non_negative("barrierCount or lsaBarrierCount", count)?;
            let resource = place(&mut bytes, &Resource::barriers(lsa, count))?;
            Ok::<_, Failure>(Barriers { resource, count: count as u32 })
        };
        // Before 2.30, both kinds of session used the same barriers.
        let shared = if layout.has_hybrid_barriers() { 0 } else { common.hybrid_barriers };
        let (own, hybrid) =
            (barriers(common.barriers.saturating_add(shared))?, barriers(common.hybrid_barriers)?);
        let handle = |resource: &Resource| Ok((resource.handle, place(&mut bytes, resource)?));
        let handles = resources.iter().map(handle).collect::<Result<_>>()?;
        Ok(Self {
            version,
            layout,
            bytes: bytes.max(1),
            barriers: own,
            hybrid_barriers: hybrid,
            handles,
        })
    }
}

/// Gives `resource` room after the first `end` bytes of the window, and returns its handle.
fn place(end: &mut usize, resource: &Resource) -> Result<u32> {
    let alignment = resource.alignment.max(HANDLE_UNIT).checked_next_power_of_two();
    let start = alignment.and_then(|it| end.checked_next_multiple_of(it));
    let placed = start.and_then(|start| {
        Some((u32::try_from(start / HANDLE_UNIT).ok()?, start.checked_add(resource.bytes)?))
    });
    let too_large =
        || Failure::argument("the resource buffers are too large", "ask for under 512 GiB");
    let handle;
    (handle, *end) = placed.ok_or_else(too_large)?;
    Ok(handle)
}

fn list<T: Copy>(mut node: In<T>, next: impl Fn(&T) -> In<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while !node.is_null() {
        if items.len() == MAX_LIST {
            return Err(Failure::argument(
                "a list of requirements does not end",
                "end it with NULL",
            ));
        }
        items.push(node.slice("next", 1)?[0]);
        node = next(&items[items.len() - 1]);
    }
    Ok(items)
}
