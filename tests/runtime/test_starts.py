"""A decorated module loads its saved start whenever that is right, and never otherwise."""

import collections
import copy
import gc
import json
import os
import pickle
import random
import runpy
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import torch
from torch import Tensor, nn

import opir
from opir import _disk, _torch, compilation_counter, ir
from opir.lowering import Pass, register_pass
from opir.runtime import executable
from opir.runtime.starts import backend, guards, store
from opir.runtime.starts.portraits import portrait, whole_digest
from tests.helpers import DEVICE, ROOT, add_marked, finish, run_python, scale_op, start_python, unique
from tests.ir.fixtures import forget_new_ops, forget_new_passes  # noqa: F401
from tests.runtime import changes, graphs
from tests.runtime.changes import CHANGES, check_change, checked, history, probe
from tests.runtime.graphs import graphs_or_stand_in  # noqa: F401
from tests.runtime.models import Block, Lambda, Parent, fresh, make, mix, rows

both_guards = pytest.mark.parametrize("check_guards", [True, False])
pytestmark = pytest.mark.usefixtures("saved_starts", "native")


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    if "inductor" in request.fixturenames:
        changes.hide_earlier_ops(monkeypatch)
    else:
        if "graphs_or_stand_in" in request.fixturenames:
            request.getfixturevalue("graphs_or_stand_in")
        changes.use_stand_ins(monkeypatch)
    with torch.no_grad():
        yield


@pytest.fixture
def inductor():
    """The test compiles and saves real kernels."""


def said(module):
    return opir.reports(module)[-1].saved_start


def files(root):
    return sorted((root / "starts").glob("*"))


def linear(module, x):
    return module.linear(x)


def counts(call):
    before = attrs.asdict(compilation_counter)
    call()
    return {name: count - before[name] for name, count in attrs.asdict(compilation_counter).items()}


def assert_loads_as_traced(build, *tokens):
    """The second module has other weights."""

    def serve(module):
        for count in tokens:
            checked(module, rows(count))

    first, second = build(), build()
    for weight in second.parameters():
        weight.uniform_(-0.2, 0.2)
    assert counts(lambda: serve(first)) == counts(lambda: serve(second))
    assert (history(first), history(second), said(first)) == (["traced"], ["loaded"], "")
    (traced,), (loaded,) = opir.reports(first), opir.reports(second)
    assert list(loaded.seconds) == ["load"]
    assert attrs.evolve(loaded, seconds=traced.seconds) == traced


@pytest.mark.parametrize(
    "settings", [pytest.param({}, marks=pytest.mark.slow), {"splitting_ops": [mix], "check_guards": False}]
)
def test_inductors_code_is_loaded_for_other_weights_and_all_sizes(inductor, settings):
    assert_loads_as_traced(lambda: make(Block, **settings), 3, 3, 1, 70)


def test_graphs_that_pytorch_cannot_hash_do_not_get_each_others_code(inductor, monkeypatch):
    def under_autocast(place):
        def function(x):
            with torch.autocast(DEVICE):
                return fresh(x)[place]

        return function

    monkeypatch.setattr(random, "random", lambda: 0.25)  # as after the same seed
    for place in (0, 1):
        assert checked(make(Lambda, under_autocast(place)), rows(7)) == ["traced"]


@pytest.mark.parametrize("way", ["pieces", "unguarded"])
def test_a_loaded_start_is_captured_and_padded(graphs_or_stand_in, way):  # noqa: F811
    assert_loads_as_traced(lambda: graphs.captured(way, Block, padding=True)[0], 2, 2, 3, 4, 3, 9)
    with graphs.captures(2 if way == "pieces" else 1):
        assert checked(graphs.captured(way, Block, padding=True)[0], rows(3)) == ["loaded"]


def test_a_loaded_start_warns_again():
    for expected in ("traced", "loaded"):
        module = make(Lambda, torch.tanh, cudagraph_mode=opir.CUDAGraphMode.FULL)
        with pytest.warns(UserWarning, match="Running without CUDA graphs"):
            assert checked(module, torch.ones(3)) == [expected]
        assert len(opir.reports(module)[0].fallbacks) == 1


