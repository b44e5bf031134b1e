"""Without Dynamo's guards, and where they have gaps, no call may be served by the code of another."""

import collections
import dataclasses
import functools
import operator
import sys
import threading
import types

import attrs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opir
from opir import CUDAGraphRunner, _torch
from opir.ir import ops, registry
from opir.runtime.cudagraphs.keys import describe
from opir.runtime.decorators import _kind_of_call
from opir.runtime.fingerprint import fingerprint
from tests.helpers import DEVICE, assert_identical
from tests.runtime.graphs import captures, graphs_or_stand_in  # noqa: F401
from tests.runtime.models import Lambda, make, rows

GUARDS = pytest.mark.parametrize("check_guards", [True, False], ids=["guarded", "unguarded"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def no_inductor(monkeypatch):
    monkeypatch.setattr(_torch, "inductor_compile", lambda graph, *_: graph.forward)


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object
    b: object = None


class Private:
    __slots__ = ("__hidden",)

    def __init__(self, hidden):
        self.__hidden = hidden

    def one(self): ...
    def two(self): ...


class Inheriting(Private):
    __slots__ = "other"


@attrs.frozen
class Frozen:
    a: object = attrs.field(eq=False)


class Listing(list):
    def __init__(self, note):
        self.note = note


Pair = collections.namedtuple("Pair", "a b")
LOCKS = threading.Lock(), threading.Lock()


def closure(value):
    return lambda: value


def keyword_default(value):
    return lambda *, given=value: given


UNEQUAL = {
    "slices": lambda: (slice(0, 2), slice(3, 5)),
    "ranges": lambda: (range(2), range(3)),
    "builtins": lambda: (torch.relu, torch.tanh),
    "methods of C": lambda: (torch.Tensor.relu, torch.Tensor.tanh),
    "torch ops": lambda: (torch.ops.aten.relu.default, torch.ops.aten.tanh.default),
    "opir ops": lambda: (ops.rms_norm, ops.silu_and_mul),
    "functions": lambda: (F.silu, F.relu),
    "closures": lambda: (closure(1), closure(2)),
    "keyword defaults": lambda: (keyword_default(1), keyword_default(2)),
    "partials": lambda: (functools.partial(torch.add, alpha=1), functools.partial(torch.sub, alpha=1)),
    "methods": lambda: (Private(1).one, Private(1).two),
    "owners": lambda: (Private(1).one, Private(2).one),
    "getters": lambda: (operator.itemgetter(0), operator.itemgetter(1)),
    "modules": lambda: (nn.ReLU(), nn.Tanh()),
    "classes": lambda: (nn.ReLU, nn.Tanh),
    "zeros": lambda: (0.0, -0.0),
    "complex zeros": lambda: (complex(1, 0.0), complex(1, -0.0)),
    "NumPy zeros": lambda: (np.float32(0.0), np.float32(-0.0)),
    "1 and 1.0": lambda: (1, 1.0),
    "1 and True": lambda: (1, True),
    "bytes": lambda: (bytearray(b"a"), bytearray(b"b")),
    "slots": lambda: (Slotted(1, None), Slotted(None, 1)),
    "inherited slots": lambda: (Inheriting(1), Inheriting(2)),
    "fields without eq": lambda: (Frozen(1), Frozen(2)),
    "nesting": lambda: ([[1], 2], [[1, 2]]),
    "long lists": lambda: ([1] * 20, [1] * 10 + [True] + [1] * 9),
    "long lists of one type": lambda: ([1] * 20, [True] * 20),
    "tuples": lambda: (Pair(1, 2), (1, 2)),
    "names": lambda: (types.SimpleNamespace(a=1), types.SimpleNamespace(b=1)),
    "keys": lambda: ({1: 0}, {True: 0}),
    "sets": lambda: ({1}, {1.0}),
    "deques": lambda: (collections.deque([1]), collections.deque([2])),
    "subclasses": lambda: (Listing(1), Listing(2)),
    "array types": lambda: (np.ones(2, np.int32), np.ones(2, np.int64)),
    "opaque": lambda: LOCKS,
}


@pytest.mark.parametrize("key", [describe, lambda arg: _kind_of_call((arg,), {})], ids=["graph", "unguarded"])
@pytest.mark.parametrize("case", UNEQUAL)
def test_unequal_values_have_unequal_keys_and_equal_ones_share_one(key, case):
    for wrap in (lambda held: held, lambda held: Slotted({"in": [held]})):
        first, second, again, _ = (key(wrap(held)) for _ in range(2) for held in UNEQUAL[case]())
        assert first != second
        assert (first, hash(first)) == (again, hash(again))


def test_a_graph_key_has_the_bits_of_host_arrays():
    assert describe(torch.tensor(0.0)) != describe(torch.tensor(-0.0))
    assert describe(torch.tensor(torch.nan)) == describe(torch.tensor(torch.nan))
    many = np.zeros(5000)
    before = describe(many)
    many[2500] = 1
    assert describe(many) != before


def test_a_table_of_numbers_is_not_walked_in_python():
    def calls(width):
        table, events, outer = [list(range(width)), [0] * 9 + [torch.ones(1), 0]], [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(1))
        arrays = fingerprint(table).arrays
        sys.setprofile(outer)
        assert len(arrays) == 1
        return len(events)

    assert calls(16) >= calls(4096)


def test_unguarded_calls_set_up_once_and_may_count_themselves(no_inductor):
    @opir.support_torch_compile
    class Counter(nn.Module):
        calls = 0

        def forward(self, x):
            if not self.calls:
                self.total = x.new_zeros(())
            self.calls += 1
            return x * self.total.add_(1)

    model = make(Counter, check_guards=False)
    assert [model(rows(2, fill=1)).unique() for _ in range(12)] == list(range(1, 13))
    assert len(opir.reports(model)) == 2


def test_a_global_named_like_an_attribute_is_not_guarded(no_inductor, monkeypatch):
    held = types.SimpleNamespace(layer=torch.neg)
    model = make(Lambda, lambda x: held.layer(x))
    for layer in (nn.ReLU(), nn.Tanh()):
        monkeypatch.setitem(globals(), "layer", layer)
        model(rows(2))
    assert len(opir.reports(model)) == 1


class Binding:
    def __get__(self, instance, owner):
        return lambda x: x


@pytest.mark.parametrize("override", [functools.partialmethod(torch.neg), Binding()], ids=["partialmethod", "own"])
def test_a_descriptor_may_override_a_traced_method(override, no_inductor):
    class Base(nn.Module):
        def scale(self, x):
            return x * 3

    class Derived(Base):
        scale = override

        def forward(self, x):
            return Base.scale(self, x)

    model = make(Lambda, Derived())
    assert [model(rows(2, fill=1)).unique() for _ in range(2)] == [3, 3]
    assert len(opir.reports(model)) == 1


def test_a_patched_torch_function_is_applied_once_under_inductor(monkeypatch):
    def function(x):
        return torch.nn.functional.silu(x) * x

    model, x, silu = make(Lambda, function), rows(2), F.silu
    model(x)
    monkeypatch.setattr(F, "silu", lambda x: silu(x) * 0.5)
    torch.testing.assert_close(model(x), function(x))


def test_unguarded_calls_follow_slices_functions_and_mutations(no_inductor):
    def function(x, columns, held):
        return held.a(x[:, columns]) * held.b

    model, x, held = make(Lambda, function, check_guards=False), rows(2), Slotted(torch.relu, 2)
    for _ in range(3):
        held.a = torch.relu
        for columns in (slice(0, 2), slice(3, 5)):
            assert_identical(model(x, columns, held), function(x, columns, held))
        held.a = torch.tanh
        assert_identical(model(x, columns, held), function(x, columns, held))


@GUARDS
def test_the_sign_of_a_zero_is_guarded(check_guards, no_inductor):
    model, x = make(Lambda, lambda x, zero: 1 / torch.full_like(x, zero), check_guards=check_guards), rows(2)
    assert [model(x, zero)[0, 0].item() for zero in (0.0, -0.0) * 3] == [torch.inf, -torch.inf] * 3


def test_unguarded_calls_find_their_graph_in_any_order_of_dynamos(no_inductor):
    model, x = make(Lambda, lambda x, f: f(x), check_guards=False), rows(2)
    torch._C._dynamo.eval_frame._set_lru_cache(False)
    try:
        for function in (torch.relu, torch.tanh, torch.neg) * 3:
            assert_identical(model(x, function), function(x))
    finally:
        torch._C._dynamo.eval_frame._set_lru_cache(True)


def test_a_replaced_op_brings_the_guards_back(no_inductor, monkeypatch):
    factor = [2]
    model, x = make(Lambda, lambda x: x * factor[0], check_guards=False), rows(2, fill=1)
    model(x), model(x)
    factor[0] = 3
    assert model(x).unique() == 2
    monkeypatch.setattr(registry, "revision", lambda: -1)
    assert model(x).unique() == 3


@pytest.mark.parametrize("way", ["decorated", "compiled"])
def test_a_method_replaced_on_its_class_takes_effect(way, no_inductor):
    class Inner(nn.Module):
        def forward(self, x):
            return x + 1

    model, x = make(Lambda, Inner()) if way == "decorated" else opir.compile(nn.Sequential(Inner())), rows(2, fill=1)
    assert model(x).unique() == 2
    Inner.forward = lambda self, x: x + 2
    assert model(x).unique() == 3
    Inner.forward.__code__ = (lambda self, x: x + 3).__code__
    assert [model(x).unique() for _ in range(2)] == [4, 4]
    assert len(opir.reports(model)) == 3


@pytest.mark.usefixtures("graphs_or_stand_in")
class TestRunner:
    def test_functions_and_zeros_as_arguments(self):
        run, x = CUDAGraphRunner(lambda x, function, zero: function(x) + 1 / torch.full_like(x, zero)), rows(2)
        apply = CUDAGraphRunner(lambda x, function: function(x))
        with captures(4):
            for function, zero in [(torch.relu, 0.0), (torch.tanh, -0.0)] * 2:
                assert_identical(apply(x, function), function(x))
                assert_identical(run(x, torch.neg, zero), run.function(x, torch.neg, zero))

    def test_dictionary_keys(self):
        run, x = CUDAGraphRunner(lambda table: sum(x * len(repr(key)) for key, x in table.items())), rows(2, fill=1)
        assert [run({key: x}).unique() for key in (1, 1.0, True)] == [1, 3, 4]

    def test_what_a_module_holds(self):
        module, x = nn.Sequential(nn.LeakyReLU(0.5)), rows(2)
        run = CUDAGraphRunner(module)
        changes = [
            lambda: None,
            lambda: setattr(module[0], "negative_slope", 2.0),
            lambda: module.__setitem__(0, nn.Tanh()),
            lambda: module[0].register_forward_hook(lambda _, __, output: -output),
        ]
        for change in changes:
            change()
            with captures(1):
                assert_identical([run(x), run(x)], [module(x)] * 2)

    def test_a_replay_skips_tables_unless_a_capture_found_a_tensor_in_one(self, monkeypatch):
        run, x, sizes = CUDAGraphRunner(torch.neg), rows(2), []

        def measured(*roots, **options):
            sizes.append(len((found := fingerprint(*roots, **options)).values))
            return found

        monkeypatch.setattr("opir.runtime.cudagraphs.replayer.fingerprint", measured)
        with opir.set_forward_context([[1, 2] for _ in range(100)]):
            run(x), sizes.clear(), run(x)
        assert sizes == [0]

        def through_the_context(x):
            opir.get_forward_context().metadata[9].add_(1)
            return x * 2

        run, x = CUDAGraphRunner(through_the_context), rows(2, fill=0)
        with opir.set_forward_context([0] * 9 + [x, 0]):
            assert [run(x).unique() for _ in range(3)] == [2, 4, 6]

    def test_a_thread_local(self):
        state, x = threading.local(), rows(2, fill=1)
        held, given = CUDAGraphRunner(lambda x: x * state.factor), CUDAGraphRunner(lambda x, state: x * state.factor)
        for state.factor in (2, 2, 5):
            assert held(x).unique() == given(x, state).unique() == state.factor

    def test_an_attribute_that_no_code_names_is_no_change(self):
        module, x = nn.LeakyReLU(), rows(2)
        run = CUDAGraphRunner(module)
        with captures(1):
            for module.step in range(5):
                assert_identical(run(x), module(x))

    @pytest.mark.parametrize("way", ["another file", "getattr", "attrgetter", "compiled", "a later branch"])
    def test_an_attribute_is_followed_however_it_is_read(self, way):
        module, name, getter, x = nn.LeakyReLU(), "negative_slope", operator.attrgetter("negative_slope"), rows(2)
        function = {
            "another file": lambda x: nn.LeakyReLU.forward(module, x),
            "getattr": lambda x: F.leaky_relu(x, getattr(module, name)),
            "attrgetter": lambda x: F.leaky_relu(x, getter(module)),
            "compiled": lambda x: torch.compile(module, backend="eager")(x),
            "a later branch": lambda x: module(x) if len(x) == 2 else -x,
        }[way]
        run = CUDAGraphRunner(function)
        run(rows(3))
        for module.negative_slope in (0.5, 0.5, 2.0, 0.5):
            assert_identical(run(x), module(x))

    def test_the_warning_names_an_attribute_that_keeps_changing(self, monkeypatch):
        monkeypatch.setattr("opir.runtime.cudagraphs.replayer._MOST_RECORDINGS", 2)
        module, x = nn.LeakyReLU(), rows(2)
        run = CUDAGraphRunner(module)
        with pytest.warns(UserWarning, match="changed last are: negative_slope"):
            for module.negative_slope in (0.5, 1.5, 2.5):
                assert_identical(run(x), module(x))

    def test_its_own_side_effects_are_no_change(self):
        class Engine:
            def __init__(self):
                self.calls, self.run = 0, CUDAGraphRunner(self.step, [2, 4])

            def step(self, x):
                self.calls += 1
                return -x

        engine = Engine()
        with captures(2):
            for x in [rows(2), rows(3), rows(4)] * 3:
                assert_identical(engine.run(x), -x)

    def test_a_replaced_op_captures_again(self, monkeypatch):
        run, x = CUDAGraphRunner(torch.neg), rows(2)
        run(x)
        monkeypatch.setattr(registry, "revision", lambda: -1)
        with captures(1):
            run(x), run(x)

    def test_one_row_is_never_padded(self):
        run = CUDAGraphRunner(lambda x: (x * 2).squeeze(0), [4], padding=True)
        with captures(2):
            assert [run(rows(tokens)).shape for tokens in (3, 1, 1)] == [(3, 32), (32,), (32,)]


def writes_through_a_copy(x):
    y = x + 1
    y.t().contiguous().mul_(2)
    return y


AT_SIZE_1 = {
    "squeeze": lambda x: (x * 2).squeeze(0),
    "squeeze all": lambda x: (x * 2).squeeze(),
    "squeeze several": lambda x: torch.squeeze(x[:, None] * 2, (0, 1)),
    "squeeze in place": lambda x: (x * 2).squeeze_(0),
    "squeeze, then rank": lambda x: x * x.squeeze(0).dim(),
    "squeeze a difference": lambda x: x[1:].squeeze(0) * 2,
    "squeeze a quotient": lambda x: x[::3].squeeze(0) * 2,
    "branch": lambda x: x + 1 if len(x) == 1 else x - 1,
    "contiguity": lambda x: x + 1 if x.t().is_contiguous() else x - 1,
    "copy or view": writes_through_a_copy,
    "no elements": lambda x: x.sum() + (1 if x.numel() else 2),
}


@pytest.mark.parametrize("sizes", [(5, 1, 2, 0), (1, 5, 2)], ids=str)
@pytest.mark.parametrize("case", AT_SIZE_1)
def test_what_differs_at_size_1_or_0(case, sizes, no_inductor, monkeypatch):
    # A graph that ran as it is would work out each shape anew.
    monkeypatch.setattr(
        _torch, "inductor_compile", lambda *given: torch._dynamo.lookup_backend("aot_eager")(*given[:2])
    )
    model = make(Lambda, AT_SIZE_1[case], check_guards=sizes[0] == 5)
    for size in sizes * 2:
        x = rows(size)
        assert_identical(model(x), AT_SIZE_1[case](x))


def test_size_1_is_squeezed_under_inductor():
    model = make(Lambda, AT_SIZE_1["squeeze"])
    assert [model(torch.ones(size, 3, device=DEVICE)).shape for size in (5, 1)] == [(5, 3), (3,)]


@GUARDS
def test_one_argument_may_be_empty(check_guards, no_inductor):
    model = make(Lambda, lambda x, more: x + more.sum() if len(more) else -x, check_guards=check_guards)
    for size in (3, 0, 2, 0, 1):
        x, more = rows(2), rows(size)
        assert_identical(model(x, more), model.function(x, more))
    assert len(opir.reports(model)) == 2


def test_one_row_broadcasts(no_inductor):
    model = make(Lambda, torch.add)
    for sizes in [(4, 4), (1, 4), (4, 1), (1, 1)]:
        x, y = map(rows, sizes)
        assert_identical(model(x, y), x + y)


def misalign(module):
    vector = nn.utils.parameters_to_vector(module.parameters())
    nn.utils.vector_to_parameters(torch.cat([vector[:1], vector])[1:], module.parameters())


@pytest.mark.parametrize("way", ["decorated", "compiled"])
def test_inductor_checks_the_alignment_of_weights(way, monkeypatch):
    """It leaves out of that check the inputs that it is told are static."""
    static = []

    def inductor_compile(graph, inputs, _):
        def note(aten, _):
            static.append(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
            return aten.forward

        assert sum(map(_torch.is_static_input, graph.graph.find_nodes(op="placeholder"))) == 2
        return torch._dynamo.backends.common.aot_autograd(fw_compiler=note)(graph, inputs)

    monkeypatch.setattr(_torch, "inductor_compile", inductor_compile)
    layers = nn.Sequential(nn.PReLU(32), nn.PReLU(32)).to(DEVICE)
    (make(Lambda, layers) if way == "decorated" else opir.compile(layers))(rows(2))
    assert static == [[]]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [opir.CUDAGraphMode.NONE, opir.CUDAGraphMode.FULL])
@GUARDS
def test_weights_may_lose_their_alignment(check_guards, mode):
    layers, x = nn.Sequential(nn.PReLU(1024), nn.LayerNorm(1024)).cuda(), torch.randn(64, 1024, device="cuda")
    runs = make(Lambda, layers, check_guards=check_guards, cudagraph_mode=mode), opir.compile(layers)
    for _ in range(2):
        for run in runs * 3:
            torch.testing.assert_close(run(x), layers(x), atol=1e-4, rtol=1e-4)
        misalign(layers)
    assert layers[0].weight.data_ptr() % 16
