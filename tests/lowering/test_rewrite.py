import pytest
import torch

from opir import OpirError
from opir.lowering import Replace, RewritePass
from opir.testing import TestBackend
from tests.helpers import assert_identical, run_passes


def with_rule(build):
    def replace_neg(node):
        return Replace([], [node], build, node.args) if node.target == "neg" else None

    graph_pass = RewritePass()
    graph_pass.rules = [replace_neg]
    return graph_pass


def test_a_replacement_keeps_the_old_strides():
    x = torch.randn(3, 4).t()
    result, backend = run_passes(lambda x: x.neg().t().view(-1), [with_rule(lambda x: x.contiguous() * -1)], x)
    assert len(backend.report.rewrites) == 1
    assert_identical(result, x.neg().t().view(-1))


def test_a_replacement_of_another_dtype_is_dropped_whole():
    result, backend = run_passes(lambda x: x.neg(), [with_rule(lambda x: x.double() * -1)], torch.ones(2))
    assert result.dtype == torch.float32
    assert str(backend.graph_post_pass) == str(backend.graph_pre_pass)
    assert "torch.float64[2] in place of torch.float32[2]" in backend.report.near_misses[0].detail


def test_rules_that_never_settle_are_named():
    with pytest.raises(Exception, match=r"still rewrite.*replace_neg"):
        run_passes(lambda x: x.neg(), [with_rule(lambda x: x.neg())], torch.ones(2))


def test_rules_that_undo_each_other_are_both_named_and_no_other():
    def to_product(node):
        return Replace([], [node], lambda x: x.mul(-1), node.args) if node.target == "neg" else None

    def to_negation(node):
        return Replace([], [node], lambda x: x.neg(), node.args[:1]) if node.target == "mul" else None

    def settles(node):
        return Replace([], [node], lambda x: x.abs(), node.args) if node.target == "absolute" else None

    graph_pass = RewritePass()
    graph_pass.rules = [to_product, to_negation, settles]
    with pytest.raises(Exception, match=r"still rewrite.*: to_negation, to_product\."):
        run_passes(lambda x: x.neg().absolute(), [graph_pass], torch.ones(2))


@pytest.mark.parametrize("copies", [3, 21])
def test_a_rule_that_grows_the_graph_is_stopped_while_that_is_small(copies):
    built = []

    def negate_often(x):
        built.append(copies)
        assert sum(built) < 2000
        for _ in range(copies):
            x = x.neg()
        return x

    with pytest.raises(Exception, match=r"still rewrite.*: replace_neg\."):
        run_passes(lambda x: x.neg(), [with_rule(negate_often)], torch.ones(2))


def test_one_large_expansion_is_no_runaway():
    def spelled_out(x):
        for _ in range(1201):
            x = x.negative()
        return x

    result, _ = run_passes(lambda x: x.neg(), [with_rule(spelled_out)], torch.ones(2))
    assert_identical(result, -torch.ones(2))


def test_the_test_backend_explains_misuse():
    with pytest.raises(OpirError, match=r"such as LiftPass\(\)"):
        TestBackend(RewritePass)
    with pytest.raises(OpirError, match="compiled nothing yet"):
        TestBackend().op_count(torch.ops.aten.neg.default)
