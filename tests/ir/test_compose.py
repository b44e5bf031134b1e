import inspect

import pytest
import torch

import opir
from opir import OpirError, ir
from opir.ir import ops
from tests.helpers import DEVICE, DTYPES, add_marked, assert_identical, outputs, randn, scale_op
from tests.providers.cases import CASES, quantised

QUANTS = {
    "static": (ops.static_quant, {}),
    "static_int8": (ops.static_quant, {"dtype": torch.int8}),
    "token": (ops.dynamic_quant, {}),
    "group_int8": (ops.dynamic_quant, {"dtype": torch.int8, "group_size": 128}),
}


def test_the_name_arguments_and_outputs(native):
    fused = ir.compose(ops.fused_add_rms_norm, ops.dynamic_quant)
    assert fused is ir.compose(ops.fused_add_rms_norm, ops.dynamic_quant)
    assert fused.name == "fused_add_rms_norm__dynamic_quant"
    parameters = inspect.signature(fused).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == ["x", "residual", "weight", "epsilon"]
    x, residual = randn(2, 128), randn(2, 128)
    y, total = ops.fused_add_rms_norm(x, residual, None, 1e-6)
    expected = (*ops.dynamic_quant(y, group_size=64), total)
    assert_identical(fused(x, residual, None, 1e-6, group_size=64), expected)
    assert_identical(fused.native(x, residual, None, 1e-6, group_size=64), expected)


def test_any_ops_compose_and_clashing_names_get_a_prefix():
    a, b = scale_op(), scale_op()
    chain = ir.compose(ir.compose(a, b), a)
    assert chain is ir.compose(a, ir.compose(b, a))
    assert list(inspect.signature(chain).parameters) == [
        "x",
        f"{a.name}_factor",
        f"{b.name}_factor",
        f"{a.name}_1_factor",
    ]
    x = torch.ones(1, requires_grad=True)
    chain(x, **{f"{b.name}_factor": 5.0}).backward()
    assert x.grad == 20


def test_each_way_to_link_the_same_members_is_an_op_of_its_own():
    norm, rotary = ops.rms_norm, ops.rotary_embedding
    ways = [
        ir.compose(norm, rotary),
        ir.compose(norm, rotary, into="key"),
        ir.compose(norm, rotary, into=("query", "key")),
        ir.compose(ir.compose(norm, norm), rotary),
    ]
    assert len({op.name for op in ways}) == 4
    assert (ways[0].name, ways[2].name) == ("rms_norm__rotary_embedding", "rms_norm__rms_norm__rotary_embedding")


def test_compose_may_be_called_in_a_compiled_function(native):
    def model(x):
        return ir.compose(ops.gelu_and_mul, ops.rms_norm)(x, None, 1e-6)

    assert list(opir.explain(model, randn(2, 8)).selected_impls) == ["gelu_and_mul__rms_norm"]


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("producer", ["llama_norm", "gemma_norm", "add_norm", "silu", "silu_halves", "gelu"])
def test_fusing_changes_no_bit(kernel, producer, quant):
    (quant_op, options), number = QUANTS[quant], len(producer) + len(quant)
    fused, make = quantised(producer, quant_op, **options)
    width, dtype = (384, 4096, 5120)[number % 3], DTYPES[number // 3 % 3]

    def inputs(make):
        torch.manual_seed(1)
        return make(lambda: randn(33, 2, width, dtype=dtype)[:, 1], lambda: randn(width, dtype=dtype))

    (args, keywords), (alone, alone_keywords) = inputs(make), inputs(CASES[producer][1])
    assert fused.dispatch(*args, **keywords).provider == kernel
    y, *rest = outputs(CASES[producer][0](*alone, **alone_keywords))
    scale = args[-1:] if quant_op is ops.static_quant else ()
    assert_identical(outputs(fused(*args, **keywords)), [*outputs(quant_op(y, *scale, **options)), *rest])


@pytest.mark.parametrize(("tokens", "head", "dtype"), [(3, 120, torch.float32), (600, 128, torch.bfloat16)], ids=str)
def test_fusing_two_norms_into_a_rotary_changes_no_bit(kernel, tokens, head, dtype):
    query, key, _ = randn(tokens, 20, head, dtype=dtype).split([12, 4, 4], 1)
    q_weight, k_weight, table = randn(head, dtype=dtype), randn(head, dtype=dtype), randn(tokens, head, dtype=dtype)
    at = torch.randperm(tokens, device=DEVICE)
    fused = ir.compose(ops.rms_norm, ops.rotary_embedding, into=("query", "key"))
    args = query, q_weight, 1e-6, key, k_weight, 1e-5, at, head, table, True
    assert fused.dispatch(*args).provider == kernel
    expected = ops.rotary_embedding(at, ops.rms_norm(*args[:3]), ops.rms_norm(*args[3:6]), head, table, True)
    assert_identical(fused(*args), expected)


def test_a_fused_op_checks_every_members_arguments(provider):
    with pytest.raises(OpirError, match="groups of 128 do not divide rows of 64"):
        ir.compose(ops.silu_and_mul, ops.dynamic_quant)(randn(2, 128), group_size=128)


def test_without_a_fused_kernel_each_member_follows_its_own_priority():
    a, b = scale_op(), scale_op()
    add_marked(a, "mine", 1)
    fused = ir.compose(a, b)
    with a.set_priority(["mine"]):
        assert fused(torch.zeros(1)) == 2
        with fused.set_priority(["native"]):
            assert fused(torch.zeros(1)) == 0
    fused.register_impl("both")(fused.native)
    with fused.set_priority(["both"]):
        assert fused.dispatch(torch.zeros(1)).provider == "both"


@pytest.mark.gpu
def test_a_fused_op_allocates_only_its_outputs(kernel):
    x = randn(4096, 2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    q, scale = ir.compose(ops.silu_and_mul, ops.dynamic_quant)(x)
    assert torch.cuda.max_memory_allocated() - before == q.nbytes + scale.nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ir.compose(ops.silu_and_mul, ops.scaled_fp8_quant), "is not one"),
        (lambda: ir.compose(ops.rms_norm, ops.rotary_embedding, into="keys"), "Did you mean 'key'"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(OpirError, match=message):
        call()
