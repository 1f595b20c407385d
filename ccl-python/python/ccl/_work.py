"""A call that runs in the background."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from ccl import _callbacks, _native
from ccl.errors import Error

_watching = threading.Lock()


class Work:
    """A call that runs in the background. Wait for it, or await it under asyncio.

    Leave its arrays alone until then. If it is dropped, the call goes on and keeps them alive.
    """

    __slots__ = ("_ended", "_native")

    def __init__(self, native: _native.Work) -> None:
        self._native = native
        self._ended: _callbacks.Event | None = None

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the call, and raises its error if it failed.

        Returns False after `timeout` seconds. The call then goes on, as it does after Ctrl-C.
        """
        return self._native.wait(timeout)

    def is_done(self) -> bool:
        """Whether the call has ended, well or not."""
        try:
            return self._native.wait(0)
        except Error:
            return True

    def add_done_callback(self, callback: Callable[["Work"], object]) -> None:
        """Calls `callback` with this work once it has ended, on this thread or one of ccl's."""
        with _watching:
            is_first = self._ended is None
            ended = self._ended = self._ended or _callbacks.Event()
        ended.then(lambda: callback(self))
        if is_first:
            _callbacks.watch(self._native, ended.set)

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        if not self.is_done():
            ended: Future[None] = Future()
            # Cancelling the task then leaves this future alone.
            ended.set_running_or_notify_cancel()
            self.add_done_callback(lambda _: ended.set_result(None))
            yield from asyncio.wrap_future(ended).__await__()
        self.wait()
