//! Each rank puts the edges of its part of a ring of cells into its neighbours' windows.
//!
//! ```text
//! cargo build --example one_sided
//! cargo run -- run -n 4 -- target/debug/examples/one_sided
//! ```

use ccl::Communicator;

const CELLS: usize = 4;
const FROM_LEFT: u8 = 0;
const FROM_RIGHT: u8 = 1;

fn main() -> ccl::Result<()> {
    let comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);

    // A neighbour may be one step ahead, so even and odd steps have two elements each.
    let edges = comm.window::<f32>(4)?;
    let mut cells = vec![rank as f32; CELLS];
    for step in 0..100 {
        let slot = step % 2 * 2;
        comm.put_signal(&cells[CELLS - 1..], right, &edges, slot, FROM_LEFT)?;
        comm.put_signal(&cells[..1], left, &edges, slot + 1, FROM_RIGHT)?;
        comm.wait_signal(left, FROM_LEFT, 1)?;
        comm.wait_signal(right, FROM_RIGHT, 1)?;

        let mut outer = [0.0; 2];
        edges.read(slot, &mut outer)?;
        let padded = [&outer[..1], &cells, &outer[1..]].concat();
        cells = padded.windows(3).map(|near| near.iter().sum::<f32>() / 3.0).collect();
    }
    println!("rank {rank}: {cells:.2?}");
    Ok(())
}
