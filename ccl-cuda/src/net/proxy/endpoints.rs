//! One thread's queues, and a turn over those that are busy.

use std::mem;
use std::sync::Arc;

use ccl_core::{Link, Result, Router};

use super::doorbells::ALERT_TURNS;
use super::receiver::Receiver;
use super::sender::Sender;
use super::{Doorbells, PendingSends, Queue, UNANNOUNCED_QUEUES};

enum Role {
    /// With whether it counts among the [`PendingSends`].
    Sender(Sender, bool),
    Receiver(Receiver),
}

/// A queue, and the transport's link that it feeds or is fed by.
struct Endpoint {
    queue: Queue,
    link: Link,
    role: Role,
    /// The turns for which it stays on the active list, or 0 if it is not on it.
    turns: u32,
}

impl Endpoint {
    #[inline]
    fn is_busy(&self) -> bool {
        match &self.role {
            Role::Sender(sender, _) => sender.is_busy(&self.queue),
            Role::Receiver(receiver) => receiver.is_busy(&self.queue),
        }
    }

    fn poll(
        &mut self,
        router: &mut Router,
        pending: &PendingSends,
        on_lost: &impl Fn(usize),
    ) -> Result<bool> {
        let (queue, transport, id) = (&self.queue, router.transport(self.link), self.link.id);
        match &mut self.role {
            Role::Sender(sender, is_pending) => {
                // This comes first, since the kernel may end as soon as the send is posted.
                if queue.is_direct() && !mem::replace(is_pending, true) {
                    pending.add(queue.peer());
                }
                let moved = sender.poll(queue, transport, id)?;
                if !sender.is_sending() && mem::take(is_pending) {
                    pending.remove(queue.peer());
                }
                Ok(moved)
            }
            Role::Receiver(receiver) => receiver.poll(queue, transport, id, on_lost),
        }
    }
}

pub(super) struct Endpoints {
    all: Vec<Endpoint>,
    /// Those that ring doorbells, and have lately or are still busy.
    active: Vec<usize>,
    /// Those that keep receives posted between calls. The pool's size bounds their number.
    posting_ahead: Vec<usize>,
    doorbells: Doorbells,
    pending: Arc<PendingSends>,
    /// One idle queue is looked at in each turn, in case its doorbell was missed.
    next_idle: usize,
    /// How often a queue was looked at.
    #[cfg(test)]
    pub visits: usize,
}

impl Endpoints {
    pub fn new(doorbells: Doorbells, pending: Arc<PendingSends>) -> Self {
        Self {
            all: Vec::new(),
            active: Vec::new(),
            posting_ahead: Vec::new(),
            doorbells,
            pending,
            next_idle: 0,
            #[cfg(test)]
            visits: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn add(&mut self, queue: Queue, link: Link) {
        let index = self.all.len();
        let role = match queue.sends() {
            true => Role::Sender(Sender::starting_at(queue.first), false),
            false => Role::Receiver(Receiver::starting_at(queue.first)),
        };
        if index >= UNANNOUNCED_QUEUES {
            self.doorbells.add(queue.number(), index);
            self.active.push(index);
        }
        if queue.is_direct() && !queue.sends() && !queue.is_on_demand() {
            self.posting_ahead.push(index);
        }
        self.all.push(Endpoint { queue, link, role, turns: ALERT_TURNS });
    }

    /// Whether a queue waits for its transport.
    pub fn is_waiting(&self) -> bool {
        let first = self.all.iter().take(UNANNOUNCED_QUEUES);
        first.chain(self.active.iter().map(|index| &self.all[*index])).any(Endpoint::is_busy)
    }

    /// Whether a transport still needs this process for a message.
    #[cfg(test)]
    pub fn is_sending(&self) -> bool {
        self.pending.peer().is_some()
    }

    /// Tests the receives that no kernel waits for yet, and says whether any has completed. Some
    /// plugins move a message only while both ends test it, and its sender may want to exit.
    pub fn read_ahead(&mut self, router: &mut Router, on_lost: &impl Fn(usize)) -> Result<bool> {
        let mut moved = false;
        for &index in &self.posting_ahead {
            let endpoint = &mut self.all[index];
            if let Role::Receiver(receiver) = &mut endpoint.role {
                receiver.read_ahead_once();
            }
            moved |= endpoint.poll(router, &self.pending, on_lost)?;
        }
        Ok(moved)
    }

    /// Serves each busy queue once, and says whether anything moved. `on_lost` gets each peer that
    /// a kernel waits for on a broken link.
    pub fn turn(&mut self, router: &mut Router, on_lost: &impl Fn(usize)) -> Result<bool> {
        let Self { all, active, doorbells, next_idle, .. } = self;
        let mut activate = |index: usize, endpoint: &mut Endpoint| {
            active.extend((endpoint.turns == 0).then_some(index));
            endpoint.turns = ALERT_TURNS;
        };
        doorbells.answer(|index| activate(index, &mut all[index]));
        if all.len() > UNANNOUNCED_QUEUES {
            *next_idle = if *next_idle + 1 < all.len() {
                (*next_idle + 1).max(UNANNOUNCED_QUEUES)
            } else {
                UNANNOUNCED_QUEUES
            };
            if all[*next_idle].is_busy() {
                activate(*next_idle, &mut all[*next_idle]);
            }
        }

        let mut moved = false;
        for index in (0..all.len().min(UNANNOUNCED_QUEUES)).chain(active.iter().copied()) {
            #[cfg(test)]
            {
                self.visits += 1;
            }
            let endpoint = &mut all[index];
            if endpoint.is_busy() {
                moved |= endpoint.poll(router, &self.pending, on_lost)?;
                endpoint.turns = ALERT_TURNS;
            }
        }
        active.retain(|&index| {
            all[index].turns -= 1;
            all[index].turns > 0
        });
        router.progress()?;
        Ok(moved)
    }
}

/// A proxy that has failed sends no more, so nothing need wait for it.
impl Drop for Endpoints {
    fn drop(&mut self) {
        for endpoint in self.all.iter().filter(|it| matches!(it.role, Role::Sender(_, true))) {
            self.pending.remove(endpoint.queue.peer());
        }
    }
}
