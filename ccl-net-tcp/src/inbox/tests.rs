use std::slice;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Gives out bytes in pieces of the given lengths, in a cycle, where 0 means "not yet".
struct Trickle<'a> {
    bytes: &'a [u8],
    pieces: Vec<usize>,
    reads: usize,
}

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let piece = self.pieces[self.reads % self.pieces.len()];
        self.reads += 1;
        if piece == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let read = (&self.bytes[..piece.min(self.bytes.len())]).read_vectored(buffers)?;
        self.bytes = &self.bytes[read..];
        Ok(read)
    }
}

fn frame(len: u32, payload: &[u8]) -> Vec<u8> {
    let header = Header { signature: bytemuck::cast([len; 4]), len, seen: 0 };
    [bytemuck::bytes_of(&header), payload].concat()
}

fn next(inbox: &mut Inbox, stream: &mut Trickle, target_len: Option<usize>) -> io::Result<Vec<u8>> {
    let mut target = target_len.map(|len| vec![0; len]);
    loop {
        match inbox.receive(&mut *stream, target.as_deref_mut()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            received => {
                let (header, data) = received?;
                // SAFETY: the payload is in the inbox or the target, and neither has changed.
                let payload = unsafe { slice::from_raw_parts(data, header.len as usize) }.to_vec();
                inbox.release();
                return Ok(payload);
            }
        }
    }
}

fn length() -> impl Strategy<Value = usize> {
    prop_oneof![0..64usize, 1000..1100usize, DIRECT_PAYLOAD - 2..100_000, Just(MAX_PAYLOAD)]
}

fn pieces() -> impl Strategy<Value = Vec<usize>> {
    (vec(prop_oneof![Just(0), length()], 0..8), 5_000..2_000_000usize)
        .prop_map(|(pieces, last)| [pieces, vec![last]].concat())
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn messages_survive_any_cutting(messages in vec((length(), 0..3), 0..10), pieces in pieces()) {
        let noise: Vec<u8> = (0..251).collect::<Vec<_>>().repeat(MAX_PAYLOAD / 250);
        let payload = |index: usize| &noise[index..][..messages[index].0];
        let frames = (0..messages.len()).map(|at| frame(messages[at].0 as u32, payload(at)));
        let bytes = frames.collect::<Vec<_>>().concat();
        let (mut inbox, mut stream) = (Inbox::default(), Trickle { bytes: &bytes, pieces, reads: 0 });
        for (index, &(len, target)) in messages.iter().enumerate() {
            let target_len = [None, Some(len), Some(len + 1)][target as usize];
            prop_assert!(next(&mut inbox, &mut stream, target_len)? == payload(index));
        }
        let end = next(&mut inbox, &mut stream, None).unwrap_err();
        prop_assert_eq!(end.kind(), ErrorKind::UnexpectedEof);
    }

    #[test]
    fn any_bytes_end_in_an_error_within_bounded_memory(
        frames in vec((prop_oneof![0..64u32, 0..1u32 << 20, any::<u32>()], vec(0..3u8, 0..200)), 0..6),
        target_len in proptest::option::of(length()),
        pieces in pieces(),
    ) {
        let bytes: Vec<u8> = frames.iter().flat_map(|(len, rest)| frame(*len, rest)).collect();
        let (mut inbox, mut stream) = (Inbox::default(), Trickle { bytes: &bytes, pieces, reads: 0 });
        let mut delivered = 0;
        while let Ok(payload) = next(&mut inbox, &mut stream, target_len) {
            delivered += HEADER + payload.len();
        }
        prop_assert!(delivered <= bytes.len() && inbox.buffer.len() < MAX_PAYLOAD + 1024);
    }
}

#[test]
fn an_overlong_message_is_refused() {
    let bytes = frame(MAX_PAYLOAD as u32 + 1, &[]);
    let mut stream = Trickle { bytes: &bytes, pieces: vec![usize::MAX], reads: 0 };
    let error = next(&mut Inbox::default(), &mut stream, None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);
}

#[test]
fn a_small_message_takes_one_read_and_a_large_one_skips_the_buffer() {
    let bytes = [frame(MAX_PAYLOAD as u32, &vec![1; MAX_PAYLOAD]), frame(8, &[2; 8])];
    let mut inbox = Inbox::default();
    for (bytes, reads) in bytes.iter().zip([2, 1]) {
        let mut stream = Trickle { bytes, pieces: vec![usize::MAX], reads: 0 };
        next(&mut inbox, &mut stream, Some(bytes.len() - HEADER)).unwrap();
        assert_eq!((stream.reads, inbox.buffer.fits(DIRECT_PAYLOAD)), (reads, false));
    }
}
