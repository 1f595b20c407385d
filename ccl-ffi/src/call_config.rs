//! `ncclCollConfig_t`: the options of one collective.

use std::ffi::{c_char, c_int};
use std::sync::Once;

use ccl::Settings;
use ccl::planning::Planner;
use ccl::raw::{Call, Collective};

use crate::backend::Event;
use crate::config::{UNDEFINED, check_fields, check_magic};
use crate::pointers::{In, SelfSized, Versioned};
use crate::selection::Selection;
use crate::status::{Failure, Result};

/// `ncclCollConfig_t`. Its limits on blocks are not used: links are laid out for the communicator's.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollConfig {
    size: usize,
    magic: u32,
    version: u32,
    extensions: usize,
    block_limits: [c_int; 4],
    selection: In<c_char>,
    forces_selection: c_int,
    cta_policy: c_int,
    profiler_tag: u64,
    launch_event: Event,
}

// SAFETY: the size comes first, and the fields are integers and pointers.
unsafe impl SelfSized for CollConfig {}

/// What a config means to ccl.
#[derive(Default)]
pub struct CallOptions {
    pub cta_policy: Option<u32>,
    pub launch_event: Option<Event>,
    pub one_order: Option<OneOrder>,
}

/// A selection under which NCCL sums every element in one order, at any size.
#[derive(Clone, Copy)]
pub struct OneOrder {
    is_forced: bool,
}

impl OneOrder {
    /// Plans follow the communicator alone, so a call cannot change its order, only insist on it.
    pub fn check(self, call: &Call, planner: &Planner, settings: &Settings) -> Result<()> {
        static WARNING: Once = Once::new();
        let algorithm = planner.plan(call).algorithm;
        let is_always_met = settings.reproducible || planner.has_one_order(call.collective);
        if is_always_met || algorithm.reduces_in_rank_order() {
            return Ok(());
        }
        let problem = format_args!(
            "algSelection asks for one order of summation, which {algorithm} lacks here"
        );
        let remedy = "set NCCL_ALGO=allreduce:tree or CCL_REPRODUCIBLE=1 on all ranks";
        if self.is_forced {
            return Err(Failure::argument(problem, remedy));
        }
        WARNING.call_once(|| log::warn!("{problem}; {remedy}"));
        Ok(())
    }
}

impl CallOptions {
    #[inline]
    pub fn read(config: Versioned<CollConfig>, collective: Collective) -> Result<Self> {
        let undefined = CollConfig {
            size: 0,
            magic: 0,
            version: 0,
            extensions: 0,
            block_limits: [UNDEFINED; 4],
            selection: In::default(),
            forces_selection: 1,
            cta_policy: UNDEFINED,
            profiler_tag: 0,
            launch_event: std::ptr::null_mut(),
        };
        config.read_over(undefined).map_or(Ok(Self::default()), |config| config.options(collective))
    }
}

impl CollConfig {
    fn options(self, collective: Collective) -> Result<CallOptions> {
        check_magic(self.magic, "NCCL_COLLCONFIG_INITIALIZER")?;
        check_fields([
            ("forceAlgSelection", self.forces_selection, 0..=1),
            ("CTAPolicy", self.cta_policy, 0..=3),
        ])?;
        let has_one_order = self.selection(collective)?.is_some_and(Selection::has_one_order);
        Ok(CallOptions {
            cta_policy: self.cta_policy.try_into().ok(),
            launch_event: Some(self.launch_event).filter(|event| !event.is_null()),
            one_order: has_one_order.then_some(OneOrder { is_forced: self.forces_selection != 0 }),
        })
    }

    fn selection(&self, collective: Collective) -> Result<Option<Selection>> {
        static WARNING: Once = Once::new();
        let Some(text) = self.selection.text().filter(|text| !text.trim().is_empty()) else {
            return Ok(None);
        };
        let selection = Selection::parse(&text, collective);
        if selection.is_none() {
            let problem = format_args!(
                "the config's algSelection \"{text:.100}\" names nothing for {collective}"
            );
            if self.forces_selection != 0 {
                let remedy = "name NCCL's algorithms, as in RING, or set forceAlgSelection to 0";
                return Err(Failure::argument(problem, remedy));
            }
            WARNING.call_once(|| log::info!("{problem}, and is ignored"));
        }
        Ok(selection)
    }
}
