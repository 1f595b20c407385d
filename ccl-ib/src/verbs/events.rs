//! A device's asynchronous events, which tell of a port that is down or a card that has failed.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Device, sys};

/// What the events so far have said.
#[derive(Default)]
pub(super) struct Condition {
    ports_down: Mutex<BTreeSet<i32>>,
    has_failed: AtomicBool,
}

impl Device {
    /// Takes all events, after which the descriptor is no longer readable.
    ///
    /// A port that goes down fails no link by itself, since it may be back before the retries that
    /// `NCCL_IB_TIMEOUT` allows have run out.
    pub fn take_events(&self) {
        let (name, Ok(mut down)) = (&self.name, self.condition.ports_down.lock()) else { return };
        while let Some((kind, port)) = self.next_event() {
            match kind {
                sys::IBV_EVENT_PORT_ERR if down.insert(port) => {
                    log::warn!(
                        "verbs: port {name}:{port} has gone down; check its cable and switch"
                    );
                }
                sys::IBV_EVENT_PORT_ACTIVE if down.remove(&port) => {
                    log::warn!("verbs: port {name}:{port} is up again");
                }
                // No completion follows either of these.
                sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_CQ_ERR => {
                    self.condition.has_failed.store(true, Ordering::Relaxed);
                }
                _ => log::debug!("verbs: {name} reports event {kind}"),
            }
        }
    }

    pub fn has_failed(&self) -> bool {
        self.condition.has_failed.load(Ordering::Relaxed)
    }

    pub fn is_down(&self, port: u8) -> bool {
        self.condition.ports_down.lock().is_ok_and(|down| down.contains(&port.into()))
    }

    /// An event's kind, and its port if it is of a kind that has one.
    fn next_event(&self) -> Option<(sys::ibv_event_type, i32)> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open, and the event is acknowledged before the object that it
        // names can be destroyed. Any field of the union starts with the bytes of an integer.
        unsafe {
            (sys::ibv_get_async_event(self.context.as_ptr(), &mut event) == 0).then_some(())?;
            sys::ibv_ack_async_event(&mut event);
            Some((event.event_type, event.element.port_num))
        }
    }
}

/// The descriptor is readable when there are events.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.context.as_ref().async_fd) }
    }
}
