"""Collective communication between CPUs and GPUs: all-reduce and its family.

    comm = ccl.Communicator.from_env()
    comm.all_reduce(gradients, "avg")

`ccl.torch` is a back end for `torch.distributed`. The package also holds the `ccl` command, and
ccl's C libraries and headers: see `home`.
"""

import sys
from pathlib import Path

from ccl.errors import (
    AbortedError,
    DeviceError,
    Error,
    InvalidArgumentError,
    InvalidSettingError,
    MismatchError,
    PeerLostError,
    ProtocolError,
    ResourceError,
    TimedOutError,
    UnavailableError,
)

__all__ = [
    "AbortedError",
    "Communicator",
    "DeviceError",
    "Error",
    "InvalidArgumentError",
    "InvalidSettingError",
    "MismatchError",
    "PeerLostError",
    "ProtocolError",
    "ResourceError",
    "TimedOutError",
    "UnavailableError",
    "Work",
    "__version__",
    "home",
    "local_rank",
    "unique_id",
]


def home() -> Path:
    """The folder that holds bin, lib and include. It is the value for NCCL_HOME."""
    return Path(__file__).resolve().parent


TYPE_CHECKING = False
if TYPE_CHECKING:
    from ccl._communicator import Communicator, local_rank, unique_id
    from ccl._native import __version__
    from ccl._work import Work
else:
    # The bindings load on first use: the command and `home` work on Pythons that they do not.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'ccl' has no attribute {name!r}")
        if sys.version_info < (3, 11):  # noqa: UP036
            raise ImportError(f"ccl.{name} needs CPython 3.11 or later")
        from ccl import _communicator, _native, _work

        return getattr({"__version__": _native, "Work": _work}.get(name, _communicator), name)

    def __dir__() -> list:
        return __all__
