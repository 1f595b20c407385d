//! Later calls of NCCL that ccl lacks. They are exported so that every client loads.
//!
//! None reads its arguments, and the C calling convention lets a function leave them undeclared.

use std::ffi::c_int;

use crate::boundary::{enter, export_twice};
use crate::status::{Code, Failure};

/// `ncclTeam_t`.
#[derive(Default)]
#[repr(C)]
struct Team {
    ranks: c_int,
    rank: c_int,
    stride: c_int,
}

fn report_unsupported(name: &'static str) -> Code {
    let remedy = "turn off the feature that needs it, or use NVIDIA's NCCL";
    enter(name, || Err(Failure::usage("ccl does not have this call", remedy)))
}

macro_rules! unsupported {
    ($output:ty = $value:expr; $($name:ident)*) => {
        export_twice! {$(
            fn $name() -> $output {
                report_unsupported(stringify!($name));
                $value
            }
        )*}
    };
}

unsupported! {
    Code = Code::InvalidUsage;
    ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties
    ncclGetLsaDevicePointer ncclGetPeerDevicePointer ncclGetMultimemDevicePointer
    ncclGetLsaMultimemDevicePointer
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclLsaBarrierCreateRequirement ncclGinBarrierCreateRequirement ncclLLA2ACreateRequirement
    ncclGinOutboxCreateRequirement ncclGinInboxA2ACreateRequirement
    ncclCommSuspend ncclCommResume ncclCommMemStats
}

unsupported! {
    Team = Team::default();
    ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem
}

unsupported! {
    c_int = -1;
    ncclTeamRankToWorld ncclTeamRankToLsa ncclLLA2ACalcSlots
}
