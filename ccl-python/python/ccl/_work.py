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
        self._ended: Future[None] | None = None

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
        self._future().add_done_callback(lambda _: callback(self))

    def _future(self) -> Future[None]:
        with _watching:
            if self._ended:
                return self._ended
            self._ended = ended = Future[None]()
            # Cancelling a task that awaits the call must not cancel this.
            ended.set_running_or_notify_cancel()
        _callbacks.watch(self._native, lambda: ended.set_result(None))
        return ended

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        if not self.is_done():
            yield from asyncio.wrap_future(self._future()).__await__()
        self.wait()
