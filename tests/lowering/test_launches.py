"""Joining ops into launches. Without a GPU, native stands in for the kernels, which still decide what they take."""

import collections
import operator
import re

import pytest
import torch
import torch.nn.functional as F
import transformers

import opir
from opir import ir
from opir.ir import ops
from opir.lowering import CounterPass, FusionPass, LaunchFusionPass, LiftPass, LoweringPass, NoOpEliminationPass
from opir.tools.demo import relative_error
from opir.tools.explain import Explainer
from tests.helpers import DEVICE, assert_identical, randn, run_passes
from tests.test_models import tiny_model

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def launches(report):
    """How many nodes there are of each op, named by its members, that a kernel serves."""
    kernels = (s.op for s in report.selections if s.provider != "native")
    return collections.Counter(re.sub(r"__[0-9a-f]{6}$", "", op).replace("__", " ") for op in kernels)


def all_passes():
    return [NoOpEliminationPass(), LiftPass(), FusionPass(), CounterPass(), LaunchFusionPass(), LoweringPass()]


def joined(function, *args):
    copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
    actual, backend = run_passes(function, all_passes(), *args)
    torch.testing.assert_close((actual, list(args)), (function(*copies), copies), atol=2**-5, rtol=2**-5)
    return backend


def weights(*widths):
    return [randn(width, 64) / 8 for width in widths]


def mlp(x, norm, gate, up, down):
    normed = ops.rms_norm(x, norm, 1e-6)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (1, {"rms_norm linear linear silu_and_mul": 1, "linear residual_add": 1}),
        (16, {"rms_norm": 1, "linear linear silu_and_mul": 1, "linear residual_add": 1}),
        (17, {"rms_norm": 1, "silu_and_mul": 1}),
    ],
)
def test_as_much_joins_as_the_kernel_takes(rows, expected):
    report = joined(mlp, randn(rows, 64), randn(64), *weights(64, 64, 64)).report
    assert launches(report) == expected
    assert ("stages before a product" in str(report), "cuBLAS is faster" in str(report)) == (rows == 16, rows == 17)


def test_a_symbolic_number_of_rows_selects_at_each_call():
    x, rest = randn(2, 64), (randn(64), *weights(64, 64, 64))
    backend = opir.Backend()
    compiled = torch.compile(mlp, backend=backend)
    torch._dynamo.mark_dynamic(x, 0)
    for rows in (x, randn(9, 64), randn(40, 64)):
        torch.testing.assert_close(compiled(rows, *rest), mlp(rows, *rest), atol=2**-5, rtol=2**-5)
    (report,) = backend.reports
    assert [s.candidates for s in report.selections] == [("cuda", "native")] * 2


@pytest.mark.parametrize("priority", [{"rms_norm": ["native"]}, {"silu_and_mul": ["triton"]}, {"linear": ["native"]}])
def test_a_launch_never_overrides_the_priority_of_a_member(priority):
    with ir.set_priority(**priority):
        report = joined(mlp, randn(1, 64), randn(64), *weights(64, 64, 64)).report
    ((name, (provider,)),) = priority.items()
    assert set(report.selected_impls[name].values()) == {provider}


def test_a_strict_list_bars_cublas_from_a_graph_only_if_it_names_linear():
    arguments = randn(17, 64), randn(64), *weights(64, 64, 64)
    with ir.set_priority(["cuda"], strict=True):
        assert set(joined(mlp, *arguments).report.selected_impls["linear"].values()) == {"native"}
    with ops.linear.set_priority(["cuda"], strict=True), pytest.raises(Exception, match="strict=True forbids"):
        joined(lambda x, weight: ops.linear(x, weight), arguments[0], arguments[2])


