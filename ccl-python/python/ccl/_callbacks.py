"""Runs callbacks for calls that have ended, on threads that exist only for that."""

import atexit
import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator

from ccl import _native

Callback = Callable[[], object]

_EXIT_GRACE_SECONDS = 10


class Event:
    """Unlike a `Future`, it forgets its callbacks, whose cycles would keep arrays alive."""

    __slots__ = ("_callbacks", "_lock")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: list[Callback] | None = []

    def then(self, callback: Callback) -> None:
        with self._lock:
            if self._callbacks is not None:
                return self._callbacks.append(callback)
        callback()

    def set(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks or [], None
        for callback in callbacks:
            try:
                callback()
            except Exception:
                logging.getLogger("ccl").exception("a callback has raised")


class _Dispatcher:
    def __init__(self) -> None:
        self._completions = _native.Completions()
        self._tokens = itertools.count()
        self._lock = threading.Lock()
        self._watched: dict[int, tuple[_native.Work, Callback]] = {}
        self._idle_threads = 0
        self._changed = threading.Condition(self._lock)
        self._busy_threads = 0
        self._has_exited = False

    def watch(self, work: _native.Work, callback: Callback) -> None:
        token = next(self._tokens)
        self._watched[token] = work, callback
        if work.has_ended_or_notify(self._completions, token):
            if self._watched.pop(token, None):
                callback()
        else:
            self._keep_one_idle(0)

    def _keep_one_idle(self, change: int) -> None:
        """A callback may wait for another's result, as DDP's PowerSGD hook does."""
        with self._lock:
            self._idle_threads += change
            if self._idle_threads == 0:
                # Python starts no thread once it has begun to exit.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._serve, name="ccl-callbacks", daemon=True).start()
                    self._idle_threads = 1

    def _serve(self) -> None:
        while True:
            token = self._completions.take()
            with self.delaying_exit():
                self._keep_one_idle(-1)
                self._fire(token)
                self._keep_one_idle(+1)

    @contextlib.contextmanager
    def delaying_exit(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._has_exited)
            self._busy_threads += 1
        try:
            yield
        finally:
            with self._changed:
                self._busy_threads -= 1
                self._changed.notify_all()

    def exit(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy_threads, _EXIT_GRACE_SECONDS)
            self._has_exited = True

    def _fire(self, token: int) -> None:
        if watched := self._watched.pop(token, None):
            self.watch(*watched)


_dispatcher = _Dispatcher()
# Threads do not survive a fork.
os.register_at_fork(after_in_child=lambda: globals().update(_dispatcher=_Dispatcher()))
atexit.register(lambda: _dispatcher.exit())


def delaying_exit() -> contextlib.AbstractContextManager[None]:
    """For daemon threads. The process would abort if Python ended one that is inside PyTorch."""
    return _dispatcher.delaying_exit()


def watch(work: _native.Work, callback: Callback) -> None:
    """Calls `callback` once `work` has ended. A work can be watched only once."""
    _dispatcher.watch(work, callback)
