//! What a target does with puts that their origin has not checked.

#![cfg(feature = "shm")]

use std::time::Instant;

use ccl::transports::{Catalog, Identity};
use ccl::{Error, ErrorKind, Result, Settings};
use ccl_core::Router;
use ccl_core::one_sided::{Endpoint, Engine, Piece};

use crate::support::DEADLINE;

#[derive(Default)]
struct Recorder {
    piece: Option<Piece<'static>>,
    written: Vec<(u32, usize, usize)>,
    has_signal: bool,
}

impl Endpoint for Recorder {
    fn next_piece(&mut self) -> Option<Piece<'_>> {
        self.piece
    }

    fn pop_piece(&mut self) {
        self.piece = None;
    }

    fn write(&mut self, window: u32, offset: usize, data: &[u8]) -> Result<()> {
        self.written.push((window, offset, data.len()));
        Ok(())
    }

    fn signal(&mut self, _: usize, _: u8) -> Result<()> {
        self.has_signal = true;
        Ok(())
    }

    fn peer_left(&mut self, _: usize, error: Error) -> Result<()> {
        Err(error)
    }
}

/// What four bytes cause at a target whose window 0 is gone, and whose window 1 has eight bytes.
fn put(window: u32, offset: usize) -> Result<Vec<(u32, usize, usize)>> {
    let catalog = Catalog::load(&Settings::default()).unwrap();
    let mut engines = [0, 1].map(|rank| {
        let mut router = Router::empty();
        router
            .add_transport(catalog.open("shm", &Identity::new(rank, 2, [1; 16], [2; 16])).unwrap());
        Engine::new(router)
    });
    for (rank, peer) in [(0, 1), (1, 0)] {
        let address = engines[peer].router().address("shm").unwrap();
        engines[rank].router().add_route(peer, "shm", &address).unwrap();
        engines[rank].connect(peer).unwrap();
    }
    (0..2).for_each(|window| engines[1].declare(window, 8));
    engines[1].withdraw(0);
    let piece = Some(Piece { peer: 1, window, offset, data: &[1; 4], signal: Some(0) });
    let (mut origin, mut target) = (Recorder { piece, ..Recorder::default() }, Recorder::default());
    let start = Instant::now();
    while !target.has_signal {
        assert!(start.elapsed() < DEADLINE);
        engines[0].poll(&mut origin).unwrap();
        engines[1].poll(&mut target).inspect_err(|_| assert_eq!(target.written, []))?;
    }
    Ok(target.written)
}

#[test]
fn nothing_is_written_outside_a_live_window() {
    assert_eq!(put(1, 4), Ok(vec![(1, 4, 4)]));
    assert_eq!(put(0, 0), Ok(vec![]));
    for (window, offset) in [(1, 5), (1, usize::MAX - 1), (2, 0), (u32::MAX, 0)] {
        let error = put(window, offset).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Protocol, Some(0)), "{error}");
    }
}
