"""What PyTorch asks of a process group beside its calls."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ccl import _native
from ccl.errors import _on_rank
from ccl.torch._mailbox import Mailbox
from ccl.torch._runner import Runner
from ccl.torch._work import CoalescedWork

Item = TypeVar("Item")


def only(rank: int, items: Sequence[Item]) -> Item:
    """PyTorch wraps arguments in lists, from when a rank could have several GPUs."""
    if len(items) != 1:
        text = f"the call has {len(items)} tensors; pass one, or use a coalesced call"
        raise _on_rank("InvalidArgument", rank, text)
    return items[0]


class GroupBase(dist.ProcessGroup):
    """It stands in for its own back end too, since PyTorch 2.11 cannot subclass that in Python."""

    supports_coalescing = False
    supports_splitting = False
    supports_shrinking = False

    def __init__(
        self, comm: _native.Communicator, store: dist.Store, timeout: float, is_elastic: bool
    ) -> None:
        super().__init__(comm.rank, comm.size)
        self.runner = Runner(comm, timeout, is_elastic)
        self.is_elastic = is_elastic
        self._mailbox = Mailbox(comm)
        self._rank, self._size, self._store = comm.rank, comm.size, store
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "ccl"

    def _get_backend_name(self) -> str:
        return "ccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # A group that has devices while it is being made gets a flight recorder, which needs a
        # back end in C++.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        """PyTorch collects the calls that can be coalesced, and the others start at once."""
        self.runner.coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        parts, self.runner.coalesced = self.runner.coalesced or [], None
        return CoalescedWork(parts)

    def set_timeout(self, timeout: timedelta) -> None:
        self.runner.timeout = timeout.total_seconds()

    def abort(self) -> None:
        self.runner.abort_gpu()
        self.runner.host.abort()

    def shutdown(self) -> None:
        self.runner.close()
