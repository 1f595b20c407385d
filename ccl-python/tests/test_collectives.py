"""The back end's collectives, in host memory and on a GPU."""

import gc
import os
import weakref
from datetime import timedelta

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from groups import in_group
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

import ccl

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def check_collectives(rank, device, is_async, layout):
    def of(rank):
        return layout(torch.arange(12.0, device=device).view(6, 2) + 100 * rank)

    def blank(rows=6):
        return layout(torch.zeros(rows, 2, device=device))

    def run(call, *arguments):
        work = call(*arguments, async_op=is_async)
        assert not is_async or work.wait()

    def same(got, expected):
        assert torch.equal(torch.cat(got) if isinstance(got, list) else got, expected)

    everyone, total = torch.cat([of(it) for it in range(3)]), of(0) + of(1) + of(2)
    share = slice(2 * rank, 2 * rank + 2)
    run(dist.all_reduce, data := of(rank))
    same(data, total)
    run(dist.reduce, data := of(rank), 1, ReduceOp.MAX)
    same(data, of(2 if rank == 1 else rank))
    run(dist.broadcast, data := of(rank), 2)
    same(data, of(2))
    run(dist.all_gather, parts := [blank() for _ in range(3)], of(rank))
    same(parts, everyone)
    run(dist.all_gather, parts := [blank(it) for it in range(3)], of(rank)[:rank])
    same(parts, torch.cat([of(1)[:1], of(2)[:2]]))
    run(dist.all_gather_into_tensor, data := blank(18), of(rank))
    same(data, everyone)
    run(dist.reduce_scatter, data := blank(2), list(of(rank).chunk(3)))
    same(data, total[share])
    run(dist.reduce_scatter_tensor, data := blank(2), of(rank))
    same(data, total[share])
    parts = [blank() for _ in range(3)] if rank == 1 else None
    run(dist.gather, of(rank), parts, 1)
    assert rank != 1 or torch.equal(torch.cat(parts), everyone)
    run(dist.scatter, data := blank(), [of(it) for it in range(3)] if rank == 2 else None, 2)
    same(data, of(rank))
    run(dist.all_to_all, parts := [blank(2) for _ in range(3)], list(of(rank).chunk(3)))
    same(parts, torch.cat([of(it)[share] for it in range(3)]))
    run(dist.all_to_all_single, data := blank(), of(rank))
    same(data, torch.cat(parts))
    run(dist.all_to_all_single, data := blank(3 * rank + 3), of(rank), [rank + 1] * 3, [1, 2, 3])
    same(data, torch.cat([of(it).split([1, 2, 3])[rank] for it in range(3)]))
    run(dist.all_reduce_coalesced, parts := [of(rank)[:1], of(rank)[1:]])
    same(parts, total)
    run(dist.barrier)


@devices
@in_group(3)
def test_every_collective(rank, device):
    for is_async in (False, True):
        for layout in (lambda it: it, lambda it: it.T.contiguous().T):
            check_collectives(rank, device, is_async, layout)


@devices
@in_group(2)
def test_types_and_operators(rank, device):
    def reduced(values, dtype, op):
        dist.all_reduce(data := torch.tensor(values, dtype=dtype, device=device), op)
        return data.tolist()

    for dtype in (torch.int8, torch.int16, torch.int64, torch.half, torch.bfloat16, torch.cfloat):
        assert reduced([1, rank], dtype, ReduceOp.SUM) == [2, 1]
    assert reduced([rank], torch.double, ReduceOp.AVG) == [0.5]
    assert reduced([rank + 2], torch.int32, ReduceOp.PRODUCT) == [6]
    assert reduced([False, rank == 0, True], torch.bool, ReduceOp.SUM) == [False, True, True]
    assert reduced([False, rank == 0, True], torch.bool, ReduceOp.MIN) == [False, False, True]
    if device == "cpu":
        assert reduced([5 + rank], torch.int64, ReduceOp.BXOR) == [3]
    weight = torch.nn.Parameter(torch.ones(3, 2, device=device).T)
    dist.all_reduce(weight)
    assert weight.sum() == 12
    with torch.inference_mode():
        column = torch.ones(3, 2, device=device)[:, 0]
        dist.all_reduce(column, async_op=True).get_future().wait()
        assert column.sum() == 6
    sparse = torch.sparse_coo_tensor([[0, rank + 1]], [[1.0], [2.0]], (4, 1), check_invariants=True)
    dist.all_reduce(sparse := sparse.to(device))
    assert sparse.to_dense().view(-1).tolist() == [2, 2, 2, 0]


@devices
@in_group(2)
def test_coalescing_and_functional_collectives(rank, device):
    tensors = [torch.ones(it, device=device) for it in (1, 300_000)]
    for where in (None, torch.device(device)):
        with _coalescing_manager(device=where, async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
    assert all((it == 4).all() for it in tensors)
    mine, world = torch.tensor([rank + 1.0], device=device), dist.group.WORLD
    assert functional.all_reduce(mine, "sum", world).tolist() == [3]
    assert functional.all_gather_tensor(mine, 0, world).tolist() == [1, 2]
    assert functional.reduce_scatter_tensor(mine.repeat(2), "sum", 0, world).tolist() == [3]
    assert functional.all_to_all_single(mine.repeat(2), None, None, world).tolist() == [1, 2]


@in_group(3)
def test_objects_and_subgroups(rank):
    dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * it} for it in range(3)]
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.broadcast_object_list(objects := [rank], 2, pair)
        assert objects == [2] and dist.get_backend(pair) == "ccl"
        dist.destroy_process_group(pair)
    dist.barrier()


