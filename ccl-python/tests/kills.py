"""Kills ranks of the example's training at random, and replaces each with its environment.

It checks that all survivors have the same weights after every step, and prints how long they
took to go on. Ranks are forked, so a replacement does not wait for PyTorch to load.
"""

import argparse
import collections
import faulthandler
import logging
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # An optimizer would load it in every rank.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ccl.torch import ElasticJob

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import elastic_training as example

DEADLINE_SECONDS = 120
Commit = collections.namedtuple("Commit", "pid step size started ended loss checksum")


def train_rank(rank, size, folder, device):
    os.environ.update(CCL_RANK=str(rank), CCL_WORLD_SIZE=str(size), NCCL_SOCKET_IFNAME="lo")
    os.environ["CCL_ROOT"] = f"file:{folder}/root"
    faulthandler.enable()
    logging.getLogger("ccl").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    model, has_stopped = example.Model().to(device), torch.nn.BatchNorm1d(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=50)
    job = ElasticJob(model, optimizer, schedule, has_stopped)
    log = os.open(folder / "commits", os.O_WRONLY | os.O_APPEND)

    def train():
        ddp = DistributedDataParallel(model)
        while not has_stopped.num_batches_tracked:
            started = time.monotonic()
            optimizer.zero_grad()
            loss = ddp(example.batch(job.step).to(device))
            loss.backward()
            dist.all_reduce(stop := torch.tensor(int((folder / "stop").exists())))
            with job.commit():
                optimizer.step()
                schedule.step()
                has_stopped.num_batches_tracked += stop
                fields = os.getpid(), job.step, dist.get_world_size(), started, time.monotonic()
                line = *fields, loss.item(), int(example.checksum(model), 16)
                os.write(log, f"{' '.join(map(str, line))}\n".encode())

    job.run(train)


class Supervisor:
    def __init__(self, size, folder, device):
        self.size, self.folder, self.device = size, folder, device
        self.log = (folder / "commits").open("a+")
        self.commits, self.unread = collections.defaultdict(list), ""
        self.processes = [self.start(rank) for rank in range(size)]

    def start(self, rank):
        arguments = rank, self.size, self.folder, self.device
        process = multiprocessing.get_context("fork").Process(target=train_rank, args=arguments)
        process.start()
        return process

    def read(self):
        *lines, self.unread = (self.unread + self.log.read()).split("\n")
        for fields in map(str.split, lines):
            commit = Commit(*(float(it) if "." in it else int(it) for it in fields))
            self.commits[commit.pid].append(commit)

    def members(self):
        """The ranks whose processes have the state."""
        self.read()
        return [rank for rank, it in enumerate(self.processes) if self.commits[it.pid]]

    def wait_for_step(self, ranks, since):
        """Returns when the last of `ranks` ended a step that it started after `since`."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            self.read()
            later = [
                [it.ended for it in self.commits[self.processes[rank].pid] if it.started > since]
                for rank in ranks
            ]
            if all(later):
                return max(it[0] for it in later)
            assert all(it.is_alive() for it in self.processes), "a rank has ended by itself"
            assert time.monotonic() < deadline, "the job hangs"
            time.sleep(0.005)

    def kill(self, rank):
        self.processes[rank].kill()
        self.processes[rank].join()
        self.processes[rank] = self.start(rank)


def run(kills, size, device, seed):
    """Returns the recovery times, and the commits of each process."""
    chance, times, everyone = random.Random(seed), [], range(size)
    with tempfile.TemporaryDirectory() as name:
        job = Supervisor(size, Path(name), device)
        try:
            job.wait_for_step(everyone, 0)
            while kills:
                time.sleep(chance.uniform(0, 0.1))
                members, first_kill = job.members(), time.monotonic()
                # A second kill hits the recovery from the first, or its replacement's admission.
                for _ in range(min(kills, chance.choice([1, 1, 2]))):
                    victim = chance.choice([it for it in everyone if members != [it]])
                    members = [it for it in members if it != victim]
                    job.kill(victim)
                    kills, last_kill = kills - 1, time.monotonic()
                    time.sleep(chance.uniform(0, 0.06))
                times.append(job.wait_for_step(members, last_kill) - first_kill)
                if chance.random() < 0.7:
                    job.wait_for_step(everyone, last_kill)
            job.wait_for_step(everyone, time.monotonic())
            (job.folder / "stop").touch()
            for process in job.processes:
                process.join(DEADLINE_SECONDS)
            assert [it.exitcode for it in job.processes] == [0] * size
            job.read()
        finally:
            for process in job.processes:
                process.kill()
    check(job.commits, [it.pid for it in job.processes])
    return times, job.commits


def check(commits, survivors):
    weights = collections.defaultdict(set)
    for pid, own in commits.items():
        steps = [it.step for it in own]
        assert not own or steps == list(range(steps[0], steps[-1] + 1)), (
            "a step was skipped or repeated"
        )
        # A rank that is killed may have applied a last step that the survivors then did anew.
        for commit in own if pid in survivors else own[:-1]:
            weights[commit.step].add(commit.checksum)
    assert all(len(it) == 1 for it in weights.values()), "ranks had different weights"
    assert len({commits[pid][-1].step for pid in survivors}) == 1, "ranks ended at different steps"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    times, commits = run(args.kills, args.ranks, args.device, args.seed)
    steps = sorted((it for own in commits.values() for it in own), key=lambda it: it.step)
    print(f"{args.kills} kills in {steps[-1].step} steps, with equal weights after each step")
    print(f"the loss went from {steps[0].loss:.2f} to {steps[-1].loss:.2f}")
    median, longest = statistics.median(times), max(times)
    print(f"from a kill to the end of a new step: median {median:.3f} s, longest {longest:.3f} s")


if __name__ == "__main__":
    main()
