"""The `Work` objects that PyTorch gets."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ccl import _native
from ccl.errors import Error, _on_rank


class InFlight(Protocol):
    def wait(self, timeout: float | None) -> bool: ...
    def add_done_callback(self, callback: Callable[[Any], object]) -> None: ...


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch writes "not set" as zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else None


class DoneWork(dist.Work):
    """A call that has ended well."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Error | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._results)
        return future


class HostWork(DoneWork):
    """A call in host memory. Whoever first sees its end runs `finish`."""

    def __init__(
        self,
        call: InFlight,
        comm: _native.Communicator,
        timeout: float | None,
        results: list[Tensor],
        finish: Callable[[], None] | None,
    ) -> None:
        super().__init__(results)
        self._call, self._comm, self._timeout, self._finish = call, comm, timeout, finish
        self._finishing = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout) or self._timeout
        if not self.succeeds_within(limit):
            # As under Gloo, the group's timeout ends it, and the timeout of one wait does not.
            if not seconds(timeout):
                self._comm.abort()
            text = f"Timed out after {limit:g} s; check that all ranks make this call"
            raise _on_rank("Timeout", self._comm.rank, text)
        return True

    def succeeds_within(self, limit: float | None) -> bool:
        if not self._call.wait(limit):
            return False
        if self._finish:
            with self._finishing:
                self._finish_once()
        return True

    def _finish_once(self) -> None:
        if self._finish:
            self._finish()
            self._finish = None

    def is_completed(self) -> bool:
        try:
            return self.succeeds_within(0)
        except Error:
            return True

    def exception(self) -> Error | None:
        try:
            self.succeeds_within(0)
        except Error as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        def outcome(_: object) -> list[Tensor]:
            self.wait()
            return self._results

        # C++ does not see what `set_exception` sets, but it does see what a callback raises.
        ended: Future[None] = Future()
        future = ended.then(outcome)
        self._call.add_done_callback(lambda _: ended.set_result(None))
        return future


class CudaWork(DoneWork):
    """A call on a side stream. As under NCCL, waiting holds up a stream and not the host."""

    def __init__(
        self, gpu: _native.GpuCommunicator, stream: torch.cuda.Stream, results: list[Tensor]
    ) -> None:
        super().__init__(results)
        self._gpu, self._stream = gpu, stream
        self._end = stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._gpu.check()
        torch.cuda.current_stream(self._stream.device).wait_event(self._end)
        return True

    def is_completed(self) -> bool:
        return self.exception() is not None or bool(self._end.query())

    def exception(self) -> Error | None:
        try:
            self._gpu.check()
        except Error as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)
        return future


class CoalescedWork(DoneWork):
    """Several calls as one."""

    def __init__(self, parts: list[dist.Work]) -> None:
        super().__init__([tensor for part in parts for tensor in part.result()])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> Error | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def get_future(self) -> Future[list[Tensor]]:
        def outcome(_: object) -> list[Tensor]:
            self.wait()
            return self._results

        return torch.futures.collect_all([it.get_future() for it in self._parts]).then(outcome)
