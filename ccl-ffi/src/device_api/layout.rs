//! Where each release of NCCL has the fields of an `ncclDevComm` that direct access needs. The
//! others, for GIN and multimem, stay zero.

use super::Team;
use crate::backend::DeviceAddresses;
use crate::config::MAGIC;
use crate::pointers::In;
use crate::status::{Failure, Result};

/// Offsets in bytes.
#[derive(Clone, Copy)]
pub struct Layout {
    pub bytes: usize,
    /// From 2.30 on, a magic number and the version come first.
    ranks: usize,
    resource_base: usize,
    resource_stride: usize,
    barriers: usize,
    abort_flag: Option<usize>,
    hybrid_barriers: Option<usize>,
    /// Strides and team sizes that kernels divide by.
    ones: &'static [usize],
    /// Fabric endpoints, of which there are none.
    invalid: &'static [usize],
}

/// From the fields about ranks.
const WINDOW_TABLE: usize = 24;
const RESOURCE_WINDOW: usize = 32;

const V2_28: Layout = Layout {
    bytes: 200,
    ranks: 0,
    resource_base: 48,
    resource_stride: 64,
    barriers: 120,
    abort_flag: None,
    hybrid_barriers: None,
    ones: &[],
    invalid: &[],
};
const V2_29_5: Layout = Layout { bytes: 224, abort_flag: Some(216), ..V2_28 };
const V2_30: Layout = Layout {
    bytes: 240,
    ranks: 8,
    resource_base: 56,
    resource_stride: 72,
    barriers: 128,
    abort_flag: Some(208),
    hybrid_barriers: Some(216),
    ..V2_28
};
const V2_31: Layout = Layout {
    bytes: 248,
    ranks: 8,
    resource_base: 48,
    resource_stride: 56,
    barriers: 80,
    abort_flag: Some(168),
    hybrid_barriers: Some(176),
    ones: &[156, 160, 208, 216],
    invalid: &[224, 228],
};

/// `ncclLsaBarrierHandle_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Barriers {
    pub resource: u32,
    pub count: u32,
}

/// All that an `ncclDevComm` says.
pub struct Contents {
    pub version: u32,
    pub world: Team,
    pub lsa: Team,
    pub resource_window: usize,
    pub addresses: DeviceAddresses,
    pub barriers: Barriers,
    pub hybrid_barriers: Barriers,
}

impl Layout {
    /// The last release whose headers were compared. Even patch releases have changed the window.
    pub const NEWEST_VERSION: u32 = 23207;
    pub const NEWEST: Self = V2_31;
    /// What a request without a version counts as.
    pub const UNVERSIONED: u32 = 22800;

    pub fn of(version: u32) -> Result<Self> {
        match version {
            Self::UNVERSIONED..22905 => Ok(V2_28),
            22905..23000 => Ok(V2_29_5),
            23000..23100 => Ok(V2_30),
            23100..=Self::NEWEST_VERSION => Ok(V2_31),
            _ => {
                let name =
                    |code: u32| format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
                let problem =
                    format_args!("the device API's layout in NCCL {} is unknown", name(version));
                let newest = name(Self::NEWEST_VERSION);
                Err(Failure::usage(problem, format_args!("compile against NCCL 2.28 to {newest}")))
            }
        }
    }

    pub fn has_hybrid_barriers(&self) -> bool {
        self.hybrid_barriers.is_some()
    }

    pub fn encode(&self, contents: &Contents) -> Vec<u8> {
        let Contents { version, world, lsa, resource_window, addresses, .. } = *contents;
        let mut bytes = vec![0; self.bytes];
        let mut put = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
        let words =
            |values: &[u32]| values.iter().flat_map(|it| it.to_ne_bytes()).collect::<Vec<_>>();
        if self.ranks > 0 {
            put(0, &words(&[MAGIC, version]));
        }
        let team = |Team { rank, ranks, .. }| [rank as u32, ranks as u32, reciprocal(ranks as u32)];
        put(self.ranks, &words(&[team(world), team(lsa)].concat()));
        put(self.ranks + WINDOW_TABLE, &addresses.window_table.to_ne_bytes());
        put(self.ranks + RESOURCE_WINDOW, &resource_window.to_ne_bytes());
        put(self.resource_base, &addresses.resource_base.to_ne_bytes());
        put(self.resource_stride, &words(&[addresses.resource_stride]));
        self.abort_flag.into_iter().for_each(|at| put(at, &addresses.abort_flag.to_ne_bytes()));
        let both = [
            (Some(self.barriers), contents.barriers),
            (self.hybrid_barriers, contents.hybrid_barriers),
        ];
        for (at, Barriers { resource, count }) in both {
            at.into_iter().for_each(|at| put(at, &words(&[resource, count])));
        }
        self.ones.iter().for_each(|at| put(*at, &words(&[1])));
        self.invalid.iter().for_each(|at| put(*at, &words(&[u32::MAX])));
        bytes
    }

    /// The resource window of an `ncclDevComm` of any release, which tells it from others.
    pub fn resource_window(device_comm: In<u64>) -> Result<usize> {
        let first = device_comm.slice("devComm", 1)?[0];
        let at = (if first as u32 == MAGIC { V2_30 } else { V2_28 }.ranks + RESOURCE_WINDOW) / 8;
        Ok(device_comm.slice("devComm", at + 1)?[at] as usize)
    }
}

/// 2^32 divided by `divisor`, in 32 bits. Kernels divide by multiplying with it.
fn reciprocal(divisor: u32) -> u32 {
    ((1 << 32) / u64::from(divisor)) as u32
}