def test_a_store_serves_one_group_after_another():
    def body(rank, folder):
        store = dist.FileStore(f"{folder}/store", 2)
        for _ in range(3):
            dist.init_process_group("ccl", store=store, rank=rank, world_size=2)
            dist.all_reduce(count := torch.ones(1))
            assert count == 2
            dist.destroy_process_group()

    ranks.run(2, body)


@in_group(2)
def test_an_async_call_runs_while_the_program_does_not_wait(rank):
    data, token = torch.ones(1 << 20), torch.zeros(1)
    if rank == 1:
        dist.recv(token, 0)
    work = dist.all_reduce(data, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(token, 1)
    ranks.until(lambda: data[0] == data[-1] == 2)
    assert work.get_future().wait()[0] is data
    column = torch.ones(1000, 2)[:, 0]
    dist.all_reduce(column, async_op=True)
    dist.barrier()
    assert (column == 2).all()


@in_group(2)
def test_bad_calls_are_refused(rank):
    one = torch.ones(1)
    for problem, call in [
        ("one for each rank", lambda: dist.all_gather([one], one)),
        ("has 1 elements", lambda: dist.all_gather([torch.ones(2), torch.ones(2)], one)),
        ("divided", lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2))),
        ("sparse", lambda: dist.broadcast(one.to_sparse(), 0)),
        ("on meta", lambda: dist.all_reduce(one.to("meta"))),
        ("no rank 2", lambda: dist.group.WORLD.recv([one], 2, 0)),
    ]:
        with pytest.raises(ccl.InvalidArgumentError, match=problem):
            call()
    dist.all_reduce(one)
    assert one == 2


@pytest.mark.parametrize("way", ["group", "future", "set_timeout"])
@in_group(2)
def test_timeouts(rank, way):
    short = timedelta(seconds=0.2)
    group = dist.new_group(timeout=short if way in ("group", "future") else None)
    if rank == 0:
        if way == "set_timeout":
            group.set_timeout(short)
        with pytest.raises(RuntimeError, match="(?i)time"):
            work = dist.all_reduce(torch.ones(1), group=group, async_op=way == "future")
            work.get_future().wait()
    dist.barrier()


@in_group(2)
def test_a_call_outlives_the_timeout_of_a_wait_and_its_group(rank):
    group, data = dist.new_group(), torch.ones(1 << 20)
    if rank == 1:
        dist.barrier()
    work = dist.all_reduce(data, group=group, async_op=True)
    if rank == 0:
        with pytest.raises(ccl.TimedOutError):
            work.wait(timedelta(seconds=0.01))
        dist.barrier()
    dist.destroy_process_group(group)
    assert work.wait() and (data == 2).all()


@in_group(2)
def test_short_forms_wrappers_and_overlapping_tensors(rank):
    world, limit = dist.group.WORLD, timedelta(seconds=60)
    world.allreduce(data := torch.ones(4), ReduceOp.SUM, timeout=limit).wait()
    world.reduce(data, 1, op=ReduceOp.PRODUCT).wait()
    world.gather(parts := [torch.zeros(4), torch.zeros(4)], data, 0).wait()
    world.scatter(data, parts[::-1], root=0).wait()
    world.barrier(limit).wait()
    assert data.tolist() == [[4] * 4, [2] * 4][rank]
    dist.all_reduce(wrapped := functional.all_reduce(data, "sum", world))
    assert wrapped.tolist() == [12] * 4
    dist.reduce_scatter_tensor((data := torch.arange(4.0))[:2], data)
    dist.all_gather_into_tensor(data, data[:2])
    assert data.tolist() == [0, 2, 4, 6]


@in_group(2)
def test_finished_calls_free_their_tensors_without_the_collector(rank):
    gc.disable()
    parts = [torch.zeros(1 << 18), torch.zeros(1 << 18)]
    dist.all_gather(parts, torch.ones(1 << 18), async_op=True).get_future().wait()
    alive = weakref.ref(parts.pop())
    del parts
    ranks.until(lambda: alive() is None)


@in_group(2, killed=[1])
def test_a_dead_rank_is_named(rank):
    if rank == 1:
        dist.recv(torch.ones(1), 0)
        ranks.die()
    with pytest.raises(ccl.PeerLostError, match="rank 1"):
        dist.send(torch.ones(1), 1)
        dist.barrier()


@pytest.mark.gpu
def test_a_failure_on_a_gpu_ends_the_process_before_the_result_is_seen():
    def body(rank, folder):
        # After a client exits with a kernel running, MPS refuses new clients for a while.
        os.environ["CUDA_MPS_PIPE_DIRECTORY"] = folder
        child = os.fork()
        if child:
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 70
            return
        try:
            dist.init_process_group("ccl", f"file://{folder}/store", rank=rank, world_size=2)
            dist.all_reduce(data := torch.ones(4 + rank, device="cuda"))
            data.cpu()
        finally:
            os._exit(0)

    ranks.run(2, body)
