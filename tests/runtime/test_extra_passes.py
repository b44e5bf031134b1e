"""Users' passes in the real backend, and patterns and passes that come after a compile."""

import copy
import dataclasses
import operator
import pickle

import pytest
import torch
from torch import Tensor

import opir
from opir import OpirError, ir
from opir.ir import ops
from opir.lowering import Pass, Replace, RewritePass, SplitCoalescingPass, register_pass
from opir.runtime.backend import Backend
from tests.helpers import assert_identical, unique
from tests.hf.models import fast, prompts, stock, tiny
from tests.ir.fixtures import forget_new_ops, forget_new_passes  # noqa: F401

pytestmark = pytest.mark.usefixtures("native")
X = torch.arange(-8, 8).view(2, 8) / 4


@pytest.fixture
def no_inductor(monkeypatch):
    monkeypatch.setattr(Backend, "_compile", lambda self, graph, *_: graph.forward)


def atan_to_silu(node):
    return Replace([], [node], ops.silu, node.args) if node.target == "atan" else None


class AtanToSilu(RewritePass):
    """It changes the numbers, which shows that it ran."""

    rules = (atan_to_silu,)


@dataclasses.dataclass
class ByHand(Pass):
    """Replaces each call of `target` with the nodes that `make(graph, *args)` adds. It sets no example value."""

    make: object
    target: object = "atan"

    def run(self, graphs, report):
        for graph in graphs:
            for node in [node for node in graph.nodes if node.target == self.target]:
                with graph.inserting_before(node):
                    node.replace_all_uses_with(self.make(graph, *node.args))
                graph.erase_node(node)


def with_passes(*passes, **flags):
    return opir.CompilationConfig(pass_config=opir.PassConfig(extra_passes=list(passes), **flags))


def run(function, config, *args):
    compiled = opir.compile(function, config, fullgraph=True)
    return compiled(*args), opir.reports(compiled)[-1]


@opir.support_torch_compile
class Decorated(torch.nn.Module):
    def forward(self, x):
        return x.atan() + 1


@pytest.mark.parametrize("lifting", [True, False])
def test_a_pass_runs_after_lifting_and_before_fusion(no_inductor, lifting):
    config = with_passes(AtanToSilu(), enable_lifting=lifting)
    result, report = run(lambda x: ops.dynamic_quant(x.atan()), config, X)
    assert_identical(result, ops.dynamic_quant(ops.silu(X)))
    assert list(report.selected_impls) == ["silu__dynamic_quant"]
    phases = [phase for phase in report.seconds if phase in ("lift", "AtanToSilu", "fuse")]
    assert phases == ["lift"] * lifting + ["AtanToSilu", "fuse"] and report.seconds["AtanToSilu"] > 0


def test_a_decorated_module_and_its_copy_run_the_passes(no_inductor):
    with opir.set_current_config(with_passes(AtanToSilu())):
        model = Decorated()
    assert_identical([model(X), copy.deepcopy(model)(X)], [ops.silu(X) + 1] * 2)


@pytest.mark.parametrize("limit", [0, 1, 2, 3])
def test_max_rewrites_counts_each_rules_change_and_a_whole_edit_by_hand(no_inductor, limit):
    by_hand = ByHand(lambda graph, x: graph.call_method("neg", (x,)), "cos")
    config = with_passes(ByHand(None, "absent"), AtanToSilu(), by_hand, max_rewrites=limit)
    result, report = run(lambda x: (x.atan(), x.atan(), x.cos()), config, X)
    assert [note.rule for note in report.rewrites] == ["atan_to_silu", "atan_to_silu", "ByHand"][:limit]
    assert_identical(result, (*[ops.silu(X), ops.silu(X), -X][:limit], *[X.atan(), X.atan(), X.cos()][limit:]))


def test_nodes_added_by_hand_get_values_and_are_fused_lowered_and_compiled():
    def make(graph, x):
        total = graph.call_function(operator.add, (x, graph.call_function(torch.full, ((8,), 0.5))))
        return graph.call_function(ops.relu, (graph.call_method("half", (total,)),))

    result, report = run(lambda x: ops.dynamic_quant(x.atan().view(1, 2, 8)), with_passes(ByHand(make)), X)
    assert_identical(result, ops.dynamic_quant((X + 0.5).half().relu().view(1, 2, 8)))
    assert [selection.shapes for selection in report.selections] == [("float16[2, 8]",)]


