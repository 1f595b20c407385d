//! Ring tests. A peer can write anything to a ring's memory, so any bytes there must be harmless.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;

use ccl_core::Signature;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::ring::{Budget, Consumer, MAX_MESSAGE, Payload, Producer, RingSize};

/// Where the consumer's count and the first entry are.
const COUNT_AT: u64 = 128;
const FIRST_ENTRY_AT: u64 = 256;

fn sizes() -> impl Strategy<Value = RingSize> {
    prop_oneof![Just(RingSize::Elastic), Just(RingSize::Small), Just(RingSize::Large)]
}

fn reserve(producer: &mut Producer, len: usize, budget: &mut Budget) -> Option<*mut u8> {
    producer.reserve(len).or_else(|| {
        producer.make_room(len, budget);
        producer.reserve(len)
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_forged_message_is_refused_or_lies_within_the_ring(
        size in sizes(),
        kind in 0..4_u64,
        len in prop_oneof![0..200_u64, 0..2 * MAX_MESSAGE as u64, 0..1_u64 << 24],
        offset in prop_oneof![0..4 * MAX_MESSAGE as u64, any::<u64>()],
    ) {
        let memory = File::from(Producer::create(size).unwrap().1);
        let entry = [1 | kind << 32 | len << 40, 0, 0, offset];
        memory.write_all_at(bytemuck::bytes_of(&entry), FIRST_ENTRY_AT).unwrap();
        let mut consumer = Consumer::import(memory.try_clone().unwrap().into(), size).unwrap().unwrap();
        let start = std::ptr::from_ref(consumer.own_sleep_flag()).addr() as u64;
        if let Ok(message) = consumer.peek() {
            let message = message.unwrap();
            prop_assert!(message.len <= MAX_MESSAGE);
            if let Payload::Eager(data) = message.payload {
                prop_assert!(data.addr() as u64 - start + len <= memory.metadata().unwrap().len());
            }
        }
    }

    #[test]
    fn payloads_of_mixed_lengths_stay_apart_and_two_always_fit(
        size in sizes(),
        used_by_others in prop_oneof![Just(0_usize), Just(1 << 30)],
        steps in prop::collection::vec((0..20_u32, any::<usize>(), 0..12_u32), 1..120),
    ) {
        let (mut producer, memory) = Producer::create(size).unwrap();
        let mut consumer = Consumer::import(memory, size).unwrap().unwrap();
        let (mut unread, budget) = (VecDeque::new(), &mut Budget::new(256));
        budget.grant(used_by_others, false);
        let mut read = |(byte, len): (u8, usize)| {
            let message = consumer.peek().unwrap().unwrap();
            let Payload::Eager(data) = message.payload else { panic!("{message:?}") };
            // SAFETY: the payload has that many bytes.
            assert!(unsafe { std::slice::from_raw_parts(data, message.len) } == vec![byte; len]);
            consumer.release(false);
        };
        for (byte, (bits, random, event)) in (1..).zip(steps) {
            let len = (random % (2 << bits)).min(size.max_message());
            match event {
                0 => unread.drain(..).for_each(&mut read),
                1 => unread.pop_front().into_iter().for_each(&mut read),
                // A reservation that is given up.
                2 => _ = reserve(&mut producer, len / 2, budget),
                _ => {}
            }
            if random % 3 == 0 {
                producer.trim(budget);
            }
            while reserve(&mut producer, len, budget).is_none() {
                prop_assert!(unread.len() >= 2);
                read(unread.pop_front().unwrap());
            }
            // SAFETY: the slot holds that many bytes.
            unsafe { producer.reserved(len).write_bytes(byte, len) };
            if random % 5 == 0 {
                producer.trim(budget);
            }
            producer.send(Signature::default(), len);
            producer.prepare_next(len, false);
            unread.push_back((byte, len));
        }
        unread.into_iter().for_each(read);
    }

    #[test]
    fn forged_counts_keep_slots_within_the_ring(
        size in sizes(),
        steps in prop::collection::vec((0..19_u32, any::<usize>(), 0..8_u32), 1..200),
    ) {
        let (mut producer, memory) = Producer::create(size).unwrap();
        let (memory, budget, mut sent) = (File::from(memory), &mut Budget::new(256), 0_u32);
        // That flag is the ring's second word.
        let start = std::ptr::from_ref(producer.own_sleep_flag()).addr() - 4;
        for (bits, random, back) in steps {
            let (len, count) = (random % (1 << bits), (sent + 2).wrapping_sub(back));
            memory.write_all_at(&count.to_ne_bytes(), COUNT_AT).unwrap();
            if random % 7 == 0 {
                producer.trim(budget);
            }
            if let Some(slot) = reserve(&mut producer, len, budget) {
                prop_assert!(slot.addr() - start + len <= memory.metadata().unwrap().len() as usize);
                producer.send(Signature::default(), len);
                sent += 1;
            }
        }
    }

    #[test]
    fn a_count_past_what_was_sent_frees_nothing(count in 5_u32..) {
        let (mut producer, memory) = Producer::create(RingSize::Large).unwrap();
        let budget = &mut Budget::new(2);
        while reserve(&mut producer, MAX_MESSAGE, budget).is_some() {
            producer.send(Signature::default(), MAX_MESSAGE);
        }
        let memory = File::from(memory);
        memory.write_all_at(&count.to_ne_bytes(), COUNT_AT).unwrap();
        prop_assert!(reserve(&mut producer, MAX_MESSAGE, budget).is_none());
        memory.write_all_at(&1_u32.to_ne_bytes(), COUNT_AT).unwrap();
        prop_assert!(reserve(&mut producer, MAX_MESSAGE, budget).is_some());
    }
}

#[test]
fn memory_that_could_shrink_is_not_taken_for_a_ring() {
    let length = File::from(Producer::create(RingSize::Large).unwrap().1).metadata().unwrap().len();
    let unsealed = nix::sys::memfd::memfd_create("test", nix::sys::memfd::MFdFlags::MFD_CLOEXEC);
    let unsealed = File::from(unsealed.unwrap());
    unsealed.set_len(length).unwrap();
    assert!(Consumer::import(unsealed.into(), RingSize::Large).unwrap().is_none());
}

#[test]
fn a_forked_child_that_drops_a_buffer_leaves_its_bytes() {
    use nix::libc;
    let mut buffer = crate::SharedHeap::default().allocate(8).unwrap();
    buffer.fill(7);
    // SAFETY: the child only drops memory that no other thread knows of, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop(buffer);
            libc::_exit(0);
        }
        assert!(child > 0);
        assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child);
    }
    assert_eq!(*buffer, [7; 8]);
}
