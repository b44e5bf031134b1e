"""Eight threads, each under its own priority, make their first calls at once."""

# ruff: noqa: F811
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import opir
from opir import OpirError, _torch, ir
from opir.dispatch import plugins
from opir.ir import ops, registry
from opir.runtime.fingerprint import fingerprint
from tests.helpers import DEVICE, add_marked, assert_agrees, randn, scale_op, unique
from tests.ir.fixtures import forget_new_ops, install  # noqa: F401
from tests.runtime.models import Lambda, make

THREADS = range(8)
PATIENCE = 120
"""Seconds after which a wait counts as a deadlock."""
FULLGRAPH_MAY_OVERLAP = torch.__version__ < "2.13"
"""From then on, `fullgraph` calls on two threads at once can raise (docs/limits.md)."""


def together(work):
    """`work(n)` on each thread, with the interpreter switching between them as often as it can."""
    start, interval = threading.Barrier(len(THREADS), timeout=PATIENCE), sys.getswitchinterval()

    def run(n):
        start.wait()
        with torch.no_grad():
            return work(n)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(THREADS)) as pool:
            return list(pool.map(run, THREADS))
    finally:
        sys.setswitchinterval(interval)


def on_another_thread(function, *args):
    return ThreadPoolExecutor(1).submit(function, *args).result(PATIENCE)


@pytest.fixture(scope="module", autouse=True)
def fake_mode_on_the_main_thread():
    """With no GPU, a CUDA build of PyTorch 2.11 crashes once the first thread to enter a fake mode has ended."""
    with torch._subclasses.FakeTensorMode():
        pass


def marked_op():
    """Its provider `p<n>` adds `n + 1`."""
    op = scale_op()
    for n in THREADS:
        add_marked(op, f"p{n}", n + 1)
    return op


def zeros(count=2):
    return torch.zeros(count, device=DEVICE)


def test_first_calls_of_ops_and_composed_ops():
    fresh, x = [marked_op() for _ in range(20)], zeros()

    def work(n):
        seen = set()
        for op in fresh:
            with ir.set_priority([f"p{n}"], strict=True), ir.enable_torch_wrap(n % 2):
                seen.add((op(x)[0].item(), ir.compose(op, op)(x)[0].item(), op.inplace(zeros())[0].item()))
        return seen

    assert together(work) == [{(n + 1, 3 * (n + 1), n + 1)} for n in THREADS]


def test_providers_are_registered_while_others_dispatch():
    op, x = scale_op(), zeros()

    def work(n):
        seen = set()
        for _ in range(20):
            name = add_marked(op, unique(f"late{n}"), n).provider
            with ir.set_priority([name], strict=True):
                seen.add((op(x)[0].item(), name in op.supported_providers()))
        return seen

    assert together(work) == [{(n, True)} for n in THREADS]


def test_a_composed_op_is_never_seen_without_its_kernels(monkeypatch):
    seen, add = [], registry.add
    monkeypatch.setattr(registry, "add", lambda op: (seen.append(list(op.impls)), add(op)))
    ir.compose(ir.compose(ops.gelu_and_mul, ops.gelu_and_mul), ir.compose(ops.residual_add, ops.gelu_and_mul))
    assert seen[-1] == ["native", "cuda", "triton"]


def test_first_launches_of_the_built_in_kernels(cuda_or_stand_in):
    # Triton's interpreter is not made for threads.
    names = ["cuda", "native", *["triton"] * (DEVICE == "cuda")]
    fused = ir.compose(ops.rms_norm, ops.residual_add)
    calls = [
        (op, op.generate_inputs(3, 88, torch.float32, DEVICE))
        for op in (ops.rms_norm, ops.gelu_and_mul, ops.rotary_embedding)
    ]
    calls.append((fused, (*calls[0][1], randn(3, 88, dtype=torch.float32))))
    compiled = opir.compile(lambda x, weight, eps: ops.rms_norm(x, weight, eps), fullgraph=FULLGRAPH_MAY_OVERLAP)

    def work(n):
        with ir.set_priority([names[n % len(names)]], strict=True):
            served = {op.dispatch(*args).provider for op, args in calls}
            return served, [op(*args) for op, args in calls], compiled(*calls[0][1])

    for n, (served, results, lowered) in enumerate(together(work)):
        assert served == {names[n % len(names)]}
        for (op, args), result in zip([*calls, calls[0]], [*results, lowered], strict=True):
            assert_agrees(op, result, op.native(*args))
    assert {report.selections[0].provider for report in opir.reports(compiled)} == set(names)


