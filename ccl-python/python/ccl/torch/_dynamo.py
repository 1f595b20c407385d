"""Keeps `torch.compile` out of the back end, which it would trace like a model's code."""

import inspect

from torch._C._dynamo import eval_frame


def hide(*classes: type) -> None:
    """`torch.compiler.disable` would add a microsecond to each call, and seconds to the import."""
    skip = eval_frame._FrameAction.SKIP
    for owner in classes:
        for method in filter(inspect.isfunction, vars(owner).values()):
            eval_frame.set_code_exec_strategy(
                method.__code__, eval_frame._FrameExecStrategy(skip, skip)
            )
            vars(method)["_torchdynamo_disable"] = True