@pytest.mark.parametrize(("width", "lifted"), [(256, {"apply_rotary": 1}), (512, {})])
def test_what_a_strict_list_cannot_serve_is_not_lifted(width, lifted):
    def model(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    with ir.set_priority(["cuda"], strict=True):
        report = joined(model, randn(2, width), randn(width), randn(width)).report
    assert launches(report) == lifted
    assert bool(re.search(r"strict priority takes this apply_rotary \(cuda: .*256", str(report))) != bool(lifted)


def test_what_a_strict_list_left_alone_is_lifted_under_another():
    compiled, x = torch.compile(lambda x: F.silu(x) * x, backend=(backend := Explainer())), randn(2, 8)
    for providers in ([], ["cuda"]):
        with ir.set_priority(providers, strict=True):
            compiled(x)
    assert [launches(report) for report in backend.reports] == [{}, {"silu_and_mul": 1}]


@pytest.mark.parametrize(
    ("returned", "expected"), [(1, {"rms_norm linear linear gelu": 1}), (0, {})], ids=["a sibling is used", "none is"]
)
def test_work_that_only_an_unused_view_reads_goes_with_the_join(returned, expected):
    def function(x, norm, used, unused):
        normed = ops.rms_norm(x, norm, 1e-6)
        products = [F.linear(normed, weight) for weight in (used, unused)[1 - returned :]]
        F.gelu(products[-1]).view(8, 8).t()
        return products[:returned]

    report = joined(function, randn(1, 64), randn(64), *weights(64, 64)).report
    assert launches(report) == expected


def test_a_norm_that_is_also_returned_stays_apart():
    def model(x, a, b):
        normed = ops.rms_norm(x, None, 1e-6)
        return F.linear(normed, a), F.linear(normed, b), normed

    assert launches(joined(model, randn(1, 64), *weights(8, 16)).report) == {"rms_norm": 1, "linear linear": 1}


@pytest.mark.parametrize(
    ("order", "expected"), [(1, {"linear silu_and_mul": 1}), (-1, {"linear": 1, "silu_and_mul": 1})]
)
def test_the_halves_of_one_projection(order, expected):
    def model(x, weight):
        gate, up = F.linear(x, weight).chunk(2, -1)[::order]
        return F.silu(gate) * up

    assert launches(joined(model, randn(2, 64), *weights(48)).report) == expected


@pytest.mark.parametrize("write", [operator.imul, torch.Tensor.mul_, lambda half, _: F.relu(half, inplace=True)])
def test_a_write_to_one_half_of_a_projection_stays(write):
    def model(x, weight):
        gate, up = F.linear(x, weight).chunk(2, -1)
        return ops.silu_and_mul(gate, write(up, -0.5))

    assert launches(joined(model, randn(2, 64), *weights(48)).report) == {"linear": 1, "silu_and_mul": 1}


def test_linears_do_not_join_across_a_write_to_their_input():
    def model(x, a, b):
        first = F.linear(x, a)
        x.mul_(2)
        return first, F.linear(x, b)

    report = joined(model, randn(1, 64), *weights(8, 8)).report
    assert launches(report) == {"linear": 2}
    assert "writes to one of its tensors" in str(report)


def test_a_linear_whose_weight_comes_from_its_sibling_stays_apart():
    def model(x, a):
        return F.linear(x, F.linear(x, a).repeat(8, 1))

    assert launches(joined(model, randn(1, 64) / 4, *weights(64)).report) == {"linear": 2}


def cache_arguments():
    index = torch.tensor([5], device=DEVICE)
    return randn(2, 4, 1, 16), randn(2, 2, 1, 16), randn(2, 2, 1, 16), randn(2, 2, 9, 16), randn(2, 2, 9, 16), index


def attend(query, keys, values):
    return F.scaled_dot_product_attention(query, keys, values, enable_gqa=True)


def by_index_copy(query, key, value, keys, values, index):
    return attend(query, keys.index_copy_(2, index, key), values.index_copy_(2, index, value))


def by_assignment(query, key, value, keys, values, index):
    keys[:, :, index], values[:, :, index, :] = key, value
    return attend(query, keys, values), keys * 2


def with_a_read_between(query, key, value, keys, values, index):
    keys.index_copy_(2, index, key)
    values.index_copy_(2, index, value)
    return keys[:, :, 5].sum(), attend(query, keys, values)


def with_a_result_read_between(query, key, value, keys, values, index):
    keys, values = keys.index_copy_(2, index, key), values.index_copy_(2, index, value)
    return keys[:, :, 5].sum(), attend(query, keys, values)


def with_the_index_changed(query, key, value, keys, values, index):
    keys.index_copy_(2, index, key)
    values.index_copy_(2, index, value)
    index.add_(1)
    return attend(query, keys, values)


def at_two_indices(query, key, value, keys, values, index):
    keys.index_copy_(2, index, key)
    values.index_copy_(2, index - 1, value)
    return attend(query, keys, values)


def into_copies(query, key, value, keys, values, index):
    return by_index_copy(query, key, value, keys.clone(), values.clone(), index)


def into_one_cache(query, key, value, keys, values, index):
    return by_index_copy(query, key, value, keys, keys, index)


@pytest.mark.parametrize("model", [by_index_copy, by_assignment])
def test_cache_writes_join_attention_and_nothing_is_copied(model):
    backend = joined(model, *cache_arguments())
    assert launches(backend.report) == {"cached_attention": 1}
    assert not re.search("copy_|setitem", str(backend.graph_post_pass))


def sharing_the_results(query, key, value, keys, values, index):
    keys, values = keys.index_copy_(2, index, key), values.index_copy_(2, index, value)
    return attend(attend(query, keys, values), keys, values), keys


def sharing_the_caches(query, key, value, keys, values, index):
    return attend(by_index_copy(query, key, value, keys, values, index), keys, values)


@pytest.mark.parametrize("model", [sharing_the_results, sharing_the_caches])
def test_cache_writes_join_the_first_of_the_layers_that_share_them(model):
    backend = joined(model, *cache_arguments())
    assert launches(backend.report) == {"cached_attention": 1, "attention": 1}
    assert not re.search("copy_|setitem", str(backend.graph_post_pass))
    assert not backend.report.near_misses


def test_parameters_do_not_keep_the_caches_from_being_written_in_place():
    def model(query, key, value, keys, values, index, norm, sinks):
        keys[:, :, index], values[:, :, index] = ops.rms_norm(key, norm, 1e-6), value
        return ops.attention(query, keys, values, sinks=sinks)

    backend = joined(model, *cache_arguments(), torch.nn.Parameter(randn(16)), torch.nn.Parameter(randn(4)))
    assert launches(backend.report) == {"rms_norm cached_attention from0_0_to1_key": 1}
    assert not re.search("copy_|setitem", str(backend.graph_post_pass))


@pytest.mark.parametrize(
    "model",
    [
        with_a_read_between,
        with_a_result_read_between,
        with_the_index_changed,
        at_two_indices,
        into_copies,
        into_one_cache,
    ],
)
def test_cache_writes_that_cannot_move_stay(model):
    report = joined(model, *cache_arguments()).report
    assert launches(report) == {"attention": 1}
    assert [note.rule for note in report.near_misses] == ["join_cache_writes"]


def test_an_op_may_read_cached_attention_directly():
    report = joined(lambda *args: ops.rms_norm(by_index_copy(*args), None, 1e-6), *cache_arguments()).report
    assert launches(report) == {"cached_attention": 1, "rms_norm": 1}


@pytest.mark.parametrize(
    "model",
    [
        lambda x, heads: F.linear(ops.fused_add_rms_norm(x, x, None, 1e-6)[0], heads.view(8, 64)),
        lambda x, heads: x @ x.T + x[:, :2],
        lambda x, heads: attend(ops.rms_norm(x.view(1, 2, 1, 64), None, 1e-6), heads, heads),
    ],
)
def test_a_member_may_get_one_tensor_twice(model):
    assert [" " in name for name in launches(joined(model, randn(2, 64) / 4, randn(1, 2, 4, 64) / 8).report)] == [True]


def test_a_stage_that_works_on_heads_stays_out_of_a_linear():
    def model(positions, x, table, weight):
        return F.linear(ops.rotary_embedding(positions, x, None, 16, table, True)[0], weight)

    report = joined(model, torch.arange(2, device=DEVICE), randn(2, 64), randn(4, 16), *weights(8)).report
    assert launches(report) == {"rotary_embedding": 1, "linear": 1}


def test_an_add_that_cannot_join_stays_plain():
    with ir.set_priority(["cuda"], strict=True):
        report = joined(lambda x, w, r: F.linear(x, w) + r.t(), randn(4, 64), *weights(32), randn(32, 4)).report
    assert launches(report) == {"linear": 1}


@pytest.mark.parametrize("cut", ["aten::scaled_dot_product_attention", ops.attention])
def test_a_splitting_op_is_neither_lifted_nor_joined(cut):
    def model(*args):
        return by_index_copy(*args) + 1

    compiled = opir.compile(model, opir.CompilationConfig(splitting_ops=[cut]), fullgraph=True)
    with opir.compilation_counter.expect(num_piecewise_graphs_seen=3):
        compiled(*cache_arguments())
    assert "is a splitting op" in str(opir.reports(compiled)[0])


def test_a_prefill_does_not_copy_the_result_of_attention():
    def model(heads, weight):
        attended = F.scaled_dot_product_attention(*heads.transpose(2, 3).unbind(), is_causal=True)
        return F.linear(attended.transpose(1, 2).flatten(2), weight)

    arguments = randn(3, 2, 20, 4, 16), *weights(8)
    compiled = opir.compile(model, fullgraph=True)
    actual, (code,) = torch._inductor.utils.run_and_get_code(compiled, *arguments)
    torch.testing.assert_close(actual, model(*arguments))
    assert "attention" in opir.selected_impls(compiled)
    assert "clone" not in code


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_table_that_every_layer_reads_is_computed_once(dynamic):
    def model(x, angles):
        cos, sin = angles.cos().to(x.dtype)[:, :, None], angles.sin().to(x.dtype)[:, :, None]
        for _ in range(4):
            x = ops.apply_rotary(x, cos, sin)
        return x

    arguments = randn(2, 3, 4, 16), randn(2, 3, 16, dtype=torch.float32)
    actual, (code,) = torch._inductor.utils.run_and_get_code(opir.compile(model, dynamic=dynamic), *arguments)
    torch.testing.assert_close(actual, model(*arguments), atol=2**-5, rtol=2**-5)
    assert len(re.findall(r"= empty_strided_", code)) == 2


def test_cache_writes_stay_apart_under_another_provider_of_attention():
    with ir.set_priority(attention=["triton"]):
        report = joined(by_index_copy, *cache_arguments()).report
    assert report.selected_impls == {"attention": {"attention": "triton"}}


def test_inductor_updates_views_of_one_buffer_in_place():
    def model(query, key, value, both, index):
        old = both[1].sum()
        return by_index_copy(query, key, value, both[1], both[0], index), old, both[0].sum()

    query, key, value, *caches, index = cache_arguments()
    both, expected_both = torch.stack(caches), torch.stack(caches)
    compiled = opir.compile(model, fullgraph=True)
    actual, (code,) = torch._inductor.utils.run_and_get_code(compiled, query, key, value, both, index)
    torch.testing.assert_close(actual, model(query, key, value, expected_both, index), atol=2**-5, rtol=2**-5)
    assert_identical(both, expected_both)
    assert "_inplace" in code
    assert not re.search(r"empty_strided_\w+\(\((\d+, )*2, 9, 16|empty_strided_\w+\(\((576|1152),", code)


def test_rotary_before_a_transposition_joins():
    def model(query, cos, sin, keys, values):
        return attend(ops.apply_rotary(query, cos, sin).transpose(1, 2), keys, values)

    tensors = randn(2, 1, 4, 16), randn(2, 1, 1, 16), randn(2, 1, 1, 16), randn(2, 2, 9, 16), randn(2, 2, 9, 16)
    assert launches(joined(model, *tensors).report) == {"apply_rotary attention": 1}


def test_counters_advance_together_unless_one_is_read_again():
    def model(rows, a, b, c):
        for counter in (a, b, c):
            position = torch.arange(1, device=DEVICE) + counter
            counter.add_(1)
            rows.index_copy_(0, position, rows[-1:] * 2)
        return c * 1, position

    backend = joined(model, randn(9, 4), *(torch.tensor(n, device=DEVICE) for n in (1, 3, 5)))
    code = str(backend.graph_post_pass)
    assert [code.count(f"target={name}") for name in ("torch.ops.opir.advance", "add_", "torch.arange")] == [1, 1, 1]


ATTENTION = "apply_rotary apply_rotary cached_attention"
NORMED_ATTENTION = "rms_norm apply_rotary rms_norm apply_rotary cached_attention"


def through_passes(model, reports):
    def forward(**inputs):
        result, backend = run_passes(model.forward, all_passes(), **inputs)
        reports.append(backend.report)
        return result

    return forward


def decode_steps(model, forward, batch, steps):
    cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    tokens = torch.arange(batch * 10, device=DEVICE).view(batch, 10) * 7 % 100
    keyword = "cache" if transformers.__version__ >= "5.27" else "past_key_values"
    model(tokens[:, :6], **{keyword: cache})
    for at in range(6, 6 + steps):
        position = torch.full((batch, 1), at, device=DEVICE)
        yield forward(input_ids=tokens[:, at, None].clone(), position_ids=position, **{keyword: cache}).logits


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("llama", ATTENTION),
        ("qwen2", ATTENTION),
        ("qwen3", NORMED_ATTENTION),
        ("phi3", ATTENTION),
        ("gemma2", ATTENTION),
        ("gemma3_text", NORMED_ATTENTION),
    ],
)
def test_a_decoder_layer_is_five_launches(family, attention):
    model = tiny_model(family)
    if model.config._attn_implementation != "sdpa":
        pytest.skip("this release of transformers writes the attention out")
    forward = through_passes(model, reports := [])
    (actual,), (eager,) = (decode_steps(model, step, 2, 1) for step in (forward, model.forward))
    found = launches(reports[0])
    assert (found.total(), len(reports[0].selections), found[attention]) == (11, 11, 2)
    (exact,) = decode_steps(model.float(), model.forward, 2, 1)
    assert relative_error(actual, exact) <= 1.25 * relative_error(eager, exact)


