"""What JAX asks of the library, with one device in each process."""

import contextlib
import os

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "ranks"
ROWS = PartitionSpec(AXIS)


@contextlib.contextmanager
def job(rank, ranks, port):
    # By default each process takes most of the GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        ranks,
        rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    assert jax.device_count() == ranks, jax.devices()
    yield Mesh(jax.devices(), (AXIS,))
    jax.distributed.shutdown()


def values(ranks, count):
    """For each rank, a row for each peer. They are small whole numbers, which add exactly."""
    return (np.arange(ranks * ranks * count) % 61).astype(np.float32).reshape(ranks, ranks, count)


def check(mesh, collective, expected, counts=(1, 300_001)):
    """`collective` takes one rank's rows. `expected` takes all, and gives each rank's result."""
    on_each = jax.shard_map(
        lambda own: collective(own[0])[None], mesh=mesh, in_specs=ROWS, out_specs=ROWS
    )
    compiled = jax.jit(on_each)
    for count in counts:
        # From the second run on, XLA may replay a graph.
        for turn in range(3):
            every = values(mesh.size, count) + turn
            sharding = NamedSharding(mesh, ROWS)
            result = compiled(
                jax.make_array_from_callback(every.shape, sharding, every.__getitem__)
            )
            (own,) = result.addressable_shards
            np.testing.assert_array_equal(own.data, np.asarray(expected(every))[own.index])


def reductions(mesh):
    def reduce(own):
        return lax.psum(own, AXIS) + lax.pmax(own.astype("bfloat16"), AXIS)

    check(mesh, reduce, lambda every: [every.sum(0) + every.max(0)] * mesh.size)


def all_gather(mesh):
    check(mesh, lambda own: lax.all_gather(own, AXIS), lambda every: [every] * mesh.size)


def reduce_scatter(mesh):
    check(mesh, lambda own: lax.psum_scatter(own, AXIS), lambda every: every.sum(0))


def all_to_all(mesh):
    check(mesh, lambda own: lax.all_to_all(own, AXIS, 0, 0), lambda every: every.swapaxes(0, 1))


def permutation(mesh):
    ring = [(rank, (rank + 1) % mesh.size) for rank in range(mesh.size)]
    check(mesh, lambda own: lax.ppermute(own, AXIS, ring), lambda every: np.roll(every, 1, 0))


def subgroups(mesh):
    halves = [list(range(start, mesh.size, 2)) for start in (0, 1)]

    def gathered(every):
        return [every[halves[rank % 2]] for rank in range(mesh.size)]

    check(mesh, lambda own: lax.all_gather(own, AXIS, axis_index_groups=halves), gathered, [1001])


CHECKS = [reductions, all_gather, reduce_scatter, all_to_all, permutation, subgroups]
