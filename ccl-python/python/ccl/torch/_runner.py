"""Runs a group's collectives, in host memory or on its GPU."""

import contextlib
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ccl import _native
from ccl._calls import Call, call
from ccl._work import Work
from ccl.errors import Error
from ccl.torch._tensors import Staging
from ccl.torch._work import CudaWork, DoneWork, HostWork, seconds

AnyWork = TypeVar("AnyWork", bound=dist.Work)

BLOCKING = SimpleNamespace(asyncOp=False, timeout=None)

# C++ callers wait even for a blocking call, and a new Work would cost as much as the call.
_DONE = DoneWork([])


class Runner:
    def __init__(self, host: _native.Communicator, timeout: float, is_elastic: bool) -> None:
        self.host = host
        self.timeout = timeout
        """For waits. The communicator keeps the one that it was made with."""
        self.coalesced: list[dist.Work] | None = None
        """The calls of a coalescing block."""
        self._first_timeout = timeout
        self._is_elastic = is_elastic
        self._gpu: _native.GpuCommunicator | None = None
        self._side_stream: torch.cuda.Stream | None = None
        self._last: Work | None = None
        self._uncopied: dict[HostWork, None] = {}

    def run(
        self, calls: list[Call], staging: Staging, results: list[Tensor], opts: Any
    ) -> dist.Work:
        is_async = opts.asyncOp
        if staging.tensors[0].is_cuda:
            return self.track(self._run_on_gpu(calls, staging, results, is_async))
        if is_async or self.timeout != self._first_timeout:
            work = self._start(calls, staging, results, seconds(opts.timeout))
            if not is_async:
                work.wait()
            return self.track(work)
        self.host.run(calls)
        staging.copy_out()
        return _DONE

    def track(self, work: AnyWork) -> AnyWork:
        if self.coalesced is not None:
            self.coalesced.append(work)
        return work

    def _start(
        self, calls: list[Call], staging: Staging, results: list[Tensor], timeout: float | None
    ) -> HostWork:
        started = self._last = Work(self.host.start(calls))
        finish = staging.copy_out if staging.copies else None
        work = HostWork(started, self.host, timeout or self.timeout, results, finish)
        if finish:
            # The results must arrive even if the program waits only for a later barrier.
            self._uncopied[work] = None
            started.add_done_callback(lambda _: (work.is_completed(), self._uncopied.pop(work)))
        return work

    def barrier(self, opts: Any) -> dist.Work:
        """It ends only after all earlier collectives of the group, on all ranks."""
        self.synchronize()
        earlier = list(self._uncopied)
        timeout = seconds(opts.timeout) or self.timeout
        calls = [call("barrier")]

        def finish() -> None:
            for work in earlier:
                work.wait()

        if not opts.asyncOp and timeout == self._first_timeout:
            self.host.run(calls)
            finish()
            return _DONE
        self._last = Work(self.host.start(calls))
        return HostWork(self._last, self.host, timeout, [], finish)

    def _run_on_gpu(
        self, calls: list[Call], staging: Staging, results: list[Tensor], is_async: bool
    ) -> dist.Work:
        device = staging.device
        if self._gpu is None:
            # A program cannot tell a failed call from its stream, and could save what it left. So
            # a failure ends the process, as under NCCL, unless an elastic job checks each step.
            self._gpu = self.host.on_gpu(device.index, not self._is_elastic)
        gpu = self._gpu
        if gpu.ordinal != device.index:
            raise staging.refuse(f"this group uses cuda:{gpu.ordinal}; make another for {device}")
        current = torch.cuda.current_stream(device)
        if not is_async:
            gpu.enqueue(calls, current.cuda_stream)
            staging.copy_out()
            return _DONE
        side = self._side_stream = self._side_stream or torch.cuda.Stream(device)
        side.wait_stream(current)
        gpu.enqueue(calls, side.cuda_stream)
        if staging.copies:
            with torch.cuda.stream(side):
                staging.copy_out()
        for tensor in staging.tensors + [target for target, _ in staging.copies]:
            tensor.record_stream(side)
        return CudaWork(gpu, side, results)

    def synchronize(self) -> None:
        """Waits for the calls on the GPU, and raises if one has failed."""
        if self._gpu:
            self._gpu.synchronize()

    def check(self) -> None:
        self.host.check()
        if self._gpu:
            self._gpu.check()

    def abort_gpu(self) -> None:
        if self._gpu:
            self._gpu.abort()

    def close(self) -> None:
        """Collectives end in order, so those in flight have ended once the last one has."""
        with contextlib.suppress(Error):
            self.synchronize()
            if self._last:
                self._last.wait(self.timeout)
        self._gpu = None
        # An elastic job makes its next communicator from this one.
        if not self._is_elastic:
            self.host.close()
