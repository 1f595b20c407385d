//! A check of puts and signals that any job can run.

use ccl::Communicator;

/// Each rank puts `count` elements into every rank's window, its own too, before any rank waits.
pub fn exchange(comm: &Communicator, count: usize) {
    let (rank, size) = (comm.rank(), comm.size());
    let part = |from: usize, to: usize| {
        (0..count).map(|index| (index * size * size + from * size + to) as u32).collect::<Vec<_>>()
    };
    // One element on either side must stay as it is.
    let window = comm.window::<u32>(size * count + 2).unwrap();
    for peer in 0..size {
        let (data, start) = (part(rank, peer), 1 + rank * count);
        let (head, tail) = data.split_at(count / 7);
        comm.put(tail, peer, &window, start + head.len()).unwrap();
        comm.put_signal(head, peer, &window, start, 255).unwrap();
    }
    comm.barrier().unwrap();
    let mut received = vec![0; count];
    for peer in 0..size {
        comm.wait_signal(peer, 255, 1).unwrap();
        window.read(1 + peer * count, &mut received).unwrap();
        assert!(received == part(peer, rank), "rank {rank} has wrong data from rank {peer}");
    }
    for edge in [0, window.len() - 1] {
        let mut element = [1];
        window.read(edge, &mut element).unwrap();
        assert_eq!(element, [0]);
    }
}
