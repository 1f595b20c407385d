"""A process group's collectives, under the names of PyTorch 2.11 and of later releases."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ccl._calls import Call, call
from ccl.torch import _sparse
from ccl.torch._base import only
from ccl.torch._messages import Messages
from ccl.torch._options import operator, options
from ccl.torch._runner import BLOCKING
from ccl.torch._tensors import Staging, overwrite
from ccl.torch._work import DoneWork

Tensors = list[Tensor]


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


class ProcessGroupCCL(Messages):
    def allreduce(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "op")
        tensors = _listed(tensors)
        tensor = only(self._rank, tensors)
        staging = Staging(self._rank, tensor)
        name = operator(opts, staging)
        if tensor.is_sparse:
            return _sparse.all_reduce(self.runner, tensor, name)
        calls = [call("all_reduce", staging.output(tensor), None, name)]
        return self.runner.run(calls, staging, tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "op")
        staging = Staging(self._rank, tensors[0])
        op = operator(opts, staging)
        calls = [call("all_reduce", staging.output(it), None, op) for it in tensors]
        return self.runner.run(calls, staging, tensors, opts)

    def reduce(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "root", "op")
        tensors = _listed(tensors)
        tensor = only(self._rank, tensors)
        staging, root = Staging(self._rank, tensor), opts.rootRank
        data = staging.output(tensor) if root == self._rank else staging.input(tensor)
        calls = [call("reduce", data, None, operator(opts, staging), root)]
        return self.runner.run(calls, staging, tensors, opts)

    def broadcast(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "root")
        tensors, root = _listed(tensors), opts.rootRank
        tensor = only(self._rank, tensors)
        staging = Staging(self._rank, tensor)
        if self.is_elastic and root != self._rank:
            return self._receive_broadcast_whole(staging, tensor, root)
        data = staging.input(tensor) if root == self._rank else staging.output(tensor)
        return self.runner.run([call("broadcast", data, root=root)], staging, tensors, opts)

    def _receive_broadcast_whole(self, staging: Staging, tensor: Tensor, root: int) -> dist.Work:
        """DDP broadcasts into the weights, which a failure must leave as they were."""
        received = tensor.new_empty(tensor.shape)
        self.runner.run(
            [call("broadcast", staging.output(received), root=root)], staging, [], BLOCKING
        )
        self.runner.synchronize()
        overwrite(tensor, received)
        return DoneWork([tensor])

    def allgather(
        self, outputs: Any, inputs: Tensors | Tensor, *given: Any, **named: Any
    ) -> dist.Work:
        opts = options(given, named)
        parts = outputs if isinstance(inputs, Tensor) else only(self._rank, outputs)
        tensor = only(self._rank, _listed(inputs))
        staging = Staging(self._rank, tensor)
        return self.runner.run([self._gather_all(staging, parts, tensor)], staging, parts, opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, *given: Any, **named: Any
    ) -> dist.Work:
        """`outputs` has a list like `inputs` for each rank."""
        opts = options(given, named)
        staging = Staging(self._rank, inputs[0])
        if any(len(it) != len(inputs) for it in outputs):
            raise staging.refuse("a list of outputs is not as long as the inputs; make it so")
        calls = [
            self._gather_all(staging, [row[index] for row in outputs], tensor)
            for index, tensor in enumerate(inputs)
        ]
        return self.runner.run(calls, staging, [it for row in outputs for it in row], opts)

    def _gather_all(self, staging: Staging, parts: Tensors, tensor: Tensor) -> Call:
        counts = self._counts(staging, parts)
        uneven = counts if len(set(counts)) > 1 else None
        return call(
            "all_gather", staging.input(tensor), staging.joined_output(parts), counts=uneven
        )

    def all_gather_single(
        self, output: Tensor, input: Tensor, *given: Any, **named: Any
    ) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], *given, **named)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any
    ) -> dist.Work:
        opts = options(given, named)
        staging = Staging(self._rank, inputs[0])
        calls = [
            call(
                "all_gather",
                staging.input_for(out, it, self._rank * it.nbytes),
                staging.output(out),
            )
            for out, it in zip(outputs, inputs, strict=True)
        ]
        return self.runner.run(calls, staging, outputs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "op")
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        output, parts = only(self._rank, outputs), only(self._rank, inputs)
        staging = Staging(self._rank, output)
        counts, op = self._counts(staging, parts), operator(opts, staging)
        uneven = counts if len(set(counts)) > 1 else None
        data, out = staging.joined_input(parts), staging.output(output)
        calls = [call("reduce_scatter", data, out, op, counts=uneven)]
        return self.runner.run(calls, staging, outputs, opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *given: Any, **named: Any
    ) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], *given, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any
    ) -> dist.Work:
        opts = options(given, named, "op")
        staging = Staging(self._rank, inputs[0])
        op = operator(opts, staging)
        calls = [
            call(
                "reduce_scatter",
                staging.input_for(out, it, -self._rank * out.nbytes),
                staging.output(out),
                op,
            )
            for out, it in zip(outputs, inputs, strict=True)
        ]
        return self.runner.run(calls, staging, outputs, opts)

    def gather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "root")
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        tensor, root = only(self._rank, inputs), opts.rootRank
        staging = Staging(self._rank, tensor)
        parts = self._even(staging, only(self._rank, outputs)) if root == self._rank else []
        data, out = staging.input(tensor), staging.joined_output(parts) if parts else None
        return self.runner.run([call("gather", data, out, root=root)], staging, parts, opts)

    def gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "root")
        staging, root = Staging(self._rank, input), opts.rootRank
        data, out = staging.input(input), staging.output(output) if root == self._rank else None
        return self.runner.run([call("gather", data, out, root=root)], staging, [output], opts)

    def scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named, "root")
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        tensor, root = only(self._rank, outputs), opts.rootRank
        staging = Staging(self._rank, tensor)
        data = out = staging.output(tensor)
        if root == self._rank:
            data = staging.joined_input(self._even(staging, only(self._rank, inputs)))
        return self.runner.run([call("scatter", data, out, root=root)], staging, outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named)
        staging = Staging(self._rank, inputs[0])
        counts = self._counts(staging, inputs), self._counts(staging, outputs)
        data, out = staging.joined_input(inputs), staging.joined_output(outputs)
        calls = [call("all_to_all", data, out, "", 0, *counts)]
        return self.runner.run(calls, staging, outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        *given: Any,
        **named: Any,
    ) -> dist.Work:
        opts = options(given, named)
        staging = Staging(self._rank, input)

        def counts(tensor: Tensor, rows: Sequence[int]) -> list[int]:
            if not rows and (tensor.dim() == 0 or len(tensor) % self._size):
                text = f"the rows cannot be divided among {self._size} ranks; pass split sizes"
                raise staging.refuse(text)
            rows = rows or [len(tensor) // self._size] * self._size
            return [it * tensor.shape[1:].numel() for it in rows]

        # One rank may leave out its splits where another gives them, and both must make one call.
        splits = counts(input, input_rows), counts(output, output_rows)
        calls = [call("all_to_all", staging.input(input), staging.output(output), "", 0, *splits)]
        return self.runner.run(calls, staging, [output], opts)

    def barrier(self, *given: Any, **named: Any) -> dist.Work:
        opts = options(given, named)
        return self.runner.barrier(opts)

    def _counts(self, staging: Staging, parts: Tensors) -> list[int]:
        if len(parts) != self._size:
            raise staging.refuse(f"a list has {len(parts)} tensors; pass one for each rank")
        return [it.numel() for it in parts]

    def _even(self, staging: Staging, parts: Tensors) -> Tensors:
        if len(set(self._counts(staging, parts))) > 1:
            raise staging.refuse("the tensors of a list differ in size; make them equal")
        return parts

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
