"""A process that imports the compilers once, and then runs each line of its input in a new child.

A line names a function of `cached_model`, its arguments and its environment. The answer is a line too.
"""

import json
import os
import sys
import tempfile
import traceback

# Keeps these imports from starting CUDA, which a forked child could then not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch._inductor.compile_fx  # noqa: F401


def child(job, result, log):
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    try:
        os.environ.update(job["environment"])
        from tests.faults import cached_model

        json.dump(getattr(cached_model, job["function"])(**job["arguments"]), result)
        result.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as result, tempfile.TemporaryFile("w+") as log:
            pid = os.fork() or child(json.loads(line), result, log)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            result.seek(0), log.seek(0)
            print(json.dumps([status, json.loads(result.read() or "null"), log.read()]), flush=True)