@pytest.mark.parametrize("static", [False, True])
def test_an_fp8_decoder_layer_is_five_launches_too(static):
    model = tiny_model("llama")
    (exact,) = decode_steps(model, model.forward, 1, 1)
    opir.quantize_fp8(model, calibration=[torch.arange(100, device=DEVICE)[None]] if static else None)
    forward = through_passes(model, reports := [])
    (actual,), (eager,) = (decode_steps(model, step, 1, 1) for step in (forward, model))
    assert launches(reports[0]).total() == len(reports[0].selections) == 11
    assert relative_error(actual, exact) <= 1.25 * relative_error(eager, exact)


def test_quantisations_are_not_shared_across_a_write_or_with_the_caller():
    def model(x, weight, scale):
        first = ops.scaled_linear(*ops.dynamic_quant(x), weight, scale)
        x.mul_(2)
        return first, ops.scaled_linear(*ops.dynamic_quant(x), weight, scale), ops.dynamic_quant(x)[1]

    weight, scale = ops.dynamic_quant(*weights(16))
    _, backend = run_passes(model, [FusionPass()], randn(2, 64), weight, scale)
    assert backend.op_count(ops.dynamic_quant) == 3


@pytest.mark.slow
def test_a_compiled_decoder_keeps_its_cache_right_from_step_to_step():
    # Deep enough that work exponential in the depth would never end.
    model = tiny_model("llama", num_hidden_layers=8)
    mode = "reduce-overhead" if DEVICE == "cuda" else None
    compiled = opir.compile(model.forward, mode=mode, fullgraph=True, dynamic=False)
    actual, (code,) = torch._inductor.utils.run_and_get_code(lambda: torch.cat([*decode_steps(model, compiled, 1, 4)]))
    assert len(re.findall(r"(triton|cpp)_\w+(\.run)?\((arg|buf)", code)) < 8  # so none of them is in every layer
    eager = torch.cat(list(decode_steps(model, model.forward, 1, 4)))
    exact = torch.cat(list(decode_steps(model.float(), model.forward, 1, 4)))
    assert relative_error(actual, exact) <= 1.25 * relative_error(eager, exact)
    (report,) = opir.reports(compiled)
    assert launches(report)[ATTENTION] == 8


