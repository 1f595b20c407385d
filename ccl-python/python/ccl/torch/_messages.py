"""A process group's sends and receives, and the barrier that is made of them."""

import time
from datetime import timedelta

import torch
from torch import Tensor

from ccl.errors import Error, _of_kind
from ccl.torch._base import GroupBase, only
from ccl.torch._mailbox import Receive
from ccl.torch._tensors import Staging
from ccl.torch._work import HostWork, seconds

# Programs' tags are C ints, so they never reach this one.
_BARRIER_TAG = -(1 << 40)


class _ReceiveWork(HostWork):
    _call: Receive

    def _source_rank(self) -> int:
        return self._call.matched.result(0).source

    source_rank = _source_rank


class Messages(GroupBase):
    def send(self, tensors: list[Tensor], peer: int, tag: int) -> HostWork:
        tensor = self._checked(tensors, peer)
        started = self._mailbox.send(tensor, peer, tag)
        return self.runner.track(
            HostWork(started, self.runner.host, self.runner.timeout, tensors, None)
        )

    def recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> HostWork:
        posted = self._mailbox.receive(self._checked(tensors, peer), peer, tag)
        work = _ReceiveWork(posted, self.runner.host, self.runner.timeout, tensors, posted.deliver)
        return self.runner.track(work)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> HostWork:
        return self.recv(tensors, None, tag)

    def _checked(self, tensors: list[Tensor], peer: int | None) -> Tensor:
        tensor = only(self._rank, tensors)
        staging = Staging(self._rank, tensor)
        if peer is not None and not 0 <= peer < self._size:
            raise staging.refuse(f"there is no rank {peer}; pass one from 0 to {self._size - 1}")
        return staging.check(tensor)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Rank 0 names the ranks that are late, in the words that programs know from Gloo."""
        token = [torch.zeros(1, dtype=torch.uint8, device="cpu")]
        if self._rank != 0:
            try:
                self.send(token, 0, _BARRIER_TAG).wait()
                self.recv(token, 0, _BARRIER_TAG).wait()
            except Error as cause:
                text = (
                    f"Rank {self._rank} successfully reached monitoredBarrier, but received "
                    f"errors while waiting for send/recv from rank 0: {cause}"
                )
                raise _of_kind("PeerLost", text, self._rank, 0) from cause
            return
        limit = self.runner.timeout if timeout is None else seconds(timeout) or 0
        deadline = time.monotonic() + limit
        others = range(1, self._size)
        arrivals = [self.recv([token[0].clone()], peer, _BARRIER_TAG) for peer in others]
        late = [
            peer
            for peer, arrival in zip(others, arrivals)
            if not arrival.succeeds_within(max(deadline - time.monotonic(), 0))
        ]
        if late:
            self.abort()
            who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
            text = (
                f"Rank 0 timed out in monitoredBarrier: {who} failed to pass monitoredBarrier "
                f"in {limit * 1000:.0f} ms"
            )
            raise _of_kind("Timeout", text, 0, late[0])
        for release in [self.send(token, peer, _BARRIER_TAG) for peer in others]:
            release.wait()
