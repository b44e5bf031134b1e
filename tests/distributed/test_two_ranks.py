import sys

import pytest
import torch

from tests.helpers import start_python

RANK = "from tests.distributed.ranks import main; main({rank}, {store!r})"


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on Linux")
@pytest.mark.slow
def test_two_ranks_that_share_a_cache_match_one_process(tmp_path):
    """Every case in `ops` and `models`, in one launch. Both ranks inherit this process's compile cache."""
    settings = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "TRITON_INTERPRET": 1,
    }
    ranks = [start_python(RANK.format(rank=rank, store=str(tmp_path / "store")), **settings) for rank in range(2)]
    try:
        for process in ranks:
            process.wait(timeout=900)
    finally:
        for process in ranks:
            process.kill()
    logs = "\n".join(log.read_text() for log in sorted(tmp_path.glob("store.*.log")))
    assert [process.returncode for process in ranks] == [0, 0], logs + ranks[0].communicate()[1][-2000:]
    assert logs.count("all passed") == 2
