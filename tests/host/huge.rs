//! Counts and offsets above 2^32.

use ccl::Op;

use crate::support::host::threads;

const HUGE: usize = (1 << 32) + 4099;
const SMALL: usize = 1001;

/// Many periods of a pattern, in which element `i` is `factor * (i % 251)`. 2^32 is no multiple of
/// 251, so an offset that lost its upper bits shows.
fn pattern(factor: u8) -> Vec<u8> {
    (0..251).map(|index: u8| index.wrapping_mul(factor)).collect::<Vec<_>>().repeat(4096)
}

fn fill(data: &mut [u8], factor: u8) {
    let pattern = pattern(factor);
    data.chunks_mut(pattern.len()).for_each(|piece| piece.copy_from_slice(&pattern[..piece.len()]));
}

#[track_caller]
fn assert_filled(data: &[u8], factor: u8) {
    let pattern = pattern(factor);
    let wrong = data.chunks(pattern.len()).position(|piece| !pattern.starts_with(piece));
    assert_eq!(wrong.map(|piece| piece * pattern.len()), None, "wrong near this element");
}

#[test]
#[ignore = "needs 10 GiB of free memory"]
fn counts_and_offsets_above_32_bits_work() {
    threads(2, |comm| {
        let rank = comm.rank();
        let mut data = vec![0_u8; HUGE + SMALL];

        fill(&mut data, [1, 2][rank]);
        comm.all_reduce(&mut data[..], Op::Sum).unwrap();
        assert_filled(&data, 3);

        fill(&mut data[..HUGE], [5, 0][rank]);
        fill(&mut data[HUGE..], [0, 7][rank]);
        comm.all_gather_v(&mut data[..], &[HUGE, SMALL]).unwrap();
        assert_filled(&data[..HUGE], 5);
        assert_filled(&data[HUGE..], 7);

        comm.reduce_scatter_v(&mut data[..], &[HUGE, SMALL], Op::Sum).unwrap();
        assert_filled(&data[..HUGE], [10, 5][rank]);
        assert_filled(&data[HUGE..], [7, 14][rank]);

        // Rank 0 keeps the huge segment, and swaps the one behind it.
        let counts = [[HUGE, SMALL], [SMALL, 0]][rank];
        comm.all_to_all_v(&mut data[..counts[0] + counts[1]], &counts, &counts).unwrap();
        assert_filled(&data[[HUGE, 0][rank]..][..SMALL], [5, 7][rank]);

        if rank == 0 {
            comm.send(&data[..HUGE], 1).unwrap();
        } else {
            comm.receive(&mut data[..HUGE], 0).unwrap();
        }
        assert_filled(&data[..HUGE], 10);
    });
}