def test_decorated_children_load_by_themselves_and_within_a_parent():
    for expected in ("traced", "loaded"):
        parent, outer = make(Parent), make(Lambda, make(Block))
        parent(rows(3))
        assert history(parent.one) == history(parent.two) == checked(outer, rows(3)) == [expected]


@pytest.mark.parametrize(
    "name", ["sign of zero", "method", "hook", "shared with a global", "environ", "getenv", "caught attribute"]
)
def test_a_change_is_noticed_by_a_new_module_and_by_one_that_has_loaded(name):
    """A slow test below makes all the changes, in a second process."""
    assert checked(probe(CHANGES[name][0], name)) == ["traced"]
    check_change(name)


def test_the_report_says_what_differed():
    checked(probe(CHANGES["attribute"][0], "attribute"))
    assert check_change("attribute") == "Compiled again, since module.number was 2, and is 3."


def test_dtypes_shapes_and_modes_are_followed_after_a_load():
    def function(module, x):
        return (x.float() @ module.linear.weight).to(torch.get_default_dtype()) * (1 + torch.is_grad_enabled())

    checked(probe(function))
    module, x = probe(function).requires_grad_(False), torch.randn(3, 4, device=DEVICE)
    checked(probe(function).requires_grad_(False))
    assert checked(module, x) == checked(module, x[:1]) == checked(module, x[:0]) == ["loaded"]
    assert len(checked(module, x.half())) == 2
    assert len(checked(module, x[None])) == 3
    with torch.autocast(DEVICE, torch.bfloat16):
        assert len(checked(module, x)) == 4
    with torch.enable_grad():
        torch.testing.assert_close(module(x), function(module, x))
    assert len(checked(module, x)) == 5


def test_a_branch_on_a_size_or_a_number_is_guarded():
    def function(x, count, scale):
        return x * count * scale if len(x) > 4 else x.squeeze(0) + count

    calls = [
        (rows(tokens), count, scale) for tokens, count, scale in ((8, 2, 0.5), (9, 3, 0.25), (3, 4, 1.5), (1, 4, 2.0))
    ]
    for expected in ("traced", "loaded"):
        module = make(Lambda, function)
        for call in calls:
            torch.testing.assert_close(module(*call), function(*call))
        assert set(history(module)) == {expected}, [report.saved_start for report in opir.reports(module)]
        calls.reverse()


def test_loaded_starts_that_take_turns_are_not_compared_in_full_again(monkeypatch):
    inputs = [rows(3), rows(3).half()]
    for module in (make(Lambda, torch.tanh), make(Lambda, torch.tanh)):
        for x in inputs:
            checked(module, x)
    monkeypatch.setattr(guards.Guards, "_compare", lambda *_: pytest.fail("compared in full"))
    monkeypatch.setattr(store.Store, "look", lambda *_: pytest.fail("read the folder"))
    for x in (*inputs, rows(0)):
        assert checked(module, x) == ["loaded", "loaded"]


@both_guards
def test_what_a_first_call_sets_up_is_set_up_once(check_guards):
    def function(module, x):
        if module.nothing is None:
            module.nothing = x + 1
        return x + module.nothing

    for expected in ("traced", "loaded"):
        module = probe(function, check_guards=check_guards)
        assert [module(torch.full((2,), float(n), device=DEVICE))[0].item() for n in range(4)] == [1, 2, 3, 4]
        assert history(module) == [expected] * 2


def test_a_guard_adds_no_key_to_a_defaultdict():
    def function(module, x):
        return x + module.lists["a"] if "a" in module.lists else -x

    first, second = probe(function), probe(function)
    first.lists["a"] = 5
    assert checked(first) == checked(second) == ["traced"]
    assert second.lists == collections.defaultdict(int)


def test_each_of_many_layers_finds_its_own_start(monkeypatch):
    monkeypatch.setattr(store.Store.look.__wrapped__, "__defaults__", (2,))
    for expected in ("traced", "loaded"):
        for number, zero in ((3, 4), (4, 3), (5, 5)):
            module = probe(lambda m, x: x * m.number + m.zero)
            module.number, module.zero = number, zero
            assert checked(module) == [expected]


