//! Device communicators, and the pointers that the program's own kernels use.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::non_negative;
use super::teams::{lsa_team, world_team};
use crate::backend::Window;
use crate::boundary::export;
use crate::comm::Comm;
use crate::config::MAGIC;
use crate::device_api::{Contents, Layout, Requirements};
use crate::group;
use crate::handles::Handle;
use crate::pointers::{In, Out, SelfSized, Versioned};
use crate::status::{Code, Failure, Result, lock};
use crate::task::Task;

/// `ncclCommProperties_t`. The fields that ccl leaves zero are named for what it lacks.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Properties {
    size: usize,
    magic: u32,
    version: u32,
    rank: c_int,
    ranks: c_int,
    device: c_int,
    nvml_device: c_int,
    has_device_api: u8,
    multimem: [u8; 3],
    gin: c_int,
    lsa_teams: c_int,
    has_one_sided_calls: u8,
    railed_gin: [u8; 7],
    hash: u64,
    gin_details: [u64; 9],
    device_comm_bytes: usize,
    fabric_transfers: [u8; 8],
}

// SAFETY: it starts with its size, and has only numbers.
unsafe impl SelfSized for Properties {}

export! {
    twice

    fn ncclCommQueryProperties(comm: Handle, properties: Versioned<Properties>) {
        let comm = comm.comm()?;
        let backend = comm.ready()?;
        let given = properties.read_over(Properties::default());
        let given = given.ok_or_else(|| Failure::argument("`props` is NULL", "pass a valid pointer"))?;
        let Properties { size, magic: MAGIC, version, .. } = given else {
            let remedy = "start from NCCL_COMM_PROPERTIES_INITIALIZER";
            return Err(Failure::usage("`props` has not been initialised", remedy));
        };
        let (world, lsa, ordinal) = (world_team(backend), lsa_team(backend), backend.ordinal());
        // Without GIN, NCCL reports the device API only where one team is the whole job.
        let has_device_api = ordinal.is_some() && lsa.ranks == world.ranks && Layout::of(version).is_ok();
        properties.write(Properties {
            size,
            magic: MAGIC,
            version,
            rank: world.rank,
            ranks: world.ranks,
            device: ordinal.unwrap_or(-1),
            nvml_device: backend.nvml_index().unwrap_or(-1),
            has_device_api: has_device_api.into(),
            lsa_teams: world.ranks / lsa.ranks,
            has_one_sided_calls: 1,
            hash: backend.hash(),
            device_comm_bytes: Layout::NEWEST.bytes,
            ..Properties::default()
        });
        Ok(())
    }

    fn ncclDevCommCreate(comm: Handle, requirements: In<u64>, made: Out<u8>) {
        group::record_error(|| create(comm.comm()?, requirements, made))
    }

    /// Works in any state, as deregistration does.
    fn ncclDevCommDestroy(comm: Handle, device_comm: In<u64>) {
        let (comm, window) = (comm.comm()?, Handle::at(Layout::resource_window(device_comm)?));
        let resources = lock(&comm.device_comms).remove(&window);
        resources.map(drop).ok_or_else(|| {
            let remedy = "destroy each once, on the communicator that made it";
            Failure::argument("`devComm` is no device communicator", remedy)
        })
    }

    fn ncclGetPeerDevicePointer(window: Handle, offset: usize, peer: c_int, pointer: Out<usize>) {
        let (slot, (_, window)) = (pointer.slot("outPtr")?, find(window)?);
        slot.set(address_on(&*window, non_negative("peer", peer)?, offset)?);
        Ok(())
    }

    fn ncclGetLsaDevicePointer(window: Handle, offset: usize, member: c_int, pointer: Out<usize>) {
        let (slot, (comm, window)) = (pointer.slot("outPtr")?, find(window)?);
        let team = comm.joined()?.lsa_team();
        let peer = team.clone().nth(non_negative("lsaRank", member)?).ok_or_else(|| {
            let remedy = format_args!("pass one below {}", team.len());
            Failure::argument(format_args!("the team has no rank {member}"), remedy)
        })?;
        slot.set(address_on(&*window, peer, offset)?);
        Ok(())
    }

    fn ncclGetLsaMultimemDevicePointer(window: Handle, _offset: usize, pointer: Out<usize>) {
        find(window)?;
        pointer.slot("outPtr").map(|slot| slot.set(0))
    }

    fn ncclGetMultimemDevicePointer(
        _window: Handle, _offset: usize, _multimem: *const c_void, _pointer: Out<usize>,
    ) {
        Err(Failure::argument("ccl has no multimem", "use ncclGetPeerDevicePointer"))
    }
}

/// The resource window is registered at once, so that it has the same number on all ranks.
fn create(comm: Arc<Comm>, requirements: In<u64>, made: Out<u8>) -> Result<()> {
    let backend = comm.open()?;
    let (world, lsa) = (world_team(backend), lsa_team(backend));
    let Requirements { version, layout, bytes, barriers, hybrid_barriers, handles } =
        Requirements::read(requirements, world, lsa)?;
    let made = made.slots("outDevComm", layout.bytes)?;
    group::check_blocking(comm.options.is_blocking)?;
    let resources = backend.device_resources(bytes)?;
    handles.into_iter().for_each(|(out, handle)| out.set_unless_null(handle));
    let finish = move |comm: &Comm| {
        let addresses = comm.joined()?.open_device_api(&*resources)?;
        let resource_window = resources.address().unwrap_or_default();
        let contents =
            Contents { version, world, lsa, resource_window, addresses, barriers, hybrid_barriers };
        lock(&comm.device_comms).insert(Handle::at(resource_window), resources);
        let store =
            || made.iter().zip(layout.encode(&contents)).for_each(|(slot, byte)| slot.set(byte));
        comm.unless_aborted(store)
    };
    // As in NCCL, this call reports success while it is in progress.
    match group::run_tasks(vec![Task::new(comm, finish)]) {
        Err(failure) if failure.code == Code::InProgress => Ok(()),
        outcome => outcome,
    }
}

/// These calls name no communicator.
fn find(window: Handle) -> Result<(Arc<Comm>, Arc<dyn Window>)> {
    let with_window = |comm: &Arc<Comm>| {
        let known = [&comm.windows, &comm.device_comms]
            .iter()
            .find_map(|it| lock(it).get(&window).cloned());
        known.map(|known| (comm.clone(), known))
    };
    Handle::find_map(with_window).ok_or_else(|| {
        Failure::argument("the window is not registered", "pass one from ncclCommWindowRegister")
    })
}

/// 0 if this rank cannot reach the memory of `peer`.
fn address_on(window: &dyn Window, peer: usize, offset: usize) -> Result<usize> {
    let Some(memory) = window.peer_memory(peer)? else { return Ok(0) };
    memory.clone().nth(offset).ok_or_else(|| {
        let remedy = format_args!("pass one below {}", memory.len());
        Failure::argument(format_args!("offset {offset} is outside rank {peer}'s window"), remedy)
    })
}
