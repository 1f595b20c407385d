//! Times the shared-memory queue between two threads: a round trip, and a stream.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use ccl_core::Signature;
use ccl_core::transport::{Borrow, Identity, LinkId, Transport};
use ccl_shm::{SharedHeap, ShmTransport};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

struct End {
    transport: ShmTransport,
    link: LinkId,
    data: Vec<u8>,
}

impl End {
    fn pair(len: usize) -> [Self; 2] {
        let open = |rank| {
            let identity = Identity::new(rank, 2, [0; 16], [1; 16]);
            ShmTransport::new(&identity, &SharedHeap::default()).unwrap()
        };
        let transports = [0, 1].map(open);
        let addresses = transports.each_ref().map(Transport::address);
        let mut peers = [1, 0].into_iter();
        transports.map(|mut transport| {
            let peer = peers.next().unwrap();
            let link = transport.connect(peer, 0, &addresses[peer]).unwrap();
            Self { transport, link, data: vec![1; len] }
        })
    }

    fn until<T>(&mut self, attempt: impl Fn(&mut ShmTransport, LinkId) -> Option<T>) -> T {
        loop {
            let outcome = attempt(&mut self.transport, self.link);
            self.transport.progress().unwrap();
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    fn send(&mut self) {
        let (mut data, len) = (self.data.as_ptr(), self.data.len());
        let slot = self.until(|it, link| it.reserve(link, len).unwrap()).as_ptr();
        // SAFETY: the slot holds `len` bytes, and `data` stays as it is until the flush.
        unsafe {
            if self.transport.borrows(self.link, data, len) == Borrow::No {
                slot.copy_from_nonoverlapping(data, len);
                data = slot;
            }
            self.transport.send(self.link, Signature::default(), data, len).unwrap();
        }
        self.until(|it, link| it.flush(link).unwrap().then_some(()));
    }

    fn receive(&mut self) {
        // SAFETY: there is no target.
        let arrival = self.until(|it, link| unsafe { it.receive(link, None) }.unwrap());
        // SAFETY: the payload is readable until it is released.
        self.data.copy_from_slice(unsafe { std::slice::from_raw_parts(arrival.data, arrival.len) });
        black_box(&mut self.data);
        self.transport.release(self.link).unwrap();
        self.transport.progress().unwrap();
    }
}

type Part = fn(&mut End);

fn time(ends: &mut [End; 2], parts: [Part; 2], repeats: u64) -> Duration {
    let start = Instant::now();
    thread::scope(|scope| {
        for (end, part) in ends.iter_mut().zip(parts) {
            scope.spawn(move || (0..repeats).for_each(|_| part(end)));
        }
    });
    start.elapsed()
}

fn queue(criterion: &mut Criterion) {
    let round_trip: [Part; 2] = [
        |end| {
            end.send();
            end.receive();
        },
        |end| {
            end.receive();
            end.send();
        },
    ];
    for (name, parts) in [("round trip", round_trip), ("stream", [End::send, End::receive])] {
        let mut group = criterion.benchmark_group(name);
        for len in [8, 512, 4 << 10, 128 << 10] {
            let mut ends = End::pair(len);
            group.throughput(Throughput::Bytes(len as u64));
            group.bench_function(BenchmarkId::from_parameter(len), |bencher| {
                bencher.iter_custom(|repeats| time(&mut ends, parts, repeats));
            });
        }
    }
}

criterion_group!(benches, queue);
criterion_main!(benches);