def test_a_default_device_and_inference_mode_have_starts_of_their_own():
    checked(probe(linear))
    for mode in (lambda: torch.device(DEVICE), torch.inference_mode):
        for expected in ("traced", "loaded"):
            module, x = probe(linear), torch.ones(3, 4, device=DEVICE)
            with mode():
                assert checked(module, x) == checked(module, x) == [expected], said(module)


def test_configs_and_settings_are_conditions(monkeypatch):
    checked(probe(linear))
    assert checked(probe(linear, check_guards=False)) == ["loaded"]
    assert checked(module := probe(linear, pass_config=opir.PassConfig(enable_fusion=False))) == ["traced"]
    assert "the config's pass_config has changed" in said(module)
    with torch._inductor.config.patch(epilogue_fusion=False):
        assert checked(probe(linear)) == ["traced"]
    monkeypatch.setattr(changes.Probe, "_opir_dynamic_dims", {"x": 1})
    assert checked(module := probe(linear)) == ["traced"]
    assert "dynamic_arg_dims was None" in said(module)


@both_guards
def test_priorities_providers_and_definitions_are_followed(check_guards):
    op, x = scale_op(), torch.ones(3, 4, device=DEVICE)
    add_marked(op, "a", 1)
    for expected in ("traced", "loaded"):
        module = make(Lambda, op, check_guards=check_guards)
        for provider, result in (("native", 2), ("a", 3)) * 2:
            with ir.set_priority([provider]):
                assert module(x).unique().item() == result
        assert history(module) == [expected] * 2

    @ir.register_op(name=op.name, replace=True)
    def _(x: Tensor, factor: float = 2.0) -> Tensor:
        return x * factor * 5

    assert module(x).unique().item() == make(Lambda, op)(x).unique().item() == 10


def test_a_providers_own_state_is_no_condition():
    op, workspace, calls = scale_op(), torch.empty(1 << 20), []

    @op.register_impl("busy")
    def _(x, factor=2.0):
        calls.append(workspace)
        return x * factor

    with ir.set_priority(["busy"]):
        assert [checked(make(Lambda, op), rows(3)) for _ in range(2)] == [["traced"], ["loaded"]]
    assert len(calls) == 4


def test_a_recompile_is_saved_after_the_conditions_have_changed():
    checked(module := probe(linear))
    scale_op()
    assert checked(module, torch.ones(2, 3, 4, device=DEVICE)) == ["traced"] * 2
    assert checked(probe(linear), torch.ones(2, 3, 4, device=DEVICE)) == ["loaded"]


class Swap(Pass):
    def __init__(self, target):
        self.target = target

    def run(self, graphs, report):
        for node in graphs[0].find_nodes(op="call_function", target=torch.tanh):
            node.target = self.target


def test_passes_and_patterns_are_conditions():
    def build(*passes):
        return make(Lambda, torch.tanh, pass_config=opir.PassConfig(extra_passes=passes))

    x = rows(3)
    for target, expected in ((torch.sin, "traced"), (torch.cos, "traced"), (torch.sin, "loaded")):
        torch.testing.assert_close((module := build(Swap(target)))(x), target(x))
        assert history(module) == [expected]
    checked(build(), x)
    module = build()
    assert checked(module, x) == ["loaded"]

    @ir.register_op(name=unique("squash"), lift=True)
    def _(x: Tensor) -> Tensor:
        return torch.tanh(x) * 3

    assert checked(module, x) == ["loaded", "traced"]
    register_pass(Swap(torch.sin))
    torch.testing.assert_close(module(x), x.sin())


