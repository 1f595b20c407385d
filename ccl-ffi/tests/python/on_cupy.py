"""What CuPy asks of the library. Values are made and compared by NumPy, so nothing is compiled."""

import contextlib
from typing import NamedTuple

import cupy
import numpy as np
from cupyx.distributed import NCCLBackend, init_process_group

COUNTS = (1, 300_001)


class Job(NamedTuple):
    comm: NCCLBackend
    rank: int
    ranks: int

    def cases(self, dtype=np.float32):
        """Yields every rank's rows, this rank's on the GPU, and as many rows of zeros there."""
        for count in COUNTS:
            shape = (self.ranks, self.ranks, count)
            every = (np.arange(np.prod(shape)) % 7 % 3 + 1).astype(dtype).reshape(shape)
            yield every, cupy.asarray(every[self.rank]), cupy.zeros(shape[1:], dtype)


@contextlib.contextmanager
def job(rank, ranks, port):
    cupy.cuda.Device(0).use()
    comm = init_process_group(ranks, rank, host="127.0.0.1", port=port)
    yield Job(comm, rank, ranks)
    comm.barrier()
    comm.stop()


def same(got, wanted):
    np.testing.assert_array_equal(got.get(), wanted)


def reductions(job):
    for dtype in (np.int8, np.uint32, np.int64, np.float16, np.float32, np.float64):
        for every, own, out in job.cases(dtype):
            for op in ("sum", "prod", "max", "min"):
                job.comm.all_reduce(own, out, op)
                same(out, getattr(every, op)(0))


def reduce_and_broadcast(job):
    for every, own, out in job.cases(np.complex64):
        job.comm.reduce(own, out, root=1)
        job.comm.broadcast(out, root=1)
        same(out, every.sum(0))


def reduce_scatter_and_all_gather(job):
    for every, own, out in job.cases():
        piece = out[job.rank]
        job.comm.reduce_scatter(own, piece, piece.size)
        job.comm.all_gather(piece, out, piece.size)
        same(out, every.sum(0))


def all_to_all(job):
    for every, own, out in job.cases():
        job.comm.all_to_all(own, out)
        same(out, every[:, job.rank])


def gather_and_scatter(job):
    for every, own, out in job.cases():
        job.comm.gather(own[0], out, root=1)
        job.comm.scatter(out, own[1], root=1)
        same(own[1], every[job.rank, 0])


def sends_on_a_stream(job):
    with cupy.cuda.Stream(non_blocking=True):
        for every, own, out in job.cases():
            job.comm.send_recv(own, out, job.rank ^ 1)
            same(out, every[job.rank ^ 1])


CHECKS = [
    reductions,
    reduce_and_broadcast,
    reduce_scatter_and_all_gather,
    all_to_all,
    gather_and_scatter,
    sends_on_a_stream,
]