def test_explain_follows_a_graph_break_after_fullgraph_calls_have_overlapped():
    entered, leave = ([threading.Event() for _ in range(2)] for _ in range(2))

    def waiting(n):
        def run(*args):
            entered[n].set()
            assert leave[n].wait(PATIENCE)
            return [zeros()]

        return torch.compile(lambda x: x + 1, backend=lambda *_: run, fullgraph=True)

    # The first to enter is the first to leave.
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for n in range(2):
            calls.append(pool.submit(waiting(n), zeros()))
            assert entered[n].wait(PATIENCE)
        for event, call in zip(leave, calls, strict=True):
            event.set()
            call.result()

    def broken(x):
        torch._dynamo.graph_break()
        return ops.silu_and_mul(x)

    assert len(opir.explain(broken, zeros()).selections) == 1


def test_explain_leaves_alone_what_another_thread_compiles_meanwhile():
    compiled, x = opir.compile(lambda x: OP(x)), zeros()

    @torch.compiler.disable
    def model():
        on_another_thread(compiled, x)

    with opir.compilation_counter.expect(num_graphs_seen=1):
        opir.explain(model)
        compiled(x)


@pytest.mark.slow
def test_threads_explain_one_function_with_a_graph_break():
    def broken(x):
        x = OP(x)
        torch._dynamo.graph_break()
        return OP(x)

    def work(n):
        with OP.set_priority([f"p{n}"]):
            return [selection.provider for _ in range(4) for selection in opir.explain(broken, zeros()).selections]

    assert together(work) == [[f"p{n}"] * 8 for n in THREADS]


def _shared(compile):
    def prepare(op):
        compiled = compile(lambda x: op(x))
        return lambda n: compiled

    return prepare


@pytest.fixture
def no_overlapping_fullgraph_calls(request):
    """With saved starts, the default, a decorated module makes none."""
    if not FULLGRAPH_MAY_OVERLAP:
        request.getfixturevalue("saved_starts")


# Without `fullgraph`, whose count of frames PyTorch shares between threads (docs/limits.md).
WAYS = {
    "stock": _shared(torch.compile),
    "shared_backend": _shared(lambda f: torch.compile(f, backend="opir")),
    "one_backend": _shared(opir.compile),
    "own_backends": lambda op: lambda n: opir.compile(lambda x: op(x)),
    "decorated": _shared(lambda f: make(Lambda, f)),
    "unguarded": _shared(lambda f: make(Lambda, f, check_guards=False)),
}
OP = marked_op()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_first_calls_of_compiled_functions(way, no_overlapping_fullgraph_calls):
    compiled_for, x = WAYS[way](OP), zeros()

    def work(n):
        with OP.set_priority([f"p{n}"], strict=True):
            compiled = compiled_for(n)
            return {compiled(x)[0].item() for _ in range(200)}

    with opir.compilation_counter.expect(num_graphs_seen=0 if way == "stock" else len(THREADS)):
        assert together(work) == [{n + 1} for n in THREADS]


def test_an_argument_may_be_marked_while_its_fingerprint_is_taken():
    """A compile on another thread marks the tensors of its call, which the two threads may share."""
    x = zeros()
    x.first, x.second = 1, 2
    before = fingerprint(x).values

    def marking(name, held):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return True

    assert fingerprint(x, counts=marking).values == before


def test_a_tensor_keeps_its_attributes_at_every_moment_of_a_compile():
    x, seen = zeros(), set()
    x.scale = 2
    with _torch.varying([(x, 0)], oblivious=False):
        # Another thread may look between any two calls.
        sys.setprofile(lambda *_: seen.add(vars(x).get("scale")))
    sys.setprofile(None)
    assert seen == {2} and vars(x) == {"scale": 2}


@pytest.mark.parametrize("check_guards", [True, False])
def test_threads_that_need_the_same_graph_compile_it_once(check_guards, no_overlapping_fullgraph_calls):
    model, x = make(Lambda, lambda x: OP(x), check_guards=check_guards), zeros()

    def work(n):
        with OP.set_priority([f"p{n % 2}"]):
            return model(x)[0].item()

    with opir.compilation_counter.expect(num_graphs_seen=2):
        assert together(work) == [n % 2 + 1 for n in THREADS]


def during_a_compile(action, x):
    """Compile a new module for `x`, and call `action` at least once in the middle of that."""
    op = scale_op()

    def supports_args(*_):
        action()
        return True

    add_marked(op, "asked", 1, supports_args=supports_args)
    make(Lambda, lambda x: op(x), priority=["asked"])(x)


