"""Makes a process group's communicator, through PyTorch's store."""

from typing import Any

import torch.distributed as dist

from ccl import _native
from ccl._calls import call
from ccl.errors import _on_rank
from ccl.torch._group import ProcessGroupCCL

_ID_KEY = "ccl/unique-id"

# A short timeout is meant for calls, and must leave ranks the time to start.
_SHORTEST_SETUP_SECONDS = 60.0


def make_group(options: Any, comm: object) -> ProcessGroupCCL:
    """`comm` is the `pg_options` argument, through which an elastic job passes its own."""
    timeout = options.timeout.total_seconds()
    if isinstance(comm, _native.Communicator):
        return ProcessGroupCCL(comm, options.store, timeout, is_elastic=True)
    if getattr(dist.group.WORLD, "is_elastic", False):
        text = "new_group: an elastic job has no subgroups; use the default group"
        raise _on_rank("InvalidArgument", dist.get_rank(), text)
    comm = _connect(options.store, options.group_rank, options.group_size, timeout)
    comm.set_name(f"torch {options.group_id}")
    return ProcessGroupCCL(comm, options.store, timeout, is_elastic=False)


def _connect(store: Any, rank: int, size: int, timeout: float) -> _native.Communicator:
    if rank == 0:
        store.set(_ID_KEY, _native.unique_id())
    try:
        place = store.get(_ID_KEY), rank, size
        comm = _native.connect(place, timeout, max(timeout, _SHORTEST_SETUP_SECONDS), False)
    finally:
        # PyTorch uses the same key again after `destroy_process_group`, or after a restart.
        if rank == 0:
            store.delete_key(_ID_KEY)
    comm.run([call("barrier")])
    return comm
