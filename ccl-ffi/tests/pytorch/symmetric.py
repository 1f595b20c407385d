"""PyTorch's symmetric memory on the NCCL back end, and collectives that hold no multiprocessor."""

import contextlib
from unittest import SkipTest

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from features import part, parts, place, same, sums_in
from torch.profiler import ProfilerActivity, profile

# PyTorch's own kernels need whole vectors.
COUNT = 4096
LARGE = 1 << 20


def start():
    symm_mem.set_backend("NCCL")


def shared(values):
    """A symmetric copy of `values` and its handle, once every rank has filled its own."""
    tensor = symm_mem.empty(len(values))
    handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
    tensor.copy_(values)
    dist.barrier()
    return tensor, handle


def peer_buffers():
    rank, ranks = place()
    tensor, handle = shared(part(rank, COUNT))
    assert (handle.rank, handle.world_size) == (rank, ranks)
    for peer in range(ranks):
        same(handle.get_buffer(peer, [COUNT], tensor.dtype), part(peer, COUNT))
    dist.barrier()
    handle.get_buffer((rank + 1) % ranks, [COUNT], tensor.dtype).fill_(10 + rank)
    dist.barrier()
    same(tensor, torch.full_like(tensor, 10 + (rank - 1) % ranks))


def sums_by_the_library_and_by_pytorch():
    rank, ranks = place()
    for count in (COUNT, LARGE):
        tensor, _ = shared(part(rank, count))
        total = parts(range(ranks), count).sum(0)
        name = dist.group.WORLD.group_name
        same(torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", name), total)
        dist.all_reduce(tensor)
        same(tensor, total)


def gets_and_puts():
    """The signal stays in its pad, which a later tensor could get, so this comes after the sums."""
    rank, _ = place()
    tensor, _ = shared(part(rank, COUNT))
    if rank % 2 == 0:
        torch.ops.symm_mem.nccl_get(tensor, rank + 1)
        torch.ops.symm_mem.nccl_put_with_signal(tensor.mul_(2), 7, rank + 1)
    else:
        torch.ops.symm_mem.nccl_wait_for_signal(tensor, 7)
    same(tensor, 2 * part(rank | 1, COUNT))
    dist.barrier()


@contextlib.contextmanager
def zero_policy():
    """A group with that policy, and an input and an output in a pool that is its window."""
    device, (_, ranks) = torch.get_default_device(), place()
    options = dist.ProcessGroupNCCL.Options()
    options.config.cta_policy = dist.ProcessGroupNCCL.NCCL_CTA_POLICY_ZERO
    group = dist.new_group(pg_options=options)
    sums_in(group, range(ranks))
    # The group's own allocator is the same, but PyTorch offers it only on GPUs with multicast.
    pool = symm_mem.get_mem_pool(device)
    with torch.cuda.use_mem_pool(pool):
        sent, received = torch.zeros(2, ranks * LARGE)
    backend = group._get_backend(device)
    backend.register_mem_pool(pool, symm=True)
    yield group, sent, received
    torch.cuda.synchronize()
    backend.deregister_mem_pool(pool)
    dist.destroy_process_group(group)


def zero_policy_moves_data():
    rank, ranks = place()
    with zero_policy() as (group, sent, received):
        for turn in range(3):
            sent.copy_(parts(range(turn + rank, turn + rank + 2 * ranks, 2), LARGE).flatten())
            dist.all_gather_into_tensor(received, sent[:LARGE], group=group)
            same(received, parts(range(turn, turn + ranks), LARGE).flatten())
            dist.all_to_all_single(received, sent, group=group)
            first = turn + 2 * rank
            same(received, parts(range(first, first + ranks), LARGE).flatten())
            # A sum needs a kernel, whatever the policy.
            dist.all_reduce(received.fill_(turn), group=group)
            same(received, torch.full_like(received, turn * ranks))


def zero_policy_launches_no_kernel():
    def kernels(group):
        dist.all_gather_into_tensor(received, sent[:LARGE], group=group)
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            dist.all_gather_into_tensor(received, sent[:LARGE], group=group)
            torch.cuda.synchronize()
        return [event.name for event in profiler.events() if event.name.startswith("ccl_")]

    with zero_policy() as (group, sent, received):
        usual, zero = kernels(None), kernels(group)
    if not usual:
        raise SkipTest("the profiler sees no kernel at all")
    assert not zero, zero


# The pool has no other segment while the policy's checks register it.
CHECKS = [
    zero_policy_moves_data,
    zero_policy_launches_no_kernel,
    peer_buffers,
    sums_by_the_library_and_by_pytorch,
    gets_and_puts,
]
