"""Runs the CPU cases of PyTorch's `distributed_test.py` on Gloo and on ccl.

Every case is tried on Gloo, also those meant for other back ends. Where a case asks for Gloo by name, ccl's run
gets ccl. It fails unless ccl passes all that Gloo passes, except the cases listed here.
"""

import argparse
import contextlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import unittest
import warnings

os.environ.update(BACKEND="gloo", WORLD_SIZE="4", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

import ccl.torch  # noqa: E402, F401

DEADLINE_SECONDS = 90
SKIP_CODES = {it.exit_code for it in common_distributed.TEST_SKIPS.values()}

# Each key is a part of the names of the cases that it excuses.
DIFFERENCES = {}
if "only implemented for GLOO" in inspect.getsource(dist.monitored_barrier):
    DIFFERENCES["monitored_barrier"] = "this PyTorch refuses it to every back end but Gloo"


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


def run_rank(backend, rank, name, folder, pipe):
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    warnings.simplefilter("ignore", FutureWarning)

    def on_backend(make):
        def replaced(*arguments, **options):
            if options.get("backend") == "gloo":
                options["backend"] = backend
            return make(*arguments, **options)

        return replaced

    dist.init_process_group = on_backend(dist.init_process_group)
    dist.new_group = on_backend(dist.new_group)
    # The other cases read this to choose their steps, and must take Gloo's.
    if name == "test_get_backend":
        distributed_test.BACKEND = backend
    distributed_test.INIT_METHOD = f"file://{folder}/init_dir/store"
    Cases._run(rank, name, f"{folder}/store", pipe)


def run_case(backend, name):
    """Returns "passed", "skipped" or "failed", and what the ranks printed."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{folder}/{part}")
        pipes = [fork.Pipe() for _ in range(int(os.environ["WORLD_SIZE"]))]
        processes = [
            fork.Process(target=run_rank, args=(backend, rank, name, folder, pipe[1]))
            for rank, pipe in enumerate(pipes)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + DEADLINE_SECONDS
        while running := [it.sentinel for it in processes if it.is_alive()]:
            if time.monotonic() > deadline or any(it.exitcode for it in processes):
                break
            multiprocessing.connection.wait(running, 1)
        codes = {it.exitcode for it in processes}
        for process in processes:
            process.kill()
            process.join()
        with contextlib.suppress(FileNotFoundError), open(f"{folder}/log") as log:
            printed = log.read()
    return "passed" if codes == {0} else "skipped" if codes & SKIP_CODES else "failed", printed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the cases to run")
    only = parser.parse_args().only
    common_utils.SEED = 0
    names = unittest.defaultTestLoader.getTestCaseNames(Cases)
    names = [name for name in names if not only or any(it in name for it in only)]
    counts = dict.fromkeys(["passed", "failed", "differ", "skipped", "failed on Gloo"], 0)
    for name in names:
        outcome, _ = run_case("gloo", name)
        if outcome == "failed":
            print(f"{name} fails on Gloo", flush=True)
        if outcome != "passed":
            counts["skipped" if outcome == "skipped" else "failed on Gloo"] += 1
            continue
        outcome, printed = run_case("ccl", name)
        reason = next((why for part, why in DIFFERENCES.items() if part in name), None)
        if outcome == "passed":
            counts["passed"] += 1
        elif reason:
            counts["differ"] += 1
            print(f"{name} differs: {reason}", flush=True)
        else:
            counts["failed"] += 1
            print(f"{name} {outcome.upper()}\n{printed[-1500:]}", flush=True)
    print(f"PyTorch {torch.__version__}: {counts}")
    verdict = "FAILED" if counts["failed"] else "ok"
    print(f"test result: {verdict}. {counts['passed']} passed; {counts['failed']} failed")
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
