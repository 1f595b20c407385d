//! The state behind an `ncclComm_t`: one rank, from before bootstrap until it is freed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use ccl::{Canceller, DataType};

use crate::backend::{Backend, Factor, Resource, Window};
use crate::config::Options;
use crate::handles::Handle;
use crate::logger;
use crate::status::{Failure, Result, lock};

/// An operator from `ncclRedOpCreatePreMulSum`.
#[derive(Clone, Copy)]
pub struct Operator {
    pub data_type: DataType,
    pub factor: Factor,
}

pub struct Comm {
    pub options: Options,
    pub operators: Mutex<BTreeMap<i32, Operator>>,
    pub registrations: Mutex<BTreeMap<Handle, Resource>>,
    pub windows: Mutex<BTreeMap<Handle, Arc<dyn Window>>>,
    /// The resource window of each device communicator.
    pub device_comms: Mutex<BTreeMap<Handle, Arc<dyn Window>>>,
    /// Empty until bootstrap has finished.
    backend: OnceLock<Box<dyn Backend>>,
    canceller: Canceller,
    /// How many tasks are running in the background.
    background: AtomicUsize,
    /// Why the latest task failed, if it did.
    task_failure: Mutex<Option<Failure>>,
    is_finalized: AtomicBool,
    is_revoked: AtomicBool,
    is_suspended: AtomicBool,
    /// Locked while a task stores its result.
    is_aborted: Mutex<bool>,
}

impl Comm {
    /// A rank that has yet to join, and whose set-up `canceller` ends.
    pub fn new(options: Options, canceller: Canceller) -> Arc<Self> {
        Arc::new(Self {
            options,
            operators: Mutex::default(),
            registrations: Mutex::default(),
            windows: Mutex::default(),
            device_comms: Mutex::default(),
            backend: OnceLock::new(),
            canceller,
            background: AtomicUsize::new(0),
            task_failure: Mutex::default(),
            is_finalized: AtomicBool::new(false),
            is_revoked: AtomicBool::new(false),
            is_suspended: AtomicBool::new(false),
            is_aborted: Mutex::new(false),
        })
    }

    pub fn join(&self, backend: Box<dyn Backend>) {
        logger::log_communicator(&*backend, self.options.name.as_deref());
        self.options.name.iter().for_each(|name| backend.set_name(name));
        self.backend.get_or_init(|| backend);
    }

    /// The back end, in any state. For tasks, which were accepted while the communicator was
    /// [`ready`](Self::ready).
    #[inline]
    pub fn joined(&self) -> Result<&dyn Backend> {
        let backend = self.backend.get().map(Box::as_ref);
        backend.ok_or_else(|| lock(&self.task_failure).clone().unwrap_or_else(busy))
    }

    /// The back end, unless the caller should still be waiting for an earlier call.
    #[inline]
    pub fn ready(&self) -> Result<&dyn Backend> {
        if self.background.load(Ordering::Acquire) > 0 { Err(busy()) } else { self.joined() }
    }

    /// The back end, if it accepts communication calls.
    #[inline]
    pub fn open(&self) -> Result<&dyn Backend> {
        let backend = self.ready()?;
        if self.is_revoked.load(Ordering::Relaxed) {
            return Err(Failure::usage("the communicator was revoked", "shrink or destroy it"));
        }
        if self.is_finalized.load(Ordering::Relaxed) {
            return Err(Failure::usage("the communicator was finalized", "destroy it"));
        }
        if self.is_suspended() {
            return Err(Failure::usage("the communicator is suspended", "call ncclCommResume"));
        }
        Ok(backend)
    }

    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.is_suspended.load(Ordering::Relaxed)
    }

    /// Suspends or resumes it, together with all other ranks.
    pub fn set_suspended(&self, is_suspended: bool) -> Result<()> {
        if self.is_suspended() == is_suspended {
            let state = if is_suspended { "suspended already" } else { "not suspended" };
            let remedy = "call ncclCommSuspend and ncclCommResume in turn";
            return Err(Failure::usage(format_args!("the communicator is {state}"), remedy));
        }
        self.joined()?.set_suspended(is_suspended)?;
        self.is_suspended.store(is_suspended, Ordering::Relaxed);
        Ok(())
    }

    pub fn window(&self, handle: Handle) -> Result<Arc<dyn Window>> {
        lock(&self.windows).get(&handle).cloned().ok_or_else(|| {
            let remedy = "pass one that this rank has registered on this communicator";
            Failure::argument("the window is not registered", remedy)
        })
    }

    /// What `ncclCommGetAsyncError` reports.
    pub fn state(&self) -> Result<()> {
        if self.background.load(Ordering::Acquire) > 0 {
            return Err(Failure::in_progress());
        }
        lock(&self.task_failure).clone().map_or(Ok(()), Err)?;
        match self.backend.get() {
            None => Err(Failure::in_progress()),
            // The caller revoked it, and polls for success before it shrinks.
            Some(_) if self.is_revoked.load(Ordering::Relaxed) => Ok(()),
            Some(backend) => Ok(backend.check()?),
        }
    }

    pub fn is_in_progress(&self) -> bool {
        self.background.load(Ordering::Acquire) > 0
            || (self.backend.get().is_none() && lock(&self.task_failure).is_none())
    }

    pub fn start_background(&self) {
        self.background.fetch_add(1, Ordering::Relaxed);
        *lock(&self.task_failure) = None;
    }

    pub fn finish_background(&self, result: Result<()>) {
        if let Err(failure) = result {
            *lock(&self.task_failure) = Some(failure);
        }
        self.background.fetch_sub(1, Ordering::Release);
    }

    /// Records why this rank will never join, unless it has.
    pub fn fail_set_up(&self, failure: &Failure) {
        if self.backend.get().is_none() {
            lock(&self.task_failure).get_or_insert_with(|| failure.clone());
        }
    }

    /// Rejects all later communication calls.
    pub fn finalize(&self) -> Result<()> {
        self.check_not_ended()?;
        self.is_finalized.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub fn check_not_ended(&self) -> Result<()> {
        let has = |flag: &AtomicBool| flag.load(Ordering::Relaxed);
        if has(&self.is_finalized) || has(&self.is_revoked) {
            let problem = "the communicator has been finalized or revoked already";
            return Err(Failure::argument(problem, "destroy it"));
        }
        Ok(())
    }

    pub fn revoke(&self) -> Result<()> {
        let backend = self.joined()?;
        self.is_revoked.store(true, Ordering::Relaxed);
        backend.revoke();
        Ok(())
    }

    /// Ends all work. Clients also abort as their normal shutdown, so an idle rank only
    /// disconnects, without failing the ranks that are still receiving its last messages.
    pub fn abort(self: Arc<Self>) {
        *lock(&self.is_aborted) = true;
        let is_in_use = Arc::strong_count(&self) > 1;
        match self.backend.get() {
            None => self.canceller.cancel(),
            Some(backend) if is_in_use => backend.abort(),
            Some(backend) => backend.abort_if_busy(),
        }
    }

    /// Runs `store_result`, unless the caller has aborted and may have freed the memory for the
    /// result.
    pub fn unless_aborted(&self, store_result: impl FnOnce()) -> Result<()> {
        let is_aborted = lock(&self.is_aborted);
        if *is_aborted {
            return Err(Failure::usage("the communicator was aborted", "make a new one"));
        }
        store_result();
        Ok(())
    }
}

#[cold]
pub fn busy() -> Failure {
    let remedy = "end the group, and poll ncclCommGetAsyncError until it reports success";
    Failure::argument("an earlier call on the communicator is still in progress", remedy)
}
