"""Sends and receives that match by tag, over ccl's, which match in order.

Each message follows a header with its tag and length. A header is received only while some
receive could match it, so an idle mailbox has no call in flight.
"""

import contextlib
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ccl import _native
from ccl._callbacks import delaying_exit
from ccl._calls import call
from ccl._work import Work
from ccl.errors import Error, _on_rank
from ccl.torch._tensors import is_plain, overwrite, plain, raw_bytes

_HEADER = struct.Struct("<qQ")
_LONGEST_PAUSE_SECONDS = 0.002


@dataclass(eq=False)
class _Message:
    source: int
    tag: int
    length: int
    buffer: Tensor
    work: Work


class Receive:
    """A receive that has been posted."""

    def __init__(self, mailbox: "Mailbox", tensor: Tensor, source: int | None, tag: int) -> None:
        self.tensor, self.source, self.tag = tensor, source, tag
        self.matched: Future[_Message] = Future()
        self._mailbox = mailbox

    def accepts(self, source: int, tag: int) -> bool:
        return self.tag == tag and self.source in (None, source)

    def wait(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

        def left() -> float:
            return max(deadline - time.monotonic(), 0)

        while not self.matched.done():
            # Driving the header's call here saves two hand-overs between threads.
            if self.source is None or not self._mailbox.drive(self.source, min(left(), 1)):
                with contextlib.suppress(TimeoutError):
                    self.matched.exception(min(left(), 1))
            if not left() and not self.matched.done():
                return False
        return self.matched.result().work.wait(left())

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        # A future keeps its callbacks, and this one holds the receive.
        callbacks = [callback]

        def on_match(matched: Future[_Message]) -> None:
            callback = callbacks.pop()
            if matched.exception():
                callback(None)
            else:
                matched.result().work.add_done_callback(callback)

        self.matched.add_done_callback(on_match)

    def deliver(self) -> None:
        """Brings a message that has arrived elsewhere to the tensor."""
        message, tensor = self.matched.result(), self.tensor
        if message.buffer is tensor:
            return
        if message.length > tensor.nbytes or message.length % tensor.itemsize:
            text = (
                f"recv: rank {message.source} sent {message.length} bytes with tag {self.tag}, "
                f"for a tensor of {tensor.nbytes}; pass tensors of the same size and type"
            )
            raise _on_rank("Mismatch", self._mailbox.comm.rank, text, message.source)
        values = message.buffer.view(tensor.dtype).to(tensor.device)
        if message.length < tensor.nbytes:
            values = torch.cat([values, tensor.detach().reshape(-1)[len(values) :]])
        overwrite(tensor, values)


class Mailbox:
    def __init__(self, comm: _native.Communicator) -> None:
        self.comm = comm
        self._lock = threading.RLock()
        self._posted: list[Receive] = []
        self._unexpected: list[_Message] = []
        self._headers: dict[int, tuple[Work, bytearray]] = {}
        self._is_probing = False

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        data = plain(tensor.cpu())
        parts = _HEADER.pack(tag, data.nbytes), raw_bytes(data)
        return Work(self.comm.start([call("send", part, root=peer) for part in parts]))

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Receive:
        receive = Receive(self, tensor, source, tag)
        with self._lock:
            for message in self._unexpected:
                if receive.accepts(message.source, message.tag):
                    self._unexpected.remove(message)
                    receive.matched.set_result(message)
                    return receive
            self._posted.append(receive)
            if source is None and not self._is_probing:
                self._is_probing = True
                threading.Thread(target=self._probe, name="ccl-probe", daemon=True).start()
        if source is not None:
            self._advance(source)
        return receive

    def drive(self, peer: int, timeout: float) -> bool:
        """Waits for the next header from `peer`. Returns False if none is being received."""
        if header := self._headers.get(peer):
            with contextlib.suppress(Error):
                header[0].wait(timeout)
            self._advance(peer)
        return header is not None

    def _advance(self, peer: int) -> bool:
        """Takes the messages of `peer` that are wanted. Returns whether there were any."""
        matches: list[tuple[Receive, _Message]] = []
        failed: list[Receive] = []
        failure = new_header = None
        with self._lock:
            try:
                while peer in self._headers or self._expects(peer):
                    if peer not in self._headers:
                        fields = bytearray(_HEADER.size)
                        new_header = Work(self.comm.start([call("receive", fields, root=peer)]))
                        self._headers[peer] = new_header, fields
                    work, fields = self._headers[peer]
                    if not work.wait(0):
                        break
                    del self._headers[peer]
                    new_header = None
                    matches += self._start_payload(peer, *_HEADER.unpack(fields))
            except Error as error:
                self._headers.pop(peer, None)
                failure, failed, self._posted, new_header = error, self._posted, [], None
        # These run the program's callbacks, so the lock is free.
        for receive, message in matches:
            receive.matched.set_result(message)
        for receive in failed:
            receive.matched.set_exception(failure)
        if new_header:
            new_header.add_done_callback(lambda _: self._advance(peer))
        return bool(matches)

    def _expects(self, peer: int) -> bool:
        sources = {it.source for it in self._posted}
        return peer in sources or (None in sources and self.comm.probe(peer))

    def _start_payload(self, peer: int, tag: int, length: int) -> list[tuple[Receive, _Message]]:
        receive = next((it for it in self._posted if it.accepts(peer, tag)), None)
        if receive and _fits(receive.tensor, length):
            buffer = receive.tensor
        else:
            buffer = self._allocate(peer, length)
        work = Work(self.comm.start([call("receive", raw_bytes(buffer), root=peer)]))
        message = _Message(peer, tag, length, buffer, work)
        if receive is None:
            self._unexpected.append(message)
            return []
        self._posted.remove(receive)
        return [(receive, message)]

    def _allocate(self, peer: int, length: int) -> Tensor:
        try:
            return torch.empty(length, dtype=torch.uint8, device="cpu")
        except (RuntimeError, TypeError) as cause:
            self.comm.abort()
            text = f"recv: no memory for {length} bytes from rank {peer}; post its receive first"
            raise _on_rank("System", self.comm.rank, text, peer) from cause

    def _probe(self) -> None:
        """Looks for messages from all peers, while there are receives from any source."""
        peers = [peer for peer in range(self.comm.size) if peer != self.comm.rank]
        start = time.monotonic()
        while True:
            with delaying_exit():
                if sum(map(self._advance, peers)):
                    start = time.monotonic()
            with self._lock:
                self._is_probing = any(it.source is None for it in self._posted)
                if not self._is_probing:
                    return
            time.sleep(min((time.monotonic() - start) / 8, _LONGEST_PAUSE_SECONDS))


def _fits(tensor: Tensor, length: int) -> bool:
    return tensor.is_cpu and length == tensor.nbytes and is_plain(tensor)
