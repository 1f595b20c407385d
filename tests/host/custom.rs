//! Element types and reductions of the program's own.

use bytemuck::{Pod, Zeroable};
use ccl::planning::Algorithm;
use ccl::{ErrorKind, HostElement, Op, Reduction};

use crate::assert_usable;
use crate::support::host::{placed, threads, threads_with};

/// No chunk's length is a multiple of its size.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Summary {
    least: u32,
    most: u32,
    total: u32,
}

impl HostElement for Summary {}

struct Summarise;

impl Reduction for Summarise {
    type Element = Summary;
    const NAME: &str = "summarise";

    fn combine(a: Summary, b: Summary) -> Summary {
        Summary { least: a.least.min(b.least), most: a.most.max(b.most), total: a.total + b.total }
    }
}

macro_rules! reduction {
    ($name:ident, $combine:expr) => {
        struct $name;

        impl Reduction for $name {
            type Element = u32;
            const NAME: &str = stringify!($name);

            fn combine(left: u32, right: u32) -> u32 {
                $combine(left, right)
            }
        }
    };
}

reduction!(Xor, |left, right| left ^ right);
reduction!(Leftmost, |left, _| left);
reduction!(Panics, |_, _| panic!("on purpose"));

fn own(rank: usize, at: usize) -> Summary {
    let value = (at + 7 * rank) as u32;
    Summary { least: value, most: value, total: value }
}

fn reduced(ranks: usize, at: usize) -> Summary {
    let total = (ranks * at + 7 * ranks * (ranks - 1) / 2) as u32;
    Summary { least: at as u32, most: (at + 7 * (ranks - 1)) as u32, total }
}

#[test]
fn no_algorithm_cuts_an_element_in_two() {
    const COUNT: usize = 23_457;
    for algorithm in Algorithm::all() {
        threads_with(3, placed("001", Some(algorithm)), |comm| {
            let (rank, op) = (comm.rank(), Op::custom::<Summarise>());
            let input: Vec<_> = (0..3 * COUNT).map(|at| own(rank, at)).collect();
            let expected: Vec<_> = (0..3 * COUNT).map(|at| reduced(3, at)).collect();
            let mut data = input.clone();
            comm.all_reduce(&mut data, op).unwrap();
            assert!(data == expected, "{algorithm}");

            let (mut data, mine) = (input, rank * COUNT..(rank + 1) * COUNT);
            comm.reduce_scatter(&mut data, op).unwrap();
            assert!(data[mine.clone()] == expected[mine], "{algorithm}");
            comm.all_gather(&mut data).unwrap();
            assert!(data == expected, "{algorithm}");
        });
    }
}

#[test]
fn uneven_counts_are_in_elements() {
    threads(3, |comm| {
        let (rank, counts) = (comm.rank(), [2, 0, 5]);
        let input: Vec<_> = (0..7).map(|at| own(rank, at)).collect();
        let (mut mine, mut all) = (vec![Summary::zeroed(); counts[rank]], [Summary::zeroed(); 7]);
        comm.reduce_scatter_v((&input, &mut mine), &counts, Op::custom::<Summarise>()).unwrap();
        comm.all_gather_v((&mine, &mut all), &counts).unwrap();
        assert_eq!(all, std::array::from_fn(|at| reduced(3, at)));
    });
}

#[test]
fn reproducible_mode_keeps_rank_order() {
    threads_with(
        5,
        |_, settings| settings.reproducible = true,
        |comm| {
            let mut data = vec![comm.rank() as u32 + 1; 100_000];
            comm.all_reduce(&mut data, Op::custom::<Leftmost>()).unwrap();
            assert!(data.iter().all(|first| *first == 1));
        },
    );
}

#[test]
fn an_operator_for_another_type_is_refused() {
    threads(2, |comm| {
        let refusals = [
            comm.all_reduce(&mut [Summary::zeroed()], Op::Sum),
            comm.all_reduce(&mut [Summary::zeroed()], Op::custom::<Xor>()),
            comm.all_reduce(&mut [0.0_f32], Op::custom::<Xor>()),
        ];
        assert!(
            refusals.iter().all(|it| it.as_ref().unwrap_err().kind() == ErrorKind::InvalidArgument)
        );
        assert_usable(comm);
    });
}

#[test]
fn ranks_with_different_operators_fail() {
    threads(2, |comm| {
        let op = [Op::custom::<Xor>(), Op::custom::<Leftmost>()][comm.rank()];
        assert_eq!(comm.all_reduce(&mut [1_u32], op).unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn a_panic_ends_the_communicator() {
    threads(2, |comm| {
        let call =
            std::panic::AssertUnwindSafe(|| comm.all_reduce(&mut [1_u32], Op::custom::<Panics>()));
        // The peer may panic and leave first.
        assert!(!matches!(std::panic::catch_unwind(call), Ok(Ok(()))));
        let error = comm.barrier().unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Aborted | ErrorKind::PeerLost), "{error}");
    });
}

#[test]
fn a_panic_reaches_a_peer_while_the_communicator_is_kept() {
    let has_heard = std::sync::Barrier::new(2);
    let kinds = threads(2, |comm| {
        let call =
            std::panic::AssertUnwindSafe(|| comm.reduce(&mut [1_u32], Op::custom::<Panics>(), 0));
        let outcome = match std::panic::catch_unwind(call) {
            Ok(outcome) => outcome.and_then(|()| comm.barrier()),
            Err(_) => comm.check(),
        };
        has_heard.wait();
        outcome.map_err(|error| error.kind())
    });
    assert_eq!(kinds, [Err(ErrorKind::Aborted), Err(ErrorKind::PeerLost)]);
}
