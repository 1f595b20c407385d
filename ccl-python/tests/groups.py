"""Runs a test in a process group."""

import contextlib
from datetime import timedelta

import ranks
import torch
import torch.distributed as dist

import ccl.torch  # noqa: F401


@contextlib.contextmanager
def _join(rank, size, folder, timeout=60):
    torch.set_num_threads(1)
    limit = timedelta(seconds=timeout)
    dist.init_process_group("ccl", f"file://{folder}/store", limit, size, rank)
    yield rank
    dist.destroy_process_group()


in_group = ranks.decorator(_join)
