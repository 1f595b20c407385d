"""Trains with DDP and both FSDPs, for losses and for step times."""

import gc
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH, LENGTH, BATCH = 256, 256, 64, 8
# Four square layers of this width hold 1 GiB of weights, and see only one batch of rows.
HEAVY_WIDTH = 8192


def transformer():
    """A small model that learns to count, with its loss function and its unit of sharding."""
    layer = nn.TransformerEncoderLayer
    layers = [layer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))

    def loss(model):
        words = torch.randint(WORDS, (BATCH, LENGTH), device="cuda")
        return nn.functional.cross_entropy(
            model(words).flatten(0, 1), (words.flatten() + 1) % WORDS
        )

    return model, loss, layer


def heavy():
    """A model whose step is mostly the exchange of its weights and gradients."""
    model = nn.Sequential(*[nn.Linear(HEAVY_WIDTH, HEAVY_WIDTH, bias=False) for _ in range(4)])
    rows = torch.randn(BATCH, HEAVY_WIDTH)
    return model, lambda model: model(rows).square().mean(), nn.Linear


def ddp(model, _unit):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model, unit):
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([unit]))


def fsdp2(model, unit):
    for module in model:
        if isinstance(module, unit):
            fully_shard(module)
    return fully_shard(model)


def stepper(make, spread, rank):
    """A function that takes one step and gives its loss. Ranks start alike, on different data."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, loss_of, unit = make()
    model = spread(model, unit)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)

    def step():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def step_time(step):
    """The median of 7 batches of 4 steps, on the slowest rank, in milliseconds a step."""
    times = []
    for _ in range(1 + 7):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(4):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / 4)
    slowest = torch.tensor(times[1:], device="cuda")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return statistics.median(slowest.tolist())


def warm_up():
    stepper(transformer, lambda model, _: model, 0)().item()


def run(losses, milliseconds):
    """Fills in the two tables, and yields after each entry."""
    rank = dist.get_rank()
    for spread in (ddp, fsdp, fsdp2):
        step = stepper(transformer, spread, rank)
        mean = torch.stack([step() for _ in range(30)])
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        losses[spread.__name__] = mean.tolist()
        milliseconds[f"transformer step, {spread.__name__}"] = step_time(step)
        yield
    for is_expandable in (False, True):
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_expandable}")
        memory = ", expandable segments" if is_expandable else ""
        for spread in (ddp, fsdp, fsdp2):
            del step
            gc.collect()
            torch.cuda.empty_cache()
            step = stepper(heavy, spread, rank)
            milliseconds[f"heavy step, {spread.__name__}{memory}"] = step_time(step)
            yield