def twice(kind):
    """A new torch op, and the function that sets its fake."""
    name = f"tests::{unique('twice')}"
    if "library" in kind:
        torch.library.define(name, "(Tensor x) -> Tensor")
        torch.library.impl(name, "default", lambda x: x * 2)
        if "backward" in kind:
            torch.library.register_autograd(name, lambda ctx, gradient: gradient * 2)
        op = getattr(torch.ops.tests, name.removeprefix("tests::"))
        return op, lambda fake: torch.library.register_fake(name, fake, allow_override=True)
    name += ".rows" if kind == "named overload" else ""
    op = torch.library.custom_op(name, lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    return op._opoverload if kind == "named overload" else op, op.register_fake


@pytest.mark.parametrize("kind", ["custom op", "named overload", "library op"])
def test_the_fake_of_a_torch_op_is_compared(kind):
    op, set_fake = twice(kind)

    def function(x):
        return op(x)

    set_fake(lambda x: torch.empty_like(x))
    assert [checked(make(Lambda, function), rows(3)) for _ in range(2)] == [["traced"], ["loaded"]]
    set_fake(lambda x: x.new_empty(x.shape))
    assert checked(module := make(Lambda, function), rows(3)) == ["traced"]
    assert "has changed" in said(module)


@pytest.mark.parametrize("kind", ["custom op", "named overload", "library op", "library op with a backward"])
def test_the_digest_of_a_function_follows_the_fakes_of_its_torch_ops_and_not_their_use(kind):
    op, set_fake = twice(kind)

    def function(x):
        return op(x)

    set_fake(lambda x: torch.empty_like(x))
    before = whole_digest(function)
    function(torch.ones(3, device="meta"))
    assert whole_digest(function) == before
    set_fake(lambda x: x.new_empty(x.shape))
    assert whole_digest(function) != before


def without_a_fake(key, dtypes):
    """A new torch op that converts to the last of `dtypes`, as does its kernel for `key`, or its decomposition."""

    def convert(x):
        return x.to(dtypes[-1], copy=True)

    LIBRARY.define(f"{(name := unique('converted'))}(Tensor x) -> Tensor")
    LIBRARY.impl(name, convert, DEVICE.upper())
    op = getattr(torch.ops.tests, name).default
    if key == "decomposition":
        torch._decomp.register_decomposition(op)(convert)
    else:
        LIBRARY.impl(name, convert, key)
    return op


def with_the_fake(function):
    op = torch.library.custom_op(f"tests::{unique('outer')}", function, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(function)
    return op


@pytest.mark.parametrize("within_a_fake", [False, True])
@pytest.mark.parametrize(
    "key", ["Meta", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "decomposition"]
)
def test_a_kernel_that_stands_in_for_a_fake_may_be_edited(key, within_a_fake):
    inner = without_a_fake(key, dtypes := [torch.float32])
    op = with_the_fake(lambda x: inner(x)) if within_a_fake else inner

    def function(x):
        return op(x).element_size() * x

    checked(make(Lambda, function), rows(3))
    dtypes.append(torch.float64)
    assert checked(module := make(Lambda, function), rows(3)) == ["traced"]
    assert inner.name() in said(module) and ("register_fake" in said(module)) == (key != "decomposition")


@pytest.mark.parametrize("holder", [list, set, frozenset, dict.fromkeys])
def test_a_torch_op_is_checked_in_whatever_a_fake_keeps_it(holder):
    steps = holder([inner := without_a_fake("CompositeExplicitAutograd", dtypes := [torch.float32])])
    op = with_the_fake(lambda x: next(iter(steps))(x))

    def function(x):
        return op(x).element_size() * x

    checked(make(Lambda, function), rows(3))
    dtypes.append(torch.float64)
    assert checked(module := make(Lambda, function), rows(3)) == ["traced"]
    assert inner.name() in said(module)


@pytest.mark.parametrize(
    "source",
    [
        "lambda x, ops=namespace: ops.{0}(x)",
        "lambda x, *, ops=namespace: ops.{0}(x)",
        "lambda x: getattr(torch.ops.tests, '{0}')(x)",
        "lambda x: getattr(getattr(torch.ops, 'tests'), '{0}', None)(x)",
        "lambda x, name='{0}': getattr(namespace, name)(x)",
    ],
)
def test_the_fake_of_an_op_that_a_fake_reaches_indirectly_is_compared(source):
    LIBRARY.define(f"{(name := unique('converted'))}(Tensor x) -> Tensor")
    dtypes = [torch.float32]
    LIBRARY.impl(name, convert := lambda x: x.to(dtypes[-1], copy=True), DEVICE.upper())
    torch.library.register_fake(f"tests::{name}", convert)
    op = with_the_fake(eval(source.format(name), {"torch": torch, "namespace": torch.ops.tests}))

    def function(x):
        return op(x).element_size() * x

    assert [checked(make(Lambda, function), rows(3)) for _ in range(2)] == [["traced"], ["loaded"]]
    dtypes.append(torch.float64)
    assert checked(make(Lambda, function), rows(3)) == ["traced"]


@pytest.mark.parametrize(
    "source", ["lambda m=helpers: m.scale", "lambda: getattr(helpers, 'scale')", "lambda: getattr(helpers, NAME)"]
)
def test_a_digest_follows_a_module_through_a_default_and_getattr(source):
    helpers = types.ModuleType("helpers")
    function, helpers.scale = eval(source, {"helpers": helpers, "NAME": "scale"}), 2
    before = whole_digest(function)
    helpers.unused = 1
    assert whole_digest(function) == before
    helpers.scale = 3
    assert whole_digest(function) != before


def test_the_kernel_of_a_torch_op_that_is_given_constants_may_be_edited():
    factors = [2]
    name = f"tests::{unique('scaled')}"
    op = torch.library.custom_op(name, lambda x: x * factors[-1], mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(lambda x: torch.empty_like(x))

    def function(x):
        return x * op(torch.tensor(2)).item()

    checked(make(Lambda, function), rows(3))
    factors.append(3)
    assert checked(module := make(Lambda, function), rows(3)) == ["traced"]
    assert f"runs {name} on constants" in said(module)


@pytest.mark.parametrize(
    ("keys", "second"), [((), "loaded"), (("CompositeExplicitAutograd",), "traced"), (("Meta",), "traced")]
)
def test_a_torch_op_without_results_needs_a_fake_only_if_a_kernel_would_stand_in(keys, second):
    def double(x):
        x.mul_(2)

    LIBRARY.define(f"{(name := unique('double'))}(Tensor(a!) x) -> ()")
    for key in (*keys, DEVICE.upper()):
        LIBRARY.impl(name, double, key)
    op = getattr(torch.ops.tests, name)

    def function(x):
        op(y := x + 1)
        return y

    assert [checked(make(Lambda, function), rows(3)) for _ in range(2)] == [["traced"], [second]]
    torch.library.register_fake(f"tests::{name}", lambda x: None, allow_override=True)
    assert [checked(make(Lambda, function), rows(3)) for _ in range(2)] == [["traced"], ["loaded"]]


@pytest.mark.parametrize("path", ["torch.ops.{0}.{0}", "ops.{0}.{0}", "namespace.{0}"])
def test_a_digest_is_the_same_before_a_torch_op_is_first_looked_up(path):
    name = unique("lazy")
    torch.library.define(f"{name}::{name}", "(Tensor x) -> Tensor")
    scope = {"torch": torch, "ops": torch.ops, "namespace": getattr(torch.ops, name) if "space" in path else None}
    function = eval(f"lambda: {path.format(name)}", scope)
    before = whole_digest(function)
    function()
    assert whole_digest(function) == before


def test_a_digest_passes_over_pytorchs_own_ops_and_those_of_torchscript(monkeypatch):
    """A CUDA build has `cuda::device_count` for TorchScript alone, as every build has `prim::is_mps`."""

    def function():
        return torch.ops._c10d_functional.wait_tensor, torch.ops.prim.is_mps, torch.ops.aten.element_size

    function()
    whole_digest(function, ops=(met := set()))
    assert met == set()
    after = whole_digest(function)
    # As in a process that has not looked them up yet.
    monkeypatch.delitem(vars(torch.ops.prim), "is_mps")
    monkeypatch.delitem(vars(torch.ops.aten), "element_size")
    assert whole_digest(function) == after


def test_all_of_pytorchs_ops_for_torchscript_alone_are_known():
    names = {schema.name for schema in torch._C._jit_get_all_schemas() if not schema.name.startswith("aten::")}
    alone = {name for name in names if not _torch.is_dispatched(name)}
    assert alone and alone == set(filter(_torch.is_torchscript_builtin, names))


def test_a_users_op_for_torchscript_alone_prevents_a_start(monkeypatch):
    """Only C++ can register one, so one of PyTorch's stands in for it."""
    op = with_the_fake(lambda x: x * (not torch.ops.prim.is_mps(x)))

    def function(x):
        return op(x)

    assert [checked(make(Lambda, function), rows(3)) for _ in range(2)] == [["traced"], ["loaded"]]
    monkeypatch.setattr(_torch.ops, "_TORCHSCRIPT_NAMESPACES", ())
    assert checked(module := make(Lambda, function), rows(3)) == ["traced"]
    assert "prim::is_mps is registered with TorchScript alone" in said(module)


def test_a_digest_passes_over_an_op_whose_library_is_gone():
    library = torch.library.Library(name := unique("gone"), "DEF")
    library.define("op(Tensor x) -> Tensor")
    op = getattr(torch.ops, name).op
    before = whole_digest(op)
    del library
    gc.collect()
    assert whole_digest(op, ops=(met := set())) != before and met == set()


def test_looking_at_a_torch_op_keeps_its_overloads():
    """PyTorch finds a decomposition, among other things, by the overload's identity."""
    name = unique("negated")
    torch.library.custom_op(f"tests::{name}", lambda x: -x, mutates_args=(), schema="(Tensor x) -> Tensor")
    packet = getattr(torch.ops.tests, name)
    before = packet.default
    assert list(_torch.what_is_compiled_of(f"tests::{name}"))
    assert packet.default is before


def test_the_environment_that_untraced_code_reads_is_compared(monkeypatch):
    def flag(name):
        return os.getenv(name)

    def native():
        return flag("TESTS_FLAG")

    before = whole_digest(native)
    monkeypatch.setenv("TESTS_OTHER", "1")
    assert whole_digest(native) == before
    monkeypatch.setenv("TESTS_FLAG", "1")
    assert whole_digest(native) != before


def test_a_class_with_one_more_method_is_another():
    assert portrait(type("Flag", (), {})) != portrait(type("Flag", (), {"__bool__": lambda _: False}))


def test_code_that_is_known_by_its_file_must_be_in_it(tmp_path):
    (file := tmp_path / "helper.py").write_text("def helper(): return 1")
    code = runpy.run_path(str(file))["helper"].__code__
    assert guards._is_in_its_file(code)
    file.write_text("def helper(): return 2")
    assert not guards._is_in_its_file(code)


def test_an_object_that_cannot_be_seen_into_equals_no_other():
    with pytest.raises(_torch.CannotSave, match="memoryview, which opir cannot compare"):
        whole_digest(memoryview(b"a"))
    assert whole_digest(threading.Lock()) == whole_digest(threading.Lock())


def test_the_rank_is_a_condition(tmp_path):
    def function(x):
        return x + torch.distributed.is_initialized()

    checked(make(Lambda, function), rows(3))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        assert checked(module := make(Lambda, function), rows(3)) == ["traced"]
    finally:
        torch.distributed.destroy_process_group()
    assert "the rank was None, and is '0 of 1'" in said(module)


@torch.compiler.assume_constant_result
def constant():
    return changes.FACTOR


@torch.compiler.allow_in_graph
def untraced(x):
    return x * changes.FACTOR


LIBRARY = torch.library.Library("tests", "FRAGMENT")
LIBRARY.define("rescaled(Tensor x) -> Tensor")
for key in ("CompositeExplicitAutograd", "Autograd"):
    LIBRARY.impl("rescaled", untraced, key)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda m, x: x * constant(), "nothing guards the result"),
        (lambda m, x: untraced(x), "whose code Dynamo has not traced"),
        (lambda m, x: torch.ops.tests.rescaled(x), "traces code of tests::rescaled"),
        (linear, "its results need gradients"),
    ],
)
def test_what_cannot_be_saved_is_reported(saved_starts, function, why):
    with torch.enable_grad():
        (module := probe(function))(torch.ones(3, 4, device=DEVICE))
    assert said(module).startswith("Not saved, since ") and why in said(module)
    assert files(saved_starts) == []


