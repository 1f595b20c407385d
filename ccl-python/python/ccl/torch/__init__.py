"""A back end for `torch.distributed`, for CPU and CUDA tensors.

    import ccl.torch
    dist.init_process_group("ccl")

`ElasticJob` lets a training loop lose ranks and take replacements.
"""

import torch.distributed as dist

from ccl.torch import _dynamo, _work
from ccl.torch._elastic import ElasticJob
from ccl.torch._group import ProcessGroupCCL
from ccl.torch._rendezvous import make_group

__all__ = ["ElasticJob", "register"]


def register() -> None:
    """Makes "ccl" known to PyTorch. Importing this module does so, and so does its entry point."""
    dist.Backend.register_backend("ccl", make_group, extended_api=True, devices=["cpu", "cuda"])


_dynamo.hide(*ProcessGroupCCL.__mro__[:3], _work.DoneWork, *_work.DoneWork.__subclasses__())
register()
