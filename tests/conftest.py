import itertools
import logging
import os

import hypothesis
import pytest
import torch

# Triton reads this once, when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# The graphs here are small, and a pool of compilers for each test worker costs more than it saves.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Otherwise each process that compiles starts several more, which import PyTorch to try the CPU's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.pop("OPIR_PRIORITY", None)
# Otherwise a test would load what an earlier one has compiled. The fixture `saved_starts` turns them on.
os.environ.setdefault("OPIR_SAVED_STARTS", "0")

from opir import _torch, ir
from opir.dispatch import priority, table
from opir.hf import generate
from opir.ir import ops, registry
from opir.providers import cuda
from opir.providers.skeletons.many import ManyRowsKernels
from opir.providers.skeletons.provider import RowKernels
from opir.providers.skeletons.updating import UpdatingKernels
from tests.helpers import add_marked, scale_op

PROVIDERS = ops.rms_norm.supported_providers()


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="run each property test with this many seeds")


def pytest_generate_tests(metafunc):
    if "for_all" in metafunc.fixturenames:
        metafunc.parametrize("for_all", range(metafunc.config.option.seeds), indirect=True, ids="seed{}".format)


def pytest_configure(config):
    logging.getLogger("torch.__trace").disabled = True  # it would bury each failure's output
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(torch.get_num_threads() // workers, 1))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    with _torch.following_graph_breaks():
        yield
    # Test workers share one GPU.
    if torch.cuda.is_available() and torch.cuda.memory_reserved() > 1 << 31:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def eager_prompts(monkeypatch):
    """A compiled prompt would double the time of each test of `accelerate`. tests/hf/test_prompt.py turns it on."""
    monkeypatch.setattr(generate, "_COMPILES_PROMPT", False)


@pytest.fixture
def saved_starts(monkeypatch, tmp_path):
    """An empty cache folder, for this process and those that it starts."""
    monkeypatch.setenv("OPIR_SAVED_STARTS", "1")
    monkeypatch.setenv("OPIR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def for_all(request):
    """`for_all(strategy, check, examples=n)` calls `check` on seeded draws. A seed is a test, so workers share them."""
    seeds = itertools.count(request.param, 1 << 16)

    def run(strategy, check, *, examples):
        settings = hypothesis.settings(
            max_examples=examples, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        hypothesis.seed(next(seeds))(settings(hypothesis.given(strategy)(lambda drawn: check(drawn))))()

    return run


@pytest.fixture(params=PROVIDERS)
def provider(request):
    """Each provider that runs here, with native behind it."""
    with ir.set_priority([request.param]):
        yield request.param


@pytest.fixture(params=[name for name in PROVIDERS if name != "native"])
def kernel(request):
    """Each kernel provider that runs here. Falling back is an error, so a test cannot pass on native."""
    with ir.set_priority([request.param], strict=True):
        yield request.param


@pytest.fixture
def native():
    with ir.set_priority(["native"]):
        yield


@pytest.fixture
def without_onednn(monkeypatch):
    """PyTorch hands only a contiguous GELU to oneDNN. Its last bit differs, and with AVX-512 it overflows early."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture
def environment(monkeypatch):
    """Sets `OPIR_PRIORITY`, which a process reads only once."""

    def forget():
        priority._environment.cache_clear()
        table.forget_orders()

    yield lambda text: (monkeypatch.setenv("OPIR_PRIORITY", str(text)), forget())
    monkeypatch.delenv("OPIR_PRIORITY")
    forget()


@pytest.fixture
def op():
    """A new op whose providers "a" and "b" add 1 and 2."""
    op = scale_op()
    add_marked(op, "a", 1)
    add_marked(op, "b", 2)
    return op


@pytest.fixture
def cuda_or_stand_in():
    """Without a GPU, `cuda` still takes and declines calls as it would on one, and native computes them."""
    if torch.cuda.is_available():
        yield
        return

    def forget():
        table.forget_orders()
        for op in registry.all_ops():
            if "cuda" in op.impls:
                vars(op.impls["cuda"]).pop("availability", None)

    def prepare(kernels, args, targets):
        if kernels.provider is not cuda.PROVIDER:
            return real(kernels, args, targets)
        return None if targets else kernels.op.impls["native"].runner(args)

    real = RowKernels.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "gpu_availability", lambda: True)
        patch.setattr(cuda.PROVIDER, "runs_on", lambda device: True)
        for kernels in (RowKernels, UpdatingKernels, ManyRowsKernels):
            patch.setattr(kernels, "prepare", prepare)
        forget()
        yield
    forget()