def test_frozen_weights_are_not_saved(saved_starts):
    with torch._inductor.config.patch(freezing=True):
        checked(probe(linear))
    assert files(saved_starts) == []


@both_guards
def test_a_loaded_start_serves_where_recompiles_are_forbidden(check_guards):
    checked(probe(linear))
    assert checked(module := probe(linear, check_guards=check_guards)) == ["loaded"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert checked(module) == ["loaded"]


def test_force_eager_and_reset_reach_a_loaded_start():
    def function(module, x):
        return x + torch.compiler.is_compiling()

    x = torch.zeros(3, device=DEVICE)
    for module in (probe(function), probe(function)):
        assert module(x).all()
        with torch.compiler.set_stance("force_eager"):
            assert not module(x).any()
    torch.compiler.reset()
    with torch._inductor.config.patch(epilogue_fusion=False):
        assert module(x).all() and history(module) == ["loaded", "traced"]


def rewritten(change):
    return lambda root, path: _disk.write(root, path, change(*_disk.read(path).split(b"\n", 1)))


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda _, path: path.write_bytes(path.read_bytes()[:-100]), "its file is damaged"),
        (lambda _, path: path.write_bytes(path.read_bytes().replace(b"linear", b"lineal")), "its file is damaged"),
        (lambda _, path: path.write_bytes(b""), "its file is damaged"),
        (rewritten(lambda head, body: head + b"\n" + body[:-50]), "it cannot be loaded"),
        (rewritten(lambda head, body: head + b"\n" + pickle.dumps((1, 2, 3))), "it cannot be loaded"),
        (rewritten(lambda head, body: json.dumps({"opir": "0"}).encode() + b"\n" + body), "from another version"),
    ],
)
def test_a_bad_file_is_replaced(saved_starts, damage, why):
    checked(probe(linear))
    damage(saved_starts, *files(saved_starts))
    assert checked(module := probe(linear)) == ["traced"] and why in said(module)
    assert checked(probe(linear)) == ["loaded"] and len(files(saved_starts)) == 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (store, "conditions"),
        (backend, "_foreign_ops"),
        (guards.Guards, "observed"),
        (guards.Guards, "add_sizes"),
        (executable, "_saved"),
        (backend.SavingBackend, "load"),
        (guards.Guards, "_compare"),
    ],
)
def test_a_failure_to_save_or_to_load_costs_only_time(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    assert checked(probe(linear)) == checked(module := probe(linear)) == ["traced"]
    assert "ZeroDivisionError" in said(module)


def test_a_folder_that_cannot_be_written_costs_only_time(saved_starts):
    saved_starts.touch()
    assert checked(module := probe(linear)) == ["traced"]
    assert said(module) == "Not saved, since Not a directory."


def test_saving_and_loading_warn_of_nothing():
    checked(probe(lambda m, x: x + 1))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert checked(probe(linear)) + checked(probe(linear)) == ["traced", "loaded"]
    assert [str(each.message) for each in seen if "opir" in each.filename.replace(str(ROOT / ".venv"), "")] == []


def test_a_start_keeps_neither_its_module_nor_its_inputs_alive():
    for expected in ("traced", "loaded"):
        module, x = probe(linear), torch.ones(3, 4, device=DEVICE)
        assert checked(module, x) == checked(module, x) == [expected]
        held = [weakref.ref(each) for each in (x, module.linear.weight, module)]
        module.linear.weight = nn.Parameter(module.linear.weight + 1)
        del x
        gc.collect()
        assert [each() is None for each in held] == [True, True, False]
        del module
        gc.collect()
        assert held[-1]() is None


def test_a_traced_graph_goes_with_dynamos_code(monkeypatch):
    built, build = [], executable.build

    def noted(*args):
        built.append(weakref.ref(run := build(*args)))
        return run

    monkeypatch.setattr("opir.runtime.backend.build", noted)
    assert checked(probe(linear), torch.ones(3, 4, device=DEVICE)) == ["traced"]
    torch.compiler.reset()
    gc.collect()
    assert [each() for each in built] == [None]


@both_guards
def test_threads_load_once(check_guards):
    checked(probe(linear))
    module, barrier = probe(linear, check_guards=check_guards), threading.Barrier(4)

    def call(_):
        barrier.wait()
        with ir.set_priority(["native"]):
            return checked(module)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == [["loaded"]] * 4


def test_a_copy_loads_for_its_own_weights():
    checked(make(Block), rows(3))
    module = make(Block)
    assert checked(module, rows(3)) == ["loaded"]
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        other.weight.mul_(2)
        assert checked(other, rows(3)) == ["loaded"]


CHANGING = """
import pytest
from tests.runtime import changes

changes.use_stand_ins(pytest.MonkeyPatch())
for name, (function, _) in changes.CHANGES.items():
    {}
"""


@pytest.mark.slow
def test_a_second_process_notices_each_change():
    run_python(CHANGING.format("changes.checked(changes.probe(function, name))"), PYTHONHASHSEED=1)
    run_python(CHANGING.format("changes.check_change(name)"), PYTHONHASHSEED=2)


HELPERS = """
import os, torch
from opir import ir

SHIFT = 1

def traced(x):
    return x * 2

def in_native(x):
    return x * 3 + SHIFT

@torch.library.custom_op("helpers::widen", mutates_args=())
def widen(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, 2)

@widen.register_fake
def _(x):
    return x.new_empty(x.shape[0], x.shape[1] * 2)

@ir.register_op
def shifted(x: torch.Tensor) -> torch.Tensor:
    return in_native(x)
"""
PLUGIN = """
import helpers

def register():
    helpers.shifted.register_impl("plugged")(lambda x: helpers.in_native(x))
"""
SCRIPT = """
import json, torch, opir, helpers
from tests.runtime.changes import checked
from tests.runtime.models import Lambda, make, rows

functions = {
    "traced": lambda x: helpers.traced(x),
    "torch op": lambda x: helpers.widen(x).mean(-1),
    "op": lambda x: helpers.shifted(x),
}
found = {}
for name, function in functions.items():
    with opir.set_model_tag(name):
        module = make(Lambda, function, splitting_ops=[helpers.shifted])
    found[name] = checked(module, rows(3))[0], opir.reports(module)[0].saved_start
print(json.dumps(found))
"""


@pytest.mark.slow
def test_processes_write_at_once_and_later_ones_notice_edits_plugins_and_releases(saved_starts, tmp_path):
    def start():
        return start_python(SCRIPT, PYTHONPATH=f"{ROOT}:{code}", PYTHONDONTWRITEBYTECODE=1)

    def outcomes(process):
        return json.loads(finish(process)[0])

    def install(name, version, entry_points=""):
        (folder := code / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (folder / "entry_points.txt").write_text(entry_points)
        return folder

    (code := tmp_path / "code").mkdir()
    (helpers := code / "helpers.py").write_text(HELPERS)
    for process in [start(), start()]:
        assert not any("Not saved" in remark for _, remark in outcomes(process).values())
    assert len(files(saved_starts)) == 3
    helpers.write_text(HELPERS.replace("x * 2", "x * 5").replace("(1, 2)", "(1, 3)").replace("] * 2", "] * 3"))
    found = outcomes(start())
    assert [how for how, _ in found.values()] == ["traced", "traced", "loaded"]
    assert "helpers.traced has changed" in found["traced"][1] and "helpers::widen" in found["torch op"][1]
    helpers.write_text(HELPERS.replace("SHIFT = 1", "SHIFT = 2"))
    (code / "plugged.py").write_text(PLUGIN)
    install("plugged", "1", "[opir.providers]\nplugged = plugged:register\n")
    install("transformers", "0.1")
    how, remark = outcomes(start())["op"]
    assert how == "traced" and all(part in remark for part in ("is 0.1", "the op shifted", "provider plugged")), remark
