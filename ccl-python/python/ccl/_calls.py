"""The collectives, in one definition for their blocking and their background form."""

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

Array: TypeAlias = Any
"""Anything with the buffer protocol or DLPack."""

Op: TypeAlias = Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor"]
Counts: TypeAlias = Sequence[int] | None
Call: TypeAlias = tuple[str, object, object, str, int, Counts, Counts]
Result = TypeVar("Result")


def call(
    name: str,
    data: object = None,
    out: object = None,
    op: str = "",
    root: int = 0,
    counts: Counts = None,
    receive_counts: Counts = None,
) -> Call:
    return name, data, out, op, root, counts, receive_counts


class Calls(Generic[Result]):
    """All ranks make the same collectives, in the same order.

    Arrays are contiguous in row-major order, and their shapes do not matter. A *segment* is one
    rank's share of an array. Segments lie back to back in rank order, and are equally long unless
    the call has counts. Without `out` a call works in place: `data` is then the longer of its
    input and output, and the shorter is this rank's segment of it.
    """

    def _submit(self, calls: list[Call]) -> Result:
        raise NotImplementedError

    def all_reduce(self, data: Array, op: Op = "sum", *, out: Array = None) -> Result:
        """Reduces all ranks' data, element by element. Every rank gets the same bits."""
        return self._submit([call("all_reduce", data, out, op)])

    def reduce(self, data: Array, op: Op = "sum", *, root: int, out: Array = None) -> Result:
        """Reduces all ranks' data. Only `root` gets the result."""
        return self._submit([call("reduce", data, out, op, root)])

    def broadcast(self, data: Array, *, root: int, out: Array = None) -> Result:
        """Copies the data of `root` to every rank."""
        return self._submit([call("broadcast", data, out, root=root)])

    def all_gather(self, data: Array, *, out: Array = None, counts: Counts = None) -> Result:
        """Copies each rank's data, `counts[rank]` elements, to its segment on every rank."""
        return self._submit([call("all_gather", data, out, counts=counts)])

    def reduce_scatter(
        self, data: Array, op: Op = "sum", *, out: Array = None, counts: Counts = None
    ) -> Result:
        """Reduces all ranks' data, and gives each rank its segment of `counts[rank]` elements."""
        return self._submit([call("reduce_scatter", data, out, op, counts=counts)])

    def gather(self, data: Array, *, root: int, out: Array = None) -> Result:
        """Copies each rank's data to its segment on `root`. The others need no `out`."""
        return self._submit([call("gather", data, out, root=root)])

    def scatter(self, data: Array, *, root: int, out: Array = None) -> Result:
        """Gives each rank its segment of the data of `root`.

        The others pass the array for their segment as `out`, or without that as `data`.
        """
        return self._submit([call("scatter", data, out, root=root)])

    def all_to_all(
        self,
        data: Array,
        *,
        out: Array = None,
        send_counts: Counts = None,
        receive_counts: Counts = None,
    ) -> Result:
        """Copies segment `j` of rank `i` to segment `i` of rank `j`."""
        return self._submit([call("all_to_all", data, out, "", 0, send_counts, receive_counts)])

    def send(self, data: Array, peer: int) -> Result:
        """Sends `data` to `peer`. It may wait for the matching receive."""
        return self._submit([call("send", data, root=peer)])

    def receive(self, data: Array, peer: int) -> Result:
        """Fills `data` with the next message from `peer`, which has the same length and type."""
        return self._submit([call("receive", data, root=peer)])

    def send_receive(self, data: Array, *, to: int, out: Array, source: int) -> Result:
        """A send and a receive side by side, for ranks that send to each other."""
        return self._submit([call("send", data, root=to), call("receive", out, root=source)])

    def barrier(self) -> Result:
        """Ends once every rank has called it."""
        return self._submit([call("barrier")])
