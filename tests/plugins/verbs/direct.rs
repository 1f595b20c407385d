//! Direct links: GPUDirect for each port, and misuse.

use ccl::ErrorKind;
use log::Level;

use super::limit_locked_memory;
use super::rig::{CHUNK, End, Logged, MEMORY, Memory, settings, until};
use crate::support::Ranks;

const DEVICE: Memory = Memory::Device { needs_flush: true };

/// Rank 0 of three, and two peers that it reaches only through `rxe0` and `rxe1` respectively.
///
/// Both ports are equally near to rank 0, and ports of equal index pair up.
fn with_a_peer_on_each_port(gpudirect: &str) -> (End, [End; 2]) {
    let peer = |rank, near| End::new(rank, 3, &settings(&[("CCL_NEAR_NICS", near)]), Memory::Host);
    let peers = [peer(1, "rxe0"), peer(2, "rxe1")];
    (End::new(0, 3, &settings(&[("CCL_GPUDIRECT_NICS", gpudirect)]), DEVICE), peers)
}

fn on_device(end: &End, peer: &End) -> bool {
    end.transport.direct(&peer.transport.address()).unwrap().on_device
}

fn pair() -> [End; 2] {
    [0, 1].map(|rank| End::new(rank, 2, &settings(&[]), Memory::Host))
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn gpudirect_follows_the_ports_that_lead_to_a_peer() {
    for (names, expected) in [
        ("", [false, false, false]),
        ("rxe0", [true, false, false]),
        ("rxe1", [false, true, false]),
        ("rxe0,rxe1", [true, true, true]),
    ] {
        let (end, [one, other]) = with_a_peer_on_each_port(names);
        let on_both = End::new(1, 3, &settings(&[]), Memory::Host);
        assert_eq!([one, other, on_both].map(|peer| on_device(&end, &peer)), expected, "{names}");
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_port_that_refuses_gpu_memory_leaves_it_to_the_others() {
    Ranks::new(1).run(|_| {
        let log = Logged::install();
        // The first port's registration leaves no room for the second's.
        limit_locked_memory(MEMORY as u64 * 3 / 2);
        let (mut end, [mut near, far]) = with_a_peer_on_each_port("*");
        assert_eq!((on_device(&end, &near), on_device(&end, &far)), (true, false));
        let warnings = log.take(Level::Warn);
        let names_one = |text: &str| text.contains("rxe1:1") && !text.contains("rxe0");
        assert!(matches!(&warnings[..], [only] if names_one(only)), "{warnings:?}");

        let error = near.transport.connect_direct(0, 0, &end.transport.address()).unwrap_err();
        assert!(error.remedy().contains("`ulimit -l unlimited`"), "{error}");
        limit_locked_memory(u64::MAX);
        let (out, back) = (near.connect_direct(0, &end, 0), end.connect_direct(1, &near, 0));
        near.slot(0).fill(5);
        assert!(end.post_receive(back, 0, CHUNK).unwrap());
        until([&mut near, &mut end], |[near, _]| {
            near.post_send(out, 0, CHUNK).unwrap().then_some(())
        });
        until([&mut end], |[end]| end.transport.test_receive(back).unwrap());
        assert!(*end.slot(0) == [5; CHUNK]);

        let refused = end.connect_direct(2, &far, 0);
        let error = end.post_receive(refused, 0, CHUNK).unwrap_err();
        assert!(error.problem().contains("not registered"), "{error}");
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_message_that_is_too_long_fails_both_ends_and_writes_nothing() {
    let [mut sender, mut receiver] = pair();
    let out = sender.connect_direct(1, &receiver, 0);
    let back = receiver.connect_direct(0, &sender, 0);
    sender.slot(0).fill(1);
    assert!(receiver.post_receive(back, 0, 100).unwrap());
    until([&mut sender, &mut receiver], |[it, _]| it.post_send(out, 0, 101).unwrap().then_some(()));
    let errors = [
        until([&mut sender], |[sender]| sender.transport.test_send(out).err()),
        until([&mut receiver], |[receiver]| receiver.transport.test_receive(back).err()),
    ];
    for (rank, error) in errors.iter().enumerate() {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Mismatch, Some(1 - rank)));
        assert!(["100", "101"].iter().all(|len| error.problem().contains(len)), "{error}");
    }
    assert!(*receiver.slot(0) == [0; CHUNK]);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn ends_that_open_different_kinds_of_link_both_fail() {
    let [mut direct, mut ring] = pair();
    let out = direct.connect_direct(1, &ring, 0);
    let back = ring.transport.connect(0, 0, &direct.transport.address()).unwrap();
    assert!(direct.transport.reserve(out, 8).is_err() && ring.transport.test_send(back).is_err());
    let errors = until([&mut direct, &mut ring], |[direct, ring]| {
        Some([direct.post_send(out, 0, 8).err()?, ring.transport.reserve(back, 8).err()?])
    });
    assert!(errors.iter().all(|error| error.problem().contains("another kind")), "{errors:?}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn an_offer_is_void_once_its_registration_is_dropped() {
    let [mut sender, mut receiver] = pair();
    let out = sender.connect_direct(1, &receiver, 0);
    let back = receiver.connect_direct(0, &sender, 0);
    assert!(receiver.post_receive(back, 0, CHUNK).unwrap());
    receiver.registration = None;
    assert!(receiver.post_receive(back, 1, CHUNK).is_err());

    sender.slot(0).fill(1);
    until([&mut sender, &mut receiver], |[it, _]| it.post_send(out, 0, 64).unwrap().then_some(()));
    let error = until([&mut sender], |[sender]| sender.transport.test_send(out).err());
    assert!(error.problem().contains("remote access error"), "{error}");
    assert!(*receiver.slot(0) == [0; CHUNK]);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn messages_outlive_their_sender_and_receives_may_still_be_posted() {
    let settings = settings(&[("CCL_GPUDIRECT_NICS", "*")]);
    let [mut sender, mut receiver] = [0, 1].map(|rank| End::new(rank, 2, &settings, DEVICE));
    let out = sender.connect_direct(1, &receiver, 0);
    let back = receiver.connect_direct(0, &sender, 0);
    let idle = receiver.connect_direct(0, &sender, 1);
    for message in 0..3 {
        assert!(receiver.post_receive(back, message, CHUNK).unwrap());
        let send = |end: &mut End| end.post_send(out, message, 64 + message).unwrap().then_some(());
        until([&mut sender, &mut receiver], |[sender, _]| send(sender));
        until([&mut sender], |[sender]| sender.transport.test_send(out).unwrap().then_some(()));
    }
    drop(sender);
    until([&mut receiver], |[receiver]| receiver.transport.test_receive(idle).err());
    for message in 0..3 {
        let len = until([&mut receiver], |[it]| it.transport.test_receive(back).unwrap());
        assert_eq!(len, 64 + message);
        assert!(receiver.post_receive(back, message, CHUNK).unwrap());
    }
    let error = until([&mut receiver], |[receiver]| receiver.transport.test_receive(back).err());
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(0)));
    assert!(receiver.post_receive(back, 3, CHUNK).is_err());
}
