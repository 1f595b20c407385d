//! Work that may wait for other ranks, some of which the same thread may be driving.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use crate::boundary::without_panic;
use crate::comm::Comm;
use crate::status::{Code, Failure, Result};

type Work = Box<dyn FnOnce(&Comm) -> Result<()> + Send>;

pub struct Task {
    comm: Arc<Comm>,
    work: Work,
    /// Whether the caller waits for it.
    pub is_blocking: bool,
}

impl Task {
    /// Runs in the background if the communicator is a non-blocking one.
    pub fn new(comm: Arc<Comm>, work: impl FnOnce(&Comm) -> Result<()> + Send + 'static) -> Self {
        Self { is_blocking: comm.options.is_blocking, comm, work: Box::new(work) }
    }

    pub fn blocking(self) -> Self {
        Self { is_blocking: true, ..self }
    }

    /// Drops the task, because its group has failed.
    pub fn abandon(self, failure: &Failure) {
        self.comm.fail_set_up(failure);
    }
}

/// One communicator's tasks, which run in order.
struct Chain {
    comm: Arc<Comm>,
    works: Vec<Work>,
    is_blocking: bool,
}

impl Chain {
    fn run(self) -> Result<()> {
        let Self { comm, works, is_blocking } = self;
        let result = without_panic(|| works.into_iter().try_for_each(|work| work(&comm)));
        record_result(&comm, is_blocking, &result);
        result
    }

    fn spawn(self) -> Result<thread::JoinHandle<Result<()>>> {
        let (comm, is_blocking) = (self.comm.clone(), self.is_blocking);
        thread::Builder::new().name("ccl-call".into()).spawn(|| self.run()).map_err(|cause| {
            let text = format_args!("cannot start a thread: {cause}; raise `ulimit -u`");
            let failure = Failure::new(Code::SystemError, text);
            record_result(&comm, is_blocking, &Err(failure.clone()));
            // The other ranks would wait for this one.
            comm.abort();
            failure
        })
    }
}

fn record_result(comm: &Comm, is_blocking: bool, result: &Result<()>) {
    if !is_blocking {
        comm.finish_background(result.clone());
    } else if let Err(failure) = result {
        comm.fail_set_up(failure);
    }
}

/// Runs different communicators' tasks concurrently, and waits for the blocking ones.
pub fn run_all(tasks: Vec<Task>) -> Result<()> {
    let mut chains = BTreeMap::new();
    for Task { comm, work, is_blocking } in tasks {
        let chain = Chain { comm, works: Vec::new(), is_blocking };
        let chain = chains.entry(Arc::as_ptr(&chain.comm)).or_insert(chain);
        chain.works.push(work);
        chain.is_blocking |= is_blocking;
    }
    let (mut awaited, background): (Vec<_>, Vec<_>) =
        chains.into_values().partition(|chain| chain.is_blocking);
    let ending = if background.is_empty() { Ok(()) } else { Err(Failure::in_progress()) };
    let mut results = Vec::new();
    for chain in background {
        chain.comm.start_background();
        results.push(chain.spawn().map(drop));
    }
    let own = awaited.pop();
    let threads: Vec<_> = awaited.into_iter().map(Chain::spawn).collect();
    results.extend(own.map(Chain::run));
    for thread in threads {
        results.push(thread.and_then(|thread| thread.join().expect("a chain catches panics")));
    }
    // One rank's failure spreads to the others in the group as a remote error, so prefer an error
    // that is not remote.
    let failures = results.into_iter().filter_map(Result::err);
    failures.min_by_key(|failure| failure.code == Code::RemoteError).map_or(ending, Err)
}
