use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};

use bytemuck::Zeroable;

use super::*;

const FRAME: usize = HEADER + 8;

fn add(outbox: &mut Outbox, byte: u8) {
    outbox.reserve(None, 8).unwrap();
    outbox.slot[HEADER..FRAME].fill(byte);
    outbox.add(Header { len: 8, ..Header::zeroed() }, None);
}

/// Pushes to a new connection, and returns a byte of each message that arrives.
fn push(outbox: &mut Outbox) -> Vec<u8> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    outbox.push(&TcpStream::connect(listener.local_addr().unwrap()).unwrap()).unwrap();
    let mut bytes = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
    bytes.chunks(FRAME).map(|frame| frame[HEADER]).collect()
}

#[test]
fn what_the_peer_has_not_released_is_sent_again() {
    for unreleased in 0..8 {
        let mut outbox = Outbox::default();
        for byte in 0..5 {
            add(&mut outbox, byte);
            assert_eq!(push(&mut outbox), [byte]);
        }
        outbox.trim_released(unreleased);
        outbox.rewind();
        let first = if unreleased < MIN_LINK_DEPTH { 5 - unreleased as u8 } else { 0 };
        assert_eq!(push(&mut outbox), Vec::from_iter(first..5));
    }
}

#[test]
fn a_peer_cannot_release_what_has_not_been_written() {
    let mut outbox = Outbox::default();
    add(&mut outbox, 7);
    outbox.trim_released(0);
    assert_eq!(push(&mut outbox), [7]);
}
