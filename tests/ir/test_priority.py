from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opir import OpirError, ir
from opir.ir import ops
from tests.helpers import DEVICE, add_marked, randn, run_python, scale_op

X = torch.zeros(2)


def test_a_provider_serves_only_once_it_is_listed(op):
    assert (op.get_priority(), op.dispatch(X).provider) == (["native"], "native")
    with op.set_priority(["b", "a"]):
        assert (op.get_priority(), op(X)[0]) == (["b", "a"], 2)
    assert ops.rms_norm.get_priority() == ["cuda", "triton", "native"]


def test_the_innermost_block_wins_and_leaving_restores(op):
    other = scale_op()
    add_marked(other, "a", 1)
    with ir.set_priority(["b", "a"]):
        assert (op(X)[0], other(X)[0]) == (2, 1)
        with pytest.raises(KeyError), op.set_priority(["a"]):
            assert op(X)[0] == 1
            with ir.set_priority(["native"], **{other.name: ["a"]}):
                assert (op(X)[0], other(X)[0]) == (0, 1)
            raise KeyError
        assert op(X)[0] == 2
    assert op(X)[0] == 0


def test_the_default_holds_on_every_thread_until_a_block_overrides_it(op):
    assert op(X)[0] == 0
    op.set_default(["b"])
    assert op(X)[0] == ThreadPoolExecutor().submit(op, X).result()[0] == 2
    with op.set_priority(["a"]):
        assert op(X)[0] == 1
    op.set_default(None)
    assert op(X)[0] == 0


def test_a_provider_that_declines_or_cannot_run_gives_way_and_strict_says_why(op):
    add_marked(op, "absent", 3, supported=ir.Reject("needs a TPU"))
    add_marked(op, "off", 3, supported=lambda: False)
    add_marked(op, "even", 4, supports_args=lambda x, factor: len(x) % 2 == 0 or ir.Reject("odd length"))
    assert op.supported_providers() == ["native", "a", "b", "even"]
    with op.set_priority(["absent", "off", "even"]):
        assert (op(X)[0], op(X[:1])[0]) == (4, 0)
    with op.set_priority(["absent", "off", "even"], strict=True):
        assert op(X)[0] == 4
        with pytest.raises(
            OpirError, match=r"(?s)strict.*absent: needs a TPU.*off: is not supported.*even: odd length"
        ):
            op(X[:1])
        assert ops.silu_and_mul(torch.ones(2, dtype=torch.float64)).shape == (1,)
    with op.set_priority(["even", "native"], strict=True):
        assert op(X[:1])[0] == 0


def test_strict_alone_applies_to_the_lists_in_force(op):
    x = torch.ones(2, 8, device=DEVICE)
    with ir.set_priority(strict=True):
        assert op(X)[0] == 0
        with pytest.raises(OpirError, match="variance_size"):
            ops.rms_norm(x, None, 1e-6, 4)


def test_a_predicate_is_asked_at_every_call(op):
    add_marked(op, "small", 5, supports_args=lambda x, *rest: bool(x.max() < 1))
    with op.set_priority(["small"]):
        assert [op(x)[0] for x in (X, X + 1, X)] == [5, 2, 5]


def test_a_provider_added_later_is_seen_inside_the_block(op):
    late = scale_op()
    with ir.set_priority(["a"]):
        assert late(X)[0] == 0
        add_marked(late, "a", 1)
        assert late(X)[0] == 1


def test_dispatch_checks_the_arguments_too():
    with pytest.raises(OpirError, match="weight has shape"):
        ops.rms_norm.dispatch(randn(2, 8), randn(4), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm.set_priority(["trition"]), "rms_norm has no provider 'trition'.*Did you mean 'triton'"),
        (lambda: ops.rms_norm.set_default(["trition"]), "Did you mean 'triton'"),
        (lambda: ir.set_priority(["cudaa"]), "No op has a provider 'cudaa'.*Did you mean 'cuda'"),
        (lambda: ir.set_priority(rmsnorm=["cuda"]), "no op 'rmsnorm'.*Did you mean 'rms_norm'"),
        (lambda: ir.set_priority("triton"), "list of provider names"),
    ],
)
def test_a_bad_priority_names_the_fix(call, message):
    with pytest.raises(OpirError, match=message):
        call()
    assert ops.rms_norm.get_priority() == ["cuda", "triton", "native"]


def test_the_environment_sets_the_default():
    code = """
        from opir.ir import ops, set_priority
        print(ops.rms_norm.get_priority(), ops.silu_and_mul.get_priority())
        with set_priority(["native"]):
            print(ops.rms_norm.get_priority())
    """
    printed = run_python(code, OPIR_PRIORITY="triton, native; rms_norm=cuda")
    assert printed.splitlines() == ["['cuda'] ['triton', 'native']", "['native']"]
    with pytest.raises(AssertionError, match=r"OPIR_PRIORITY='trition'.*Did you mean 'triton'"):
        run_python(code, OPIR_PRIORITY="trition")