@pytest.mark.parametrize("op", [lambda x, w: ops.linear(x, w), lambda x, w: ops.rms_norm(x, w[0], 1e-6)])
def test_an_op_whose_input_is_later_reshaped_in_place_selects_at_each_call(op):
    def model(x, weight):
        rows = x * 2
        result = op(rows, weight)
        return result, rows.t_() + 1, ops.silu_and_mul(x)

    report = joined(model, randn(2, 64), *weights(8)).report
    assert [selection.provider for selection in report.selections] == ["runtime", "cuda"]
    assert "reshaped in place" in report.fallbacks[0].detail


SMALL = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
WIDE = {"intermediate_size": 128, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("family", "options", "launch"),
    [
        ("gpt2", {}, "residual_add layer_norm matmul gelu"),
        ("gpt_neox", {"intermediate_size": 128}, "layer_norm linear gelu"),
        ("falcon", {}, "residual_add layer_norm linear linear gelu"),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, "residual_add layer_norm linear relu"),
        ("starcoder2", WIDE, "residual_add layer_norm linear gelu"),
        ("cohere2", WIDE, "linear linear silu_and_mul"),
    ],
)
def test_models_with_layer_norm_have_every_norm_and_product_on_a_kernel(family, options, launch):
    config = transformers.AutoConfig.for_model(family, **SMALL, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE).eval()
    step = opir.hf.DecodeStep(model, torch.randint(100, (1, 6), device=DEVICE), room=2)
    step.inputs["attention_mask"] = torch.ones(1, 7, dtype=torch.bool, device=DEVICE)
    expected, backend = step(model.forward), Explainer()
    step.rewind()
    assert relative_error(step(torch.compile(model.forward, backend=backend, fullgraph=True)), expected) < 2**-6
    (report,) = backend.reports
    found = launches(report)
    members = collections.Counter(name for names, count in found.items() for name in names.split() * count)
    kinds = collections.Counter(type(module).__name__ for module in model.modules())
    assert members["layer_norm"] == sum(count for name, count in kinds.items() if name.endswith("LayerNorm"))
    assert members["linear"] + members["matmul"] == kinds["Linear"] + kinds["FalconLinear"] + kinds["Conv1D"]
    assert launch in found


def test_an_add_joins_the_norm_after_it_and_its_sum_is_still_returned():
    def model(x, residual, weight, matrix):
        total = (x + residual).view(-1, 64)
        return (F.layer_norm(total, (64,), weight) @ matrix).view(2, 1, 64), total

    report = joined(model, randn(2, 1, 64), randn(2, 1, 64), randn(64), *weights(64)).report
    assert launches(report) == {"residual_add layer_norm matmul": 1}
