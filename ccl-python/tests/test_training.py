"""PyTorch's own wrappers, on the back end."""

import copy

import pytest
import torch
import torch.distributed as dist
from groups import in_group
from test_collectives import devices
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def make_model(device, sparse=False):
    torch.manual_seed(0)
    layers = nn.Embedding(20, 8, sparse=sparse), nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 1)
    return nn.Sequential(*layers).double().to(device)


def batch(step, rank, device):
    return torch.randint(20, (4,), generator=torch.Generator().manual_seed(9 * step + rank)).to(
        device
    )


def train(model, ranks_at_each_step, device, divisor=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, ranks in enumerate(ranks_at_each_step):
        optimizer.zero_grad()
        loss = sum(model(batch(step, rank, device)).square().mean() for rank in ranks)
        (loss / divisor).backward()
        optimizer.step()


def assert_same(parameters, model):
    torch.testing.assert_close(list(parameters), list(model.parameters()))


@devices
@pytest.mark.parametrize("sparse", [False, True])
@in_group(2)
def test_ddp_with_uneven_inputs_trains_like_one_process(rank, device, sparse):
    model, alone = make_model(device, sparse), make_model(device, sparse)
    if rank == 1:
        nn.init.zeros_(model[1].weight)
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.002)
    with ddp.join():
        train(ddp, [[rank]] * (3 + 2 * rank), device)
    train(alone, [[0, 1]] * 3 + [[1]] * 2, device, divisor=2)
    assert_same(model.parameters(), alone)


@devices
@in_group(2)
def test_fsdp2_trains_like_one_process(rank, device):
    model = make_model(device)
    alone, mesh = copy.deepcopy(model), DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    train(model, [[rank]] * 3, device)
    train(alone, [[0, 1]] * 3, device, divisor=2)
    assert_same((it.full_tensor() for it in model.parameters()), alone)


@in_group(2)
def test_a_hook_may_wait_in_a_callback(rank):
    model = make_model("cpu")
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    train(ddp, [[rank]] * 5, "cpu")
    dist.all_gather_object(weights := [None] * 2, model[1].weight.tolist())
    assert weights[0] == weights[1]


@in_group(2)
def test_compile_leaves_the_back_end_alone(rank):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    compiled = torch.compile(DistributedDataParallel(model), backend="eager")
    for _ in range(2):
        compiled(torch.randn(3, 4) + rank).square().sum().backward()
    dist.all_gather_object(gradients := [None] * 2, model[0].weight.grad.tolist())
    assert gradients[0] == gradients[1]
