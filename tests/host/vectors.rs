//! Collectives on vectors of unknown length.

use ccl::{Communicator, ErrorKind, Request};
use nix::sys::resource::{Resource, setrlimit};

use crate::assert_usable;
use crate::support::Ranks;
use crate::support::host::{placed, threads, threads_with};

fn values(rank: usize) -> Vec<u32> {
    (0..[5, 0, 100_000][rank]).map(|at| 3 * at + rank as u32).collect()
}

#[test]
fn every_rank_gets_the_lengths_with_the_elements() {
    for hosts in ["0", "000", "011"] {
        threads_with(hosts.len(), placed(hosts, None), |comm| {
            let all: Vec<_> = (0..comm.size()).map(values).collect();
            let mine = &all[comm.rank()];
            assert!(comm.all_gather_vec(mine).unwrap() == all);
            assert_eq!(comm.all_gather_vec::<u8>(&[]).unwrap(), vec![[]; comm.size()]);
            for root in 0..comm.size() {
                let mut data = mine.clone();
                comm.broadcast_vec(&mut data, root).unwrap();
                assert!(data == all[root]);
                let expected = if comm.rank() == root { &all[..] } else { &[] };
                assert!(comm.gather_vec(mine, root).unwrap() == expected);
            }
        });
    }
}

#[test]
fn a_gather_leaves_a_started_receive_alone() {
    threads(2, |comm| {
        let peer = 1 - comm.rank();
        let message = comm.start([0_u8], |data| Request::receive(data, peer));
        assert_eq!(comm.gather_vec(&[1_u8], 0).unwrap().concat(), vec![1; 2 * peer]);
        comm.send(&[9_u8], peer).unwrap();
        assert_eq!(message.wait(), Ok([9]));
    });
}

#[test]
fn all_ranks_refuse_too_much_data_or_a_bad_root() {
    let limit = Communicator::MAX_VEC_BYTES as usize;
    threads(2, |comm| {
        // Its pages are never touched.
        let mut data = vec![0_u8; [limit + 1, 1][comm.rank()]];
        let within_limit_alone = &data[..data.len().min(limit)];
        let refusals = [
            comm.all_gather_vec(within_limit_alone).map(drop),
            comm.gather_vec(within_limit_alone, 1).map(drop),
            comm.broadcast_vec(&mut data, 0),
            comm.gather_vec(&[0_u8], 2).map(drop),
            comm.broadcast_vec(&mut vec![0_u8], 2),
        ];
        assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidArgument; 5]);
        assert_eq!(data.len(), [limit + 1, 1][comm.rank()]);
        assert_usable(comm);
    });
}

#[test]
fn the_largest_length_from_a_peer_is_refused() {
    threads(2, |comm| match comm.rank() {
        0 => comm.all_gather((&[u64::MAX], &mut [0; 2])).unwrap(),
        _ => {
            let error = comm.all_gather_vec(&[1_u64]).unwrap_err();
            assert!(error.problem().contains("the limit is"), "{error}");
        }
    });
}

#[test]
fn different_types_are_a_mismatch() {
    threads(2, |comm| {
        let gathered = match comm.rank() {
            0 => comm.all_gather_vec(&[1_u8; 3]).map(drop),
            _ => comm.all_gather_vec(&[1_u32]).map(drop),
        };
        assert_eq!(gathered.unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn a_rank_without_the_memory_fails_all_ranks() {
    Ranks::new(2).run(|rank| {
        let comm = Communicator::from_env().unwrap();
        let mut data = vec![0_u8; [Communicator::MAX_VEC_BYTES as usize, 0][rank]];
        if rank == 1 {
            setrlimit(Resource::RLIMIT_DATA, 1 << 30, 1 << 30).unwrap();
        }
        let error = comm.broadcast_vec(&mut data, 0).unwrap_err();
        assert!(error.problem().contains("rank 1 cannot allocate"), "{error}");
    });
}
