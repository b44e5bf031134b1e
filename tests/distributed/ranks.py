"""What each of the two processes runs."""

import datetime
import fnmatch
import inspect
import os
import time
import traceback

import torch
import torch.distributed as dist


def main(rank, store):
    """OPIR_TEST_CASES, a glob, picks cases by name."""
    # To a file: a rank blocked on a full pipe would stall the other.
    log = open(f"{store}.{rank}.log", "w", buffering=1)  # noqa: SIM115
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=300), world_size=2, rank=rank)
    from tests.distributed import models, ops

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    failed = False
    for name, case in [*inspect.getmembers(ops), *inspect.getmembers(models)]:
        if name.startswith("case_") and fnmatch.fnmatch(name, os.environ.get("OPIR_TEST_CASES", "*")):
            torch.manual_seed(0)
            torch.compiler.reset()
            start = time.monotonic()
            try:
                case(mesh)
                print(f"rank {rank}: {name} passed in {time.monotonic() - start:.1f} s", file=log)
            except Exception:
                failed = True
                print(f"rank {rank}: {name} FAILED\n{traceback.format_exc()}", file=log)
    print("some failed" if failed else "all passed", file=log)
    dist.barrier()
    os._exit(failed)  # gloo's threads can abort the interpreter while it shuts down
