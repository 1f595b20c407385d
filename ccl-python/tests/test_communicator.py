import array
import asyncio
import ctypes
import gc
import os
import pickle
import signal
import threading
import weakref

import numpy as np
import pytest
import ranks
import torch

import ccl

on_ranks = ranks.decorator(lambda *_, **options: ccl.Communicator.from_env(**options))


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__ = inner.__dlpack__
        self.__dlpack_device__ = inner.__dlpack_device__


class OldDLPack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


@on_ranks(3)
def test_every_collective(comm):
    rank, mine = comm.rank, np.arange(6.0) + 10 * comm.rank
    everyone = np.arange(6.0) + 10 * np.arange(3)[:, None]

    def result(name, length, *arguments, data=mine, **options):
        outs = np.full(length, -1.0), np.full(length, -1.0)
        getattr(comm, name)(data, *arguments, out=outs[0], **options)
        assert getattr(comm.start, name)(data, *arguments, out=outs[1], **options).wait()
        assert (outs[0] == outs[1]).all()
        return outs[0].tolist()

    assert result("all_reduce", 6) == everyone.sum(0).tolist()
    assert result("all_reduce", 6, " MAX ") == everyone[2].tolist()
    assert result("reduce", 6, "avg", root=1) == (everyone[1].tolist() if rank == 1 else [-1] * 6)
    assert result("broadcast", 6, root=2) == everyone[2].tolist()
    assert result("all_gather", 18) == everyone.ravel().tolist()
    assert result("all_gather", 3, data=mine[:rank], counts=[0, 1, 2]) == [10, 20, 21]
    assert result("reduce_scatter", 2) == everyone.sum(0)[2 * rank :][:2].tolist()
    assert result("reduce_scatter", rank + 1, counts=[1, 2, 3])[0] == [30, 33, 39][rank]
    assert result("gather", 18, root=0) == (everyone.ravel().tolist() if rank == 0 else [-1] * 18)
    assert result("scatter", 2, root=1) == everyone[1, 2 * rank :][:2].tolist()
    assert result("all_to_all", 6) == everyone[:, 2 * rank :][:, :2].ravel().tolist()
    counts = {"send_counts": [1, 2, 3], "receive_counts": [rank + 1] * 3}
    assert result("all_to_all", 3 * rank + 3, **counts)[-1] == [20, 22, 25][rank]
    ring = {"to": (rank + 1) % 3, "source": (rank - 1) % 3}
    assert result("send_receive", 6, **ring) == everyone[rank - 1].tolist()
    if rank == 0:
        comm.send(b"hello", 1)
    if rank == 1:
        comm.receive(text := bytearray(5), 0)
        assert text == b"hello"
    comm.barrier()


@on_ranks(2)
def test_arrays_of_many_kinds(comm):
    numeric = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
    for name in [*numeric.split(), "complex64", "complex128"]:
        for wrap in (lambda it: it, OnlyDLPack, OldDLPack):
            data = np.array([[1, 2], [3, comm.rank]], name)
            comm.all_reduce(wrap(data))
            assert data.tolist() == [[2, 4], [6, 1]], name
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64):
        whole = torch.tensor([1.0, 2, 3, 4]).to(dtype)
        comm.all_reduce(whole[1:3])
        assert whole.float().tolist() == [1, 4, 6, 4]
    for data in (array.array("i", [3]), (ctypes.c_double * 1)(3), bytearray([3])):
        comm.all_reduce(data, "prod")
        assert data[0] == 9
    comm.all_reduce(scalar := np.array(1.5))
    assert scalar == 3
    comm.all_reduce(np.empty((0, 3)))
    for op, truth in [("sum", [0, 1, 1]), ("min", [0, 0, 1]), ("xor", [0, 1, 0])]:
        comm.all_reduce(flags := np.array([False, comm.rank == 0, True]), op)
        assert flags.view("uint8").tolist() == truth
    for op, value in [("and", 4), ("or", 7), ("xor", 3)]:
        comm.all_reduce(bits := np.full(100_001, 5 + comm.rank, "int32"), op)
        assert (bits == value).all()


