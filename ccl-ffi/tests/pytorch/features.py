"""What PyTorch asks of the library besides training."""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _abort_process_group, _coalescing_manager

COUNT = 1001
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def place():
    return dist.get_rank(), dist.get_world_size()


def part(rank, count=COUNT, dtype=torch.float32):
    """A rank's values: small whole numbers, which every type holds and adds exactly."""
    return ((torch.arange(count) + rank) % 3 + 1).to(dtype)


def parts(members, count=COUNT):
    return torch.stack([part(rank, count) for rank in members])


def same(got, wanted):
    torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=0)


def sums_in(group, members):
    data = part(dist.get_rank())
    dist.all_reduce(data, group=group)
    same(data, parts(members).sum(0))


@check
def reductions():
    rank, ranks = place()
    every = parts(range(ranks))
    results = {
        ReduceOp.SUM: every.sum(0),
        ReduceOp.PRODUCT: every.prod(0),
        ReduceOp.MAX: every.amax(0),
        ReduceOp.MIN: every.amin(0),
    }
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64, *floats):
        for op, wanted in results.items():
            data = part(rank, dtype=dtype)
            dist.all_reduce(data, op)
            same(data, wanted)
    data = part(rank)
    dist.reduce(data, ranks - 1, ReduceOp.AVG)
    same(data, every.mean(0) if rank == ranks - 1 else part(rank))


@check
def premultiplied_sums():
    rank, ranks = place()
    for factor in (3.0, torch.tensor([3.0])):
        data = part(rank)
        dist.all_reduce(data, dist._make_nccl_premul_sum(factor))
        same(data, 3 * parts(range(ranks)).sum(0))


@check
def gathers_and_scatters():
    rank, ranks = place()
    for count in (0, 1, COUNT, 3_000_001):
        every, own = parts(range(ranks), count), part(rank, count)
        whole, piece = torch.zeros(ranks * count), torch.zeros(count)
        dist.all_gather_into_tensor(whole, own)
        same(whole, every.flatten())
        dist.reduce_scatter_tensor(piece, whole)
        same(piece, ranks * own)
        dist.broadcast(piece, 1)
        same(piece, ranks * every[1])
    pieces = [torch.zeros(count) for _ in range(ranks)]
    dist.gather(own, pieces if rank == 1 else None, 1)
    dist.scatter(piece, pieces if rank == 1 else None, 1)
    same(piece, own)
    uneven = [torch.zeros(peer + 1) for peer in range(ranks)]
    dist.all_gather(uneven, part(rank, rank + 1))
    same(torch.cat(uneven), torch.cat([part(peer, peer + 1) for peer in range(ranks)]))
    objects = [None] * ranks
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["x" * peer for peer in range(ranks)]


@check
def all_to_all():
    rank, ranks = place()
    received = torch.zeros(ranks * COUNT)
    dist.all_to_all_single(received, parts(range(rank, rank + 2 * ranks, 2)).flatten())
    same(received, parts(range(2 * rank, 2 * rank + ranks)).flatten())
    # Rank r gets r * COUNT elements from each, so rank 0's messages are empty.
    counts, own = [peer * COUNT for peer in range(ranks)], rank * COUNT
    received = torch.zeros(ranks * own)
    sent = torch.cat([part(rank, count) for count in counts])
    dist.all_to_all_single(received, sent, [own] * ranks, counts)
    same(received, parts(range(ranks), own).flatten())


@check
def coalesced_calls():
    rank, ranks = place()
    tensors = [part(rank, count) for count in (1, COUNT, 1_000_000)]
    with _coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    for tensor in tensors:
        same(tensor, parts(range(ranks), len(tensor)).sum(0))


@check
def sends_and_receives():
    rank, ranks = place()
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    for count in (COUNT, 20_000_000):
        received = torch.zeros(count)
        send = dist.P2POp(dist.isend, part(rank, count), after)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, before)]):
            work.wait()
        same(received, part(before, count))
    data = part(rank)
    if rank % 2 == 0:
        dist.send(data, rank + 1)
    else:
        dist.recv(data, rank - 1)
    same(data, part(rank - rank % 2))


@check
def subgroups():
    rank, ranks = place()
    halves = [list(range(start, ranks, 2)) for start in (0, 1)]
    made = [dist.new_group(half) for half in halves][rank % 2]
    split = dist.split_group(split_ranks=halves)
    for group in (made, split, made):
        sums_in(group, halves[rank % 2])
        sums_in(None, range(ranks))
    dist.destroy_process_group(made)
    dist.destroy_process_group(split)


@check
def non_blocking_communicator():
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    group = dist.new_group(pg_options=options)
    sums_in(group, range(dist.get_world_size()))
    dist.destroy_process_group(group)


@check
def graphs():
    rank, ranks = place()
    large = 4_000_000
    small, own, whole = torch.zeros(COUNT), torch.zeros(large), torch.zeros(ranks * large)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(small)
        dist.all_gather_into_tensor(whole, own)
        dist.all_reduce(whole)
    for turn in range(5):
        small.copy_(part(rank + turn))
        own.copy_(part(rank + turn, large))
        graph.replay()
        sums_in(None, range(ranks))
        same(small, parts(range(turn, turn + ranks)).sum(0))
        same(whole, ranks * parts(range(turn, turn + ranks), large).flatten())


@check
def registered_memory():
    rank, ranks = place()
    backend = dist.group.WORLD._get_backend(torch.get_default_device())
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        data = torch.zeros(4_000_000)
    backend.register_mem_pool(pool)
    for _ in range(3):
        data.copy_(part(rank, len(data)))
        dist.all_reduce(data)
        same(data, parts(range(ranks), len(data)).sum(0))
    backend.deregister_mem_pool(pool)
    del data


@check
def abort_ends_a_stuck_call():
    rank, ranks = place()
    group = dist.new_group()
    sums_in(group, range(ranks))
    if rank == 0:
        work = dist.all_reduce(part(rank), group=group, async_op=True)
        time.sleep(0.3)
        assert not work.is_completed()
        _abort_process_group(group)
        torch.cuda.synchronize()
    dist.barrier()
    if rank != 0:
        _abort_process_group(group)
    sums_in(None, range(ranks))


def a_lost_rank_is_named():
    """Ends the job, so it is not among the other checks."""
    rank, _ = place()
    data = part(rank)
    if rank == 1:
        time.sleep(0.3)
        os._exit(0)
    try:
        dist.all_reduce(data, async_op=True).wait()
    except dist.DistBackendError as error:
        assert "rank 1 " in str(error), error
    else:
        raise AssertionError("the call seemed to succeed")
