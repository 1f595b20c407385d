"""One rank of a job."""

from typing import Any, Self

from ccl import _native
from ccl._calls import Call, Calls
from ccl._work import Work
from ccl.errors import _on_rank

_DLPACK_CUDA = 2


def unique_id() -> bytes:
    """An id for `Communicator.from_id`. This process must run until all ranks have joined."""
    return _native.unique_id()


def local_rank() -> int | None:
    """This process's number among those of its job on this host, if the launcher gives one."""
    return _native.local_rank()


class _Devices:
    """Sends each call to the host communicator or to the GPU's, which is made when needed."""

    def __init__(self, host: _native.Communicator) -> None:
        self.host = host
        self.gpu: _native.GpuCommunicator | None = None

    def gpu_for(self, calls: list[Call]) -> _native.GpuCommunicator | None:
        name = calls[0][0]
        data: Any = calls[0][1]
        if not hasattr(data, "__dlpack_device__"):
            return None
        try:
            kind, ordinal = data.__dlpack_device__()
        except (BufferError, ValueError):
            return None
        if kind != _DLPACK_CUDA:
            return None
        if self.gpu is None:
            if name in ("send", "receive"):
                text = f"{name}: the GPUs are not connected yet; call use_gpu on all ranks first"
                raise _on_rank("InvalidArgument", self.host.rank, text)
            self.gpu = self.host.on_gpu(ordinal, False)
        return self.gpu


class _Background(Calls[Work]):
    def __init__(self, devices: _Devices) -> None:
        self._devices = devices

    def _submit(self, calls: list[Call]) -> Work:
        return Work((self._devices.gpu_for(calls) or self._devices.host).start(calls))


class Communicator(Calls[None]):
    """One rank of a job. Make it with `from_env` or `from_id`.

    Its calls take arrays in host memory or on one GPU, and return once the result is there. They
    release the GIL. Ctrl-C ends one and aborts the communicator.

    After an `InvalidArgumentError` nothing has changed. Any other error reaches all ranks and is
    final, and the survivors can `shrink`.
    """

    start: Calls[Work]
    """The same calls in the background, as in `await comm.start.all_reduce(data)`."""

    def __init__(self, native: _native.Communicator) -> None:
        self._devices = _Devices(native)
        self._host = native
        self.start = _Background(self._devices)

    @classmethod
    def from_env(
        cls,
        *,
        timeout: float | None = None,
        setup_timeout: float | None = None,
        elastic: bool = False,
    ) -> Self:
        """Joins the job that `ccl run`, torchrun, mpirun, srun or the `CCL_*` variables describe.

        The timeouts are in seconds, for calls and for set-up. If all ranks pass `elastic`, a
        process that replaces a dead rank waits here until the others `admit` it.
        """
        return cls(_native.connect(None, timeout, setup_timeout, elastic))

    @classmethod
    def from_id(
        cls,
        id: bytes,
        rank: int,
        size: int,
        *,
        timeout: float | None = None,
        setup_timeout: float | None = None,
    ) -> Self:
        """Joins the ranks that were given the same `unique_id()`, as `rank` of `size`."""
        return cls(_native.connect((id, rank, size), timeout, setup_timeout, False))

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._host.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._host.size

    def _submit(self, calls: list[Call]) -> None:
        gpu = self._devices.gpu_for(calls)
        if gpu is None:
            return self._host.run(calls)
        work = gpu.start(calls)
        try:
            work.wait(None)
        except KeyboardInterrupt:
            self.abort()
            raise

    def use_gpu(self, ordinal: int) -> None:
        """Connects the ranks' GPUs. All ranks call it. The first collective on a GPU does too."""
        gpu = self._devices.gpu = self._devices.gpu or self._host.on_gpu(ordinal, False)
        if gpu.ordinal != ordinal:
            text = f"this rank uses GPU {gpu.ordinal}; make another communicator for GPU {ordinal}"
            raise _on_rank("InvalidArgument", self.rank, text)

    def transport_to(self, peer: int) -> str | None:
        """The transport that takes host memory to `peer`, such as "shm" or "tcp"."""
        return self._host.transport_to(peer)

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """A communicator of the ranks that pass the same `color`, ordered by `key`.

        All ranks call this, and those that pass None get none.
        """
        child = self._host.split(color, key)
        return None if child is None else type(self)(child)

    def shrink(self) -> Self:
        """A communicator of the ranks that are left, in their order. All survivors call this."""
        self._abort_gpu()
        return type(self)(self._host.shrink())

    def parent_ranks(self) -> list[int]:
        """Each rank's number in the communicator that this one was split or shrunk from."""
        return self._host.parent_ranks()

    def waiting_ranks(self) -> int:
        """How many replacements this rank knows to wait for `admit`. It does not block."""
        return self._host.waiting_ranks()

    def admit(self) -> Self:
        """A communicator of these ranks, and then the replacements that wait. All ranks call it."""
        return type(self)(self._host.admit())

    def check(self) -> None:
        """Raises the error that has ended this communicator, on this or any other rank."""
        self._host.check()
        if self._devices.gpu:
            self._devices.gpu.check()

    def abort(self) -> None:
        """Ends this communicator's work on all ranks, and the calls that other threads are in."""
        self._abort_gpu()
        self._host.abort()

    def _abort_gpu(self) -> None:
        if self._devices.gpu:
            self._devices.gpu.abort()

    def close(self) -> None:
        """Frees the communicator without waiting for any peer. Unfinished host calls fail."""
        self._devices.gpu = None
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Communicator(rank {self.rank} of {self.size})"
