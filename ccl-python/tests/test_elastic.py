import os
import re
import signal
import subprocess
import sys

import kills
import pytest
import ranks
import torch
import torch.distributed as dist
from test_collectives import devices
from torch.nn.parallel import DistributedDataParallel

import ccl
from ccl.torch import ElasticJob


@devices
def test_random_kills_leave_equal_weights(device):
    times, _ = kills.run(kills=6, size=3, device=device, seed=1)
    assert len(times) >= 3


@pytest.mark.parametrize("vote_passes_on_a_survivor", [False, True])
def test_a_step_is_applied_on_all_survivors_or_on_none(vote_passes_on_a_survivor):
    """Rank 0 dies in the second step, before its vote or once the vote has passed on rank 1 alone."""

    def body(first_rank, _):
        torch.set_num_threads(1)
        model = torch.nn.BatchNorm1d(1)
        model.register_buffer("passes", torch.zeros(1))
        model.register_forward_hook(lambda *_: setattr(model, "passes", model.passes + 1))
        job, sizes = ElasticJob(model), []
        vote = job._vote

        def failing_vote():
            if first_rank == 0 and not vote_passes_on_a_survivor:
                ranks.die()
            vote()
            if first_rank == 0:
                job._comm.run([("receive", bytearray(1), None, "", 2, None, None)])
                ranks.die()
            if first_rank == 2:
                job._comm.run([("send", b"!", None, "", 0, None, None)])
                job._comm.run([("receive", bytearray(1), None, "", 0, None, None)])

        def train():
            ddp = DistributedDataParallel(model)
            while job.step < 3:
                ddp(torch.randn(4, 1)).sum().backward()
                job._vote = failing_vote if (job.step, dist.get_world_size()) == (1, 3) else vote
                with job.commit():
                    job._vote = vote
                    sizes.append(dist.get_world_size())

        job.run(train)
        assert sizes == ([3, 3, 2] if vote_passes_on_a_survivor else [3, 2, 2])
        assert model.num_batches_tracked == model.passes == 3

    ranks.run(3, body, killed=[0])


def test_an_error_of_the_program_ends_its_rank_alone():
    def body(first_rank, _):
        job = ElasticJob()

        def train():
            for backend in ("ccl", "gloo"):
                with pytest.raises(RuntimeError, match="no subgroups"):
                    dist.new_group(backend=backend)
            with job.commit():
                pass
            return 1 / first_rank

        if first_rank == 0:
            with pytest.raises(ZeroDivisionError):
                job.run(train)
        else:
            assert job.run(train) == 1

    ranks.run(2, body)


def test_the_example_recovers_under_ccl_run():
    command = [ccl.home() / "bin/ccl", "run", "-n", "2", "--restart", "1", "--", sys.executable]
    command += [kills.example.__file__, "--steps", "150"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        first = next(filter(None, (re.search(r"process (\d+) is rank 0", it) for it in job.stdout)))
        os.kill(int(first[1]), signal.SIGKILL)
        output = job.stdout.read()
    assert job.returncode == 0
    assert "is rank 0 of 1" in output
    assert len(set(re.findall(r"ends with weights (\w{16})", output))) == 1
