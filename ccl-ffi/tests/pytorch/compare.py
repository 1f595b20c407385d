"""Runs stock PyTorch on ccl and on NVIDIA's NCCL, checks that they agree, and times both.

Ranks share GPUs where there are too few, so run this under MPS there.
With --wire, it only trains across hosts, on the stand-in for RDMA cards of xtask/compare/wire.cu.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Long enough for a cold start: only a hang should reach it.
DEADLINE_SECONDS = 300
# The two libraries add in different orders, and training carries the rounding forward.
LOSS_TOLERANCE = 1e-4
# NCCL is slower over TCP with more blocks than this.
TCP_BLOCKS = 4
# By default PyTorch ends the process when a call has been aborted.
SURVIVE_ABORTS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
TRAINED_STYLES = {"training": ("ddp", "fsdp", "fsdp2"), "wire": ("ddp", "fsdp2")}
PARTS = ("tcp", "features", "symmetric", "training", "death", "wire")
VERDICTS = {True: "ok", False: "FAILED", None: "ignored"}


def sharing_settings(blocks):
    """What NCCL needs to share one GPU. ccl is given the same blocks."""
    return {
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_CGA_CLUSTER_SIZE": "0",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MIN_CTAS": str(blocks),
        "NCCL_MAX_CTAS": str(blocks),
    }


def wire_settings(plugin, shape):
    """Each rank's settings on the wire, as in xtask/compare/nccl/settings.c. A shape is like 2x4."""
    hosts, per_host = map(int, shape.split("x"))
    settings = {
        **sharing_settings(16 if hosts * per_host <= 4 else 8),
        "WIRE_BLOCKS": "4" if per_host == 1 else "8",
        "WIRE_NICS": str(per_host),
        "NCCL_NET_PLUGIN": str(plugin.resolve()),
        "NCCL_NET": "wire",
        "NCCL_NET_GDR_LEVEL": "SYS",
        "NCCL_NET_GDR_READ": "1",
    }
    ranks = range(hosts * per_host)
    return [{**settings, "NCCL_HOSTID": f"host{rank // per_host}"} for rank in ranks]


class Job:
    """Ranks that load PyTorch at once, and leave the GPU alone until the job is run."""

    def __init__(self, part, library, scratch, settings):
        """There is a rank for each entry of `settings`."""
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        common = {
            "LD_PRELOAD": str(library.resolve()),
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": str(self.folder / "log.%p"),
            "OMP_NUM_THREADS": "1",
        }
        worker = [sys.executable, "-B", Path(__file__).with_name("worker.py"), part, self.folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.processes = [
            subprocess.Popen(
                [*worker, str(rank), str(len(settings))], env=os.environ | own | common, **pipes
            )
            for rank, own in enumerate(settings)
        ]

    def await_start(self):
        for process in self.processes:
            process.stdout.readline()

    def run(self, deadline):
        """Rank 0's findings, and whether every rank ended well."""
        for process in self.processes:
            if process.poll() is None:
                print(deadline, file=process.stdin, flush=True)
        ended_well = [process.wait() == 0 for process in self.processes]
        if not all(ended_well):
            for log in self.folder.glob("log.*"):
                lines = log.read_text().splitlines()
                print(*[line for line in lines if " WARN " in line][:20], sep="\n")
        findings = self.folder / "findings.json"
        return json.loads(findings.read_text()) if findings.exists() else {}, all(ended_well)


def losses_agree(ours, theirs):
    close = (math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in zip(ours, theirs))
    return len(ours) == len(theirs) > 0 and all(close) and ours[-1] < 0.9 * ours[0]


def compare_results(part, ranks, results):
    """Yields each check's name and outcome, and prints the times. ccl's result is the first."""
    for name, (findings, ended_well) in zip(("ccl", "nccl"), results):
        yield f"{name}_is_loaded", findings.get("library") == name
        yield f"{name}_exits_cleanly", ended_well
    ours, theirs = results[0][0], results[-1][0]
    yield from ours.get("checks", {}).items()
    for style in TRAINED_STYLES.get(part, ()):
        losses, wanted = (findings.get("losses", {}).get(style, []) for findings in (ours, theirs))
        yield f"{style}_losses", losses_agree(losses, wanted)
        if losses and wanted:
            gap = max(abs(a / b - 1) for a, b in zip(losses, wanted))
            print(
                f"{ranks} ranks, {style}: loss {losses[0]:.3f} to {losses[-1]:.3f}, gap {gap:.1e}"
            )
    for name, time in ours.get("milliseconds", {}).items():
        if peer := theirs.get("milliseconds", {}).get(name):
            print(f"{ranks} ranks, {name}: ccl {time:.1f} ms, NCCL {peer:.1f}, {peer / time:.2f}x")


def plan_jobs(arguments):
    """Yields each part with a name for its ranks, its libraries and each rank's settings."""
    both = [arguments.ccl, arguments.nccl]
    if arguments.wire:
        for shape in arguments.shapes:
            yield "wire", shape, both, wire_settings(arguments.wire, shape)
        return
    yield "tcp", 2, both, [sharing_settings(TCP_BLOCKS)] * 2
    for ranks in arguments.ranks:
        yield "features", ranks, [arguments.ccl], [SURVIVE_ABORTS] * ranks
        yield "symmetric", ranks, [arguments.ccl], [{}] * ranks
        yield "training", ranks, both, [sharing_settings(128 // ranks)] * ranks
    yield "death", 2, [arguments.ccl], [{"TORCH_NCCL_BLOCKING_WAIT": "1"}] * 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ccl", type=Path, required=True, help="ccl's libnccl.so.2")
    parser.add_argument("--nccl", type=Path, help="NVIDIA's, 2.30 or later, for timed parts")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--wire", type=Path, help="the plugin that is built from wire.cu")
    parser.add_argument("--shapes", nargs="+", default=["2x1", "2x2"], help="hosts x ranks on it")
    parser.add_argument("--deadline", type=int, default=DEADLINE_SECONDS, help="seconds a job")
    arguments = parser.parse_args()

    planned = [job for job in plan_jobs(arguments) if job[0] in arguments.parts]
    if not planned or any(None in libraries for _, _, libraries, _ in planned):
        parser.error("these parts need --nccl, or do not go with --wire as given")

    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {
            (part, ranks): [Job(part, library, scratch, settings) for library in libraries]
            for part, ranks, libraries, settings in planned
        }
        for job in sum(jobs.values(), []):
            job.await_start()
        for (part, ranks), pair in jobs.items():
            results = [job.run(arguments.deadline) for job in pair]
            for name, passed in compare_results(part, ranks, results):
                print(f"test {part}_on_{ranks}::{name} ... {VERDICTS[passed]}", flush=True)
                outcomes.append(passed)
    passed, failed, ignored = map(outcomes.count, VERDICTS)
    verdict = VERDICTS[not failed]
    print(f"test result: {verdict}. {passed} passed; {failed} failed; {ignored} ignored")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
