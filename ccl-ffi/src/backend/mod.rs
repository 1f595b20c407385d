//! ccl's communicators for host and GPU memory, behind one interface.

mod calls;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;
#[cfg(feature = "cuda")]
mod gpu_window;
mod host;
mod window;

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;

pub use calls::{Batch, Calls, Event, Factor, Stream};
use ccl::planning::Planner;
use ccl::raw::OneSidedCall;
use ccl::{Builder, CallRecord, Result, Settings, Statistics, UniqueId};
pub use window::{DeviceAddresses, Window};

use crate::config::LAUNCH_ORDER;
use crate::status;

/// A registration or an allocation, which is released when dropped.
pub type Resource = Box<dyn Send>;

/// One rank that has joined. Most methods are those of [`ccl::Communicator`].
pub trait Backend: Send + Sync {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// The GPU's number, or `None` on the host.
    fn ordinal(&self) -> Option<c_int>;
    fn transport_to(&self, peer: usize) -> Option<&str>;
    fn planner(&self) -> &Planner;
    fn check(&self) -> Result<()>;
    fn recent_calls(&self) -> Vec<CallRecord>;
    fn parent_ranks(&self) -> &[usize];
    fn statistics(&self) -> Result<Statistics>;
    fn set_name(&self, name: &str);
    fn hash(&self) -> u64;

    /// Does the checks and set-up for `calls`: everything that could fail, or wait for a rank that
    /// this thread drives too.
    fn prepare(&self, calls: Calls) -> status::Result<()>;
    /// Puts `calls` on their streams. On the host it completes them.
    fn run(&self, calls: Calls) -> status::Result<()>;
    /// Aborts, unless every call that `run` has started is complete.
    fn abort_if_busy(&self);
    /// Waits until every call that `run` has started is complete, or has failed.
    fn drain(&self) -> Result<()>;
    fn register(&self, start: *mut u8, len: usize) -> Result<Resource>;

    /// Waits for no peer. `flags` are NCCL's.
    fn register_window(
        &self,
        start: *mut u8,
        len: usize,
        flags: c_int,
    ) -> status::Result<Box<dyn Window>>;
    /// As [`prepare`](Self::prepare), for calls that have passed [`OneSidedCall::check`]. A group
    /// calls it for its puts and signals, and for its waits.
    fn prepare_one_sided(&self, calls: &[OneSidedCall], streams: &[Stream]) -> status::Result<()>;
    /// As [`run`](Self::run), in order, for at least one call. If one is refused, none starts.
    fn one_sided(&self, calls: &[OneSidedCall], streams: &[Stream]) -> status::Result<()>;

    /// The GPU's number in NVML.
    fn nvml_index(&self) -> Option<c_int> {
        None
    }
    /// The ranks whose windows the program can address.
    fn lsa_team(&self) -> Range<usize> {
        self.rank()..self.rank() + 1
    }
    /// Registers a new window of zeros for a device communicator. It waits for no peer.
    fn device_resources(&self, _len: usize) -> status::Result<Arc<dyn Window>> {
        Err(no_device_api())
    }
    /// Waits until the team has registered `resources`, which makes all windows so far usable.
    fn open_device_api(&self, _resources: &dyn Window) -> status::Result<DeviceAddresses> {
        Err(no_device_api())
    }
    /// The GPU memory that a suspension frees, and what it keeps.
    fn device_bytes(&self) -> [usize; 2] {
        [0; 2]
    }
    fn set_suspended(&self, _is_suspended: bool) -> Result<()> {
        self.check()
    }

    fn revoke(&self);
    fn abort(&self);
    fn split(&self, color: Option<u32>, key: i64, overrides: Overrides) -> Result<Option<Child>>;
    fn shrink(&self, overrides: Overrides) -> Result<Child>;
    fn shrink_excluding(&self, ranks: &[usize], overrides: Overrides) -> Result<Child>;
    fn grow(&self, size: usize, id: Option<UniqueId>, overrides: Overrides) -> Result<Child>;
}

pub type Child = Box<dyn Backend>;

/// The only settings that a child does not inherit.
#[derive(Clone, Copy)]
pub struct Overrides {
    min_ctas: Option<u32>,
    max_ctas: Option<u32>,
    traffic_class: Option<u32>,
    launch_order: Option<i64>,
}

