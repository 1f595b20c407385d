"""The options of a process group's calls."""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from ccl.torch._tensors import Staging

_KINDS = dist.ReduceOp.RedOpType
# By number, since hashing the enum takes a tenth of a small call's time.
_OPS = {
    _KINDS.SUM.value: "sum",
    _KINDS.AVG.value: "avg",
    _KINDS.PRODUCT.value: "prod",
    _KINDS.MIN.value: "min",
    _KINDS.MAX.value: "max",
    _KINDS.BAND.value: "and",
    _KINDS.BOR.value: "or",
    _KINDS.BXOR.value: "xor",
}


def options(given: tuple[Any, ...], named: dict[str, Any], *names: str) -> Any:
    """A group's methods take an options object, or else the fields in `names` and a timeout."""
    if given and hasattr(given[0], "asyncOp"):
        return given[0]
    fields = dict(zip((*names, "timeout"), given), **named)
    return fields.get("opts") or SimpleNamespace(
        asyncOp=True,
        reduceOp=fields.get("op", _KINDS.SUM),
        rootRank=fields.get("root", 0),
        timeout=fields.get("timeout"),
    )


def operator(opts: Any, staging: Staging) -> str:
    op = opts.reduceOp
    kind = getattr(op, "op", op)
    name = _OPS.get(kind.value)
    if name is None:
        raise staging.refuse(f"{kind.name} is not supported; scale the tensor, and use SUM")
    return name