@torch.no_grad()
def test_a_compile_on_one_thread_changes_nothing_on_another():
    served, x, h = make(Lambda, lambda x: OP(x), priority=["p4"]), zeros(), randn(4, 16)
    served(x)
    seen = []

    @torch.no_grad()
    def other_thread():
        with pytest.raises(OpirError, match="twice"):
            ops.fused_add_rms_norm.inplace(h[:, :8], h[:, 4:12], None, 1e-6)
        return served(x)[0].item()

    during_a_compile(lambda: seen.append(on_another_thread(other_thread)), x)
    assert set(seen) == {5}


@pytest.mark.parametrize("check_guards", [True, False])
@torch.no_grad()
def test_an_empty_batch_does_not_wait_for_another_threads_compile(check_guards):
    model, seen = make(Lambda, lambda x: x + 1, check_guards=check_guards), []
    during_a_compile(lambda: seen.append(on_another_thread(model, zeros(0)).shape), zeros())
    assert set(seen) == {(0,)}


@opir.support_torch_compile(dynamic_arg_dims={"x": 1})
class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = {}

    def forward(self, x, name=None):
        if name and name not in self.counts:
            self.counts[name] = x.new_zeros(())
        return x + (self.counts[name].add_(1) if name else 3)


@torch.no_grad()
def test_another_threads_marks_do_not_make_a_module_seem_to_change_itself():
    """It would keep the graphs of its first calls from then on, and they set the count up anew at each call."""
    model, x = make(Counting, check_guards=False), torch.zeros(3, 4, device=DEVICE)

    def call_beside_a_compile(pool):
        calls = []

        def call_once():
            if not calls:
                calls.append(pool.submit(torch.no_grad()(model), x))
                wait(calls, timeout=0.5)  # time for it to find that its guards fail

        during_a_compile(call_once, x)
        return calls[0].result(PATIENCE)[0, 0].item()

    with ThreadPoolExecutor(1) as pool:
        assert [call_beside_a_compile(pool) for _ in range(2)] == [3, 3]
    assert [model(x, "calls")[0, 0].item() for _ in range(4)] == [1, 2, 3, 4]


def test_a_plugin_loads_once(install):
    op, x = scale_op(), zeros()
    names = [install(op, "def register(): add()", ":register") for _ in range(4)]

    def work(n):
        with ir.set_priority([names[n % 4]], strict=True):
            return op.dispatch(x).provider, op(x)[0].item()

    assert together(work) == [(names[n % 4], 7) for n in THREADS]


class WatchedLock:
    """Says when a second thread has come for it."""

    def __init__(self):
        self.lock, self.wanted = threading.RLock(), threading.Event()

    def __enter__(self):
        if not self.lock.acquire(blocking=False):
            self.wanted.set()
            self.lock.acquire()

    def __exit__(self, *_):
        self.lock.release()


@pytest.fixture
def lock(monkeypatch):
    monkeypatch.setattr(plugins, "_LOCK", WatchedLock())
    return plugins._LOCK


def test_a_plugin_is_never_seen_half_loaded(install, lock):
    first, second, pool, others = scale_op(), scale_op(), ThreadPoolExecutor(1), []

    def call():
        with ir.set_priority([name]):
            return second(zeros())[0].item()

    def halfway():
        others.append(pool.submit(call))
        others[0].add_done_callback(lambda _: lock.wanted.set())
        lock.wanted.wait(PATIENCE)

    first.halfway = halfway
    name = install(first, f"add()\nop.halfway()\nop = registry.find({second.name!r})\nadd()")
    assert (call(), others[0].result(PATIENCE)) == (7, 7)


def test_a_plugin_may_be_imported_on_one_thread_while_another_asks_for_it(install, lock):
    op, importing, asked = scale_op(), threading.Event(), threading.Event()
    op.halfway = lambda: (importing.set(), asked.wait(PATIENCE))
    name = install(op, "op.halfway()\nadd()\nop.set_default([__name__])")

    def ask():
        importing.wait(PATIENCE)
        with lock:
            asked.set()
            plugins.load(name)

    # Daemons, so that a deadlock fails this test and does not hang the rest.
    threads = [threading.Thread(target=job, daemon=True) for job in (lambda: __import__(name), ask)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert op(zeros())[0] == 7
    assert not any(thread.is_alive() for thread in threads)


def test_an_fx_trace_on_another_thread_fails_no_guard():
    model, x = make(Lambda, lambda x: x * 2), zeros()
    model(x)

    def traced(y):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(_torch.compiled_for, model.forward._source, model, (x,), {}).result())
        return y

    found = []
    torch.fx.symbolic_trace(traced)
    assert [entry is not None for entry in found] == [True]
