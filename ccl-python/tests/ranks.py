"""Runs a test on several ranks. They are forked, so PyTorch is imported only once."""

import faulthandler
import inspect
import multiprocessing
import os
import signal
import tempfile
import time

# Only a hang should reach it.
DEADLINE_SECONDS = 120


def run(size, body, killed=(), deadline=DEADLINE_SECONDS):
    """Calls `body(rank, folder)` in `size` processes, of which those in `killed` must be killed."""

    def main(rank, folder):
        faulthandler.dump_traceback_later(deadline - 1, file=2)
        os.environ.update(
            CCL_RANK=str(rank),
            CCL_WORLD_SIZE=str(size),
            CCL_ROOT=f"file:{folder}/root",
            NCCL_SOCKET_IFNAME="lo",
            GLOO_SOCKET_IFNAME="lo",
        )
        body(rank, folder)

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in processes:
            process.start()
        end = time.monotonic() + deadline
        for process in processes:
            process.join(max(end - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
    assert codes == [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]


def decorator(join):
    """Makes a decorator for tests whose first argument is what `join` yields on each rank."""

    def on_ranks(size, killed=(), **options):
        def decorate(test):
            def outer(**arguments):
                def body(rank, folder):
                    with join(rank, size, folder, **options) as joined:
                        test(joined, **arguments)

                run(size, body, killed)

            parameters = list(inspect.signature(test).parameters.values())[1:]
            outer.__signature__ = inspect.Signature(parameters)
            return outer

        return decorate

    return on_ranks


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until(condition):
    while not condition():
        time.sleep(0.002)