@on_ranks(2)
def test_bad_arrays_are_refused_and_the_communicator_goes_on(comm):
    frozen, grid = np.ones(4), np.ones((4, 4))
    frozen.flags.writeable = False
    refused = [
        ("read-only", lambda: comm.all_reduce(frozen)),
        ("read-only", lambda: comm.all_reduce(OnlyDLPack(frozen))),
        ("read-only", lambda: comm.start.receive(b"abc", 1 - comm.rank)),
        ("not contiguous", lambda: comm.all_reduce(grid[:, 1])),
        ("not contiguous", lambda: comm.all_reduce(grid.T)),
        ("not contiguous", lambda: comm.all_reduce(grid[::-1])),
        ("not contiguous", lambda: comm.all_reduce(torch.ones(4, 4).T)),
        ("not contiguous", lambda: comm.all_reduce(torch.ones(1).expand(4))),
        ("not supported", lambda: comm.all_reduce(np.ones(4, ">f4"))),
        ("not supported", lambda: comm.broadcast(np.array([None]), root=0)),
        ("not supported", lambda: comm.all_reduce(np.ones(4, "longdouble"))),
        ("not supported", lambda: comm.all_reduce(np.ones(4, "f4,i4"))),
        ("misaligned", lambda: comm.start.all_reduce(np.frombuffer(bytearray(9), "f8", 1, 1))),
        ("cannot be shared", lambda: comm.all_reduce(torch.ones(4, requires_grad=True))),
        ("neither", lambda: comm.all_reduce([1.0, 2.0])),
        ("float64, but the output int64", lambda: comm.all_reduce(frozen, out=np.ones(4, "i8"))),
        ("has 3 elements", lambda: comm.all_reduce(frozen, out=np.ones(3))),
        ("overlap", lambda: comm.all_reduce(grid.ravel()[:4], out=grid.ravel()[2:6])),
        ("divided", lambda: comm.all_gather(np.ones(3, "complex64"))),
        ("cannot reduce complex64", lambda: comm.all_reduce(np.ones(3, "complex64"), "max")),
        ("cannot reduce float64", lambda: comm.all_reduce(grid, "xor")),
        ("no operator", lambda: comm.all_reduce(grid, "mean")),
        ("negative", lambda: comm.broadcast(grid, root=-1)),
        ("root 2", lambda: comm.broadcast(grid, root=2)),
        ("missing", lambda: comm.all_to_all(grid, send_counts=[8, 8])),
    ]
    for problem, call in refused:
        with pytest.raises(ccl.InvalidArgumentError, match=problem) as raised:
            call()
        assert raised.value.rank == comm.rank
    assert (grid == 1).all()
    comm.all_reduce(frozen, out=grid[0])
    comm.broadcast(frozen if comm.rank == 0 else grid[1], root=0)
    assert (grid[0] == 2).all()


@on_ranks(2)
def test_a_mismatch_of_types_is_an_error(comm):
    with pytest.raises(ccl.MismatchError, match="int32"):
        comm.all_reduce(np.ones(4, ["int32", "float32"][comm.rank]))


@on_ranks(3, killed=[0])
def test_survivors_name_a_dead_rank_and_shrink(comm):
    if comm.rank == 0:
        comm.gather(bytearray(3), root=0)
        ranks.die()
    with pytest.raises(ccl.PeerLostError) as raised:
        comm.gather(bytearray(1), root=0)
        comm.barrier()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.rank, copy.peer) == (comm.rank, 0)
    smaller = comm.shrink()
    smaller.all_reduce(count := np.ones(1))
    assert count == 2 and smaller.parent_ranks() == [1, 2]


@on_ranks(2, timeout=0.3)
def test_a_timeout_is_typed(comm):
    if comm.rank == 0:
        with pytest.raises(ccl.TimedOutError):
            comm.barrier()
    else:
        ranks.until(lambda: has_failed(comm))


def has_failed(comm):
    try:
        comm.check()
    except ccl.Error:
        return True
    return False


def interrupt_soon():
    """The timer's thread runs only if the call has released the GIL."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()


@on_ranks(2)
def test_ctrl_c_ends_a_call(comm):
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            comm.barrier()
        with pytest.raises(ccl.AbortedError):
            comm.barrier()
    else:
        ranks.until(lambda: has_failed(comm))


def test_ctrl_c_ends_a_set_up():
    def body(*_):
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            ccl.Communicator.from_id(ccl.unique_id(), 0, 2)

    ranks.run(1, body)


@on_ranks(2)
def test_a_wait_that_ends_early_leaves_the_call_running(comm):
    data = np.ones(8)
    if comm.rank == 0:
        work = comm.start.all_reduce(data)
        assert not work.wait(0.01) and not work.is_done()
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            work.wait()
        comm.send(b"!", 1)
        assert work.wait()
    else:
        comm.receive(bytearray(1), 0)
        comm.all_reduce(data)
    assert (data == 2).all()


@on_ranks(2)
def test_a_started_call_needs_no_wait(comm):
    data = np.ones(1 << 20)
    work = comm.start.all_reduce(data)
    ranks.until(lambda: data[0] == data[-1] == 2)
    work.wait()
    comm.barrier()


@on_ranks(2)
def test_a_dropped_call_keeps_its_array_until_its_end(comm):
    if comm.rank == 0:
        data = np.ones(1 << 18)
        alive = weakref.ref(data)
        comm.start.all_reduce(data)
        del data
        gc.collect()
        assert alive() is not None
        comm.send(b"!", 1)
        ranks.until(lambda: comm.check() or alive() is None)
    else:
        comm.receive(bytearray(1), 0)
        comm.all_reduce(data := np.ones(1 << 18))
        assert (data == 2).all()
    comm.barrier()


@on_ranks(2)
def test_calls_are_awaited_in_any_order(comm):
    async def main():
        other, inbox = 1 - comm.rank, bytearray(1)
        receive = comm.start.receive(inbox, other)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive, 0.01)
        arrays = [np.full(1 << 14, index) for index in range(40)]
        await asyncio.gather(*(comm.start.all_reduce(it) for it in arrays))
        assert [it[-1] for it in arrays] == list(range(0, 80, 2))
        await comm.start.send(b"x", other)
        await receive
        assert inbox == b"x"
        await comm.start.barrier()

    asyncio.run(main())


@on_ranks(3)
def test_split_and_close(comm):
    half = comm.split([0, None, 0][comm.rank], -comm.rank)
    assert (half and (half.rank, half.size)) == [(1, 2), None, (0, 2)][comm.rank]
    if half:
        with half:
            half.barrier()
        with pytest.raises(ccl.InvalidArgumentError, match="closed"):
            half.barrier()
    comm.barrier()
