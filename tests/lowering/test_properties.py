"""A compiled program does what eager does, whatever lies between the lines that a rule matches."""

import collections
import contextlib
import functools
import itertools
import re
import warnings

import attrs
import hypothesis
import pytest
import torch
from torch.autograd import forward_ad

import opir
from opir import _torch
from opir.tools.explain import Explainer
from tests.helpers import DEVICE, assert_identical, without_inductor
from tests.lowering import hidden
from tests.lowering.programs import BLOCKS, DECODE, PREFILL, SPLITS, Program, Setting, programs

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")

WIDENED_LAYER_NORM = re.compile(r"F\.layer_norm\((\w+), \(64,\), eps=0\.01\)")


def with_tangents(function):
    def run(x, *others):
        with forward_ad.dual_level():
            results = map(forward_ad.unpack_dual, function(forward_ad.make_dual(x * 1, x.cos()), *others))
            return [part * 1 for result in results for part in result if part is not None]

    return run


def batched(function):
    def run(x, y, *others):
        return torch.vmap(lambda x, y: function(x, y, *others))(torch.stack([x, y]), torch.stack([y, -x]))

    return run


def observe(program, backend=None, dtype=None, spared=(), **options):
    """The results, the inputs after the call, and the gradients. No hidden state reaches the inputs at `spared`."""
    setting = program.setting
    transform = {"forward AD": with_tangents, "vmap": batched}.get(setting.mode, lambda same: same)
    function = transform(functools.partial(program.function(), **setting.keywords()))
    inputs = setting.inputs(dtype)
    weights = [tensor for tensor in inputs if tensor.requires_grad]
    if backend:
        torch.compiler.reset()
        function = torch.compile(function, backend=backend, dynamic=False, **options)
        if setting.dynamic:
            torch._dynamo.maybe_mark_dynamic(inputs[0], 0)
            torch._dynamo.maybe_mark_dynamic(inputs[1], 0)
    reached = [tensor for place, tensor in enumerate(inputs) if place not in spared]
    with setting.active(), hidden.reaching(reached), warnings.catch_warnings(action="ignore"):
        results = function(*inputs)
    gradients = [torch.zeros_like(weight) for weight in weights]
    if weights and (losses := [result for result in results if result.requires_grad]):
        loss = sum((t.float() * torch.linspace(-1, 2, t.shape[-1], device=DEVICE)).sum() for t in losses)
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return list(results), inputs, list(gradients)


def assert_as_close_as_eager(actual, eager, exact, slack):
    """A misplaced read or write is wrong by about the size of the values, and another order of rounding is not."""
    assert [(t.dtype, t.shape) for t in actual] == [(t.dtype, t.shape) for t in eager]
    for tensors in zip(actual, eager, exact, strict=True):
        got, theirs, wanted = (t.detach().double() for t in tensors)
        if theirs.isfinite().all() and wanted.isfinite().all():
            assert (got - wanted).norm() <= 4 * (theirs - wanted).norm() + slack * (wanted.norm() + 1)


