"""What ccl raises. Only `InvalidArgumentError` leaves a communicator usable."""

from __future__ import annotations


class Error(RuntimeError):
    """A failure. Its message names the rank, the call, the problem and the remedy."""

    rank: int | None = None
    """The rank that reports it, if that is known."""

    peer: int | None = None
    """The rank at fault, if that is known."""


class InvalidArgumentError(Error, ValueError):
    """A call was refused, and nothing was written."""


class InvalidSettingError(Error, ValueError):
    """A setting has a bad value, or conflicts with another rank's."""


class UnavailableError(Error):
    """A driver, device, transport or plugin that is needed is not there."""


class ResourceError(Error):
    """The operating system refused a request."""


class DeviceError(Error):
    """The GPU driver reported a failure."""


class MismatchError(Error):
    """Ranks disagree about a call or about the job."""


class PeerLostError(Error):
    """A peer died, left or cannot be reached."""


class ProtocolError(Error):
    """A peer sent something that ccl never sends."""


class TimedOutError(Error, TimeoutError):
    """A call or a set-up took longer than its timeout."""


class AbortedError(Error):
    """The communicator was aborted or revoked."""


_BY_KIND: dict[str, type[Error]] = {
    "InvalidArgument": InvalidArgumentError,
    "InvalidSetting": InvalidSettingError,
    "Unavailable": UnavailableError,
    "System": ResourceError,
    "Device": DeviceError,
    "Mismatch": MismatchError,
    "PeerLost": PeerLostError,
    "Protocol": ProtocolError,
    "Timeout": TimedOutError,
    "Aborted": AbortedError,
}


def _of_kind(kind: str, message: str, rank: int | None, peer: int | None = None) -> Error:
    if message.endswith("raise CCL_TIMEOUT"):
        message += ", or the timeout that the program passed"
    error = _BY_KIND.get(kind, Error)(message)
    error.rank, error.peer = rank, peer
    return error


def _on_rank(kind: str, rank: int, text: str, peer: int | None = None) -> Error:
    return _of_kind(kind, f"rank {rank}: {text}", rank, peer)
