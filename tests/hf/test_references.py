"""Models whose functions have kernels from another package, as hybrids do where `fla` is installed."""

import concurrent.futures
import gc
import sys
import threading
import types

import pytest
import torch
from transformers.integrations import hub_kernels

import opir
from opir import _torch
from opir.hf import references
from opir.hf.references import reference_functions
from tests.hf import families
from tests.hf.models import assert_same_tokens, fast, stock


@pytest.fixture
def with_kernel(monkeypatch):
    """Wraps a reference function as transformers does, beside a package whose kernel Dynamo cannot trace."""

    def wrap(reference, kernel):
        package = types.ModuleType("some_kernels")
        package.kernel = torch.compiler.disable(kernel)
        monkeypatch.setitem(sys.modules, package.__name__, package)
        return hub_kernels.use_kernel_func_from_hub_with_fallback("kernel", package.__name__)(reference)

    return wrap


@pytest.fixture
def which(with_kernel):
    """Says which of its two implementations runs."""
    function = with_kernel(lambda x: x + 0, lambda x: x + 1)
    return lambda: ("reference", "kernel")[int(function(torch.zeros(())))]


def test_the_reference_runs_only_within_the_outermost_block(which):
    before = dict(vars(hub_kernels))
    assert which() == "kernel"
    with reference_functions():
        with reference_functions():
            assert which() == "reference"
        assert which() == "reference"
    assert which() == "kernel"
    assert vars(hub_kernels) == before


def test_other_threads_keep_the_kernel_and_do_not_end_the_block(which):
    def in_own_block():
        with reference_functions():
            return which()

    with concurrent.futures.ThreadPoolExecutor(1) as other, reference_functions():
        assert other.submit(which).result() == "kernel"
        assert other.submit(in_own_block).result() == "reference"
        assert which() == "reference"


def test_an_interrupt_at_any_line_leaves_the_kernel_in_use(which, monkeypatch):
    # Unlike a signal, a tracer can raise just before a lock's release.
    monkeypatch.setattr(references, "_LOCK", threading.RLock())
    before, code = dict(vars(hub_kernels)), reference_functions.__wrapped__.__code__

    def is_interrupted_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            lines -= event == "line"
            if lines < 0:
                raise KeyboardInterrupt
            return trace

        outer = sys.gettrace()
        sys.settrace(lambda frame, *_: trace if frame.f_code is code else None)
        try:
            with reference_functions():
                return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(outer)

    lines = 0
    while is_interrupted_after(lines):
        lines += 1
        gc.collect(0)
        assert which() == "kernel"
    assert lines > 10
    assert vars(hub_kernels) == before


def test_a_trace_of_the_reference_is_guarded_on_a_block_and_runs_without_one(with_kernel):
    function, x = with_kernel(lambda x: x + 0, lambda x: x + 1), torch.zeros(())
    holder = types.SimpleNamespace(function=function)

    def step(holder, x):
        return holder.function(x)

    with reference_functions():
        torch.compile(step, backend="eager", fullgraph=True)(holder, x)
    assert _torch.compiled_for(step, holder, x) is None
    with reference_functions():
        found = _torch.compiled_for(step, holder, x)
    assert (found(holder, x), step(holder, x)) == (0, 1)


@pytest.mark.slow
def test_the_prompt_runs_a_packages_kernel_and_the_step_lifts_the_reference(with_kernel, monkeypatch, no_inductor):
    model, calls = families.build("qwen3_5"), []
    source = sys.modules[type(model).__module__]
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(source, name, with_kernel(*counted(getattr(source, name), calls)))
    expected = stock(model, **families.prompt(), max_new_tokens=4)
    assert calls == [families.PROMPT_LENGTH, 1, 1, 1]

    calls.clear()
    opir.hf.accelerate(model)
    for _ in range(2):
        assert fast(model, **families.prompt(), max_new_tokens=4).tolist() == expected.tolist()
    assert calls == [families.PROMPT_LENGTH] * 2
    (report,) = opir.hf.reports(model)
    assert any("gated_delta_rule" in selection.op for selection in report.selections)

    # A function of the user's around the wrapper is traced with it.
    wrapper = source.torch_recurrent_gated_delta_rule

    def negated(*args, **kwargs):
        attended, state = wrapper(*args, **kwargs)
        return -attended, state

    monkeypatch.setattr(source, "torch_recurrent_gated_delta_rule", negated)
    assert assert_same_tokens(model, **families.prompt(), max_new_tokens=4).tolist() != expected.tolist()


def counted(function, calls):
    """The function as a reference, and as a kernel that notes how many tokens each call has."""

    def reference(*args, **kwargs):
        return function(*args, **kwargs)

    def kernel(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
        calls.append(q.shape[1])
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return function(q, k, v, g=g, beta=beta, initial_state=initial_state, **options)

    return reference, kernel
