"""The sum of sparse tensors, such as the gradients of an embedding."""

import torch
import torch.distributed as dist
from torch import Tensor

from ccl._calls import call
from ccl.errors import _on_rank
from ccl.torch._runner import BLOCKING, Runner
from ccl.torch._tensors import Staging
from ccl.torch._work import DoneWork


def all_reduce(runner: Runner, tensor: Tensor, op: str) -> dist.Work:
    """Every rank gathers all entries and adds them. It blocks, since their number must be known."""
    rank, size = runner.host.rank, runner.host.size
    if op != "sum":
        raise _on_rank("InvalidArgument", rank, "sparse tensors can only be summed; use SUM")

    def gather(mine: Tensor, rows: list[int]) -> Tensor:
        all_rows, staging = mine.new_empty(sum(rows), *mine.shape[1:]), Staging(rank, mine)
        counts = [it * mine.shape[1:].numel() for it in rows]
        calls = [call("all_gather", staging.input(mine), staging.output(all_rows), counts=counts)]
        runner.run(calls, staging, [], BLOCKING)
        return all_rows

    mine = tensor.detach().coalesce()
    # A hash has one length whatever the shape, so that unlike shapes get their own message.
    shape = hash((mine.sparse_dim(), *mine.shape))
    summary = torch.tensor([[len(mine.values()), shape]], device="cpu")
    entries, shapes = gather(summary, [1] * size).T.tolist()
    for peer in (peer for peer, theirs in enumerate(shapes) if theirs != shape):
        text = f"all_reduce: rank {peer} has a sparse tensor of another shape; pass the same"
        raise _on_rank("Mismatch", rank, text, peer)
    indices, values = gather(mine.indices().T, entries).T, gather(mine.values(), entries)
    total = torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=True).coalesce()
    with torch.no_grad():
        tensor.copy_(total)
    return DoneWork([tensor])
