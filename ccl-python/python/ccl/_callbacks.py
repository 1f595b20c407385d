"""Runs callbacks for calls that have ended, on threads that exist only for that."""

import itertools
import logging
import os
import threading
from collections.abc import Callable

from ccl import _native

Callback = Callable[[], object]


class _Dispatcher:
    def __init__(self) -> None:
        self._completions = _native.Completions()
        self._tokens = itertools.count()
        self._lock = threading.Lock()
        self._watched: dict[int, tuple[_native.Work, Callback]] = {}
        self._idle_threads = 0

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
                threading.Thread(target=self._serve, name="ccl-callbacks", daemon=True).start()
                self._idle_threads = 1

    def _serve(self) -> None:
        while True:
            token = self._completions.take()
            self._keep_one_idle(-1)
            self._fire(token)
            self._keep_one_idle(+1)

    def _fire(self, token: int) -> None:
        if watched := self._watched.pop(token, None):
            try:
                self.watch(*watched)
            except Exception:
                logging.getLogger("ccl").exception("a callback has raised")


_dispatcher = _Dispatcher()
# Threads do not survive a fork.
os.register_at_fork(after_in_child=lambda: globals().update(_dispatcher=_Dispatcher()))


def watch(work: _native.Work, callback: Callback) -> None:
    """Calls `callback` once `work` has ended. A work can be watched only once."""
    _dispatcher.watch(work, callback)