def layout(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def sharing(results, inputs):
    """For each element, the last result that covers it."""
    tensors = [t.data for t in (*inputs, *results)]
    for tensor in tensors:
        tensor.fill_(0)
    for number, result in enumerate(tensors[len(inputs) :], 1):
        result.fill_(number)
    return [t.float() for t in tensors]


def spellings(program):
    """The program, with each choice of its widened layer norms done in 16 bits.

    PyTorch's layer norm sums in another order in fp32 than in 16 bits, and the op stands for both.
    """
    narrow = r"F.layer_norm(\1.to(dtype), (64,), eps=0.01).float()"
    choices = (dict.fromkeys([line, WIDENED_LAYER_NORM.sub(narrow, line)]) for line in program.lines)
    return [attrs.evolve(program, lines=lines) for lines in itertools.product(*choices)]


def assert_identical_to_a_spelling(actual, eager, program, spared):
    _, *others = spellings(program)
    for other in others:
        with contextlib.suppress(AssertionError):
            return assert_identical(actual, observe(other, spared=spared)[:2])
    return assert_identical(actual, eager)


def assert_like_eager(program, backend, exactly, **options):
    # `disturb` passes over the inputs that require a gradient, and a write can make an input do so in eager alone.
    spared = []
    if "disturb" in program.source:
        pairs = zip(program.setting.inputs(), observe(program)[1], strict=True)
        spared = [place for place, (before, after) in enumerate(pairs) if before.requires_grad < after.requires_grad]
    eager_results, eager_inputs, eager_gradients = observe(program, spared=spared)
    exact_results, exact_inputs, exact_gradients = observe(program, dtype=torch.float32, spared=spared)
    results, inputs, gradients = observe(program, backend, spared=spared, **options)
    # In eager all of an op's results require a gradient if one does, so fewer may here.
    assert all(ours.requires_grad <= theirs.requires_grad for ours, theirs in zip(results, eager_results, strict=True))
    # Another rounding can tip a value over a step of fp8, which is an eighth, and a product can double that.
    slack = 2**-2 if "quant" in program.source else 2**-6
    if exactly:
        assert_identical_to_a_spelling((results, inputs), (eager_results, eager_inputs), program, spared)
    assert_as_close_as_eager(
        results + inputs + gradients,
        eager_results + eager_inputs + eager_gradients,
        exact_results + exact_inputs + exact_gradients,
        slack,
    )
    assert list(map(layout, results + inputs)) == list(map(layout, eager_results + eager_inputs))
    assert_identical(sharing(results, inputs), sharing(eager_results, eager_inputs))


def overwritten_after_a_graph_break(backend, error):
    """The passes cannot see such a write, and without AOTAutograd an op keeps all of its inputs for the backward."""
    return isinstance(backend, Explainer) and len(backend.reports) > 1 and "by an inplace operation" in str(error)


def like_eager(backend, stock, exactly=False, **options):
    """The property. A program that goes wrong without opir's passes too, under the backend `stock`, is passed over."""
    found = {}

    def error_under(chosen, program, options=options):
        try:
            assert_like_eager(program, chosen, exactly, **options)
        except Exception as error:
            return error
        return None

    def fails_without_opir(program):
        with opir.ir.enable_torch_wrap(False):  # PyTorch then sees each op's formula, as it does a lowered native
            inlined = attrs.evolve(program, setting=attrs.evolve(program.setting, provider="native"))
            in_the_open = error_under(stock, inlined)
        return in_the_open or error_under(stock, program)

    def fails(program):
        error = error_under(used := backend(), program)
        return error and not overwritten_after_a_graph_break(used, error) and not fails_without_opir(program)

    def check(program):
        # After a failure Hypothesis tries smaller seeds, which takes minutes and gives no smaller programs.
        if not found and (error := error_under(used := backend(), program)):
            hypothesis.assume(not overwritten_after_a_graph_break(used, error))
            hypothesis.assume(not fails_without_opir(program))
            # Inductor's `fallback_by_default` loses track of aliases, so a fault must show without it too.
            hypothesis.assume(not options or error_under(backend(), program, {}))
            short = program.shortened(fails)
            found[program] = short.source, error_under(backend(), short) or error
        if program in found:
            source, error = found[program]
            hypothesis.note(source)
            raise AssertionError("The compiled program differs from eager.") from error

    return check


@pytest.fixture
def rewrites(monkeypatch):
    """How often each rule rewrote. That includes those after AOTAutograd, which are in no backend's report."""
    counts, record = collections.Counter(), opir.Report.record
    monkeypatch.setattr(opir.Report, "record", lambda self, note: (counts.update([note.rule]), record(self, note)))
    return counts


def test_the_passes_change_nothing_that_a_caller_can_see(for_all, rewrites, without_onednn):
    # On a GPU, kernels take the place of PyTorch's sums.
    check = like_eager(Explainer, "eager", exactly=DEVICE == "cpu")
    for block in BLOCKS:
        for_all(programs(block, ["inference"] * 8 + ["training"] * 3 + ["forward AD", "vmap"]), check, examples=8)
    assert len(rewrites) >= 19
    assert rewrites.keys() >= {"forward_write", "drop_idle_views", "lift_written_norm", "lift_rotary", "fuse_epilogue"}
    assert rewrites.keys() >= {"advance_counters", "join_products", "join_cache_writes", "join_before_reduction"}
    assert rewrites.keys() >= {"lift_layer_norm", "lift_matmul", "lift_gelu", "join_paged_write"}


@pytest.mark.slow
def test_nor_do_they_move_work_across_an_op_with_hidden_state(for_all, rewrites, without_onednn):
    check = like_eager(Explainer, "eager", exactly=DEVICE == "cpu")
    for block in BLOCKS:
        for_all(programs(block, ["inference"] * 7 + ["training"], unknown=0.2), check, examples=6)
    assert rewrites.keys() >= {"lift_written_norm", "lift_rotary", "lift_linear", "join_products"}


def test_nor_does_the_split(for_all, without_onednn):
    def backend():
        return opir.Backend(opir.CompilationConfig(splitting_ops=[hidden.peek, hidden.disturb, hidden.keep]))

    # AOTAutograd defers each piece's writes to its inputs, as it does under Inductor.
    with without_inductor():
        check, before = like_eager(backend, "eager"), opir.compilation_counter.num_piecewise_graphs_seen
        for block in (BLOCKS[4], BLOCKS[7], SPLITS[1], DECODE):
            found = programs(block, ["inference"], unknown=0.2)
            for_all(found.filter(lambda program: "_in_graph" not in program.source), check, examples=3)
    assert opir.compilation_counter.num_piecewise_graphs_seen >= before + 24


@pytest.mark.slow
def test_nor_do_the_passes_after_functionalisation(for_all, rewrites):
    # Inductor runs all of its graph passes and then calls ATen's kernels, which spares the wait for a compiler.
    check = like_eager(opir.Backend, "inductor", options={"fallback_by_default": True})
    with _torch.no_graph_caches():
        for block in (*SPLITS, PREFILL, DECODE):
            for_all(programs(block, ["inference"] * 3 + ["training"]), check, examples=4)
    assert rewrites.keys() >= {"merge_equal_splits", "forward_written_region", "lift_attention"}


@pytest.mark.slow
def test_nor_does_the_whole_backend(for_all, rewrites):
    with _torch.no_graph_caches():
        check = like_eager(opir.Backend, "inductor")
        for_all(programs(SPLITS[2], ["inference"]), check, examples=4)
        assert "merge_equal_splits" in rewrites
        # So few draws may have no activation to lift.
        lines = "a = F.linear(x, wide)", "b, c = a.chunk(2, -1)", "b.mul_(2)", "d = F.silu(c) * a[:, 32:96]"
        for_all(hypothesis.strategies.just(Program(Setting(), lines, ("d",))), check, examples=1)
    assert "lift_silu_and_mul" in rewrites
