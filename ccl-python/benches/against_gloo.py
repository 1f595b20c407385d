"""Times `dist.all_reduce` and a DDP step on ccl and on Gloo, in turns within the same processes."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ccl.torch  # noqa: F401

SIZES = [8 << shift for shift in range(24)]
ROUNDS = 15
BATCH_SECONDS = 0.01

Job = Callable[[], object]


def time_batch(job: Job, calls: int) -> float:
    """The slowest rank's seconds for each call."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def compare(jobs: dict[str, Job]) -> dict[str, float]:
    calls = dict.fromkeys(jobs, 1)
    for name, job in jobs.items():
        # DDP rebuilds its buckets in its second step.
        time_batch(job, 3)
        while min(time_batch(job, calls[name]) for _ in range(2)) * calls[name] < BATCH_SECONDS:
            calls[name] *= 2
    rounds = [{name: time_batch(jobs[name], calls[name]) for name in jobs} for _ in range(ROUNDS)]
    # The fastest batch counts. With few cores, most of Gloo's lose whole time slices.
    return {name: min(it[name] for it in rounds) for name in jobs}


def ddp_step(group: dist.ProcessGroup, width: int) -> Job:
    layers = [it for _ in range(8) for it in (nn.Linear(width, width), nn.ReLU())]
    ddp = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimizer, batch = torch.optim.SGD(ddp.parameters(), lr=0.01), torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        ddp(batch).square().mean().backward()
        optimizer.step()

    return step


def run_rank(rank: int, size: int, folder: str) -> None:
    # Ranks are not pinned, as under torchrun. On one core, Gloo's threads get in each other's way.
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("ccl", f"file://{folder}/store", rank=rank, world_size=size)
    groups = {"gloo": dist.new_group(backend="gloo")}
    for transport in ("shm", "tcp"):
        os.environ["CCL_TRANSPORT"] = transport
        groups[transport] = dist.new_group()

    def report(work: str, times: dict[str, float]) -> list[float]:
        speedups = [times["gloo"] / times[it] for it in ("shm", "tcp")]
        if rank == 0:
            cells = [f"{it * 1e6:.1f}" for it in times.values()] + [f"{it:.2f}" for it in speedups]
            print(work, *cells, sep=",", flush=True)
        return speedups

    if rank == 0:
        print("work,gloo_us,shm_us,tcp_us,shm_speedup,tcp_speedup")
    speedups = []
    for length in SIZES:
        data = torch.empty(length // 4)
        sums = {
            name: functools.partial(dist.all_reduce, data, group=it) for name, it in groups.items()
        }
        for job in sums.values():
            data.fill_(rank + 1)
            job()
            if not (data == size * (size + 1) / 2).all():
                raise RuntimeError("a sum is wrong")
        # Zeros stay finite however often they are summed in place.
        data.zero_()
        speedups.append(report(f"all_reduce {length} B", compare({**sums})))
    for width in (128, 1024):
        steps = {name: ddp_step(it, width) for name, it in groups.items()}
        report(f"DDP step 8 x {width}", compare(steps))
    if rank == 0:
        for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
            print(
                f"all_reduce {name},,,", *(f"{summary(it):.2f}" for it in zip(*speedups)), sep=","
            )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    size = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (size, folder), size, start_method="fork")


if __name__ == "__main__":
    main()
