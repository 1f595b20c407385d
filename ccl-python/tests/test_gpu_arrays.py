"""`ccl.Communicator` on arrays that are on a GPU."""

import asyncio

import numpy as np
import pytest
import ranks
import torch
from test_communicator import has_failed, interrupt_soon, on_ranks

import ccl

pytestmark = pytest.mark.gpu


def ones(library, length):
    if library == "cupy":
        import cupy

        return cupy.ones(length, "float32")
    return torch.ones(length, device="cuda")


@pytest.mark.parametrize("library", ["torch", "cupy"])
@on_ranks(2)
def test_calls_follow_the_work_that_fills_their_arrays(comm, library):
    data, out = ones(library, 1 << 24), ones(library, 1 << 25)
    with pytest.raises(ccl.InvalidArgumentError, match="use_gpu"):
        comm.send(data, 1 - comm.rank)
    comm.use_gpu(0)
    for _ in range(200):
        data += comm.rank
    comm.all_reduce(data)
    assert (data == 202).all()

    async def gather():
        await comm.start.all_gather(data + comm.rank, out=out)

    asyncio.run(gather())
    assert (out[0], out[-1]) == (202, 203)
    comm.send_receive(data * comm.rank, to=1 - comm.rank, out=data, source=1 - comm.rank)
    assert (data == 202 * (1 - comm.rank)).all()
    for problem, call in [
        ("not on GPU 0", lambda: comm.all_reduce(data[:4], out=np.ones(4, "f4"))),
        ("not in host memory", lambda: comm.all_reduce(np.ones(4, "f4"), out=data[:4])),
        ("not contiguous", lambda: comm.all_reduce(data[::2])),
    ]:
        with pytest.raises(ccl.InvalidArgumentError, match=problem):
            call()
    comm.barrier()


@on_ranks(2)
def test_ctrl_c_ends_a_call(comm):
    comm.all_reduce(data := ones("torch", 4))
    comm.barrier()
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            comm.all_reduce(data)
        torch.cuda.synchronize()
    else:
        ranks.until(lambda: has_failed(comm))
