"""One rank of a job that compare.py starts."""

import faulthandler
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import SkipTest

import features
import symmetric
import torch
import torch.distributed as dist
import training


def library_in_use(folder):
    """The library whose log tells of the communicator that PyTorch has made."""
    log = (folder / f"log.{os.getpid()}").read_text()
    assert "Init COMPLETE" in log, log
    return "ccl" if "INFO ccl communicator" in log else "nccl"


def run_checks(checks, save, outcomes):
    for check in checks:
        outcomes[check.__name__] = False
        save()
        try:
            check()
            outcomes[check.__name__] = True
        except SkipTest as reason:
            print(f"{check.__name__} is skipped: {reason}")
            outcomes[check.__name__] = None
        except Exception:
            traceback.print_exc()
    return False not in outcomes.values()


def main(part, folder, rank, ranks):
    # The wire works only on the first GPU.
    device = torch.device("cuda", 0 if part == "wire" else rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if part in ("features", "symmetric", "death"):
        torch.set_default_device(device)
    else:
        training.warm_up()
    if part == "tcp":
        os.environ["NCCL_HOSTID"] = f"host {rank}"
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    faulthandler.dump_traceback_later(int(input()), exit=True)

    findings = {"checks": {}, "losses": {}, "milliseconds": {}}

    def save():
        if rank == 0:
            (folder / "findings.json").write_text(json.dumps(findings))

    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, device_id=device)
    dist.barrier()
    findings["library"] = library_in_use(folder)
    passed = True
    if part == "features":
        passed = run_checks(features.CHECKS, save, findings["checks"])
    elif part == "symmetric":
        symmetric.start()
        passed = run_checks(symmetric.CHECKS, save, findings["checks"])
    elif part == "death":
        passed = run_checks([features.a_lost_rank_is_named], save, findings["checks"])
    elif part == "tcp":
        training.over_tcp(findings["milliseconds"])
    elif part == "wire":
        training.on_the_wire(findings["losses"], findings["milliseconds"], save)
    else:
        training.on_one_host(findings["losses"], findings["milliseconds"])
    save()
    dist.destroy_process_group()
    sys.exit(not passed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
