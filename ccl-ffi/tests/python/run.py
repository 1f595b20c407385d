"""Runs the collectives of stock JAX or CuPy on ccl, with a process for each rank.

All ranks share the first GPU, so run this under MPS.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

CLIENTS = ("jax", "cupy")
# Long enough for a cold start: only a hang should reach it.
DEADLINE_SECONDS = 120


def is_on_ccl(log):
    """Whether the client has made communicators, and ccl made them all."""
    made = [line for line in log.read_text().splitlines() if "Init COMPLETE" in line]
    return len(made) > 0 and all("INFO ccl communicator" in line for line in made)


def run_rank(client, folder, rank, ranks, port):
    """Notes each check as it starts and once it has passed, so that a hang has a name."""
    module = importlib.import_module(f"on_{client}")
    with (
        (folder / f"checks.{rank}").open("w", buffering=1) as notes,
        module.job(rank, ranks, port) as job,
    ):
        for check in module.CHECKS:
            print(check.__name__, "FAILED", file=notes)
            try:
                check(job)
                print(check.__name__, "ok", file=notes)
            except Exception:
                traceback.print_exc()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ends_well(process, deadline):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0, deadline - time.monotonic()))
    # CuPy's store is a process of its own.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait() == 0


def run_job(client, library, ranks, seconds, folder):
    """Yields each check's name, and whether it passed on every rank."""
    port, logs = free_port(), [folder / f"log.{rank}" for rank in range(ranks)]
    processes = []
    for rank, log in enumerate(logs):
        log.touch()
        settings = {
            "LD_PRELOAD": str(library.resolve()),
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": str(log),
        }
        words = [sys.executable, "-B", __file__, "rank", client, folder, rank, ranks, port]
        processes.append(
            subprocess.Popen(map(str, words), env=os.environ | settings, start_new_session=True)
        )
    deadline = time.monotonic() + seconds
    ended_well = [ends_well(process, deadline) for process in processes]
    for log in logs:
        for warning in [line for line in log.read_text().splitlines() if " WARN " in line][:20]:
            print(warning)

    notes = [path.read_text().splitlines() for path in sorted(folder.glob("checks.*"))]
    for name in dict.fromkeys(line.split()[0] for lines in notes for line in lines):
        yield name, sum(f"{name} ok" in lines for lines in notes) == ranks
    yield "ccl_is_loaded", all(map(is_on_ccl, logs))
    yield "exits_cleanly", all(ended_well)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ccl", type=Path, required=True, help="ccl's libnccl.so.2")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--deadline", type=int, default=DEADLINE_SECONDS, help="seconds a job")
    arguments = parser.parse_args()

    outcomes = []
    for client in arguments.clients:
        if not importlib.util.find_spec(client):
            print(f"test {client} ... ignored, as it is not installed")
            outcomes.append("ignored")
            continue
        for ranks in arguments.ranks:
            with tempfile.TemporaryDirectory() as folder:
                checks = run_job(client, arguments.ccl, ranks, arguments.deadline, Path(folder))
                for name, passed in checks:
                    outcomes.append("ok" if passed else "FAILED")
                    print(f"test {client}_on_{ranks}::{name} ... {outcomes[-1]}", flush=True)
    passed, failed, ignored = map(outcomes.count, ("ok", "FAILED", "ignored"))
    verdict = "FAILED" if failed else "ok" if passed else "skipped"
    print(f"test result: {verdict}. {passed} passed; {failed} failed; {ignored} ignored")
    sys.exit(verdict != "ok")


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        run_rank(sys.argv[2], Path(sys.argv[3]), *map(int, sys.argv[4:]))
    else:
        main()
