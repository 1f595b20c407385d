"""The back end's sends and receives."""

import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from groups import in_group
from test_collectives import devices

import ccl


@devices
@in_group(2)
def test_tags_match_in_any_order(rank, device):
    """Both ranks send and receive, and messages of one tag keep their order."""
    messages = [(index % 7, [0, 1, 300, 100_000][index % 7 % 4]) for index in range(28)]
    receives = messages.copy()
    random.Random(rank).shuffle(receives)
    inbox = [torch.zeros(length, 2, device=device)[:, : 1 + tag % 2] for tag, length in receives]
    works = [dist.irecv(it, 1 - rank, tag=tag) for it, (tag, _) in zip(inbox[:9], receives)]
    for index, (tag, length) in enumerate(messages):
        data = torch.full((length, 1 + tag % 2), float(index), device=device)
        works.append(dist.isend(data, 1 - rank, tag=tag))
    for tensor, (tag, _) in zip(inbox[9:], receives[9:]):
        dist.recv(tensor, 1 - rank, tag=tag)
    assert all(it.wait() for it in works)
    next_index = list(range(7))
    for tensor, (tag, _) in zip(inbox, receives):
        assert (tensor == next_index[tag]).all()
        next_index[tag] += 7
    dist.barrier()


@in_group(3)
def test_receives_from_any_source(rank):
    if rank == 0:
        data = torch.zeros(50_000)
        sources = []
        for tag in (1, 1, 0, 0):
            sources.append(dist.recv(data, tag=tag))
            assert (data == 10 * sources[-1] + tag).all()
        assert sorted(sources) == [1, 1, 2, 2]
    else:
        for tag in (0, 1):
            dist.send(torch.full((50_000,), 10.0 * rank + tag), 0, tag=tag)
    dist.barrier()


@in_group(3)
def test_a_ring_in_one_batch(rank):
    data, inbox = torch.full((1 << 20,), rank), torch.zeros(1 << 20, dtype=torch.int64)
    batch = [
        dist.P2POp(dist.isend, data, (rank + 1) % 3),
        dist.P2POp(dist.irecv, inbox, (rank - 1) % 3),
    ]
    assert all(it.wait() for it in dist.batch_isend_irecv(batch))
    assert (inbox == (rank - 1) % 3).all()


@in_group(2)
def test_a_posted_receive_takes_its_message_during_a_collective(rank):
    data = torch.full((1 << 21,), float(rank))
    work = dist.irecv(data, 1) if rank == 0 else dist.send(data, 0)
    dist.barrier()
    assert rank == 1 or (work.wait() and (data == 1).all())


@in_group(2)
def test_a_message_may_be_shorter_than_its_tensor_but_not_longer(rank):
    if rank == 0:
        dist.send(torch.ones(2), 1)
        dist.send(torch.ones(4), 1)
        dist.send_object_list(["last"], 1)
    else:
        dist.recv(data := torch.zeros(3), 0)
        assert data.tolist() == [1, 1, 0]
        with pytest.raises(ccl.MismatchError, match="16 bytes"):
            dist.recv(data, 0)
        dist.recv_object_list(objects := [None], 0)
        assert objects == ["last"]


@in_group(3)
def test_a_monitored_barrier_names_the_late_rank(rank):
    group = dist.new_group()
    group.monitored_barrier(timedelta(seconds=60))
    if rank == 0:
        with pytest.raises(ccl.TimedOutError, match="Ranks 1, 2 failed to pass"):
            group.monitored_barrier(timedelta(seconds=0.1), wait_all_ranks=True)
    dist.barrier()