impl Overrides {
    pub fn of(settings: &Settings) -> Self {
        let &Settings { min_ctas, max_ctas, traffic_class, .. } = settings;
        Self { min_ctas, max_ctas, traffic_class, launch_order: settings.number(LAUNCH_ORDER) }
    }

    pub fn apply(self, settings: &mut Settings) {
        (settings.min_ctas, settings.max_ctas) = (self.min_ctas, self.max_ctas);
        settings.traffic_class = self.traffic_class.or(settings.traffic_class);
        if let Some(switch) = self.launch_order {
            settings.transport_variables.insert(LAUNCH_ORDER.into(), switch.to_string());
        }
    }
}

/// The methods of [`Backend`] that both kinds of communicator have under the same name.
macro_rules! forward_shared_methods {
    () => {
        fn rank(&self) -> usize {
            self.rank()
        }

        fn size(&self) -> usize {
            self.size()
        }

        fn transport_to(&self, peer: usize) -> Option<&str> {
            self.transport_to(peer)
        }

        fn planner(&self) -> &ccl::planning::Planner {
            self.planner()
        }

        fn check(&self) -> ccl::Result<()> {
            self.check()
        }

        fn recent_calls(&self) -> Vec<ccl::CallRecord> {
            self.recent_calls()
        }

        fn parent_ranks(&self) -> &[usize] {
            self.parent_ranks()
        }

        fn set_name(&self, name: &str) {
            self.set_name(name);
        }

        fn hash(&self) -> u64 {
            self.hash()
        }

        fn revoke(&self) {
            self.revoke();
        }

        fn abort(&self) {
            self.abort();
        }

        fn split(
            &self,
            color: Option<u32>,
            key: i64,
            overrides: super::Overrides,
        ) -> ccl::Result<Option<super::Child>> {
            let child = self.child().configure(|it| overrides.apply(it)).split(color, key)?;
            Ok(child.map(|child| Box::new(child) as _))
        }

        fn shrink(&self, overrides: super::Overrides) -> ccl::Result<super::Child> {
            Ok(Box::new(self.child().configure(|it| overrides.apply(it)).shrink()?))
        }

        fn shrink_excluding(
            &self,
            ranks: &[usize],
            overrides: super::Overrides,
        ) -> ccl::Result<super::Child> {
            Ok(Box::new(self.child().configure(|it| overrides.apply(it)).shrink_excluding(ranks)?))
        }

        fn grow(
            &self,
            size: usize,
            id: Option<ccl::UniqueId>,
            overrides: super::Overrides,
        ) -> ccl::Result<super::Child> {
            Ok(Box::new(self.child().configure(|it| overrides.apply(it)).grow(size, id)?))
        }
    };
}

use forward_shared_methods;

/// Where a communicator's or an allocation's memory is.
pub enum Device {
    Host,
    Gpu(gpu::Device),
}

impl Device {
    /// The calling thread's current device.
    pub fn current(is_host: bool) -> status::Result<Self> {
        if is_host { Ok(Self::Host) } else { gpu::Device::current().map(Self::Gpu) }
    }

    pub fn numbered(ordinal: usize, is_host: bool) -> status::Result<Self> {
        if is_host { Ok(Self::Host) } else { gpu::Device::numbered(ordinal).map(Self::Gpu) }
    }

    pub fn ordinal(&self) -> Option<c_int> {
        match self {
            Self::Host => None,
            Self::Gpu(device) => Some(device.ordinal()),
        }
    }

    /// Waits for all ranks.
    pub fn build(&self, builder: Builder) -> Result<Box<dyn Backend>> {
        match self {
            Self::Host => Ok(Box::new(builder.build()?)),
            Self::Gpu(device) => device.build(builder),
        }
    }

    /// The start of `len` new bytes, and their owner.
    pub fn allocate(&self, len: usize) -> status::Result<(*mut u8, Resource)> {
        match self {
            Self::Host => host::allocate(len),
            Self::Gpu(device) => device.allocate(len),
        }
    }
}

fn no_device_api() -> status::Failure {
    status::Failure::usage("a communicator on host memory has no device API", "make one on a GPU")
}

/// The error for a process that asks for a GPU and has none.
fn no_gpu(why: impl std::fmt::Display) -> status::Failure {
    let text = format_args!("{why}. To work on host memory instead, set CCL_DEVICE=cpu");
    status::Failure::new(status::Code::UnhandledCudaError, text)
}
