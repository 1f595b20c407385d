"""Makes a process group's communicator, through PyTorch's store."""

from typing import Any

from ccl import _native
from ccl.errors import Error
from ccl.torch._group import ProcessGroupCCL

_KEY = "ccl/unique-id/{}"

# A short timeout is meant for calls, and must leave ranks the time to start.
_SHORTEST_SETUP_SECONDS = 60.0


def make_group(options: Any, comm: object) -> ProcessGroupCCL:
    """`comm` is the `pg_options` argument, through which an elastic job passes its own."""
    timeout = options.timeout.total_seconds()
    if isinstance(comm, _native.Communicator):
        return ProcessGroupCCL(comm, options.store, timeout, is_elastic=True)
    comm = _connect(options.store, options.group_rank, options.group_size, timeout)
    comm.set_name(f"torch {options.group_id}")
    return ProcessGroupCCL(comm, options.store, timeout, is_elastic=False)


def _connect(store: Any, rank: int, size: int, timeout: float) -> _native.Communicator:
    """Each rank removes its key, which PyTorch uses again after `destroy_process_group`."""
    keys = [_KEY.format(it) for it in range(size)] if rank == 0 else []
    if keys:
        store.multi_set(keys, [_native.unique_id()] * size)
    place = store.get(mine := _KEY.format(rank)), rank, size
    store.delete_key(mine)
    try:
        return _native.connect(place, timeout, max(timeout, _SHORTEST_SETUP_SECONDS), False)
    except Error:
        for key in keys:
            store.delete_key(key)
        raise
