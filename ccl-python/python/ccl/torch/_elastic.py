"""Training that goes on when ranks are lost, and takes replacements."""

import array
import contextlib
import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ccl import _native
from ccl._calls import call
from ccl.errors import AbortedError, Error, PeerLostError, _on_rank
from ccl.torch import _state
from ccl.torch._group import ProcessGroupCCL
from ccl.torch._tensors import overwrite
from ccl.torch._work import seconds

Result = TypeVar("Result")

# What the survivors can shrink past. Any other error would only come again.
_LOSSES = (PeerLostError, AbortedError)
_log = logging.getLogger("ccl")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class _Progress(NamedTuple):
    """How far a rank is. The greatest has the state that all go on from."""

    has_joined: int
    step: int
    is_undecided: int
    """Its vote on the next step has failed, and it has yet to learn whether to apply it."""


class _Regroup(BaseException):
    """Leaves the program's loop. Its `except Exception` must not catch this."""


class _NoStore(dist.Store):
    """A store would die with its rank. Only a further group needs one."""

    def set(self, *_: object) -> NoReturn:
        text = "an elastic job has no store, and so no subgroups; use the default group"
        raise _on_rank("InvalidArgument", dist.get_rank(), text)

    get = add = wait = check = compare_set = set


class ElasticJob:
    """Runs a data-parallel training loop that can lose any rank.

    It takes the place of `dist.init_process_group`::

        job = ElasticJob(model, optimizer)

        def train():
            ddp = DistributedDataParallel(model)
            while job.step < STEPS:
                optimizer.zero_grad()
                loss(ddp, batch(job.step, dist.get_rank(), dist.get_world_size())).backward()
                with job.commit():
                    optimizer.step()

        job.run(train)
    """

    step: int
    """How many steps have been committed. Set it before `run` to go on from a checkpoint."""

    def __init__(
        self,
        *state: Stateful,
        timeout: timedelta = timedelta(minutes=30),
        setup_timeout: timedelta | None = None,
    ) -> None:
        """`state` is what a replacement gets from a peer: the model, the optimizer and so on.

        `timeout` limits each call. `setup_timeout` limits the wait for the other ranks, at the
        start and in a recovery, and a replacement's wait to be admitted.
        """
        self.step = 0
        self._state = state
        self._modules = [it for it in state if isinstance(it, torch.nn.Module)]
        self._timeout, self._setup_timeout = timeout, setup_timeout
        self._comm: _native.Communicator
        self._group: ProcessGroupCCL | None = None
        self._has_joined = self._is_applying = False
        self._store = _NoStore()
        self._buffers: list[tuple[torch.nn.Module, str, Tensor, Tensor]] = []

    def run(self, train: Callable[[], Result]) -> Result:
        """Joins the job and calls `train`, anew whenever the ranks have changed.

        Each time there is a new default process group, so make the DDP wrapper and any sampler
        inside `train`. It returns the result of the call that has ended on all ranks.
        """
        setup_timeout = seconds(self._setup_timeout)
        self._comm = _native.connect(None, self._timeout.total_seconds(), setup_timeout, True)
        try:
            while True:
                try:
                    self._share_state()
                    self._open_group()
                    result = train()
                    # A rank that left now could be the only one to know of the last commit.
                    self._vote()
                    return result
                except _Regroup:
                    pass
                except Exception:
                    if self._is_applying or not self._has_lost_rank():
                        raise
                    self._discard_step()
                    self._shrink()
                self._close_group()
        except BaseException:
            self._abort_gpu()
            self._comm.abort()
            raise
        finally:
            self._close_group()
            self._comm.close()

    @contextlib.contextmanager
    def commit(self) -> Iterator[None]:
        """Its body runs on all survivors or on none. Change the state only there.

        The body must make no collective, and `step` already counts it. At its end, waiting
        replacements are admitted. If the ranks have changed, `train` is left there.
        """
        try:
            has_waiting_ranks, has_shrunk = self._vote(), False
        except _LOSSES:
            # A vote that passed on any rank shows that all had their gradients.
            if max(self._shrink_undecided()).step == self.step:
                self._discard_step()
                raise _Regroup from None
            has_waiting_ranks, has_shrunk = False, True
        self.step += 1
        self._is_applying = True
        yield
        self._is_applying = False
        self._save_buffers()
        if has_waiting_ranks:
            self._admit()
        if has_waiting_ranks or has_shrunk:
            raise _Regroup

    def _vote(self) -> bool:
        """Returns once all ranks have ended their calls well, and says whether replacements wait."""
        if self._group is None:
            raise RuntimeError("commit() works only within ElasticJob.run")
        self._group.runner.synchronize()
        waiting = array.array("q", [self._comm.waiting_ranks()])
        self._comm.run([call("all_reduce", waiting, None, "max")])
        return waiting[0] > 0

    def _has_lost_rank(self) -> bool:
        """DDP passes a failure on as a plain RuntimeError, so the communicators are asked."""
        try:
            self._comm.check()
            if self._group:
                self._group.runner.check()
        except Error as error:
            if isinstance(error, _LOSSES):
                _log.warning("%s", error)
                return True
        return False

    def _shrink(self) -> None:
        self._abort_gpu()
        self._comm = self._comm.shrink()

    def _admit(self) -> None:
        try:
            self._comm = self._comm.admit()
        except Error as error:
            _log.warning("%s", error)
            self._shrink()

    def _shrink_undecided(self) -> list[_Progress]:
        while True:
            self._has_lost_rank()
            self._shrink()
            with contextlib.suppress(*_LOSSES):
                return self._gather_progress(is_undecided=True)

    def _gather_progress(self, is_undecided: bool) -> list[_Progress]:
        mine = _Progress(self._has_joined, self.step, is_undecided)
        fields = array.array("q", mine * self._comm.size)
        self._comm.run([call("all_gather", fields)])
        return [_Progress(*fields[at : at + len(mine)]) for at in range(0, len(fields), len(mine))]

    def _share_state(self) -> None:
        ranks = self._gather_progress(is_undecided=False)
        if any(it.is_undecided for it in ranks):
            ranks = self._gather_progress(is_undecided=False)
        furthest = max(ranks)
        source = ranks.index(furthest)
        behind = [rank for rank, it in enumerate(ranks) if it != furthest]
        if behind and self._comm.rank == source:
            _state.send(self._comm, [it.state_dict() for it in self._state], behind)
        elif self._comm.rank in behind:
            for target, state in zip(self._state, _state.receive(self._comm, source), strict=True):
                target.load_state_dict(state)
        self.step, self._has_joined = furthest.step, True
        self._save_buffers()

    def _open_group(self) -> None:
        # PyTorch wraps the hook once more at each call.
        hook = sys.excepthook
        dist.init_process_group(
            "ccl",
            store=self._store,
            rank=self._comm.rank,
            world_size=self._comm.size,
            timeout=self._timeout,
            pg_options=self._comm,
        )
        sys.excepthook = hook
        self._group = dist.group.WORLD

    def _close_group(self) -> None:
        if self._group:
            group, self._group = weakref.ref(self._group), None
            dist.destroy_process_group()
            # A DDP wrapper that outlived its group would still hook the parameters' gradients.
            if group():
                gc.collect()

    def _abort_gpu(self) -> None:
        if self._group:
            self._group.runner.abort_gpu()

    def _save_buffers(self) -> None:
        """A forward pass changes buffers, such as batch statistics, before its step is committed."""
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for root in self._modules
            for module in root.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def _discard_step(self) -> None:
        for module in self._modules:
            module.zero_grad()
        for module, name, buffer, saved in self._buffers:
            setattr(module, name, buffer)
            overwrite(buffer, saved)
