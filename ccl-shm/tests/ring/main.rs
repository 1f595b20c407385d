//! Checks the ring's source with loom, in every interleaving and under the weakest memory ordering
//! allowed.

// The ring has parts that no model needs.
#![allow(dead_code, unused_imports)]

mod atomic;
#[path = "../../src/cache.rs"]
mod cache;
#[path = "../../src/memory.rs"]
mod real_memory;
#[path = "../../src/ring/mod.rs"]
mod ring;

use ccl_core::Signature;
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use ring::{Budget, Consumer, Payload, Producer, Rendezvous, RingSize, SleepFlag};

const MAX_MESSAGE: usize = RingSize::Small.max_message();

/// Tells the atomics where each mapping is.
mod memory {
    use std::io::Result;
    use std::os::fd::OwnedFd;

    use memmap2::MmapRaw;

    pub use crate::real_memory::page_size;
    use crate::{atomic, real_memory};

    pub fn create(len: usize) -> Result<(MmapRaw, OwnedFd)> {
        real_memory::create(len).inspect(|(map, _)| atomic::add_mapping(map.as_ptr().addr()))
    }

    pub fn import(memory: OwnedFd) -> Result<Option<MmapRaw>> {
        Ok(real_memory::import(memory)?.inspect(|it| atomic::add_mapping(it.as_ptr().addr())))
    }
}

fn model(body: impl Fn(Producer, Consumer) + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        atomic::reset();
        let (producer, memory) = Producer::create(RingSize::Small).unwrap();
        body(producer, Consumer::import(memory, RingSize::Small).unwrap().unwrap());
    });
}

fn signature(number: u64) -> Signature {
    bytemuck::cast([number, !number])
}

/// Models a socket: a wake-up stays pending until it is consumed.
#[derive(Clone, Default)]
struct Doorbell(Arc<(loom::sync::Mutex<bool>, loom::sync::Condvar)>);

impl Doorbell {
    /// As the transport does after it has changed a ring.
    fn ring_if(&self, flag: &SleepFlag) {
        SleepFlag::fence();
        if flag.take() {
            *self.0.0.lock().unwrap() = true;
            self.0.1.notify_one();
        }
    }

    /// As the transport does before it sleeps. Loom reports a lost wake-up as a deadlock.
    fn wait_for<End, T>(
        &self,
        end: &mut End,
        flag: fn(&End) -> &SleepFlag,
        attempt: impl Fn(&mut End) -> Option<T>,
    ) -> T {
        loop {
            if let Some(found) = attempt(end) {
                return found;
            }
            flag(end).set();
            if let Some(found) = attempt(end) {
                return found;
            }
            let mut has_rung = self.0.0.lock().unwrap();
            while !std::mem::take(&mut *has_rung) {
                has_rung = self.0.1.wait(has_rung).unwrap();
            }
        }
    }
}

#[test]
fn a_full_ring_loses_no_message_and_no_wake_up() {
    // One more than fit, so the first slot is used again.
    const MESSAGES: u64 = 4;
    model(|mut producer, mut consumer| {
        // Loom reports any access to one of these that is not ordered after the last.
        let slots = std::rc::Rc::new([(); 3].map(|()| UnsafeCell::new(u64::MAX)));
        let slot_at = |data: *const u8| atomic::offset(data.addr()) / MAX_MESSAGE;
        let (for_producer, for_consumer) = (Doorbell::default(), Doorbell::default());
        let copies = (slots.clone(), for_producer.clone(), for_consumer.clone());
        let sender = loom::thread::spawn(move || {
            let (slots, for_producer, for_consumer) = copies;
            for number in 0..MESSAGES {
                let reserve = |it: &mut Producer| {
                    it.reserve(MAX_MESSAGE).or_else(|| {
                        it.make_room(MAX_MESSAGE, &mut Budget::new(4));
                        it.reserve(MAX_MESSAGE)
                    })
                };
                let slot = for_producer.wait_for(&mut producer, Producer::own_sleep_flag, reserve);
                // SAFETY: loom checks it.
                slots[slot_at(slot)].with_mut(|slot| unsafe { *slot = number });
                producer.send(signature(number), MAX_MESSAGE);
                for_consumer.ring_if(producer.peer_sleep_flag());
            }
        });
        for number in 0..MESSAGES {
            let peek = |it: &mut Consumer| it.peek().unwrap();
            let message = for_consumer.wait_for(&mut consumer, Consumer::own_sleep_flag, peek);
            let Payload::Eager(data) = message.payload else { panic!("{message:?}") };
            // SAFETY: loom checks it.
            assert_eq!(slots[slot_at(data)].with(|slot| unsafe { *slot }), number);
            assert_eq!((message.signature, message.len), (signature(number), MAX_MESSAGE));
            if consumer.release(false) {
                for_producer.ring_if(consumer.peer_sleep_flag());
            }
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_rendezvous_completes_only_after_the_last_read() {
    model(|mut producer, mut consumer| {
        let payload = std::rc::Rc::new(UnsafeCell::new(1));
        let (shared, doorbell) = (payload.clone(), Doorbell::default());
        let for_producer = doorbell.clone();
        send_rendezvous(&mut producer);
        let sender = loom::thread::spawn(move || {
            let flush = |it: &mut Producer| it.is_flushed().then_some(());
            for_producer.wait_for(&mut producer, Producer::own_sleep_flag, flush);
            // SAFETY: loom checks it.
            payload.with_mut(|payload| unsafe { *payload = 2 });
        });
        assert!(matches!(consumer.peek().unwrap().unwrap().payload, Payload::Rendezvous(_)));
        // SAFETY: loom checks it.
        assert_eq!(shared.with(|payload| unsafe { *payload }), 1);
        assert!(consumer.release(true));
        doorbell.ring_if(consumer.peer_sleep_flag());
        sender.join().unwrap();
    });
}

#[test]
fn a_reader_notices_a_payload_that_was_revoked_and_changed() {
    model(|mut producer, consumer| {
        let payload = Arc::new(AtomicU32::new(1));
        let shared = payload.clone();
        send_rendezvous(&mut producer);
        let sender = loom::thread::spawn(move || {
            producer.revoke();
            payload.store(2, Relaxed);
        });
        assert!(shared.load(Relaxed) == 1 || consumer.is_revoked());
        sender.join().unwrap();
    });
}

fn send_rendezvous(producer: &mut Producer) {
    static PAYLOAD: [u8; 4096] = [0; _];
    producer.reserve(PAYLOAD.len()).unwrap();
    // SAFETY: the bytes are static.
    unsafe {
        producer.send_rendezvous(
            signature(0),
            PAYLOAD.as_ptr(),
            PAYLOAD.len(),
            Rendezvous::Cma { address: 0 },
        )
    };
}