def test_values_follow_the_graphs_autocast_and_grad_mode(no_inductor):
    class Looks(Pass):
        def run(self, graphs, report):
            (self.seen,) = [n.meta["example_value"] for n in graphs[0].nodes if n.target is torch.mm]

    def model(x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return x.atan()

    square = ByHand(lambda graph, x: graph.call_function(torch.mm, (x, x)))
    result, _ = run(model, with_passes(square, looks := Looks()), torch.ones(2, 2, requires_grad=True))
    assert (looks.seen.dtype, looks.seen.requires_grad) == (result.dtype, False) == (torch.bfloat16, False)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def with_buffer(graph, x):
    graph.owning_module.register_buffer("held", X)
    return graph.get_attr("held")


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda graph, x: graph.call_method("view", (x, 5)), "invalid"), (with_buffer, "attribute")]
)
def test_a_pass_that_breaks_the_graph_is_named(no_inductor, make, cause):
    with pytest.raises(Exception, match=f"The pass ByHand left a graph that cannot run: .*{cause}"):
        run(lambda x: x.atan(), with_passes(ByHand(make)), X)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (AtanToSilu, r"Pass an instance: AtanToSilu\(\)"),
        (atan_to_silu, "not a pass"),
        (None, "not a pass"),
        (SplitCoalescingPass(), "post_grad is True"),
    ],
)
def test_what_is_not_a_pass_is_refused(given, message):
    for use in (with_passes, register_pass):
        with pytest.raises(OpirError, match=message):
            use(given)


def test_a_bare_pass_and_a_second_registration_are_refused():
    with pytest.raises(OpirError, match="Pass a list"):
        opir.PassConfig(extra_passes=AtanToSilu())
    register_pass(once := AtanToSilu())
    with pytest.raises(OpirError, match="already registered"):
        register_pass(once)


def test_configs_hash_compare_and_pickle():
    config = with_passes(ByHand(print))  # a dataclass that compares by value has no hash
    assert len({config, pickle.loads(pickle.dumps(config)), with_passes(ByHand(repr)), with_passes()}) == 3
    released = object.__new__(opir.PassConfig)
    released.__setstate__({"enable_lifting": False, "enable_fusion": True, "enable_noop": True, "max_rewrites": None})
    assert released == opir.PassConfig(False)


def decorated(**options):
    with opir.set_current_config(opir.CompilationConfig(**options)):
        return Decorated()


COMPILERS = {
    "shared": lambda: torch.compile(lambda x: x.atan() + 1, backend="opir"),
    "own": lambda: torch.compile(lambda x: x.atan() + 1, backend=Backend()),
    "no_lifting": lambda: opir.compile(lambda x: x.atan() + 1, with_passes(enable_lifting=False)),
    "decorated": decorated,
    "unguarded": lambda: decorated(check_guards=False),
}


@pytest.fixture
def negation():
    """A new op, to be given a wrong pattern: the numbers then show whether it was lifted."""

    @ir.register_op(name=unique("negation"))
    def negation(x: Tensor) -> Tensor:
        return -x

    yield negation
    negation.patterns.clear()


@pytest.mark.parametrize("name", COMPILERS)
def test_a_pass_and_a_pattern_take_effect_at_the_next_call(no_inductor, negation, name):
    compiled = COMPILERS[name]()
    assert_identical([compiled(X) for _ in range(3)], [X.atan() + 1] * 3)
    register_pass(AtanToSilu())
    assert_identical([compiled(X) for _ in range(3)], [ops.silu(X) + 1] * 3)
    negation.register_pattern(lambda x: x.atan() + 1)
    assert_identical(compiled(X), ops.silu(X) + 1 if name == "no_lifting" else -X)


def test_generate_follows_new_passes_patterns_and_configs(no_inductor, negation):
    class Last(torch.nn.Module):
        """Only decode steps are compiled, so the prompt has a call of its own."""

        def __init__(self):
            super().__init__()
            self.in_a_step = lambda x: x.atan().sinh()

        def forward(self, x):
            return self.in_a_step(x) if x.shape[1] == 1 else x

    model, twin = tiny(num_hidden_layers=1), tiny(num_hidden_layers=1)
    model.model.norm, twin.model.norm = Last(), Last()
    seen = []

    def assert_steps_compute(function):
        twin.model.norm.in_a_step = function
        tokens = fast(model, **prompts(5), max_new_tokens=6).tolist()
        assert tokens == stock(twin, **prompts(5), max_new_tokens=6).tolist() and tokens not in seen
        seen.append(tokens)

    opir.hf.accelerate(model)
    assert_steps_compute(lambda x: x.atan().sinh())
    opir.hf.accelerate(model, with_passes(AtanToSilu()))
    assert_steps_compute(lambda x: ops.silu(x).sinh())
    register_pass(ByHand(lambda graph, x: graph.call_method("cos", (x,))))
    assert_steps_compute(lambda x: x.cos().sinh())
    negation.register_pattern(lambda x: x.atan().sinh())
    assert_steps_compute(lambda x: -x)
    assert len(opir.hf.reports(model)) == 3
