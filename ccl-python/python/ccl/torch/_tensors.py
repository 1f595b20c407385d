"""Gives ccl the memory of tensors, with copies for those that are not one plain block."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ccl._native import RawArray
from ccl.errors import _on_rank

_NAMES = {it: str(it)[6:] for it in vars(torch).values() if isinstance(it, torch.dtype)}


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def plain(tensor: Tensor) -> Tensor:
    return tensor if is_plain(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous()


def raw(tensor: Tensor) -> RawArray:
    return RawArray(tensor, tensor.data_ptr(), tensor.numel(), _NAMES[tensor.dtype])


def raw_bytes(tensor: Tensor) -> RawArray:
    return RawArray(tensor, tensor.data_ptr(), tensor.nbytes, "uint8")


def overwrite(target: Tensor, source: Tensor) -> None:
    """Like a collective, it is hidden from autograd, and works in any thread's mode."""
    with torch.inference_mode():
        target.data.copy_(source.view(target.shape))


class Staging:
    """The tensors of one call, and the copies that bring its results to the caller's."""

    __slots__ = ("copies", "device", "rank", "tensors")

    def __init__(self, rank: int, first: Tensor) -> None:
        self.rank = rank
        self.device = first.device
        self.tensors: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []

    def refuse(self, text: str) -> Exception:
        return _on_rank("InvalidArgument", self.rank, text)

    def input(self, tensor: Tensor) -> RawArray:
        return self._use(plain(self.check(tensor)))

    def input_for(self, output: Tensor, tensor: Tensor, in_place_offset: int) -> RawArray:
        """An input that may overlap `output` in any way. ccl accepts only one offset in bytes."""
        tensor = plain(self.check(tensor))
        offset = tensor.data_ptr() - self.check(output).data_ptr()
        overlaps = -tensor.nbytes < offset < output.nbytes
        return self._use(tensor.clone() if overlaps and offset != in_place_offset else tensor)

    def output(self, tensor: Tensor) -> RawArray:
        """It may be the input too."""
        tensor = self.check(tensor)
        staged = plain(tensor)
        if staged is not tensor:
            self.copies.append((tensor, staged))
        return self._use(staged)

    def joined_input(self, tensors: Sequence[Tensor]) -> RawArray:
        tensors = self._check_list(tensors)
        return self._use(torch.cat([it.detach().reshape(-1) for it in tensors]))

    def joined_output(self, tensors: Sequence[Tensor]) -> RawArray:
        tensors = self._check_list(tensors)
        ends = list(accumulate(it.numel() for it in tensors))
        joined = torch.empty(ends[-1], dtype=tensors[0].dtype, device=self.device)
        self.copies += [(it, joined[end - it.numel() : end]) for it, end in zip(tensors, ends)]
        return self._use(joined)

    def copy_out(self) -> None:
        for target, source in self.copies:
            overwrite(target, source)

    def _use(self, tensor: Tensor) -> RawArray:
        self.tensors.append(tensor)
        return raw(tensor)

    def check(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that has the memory."""
        if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
            # That is the result of a functional collective.
            if not hasattr(tensor, "trigger_wait"):
                raise self.refuse(
                    f"a {type(tensor).__name__} wraps its data; pass the inner tensor"
                )
            tensor = tensor.trigger_wait()
        if tensor.device != self.device:
            raise self.refuse(f"tensors are on {self.device} and {tensor.device}; use one device")
        if tensor.layout is not torch.strided:
            raise self.refuse("only all_reduce takes sparse tensors; pass a dense one")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise self.refuse(f"a tensor is on {tensor.device}; move it to the CPU or a CUDA GPU")
        return tensor

    def _check_list(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for tensor in tensors:
            if tensor.dtype != tensors[0].dtype:
                raise self.refuse(f"a list has {tensors[0].dtype} and {tensor.dtype}; use one type")
        return [self.check(it) for it in tensors]
