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


def heavy(width):
    """Four large layers that see few rows, so that weights and gradients are all the work."""
    model = nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(4)])
    rows = torch.randn(BATCH, width)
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
    """The median of 5 batches of 3 steps, on the slowest rank, in milliseconds a step."""
    times = []
    for _ in range(1 + 5):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / 3)
    slowest = torch.tensor(times[1:], device="cuda")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return statistics.median(slowest.tolist())


def warm_up():
    stepper(transformer, lambda model, _: model, 0)().item()


def time_heavy(width, label, milliseconds, spreads=(ddp, fsdp, fsdp2)):
    for spread in spreads:
        step = stepper(lambda: heavy(width), spread, dist.get_rank())
        milliseconds[f"{16 * width**2 >> 20} MiB model, {spread.__name__}{label}"] = step_time(step)
        del step
        gc.collect()
        torch.cuda.empty_cache()


def train_transformer(spread, losses, milliseconds):
    step = stepper(transformer, spread, dist.get_rank())
    mean = torch.stack([step() for _ in range(30)])
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    losses[spread.__name__] = mean.tolist()
    milliseconds[f"transformer, {spread.__name__}"] = step_time(step)


def on_one_host(losses, milliseconds):
    for spread in (ddp, fsdp, fsdp2):
        train_transformer(spread, losses, milliseconds)
    time_heavy(12288, "", milliseconds)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    time_heavy(12288, ", expandable segments", milliseconds)


def over_tcp(milliseconds):
    time_heavy(2048, ", over TCP", milliseconds)


def on_the_wire(losses, milliseconds, save):
    """Saves after each style, so that a hang in one leaves the findings of those before it."""
    for spread in (ddp, fsdp2):
        train_transformer(spread, losses, milliseconds)
        time_heavy(4096, "", milliseconds, [spread])
        save()
