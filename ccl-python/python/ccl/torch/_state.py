"""Copies a training state, with its tensors, from one rank to those that lack it."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from ccl import _native
from ccl._calls import call
from ccl.torch._tensors import plain, raw_bytes


class _Pickler(pickle.Pickler):
    """Leaves out the tensors' data, which then travels without another copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: object) -> object:
        if type(value) is not Tensor or value.layout is not torch.strided or value.is_quantized:
            return None
        self.tensors.append(value)
        return value.shape, value.dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, description: Any) -> Tensor:
        shape, dtype = description
        self.tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))
        return self.tensors[-1]


def send(comm: _native.Communicator, state: object, peers: list[int]) -> None:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(state)
    outline = file.getvalue()

    def to_all(data: object) -> None:
        comm.run([call("send", data, root=peer) for peer in peers])

    to_all(len(outline).to_bytes(8))
    to_all(outline)
    for tensor in pickler.tensors:
        to_all(raw_bytes(plain(tensor.cpu())))


def receive(comm: _native.Communicator, source: int) -> Any:
    """Its tensors are in host memory. As with PyTorch's own objects, the sender is trusted."""

    def fill(data: Any) -> Any:
        comm.run([call("receive", data, root=source)])
        return data

    outline = fill(bytearray(int.from_bytes(fill(bytearray(8)))))
    unpickler = _Unpickler(io.BytesIO(outline))
    state = unpickler.load()
    for tensor in unpickler.tensors:
        fill(raw_bytes(tensor))
    return state
