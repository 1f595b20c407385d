//! The thread that opens the one-sided links, and serves them while no caller does.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ccl_core::control::PeerNews;
use ccl_core::one_sided::Endpoint;
use ccl_core::{Result, Router};
use ccl_socket::{system_error, system_error_with};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::state::{Shared, State};
use crate::bootstrap::Peers;
use crate::sys::{ONE_SIDED_THREAD, lock, sleep_on};

/// How long it polls after a message before it sleeps, and how long where a piece is expected.
const POLL_TIME: Duration = Duration::from_micros(100);
const EXPECTANT_POLL_TIME: Duration = Duration::from_millis(5);
/// How long it sleeps while it waits for something that cannot wake it.
const EXPECTANT_PAUSE: Duration = Duration::from_micros(100);
/// How often it looks whether callers still poll, and polls transports that have no descriptor.
const PAUSE: Duration = Duration::from_millis(1);

pub(super) enum Request {
    News(PeerNews),
    /// A caller needs a link to this peer.
    Offer(usize),
}

#[derive(Default)]
pub(super) struct Inbox {
    requests: Vec<Request>,
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
}

/// Passes `requests` to the thread, and starts it if need be. It never blocks.
pub(super) fn request<E: Endpoint + 'static>(
    shared: &Arc<Shared<E>>,
    requests: impl IntoIterator<Item = Request>,
) -> Result<()> {
    let mut inbox = lock(&shared.inbox);
    if inbox.is_closed {
        return Err(Peers::closed());
    }
    inbox.requests.extend(requests);
    if inbox.thread.is_none() {
        match start(shared) {
            Ok(thread) => inbox.thread = Some(thread),
            Err(error) => {
                drop(inbox);
                return Err(shared.health.fail(error));
            }
        }
    }
    drop(inbox);
    shared.wake();
    Ok(())
}

fn start<E: Endpoint + 'static>(shared: &Arc<Shared<E>>) -> Result<JoinHandle<()>> {
    let wake_up = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
    _ = shared.wake_up.set(wake_up.map_err(|errno| system_error("make an eventfd", errno))?);
    let (weak, shared) = (Arc::downgrade(shared), shared.clone());
    shared.health.on_failure(move |_| _ = weak.upgrade().map(|shared| shared.wake()));
    let body = move || {
        (shared.init_thread)();
        if let Err(error) = serve(&shared)
            && !lock(&shared.inbox).is_closed
        {
            shared.peers.fail(error);
        }
    };
    let started = thread::Builder::new().name(ONE_SIDED_THREAD.into()).spawn(body);
    started.map_err(|cause| system_error_with("start a thread", cause, "raise `ulimit -u`"))
}

/// Has the thread work until `is_done`, a failure, or until nothing has moved for `patience`.
pub(super) fn finish<E: Endpoint>(
    shared: &Shared<E>,
    patience: Duration,
    mut is_done: impl FnMut(&mut State<E>) -> bool,
) {
    if lock(&shared.inbox).thread.is_none() {
        return;
    }
    let mut state = shared.lock();
    let (mut moves, mut since) = (state.moves, Instant::now());
    while state.failure.is_none()
        && !is_done(&mut state)
        && let Some(left) = patience.checked_sub(since.elapsed())
    {
        shared.is_polled.store(false, Relaxed);
        shared.wake();
        state = shared.sleep(state, left);
        if std::mem::replace(&mut moves, state.moves) != state.moves {
            since = Instant::now();
        }
    }
}

/// Ends the thread, and drops the transports.
pub(super) fn stop<E: Endpoint>(shared: &Shared<E>) {
    let mut inbox = lock(&shared.inbox);
    inbox.is_closed = true;
    let thread = inbox.thread.take();
    drop(inbox);
    shared.wake();
    _ = thread.map(JoinHandle::join);
    let mut state = shared.lock();
    state.failure.get_or_insert_with(Peers::closed);
    *state.engine.router() = Router::empty();
}

fn serve<E: Endpoint>(shared: &Shared<E>) -> Result<()> {
    let Some(wake_up) = shared.wake_up.get() else { return Ok(()) };
    let (mut descriptors, mut last_move) = (Vec::new(), Instant::now());
    loop {
        let mut inbox = lock(&shared.inbox);
        if inbox.is_closed {
            return Ok(());
        }
        let requests = std::mem::take(&mut inbox.requests);
        drop(inbox);
        for request in requests {
            handle(shared, request)?;
        }
        descriptors.clear();
        descriptors.push(wake_up.as_raw_fd());
        let limit = if shared.is_polled.swap(false, Relaxed) && shared.health.check().is_ok() {
            Some(PAUSE)
        } else {
            let mut state = shared.lock_in_turn();
            state.is_armed = false;
            if shared.poll(&mut state)? {
                last_move = Instant::now();
                continue;
            }
            let is_expecting = state.endpoint.is_expecting();
            if last_move.elapsed() < if is_expecting { EXPECTANT_POLL_TIME } else { POLL_TIME } {
                drop(state);
                thread::yield_now();
                continue;
            }
            let mut can_wake = false;
            let arm = |state: &mut State<E>| {
                can_wake = state.engine.router().arm(&mut descriptors)?;
                state.engine.poll(&mut state.endpoint)
            };
            if shared.guard(&mut state, arm)? {
                last_move = Instant::now();
                continue;
            }
            state.is_armed = true;
            if is_expecting { Some(EXPECTANT_PAUSE) } else { (!can_wake).then_some(PAUSE) }
        };
        sleep_on(&descriptors, limit);
        if wake_up.read().is_ok() {
            last_move = Instant::now();
        }
    }
}

fn handle<E: Endpoint>(shared: &Shared<E>, request: Request) -> Result<()> {
    let mut offer = None;
    shared.guard(&mut shared.lock(), |State { engine, endpoint, on_demand, .. }| {
        let (peer, theirs) = match request {
            Request::News(PeerNews::Gone { peer, error }) => {
                return endpoint.peer_left(peer, error).map(|()| true);
            }
            Request::News(PeerNews::Link { peer, address }) => (peer, Some(address)),
            Request::Offer(peer) => (peer, None),
        };
        offer = Some((peer, on_demand.address_for(peer, engine.router())?));
        if let Some(theirs) = theirs {
            on_demand.add_route(peer, &theirs, engine.router())?;
            engine.connect(peer)?;
        }
        Ok(true)
    })?;
    if let Some((peer, address)) = offer {
        shared.peers.tell(|member| member.offer_link(peer, address));
    }
    Ok(())
}
