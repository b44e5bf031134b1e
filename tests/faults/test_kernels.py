"""Inputs that break kernels, on every op, fused form and provider. One that declines leaves the call to native."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opir
from opir import OpirError, ir
from opir.ir import ops
from opir.providers.skeletons.provider import RowProvider
from opir.tools.check.cases import memory_of
from tests.conftest import PROVIDERS
from tests.faults.bounds import FP8, assert_within
from tests.faults.calls import BUILT_IN
from tests.faults.forms import (
    BLOCK_FORMS,
    FORMS,
    GROUPED_FORMS,
    PACKED_FORMS,
    PAGED_FORMS,
    RECURRENT_FORMS,
    ROW_FORMS,
    WRITE_FORMS,
    Call,
    make,
    placed,
    possible_width,
)
from tests.helpers import DEVICE, assert_identical, outputs, randn

INF, NAN = float("inf"), float("nan")
every_form = pytest.mark.parametrize("form", FORMS)


def providers_of(form):
    call = make(form)
    return [name for name in PROVIDERS if name in call.op.impls and call.op.impls[name].accepts(call.args)]


def with_marks(form, provider):
    """These take Triton's interpreter long, and a simpler form runs the same kernel."""
    heavy = "mixture:experts", "mixture:transposed", "attention_blocks:capped", "paged_attention:capped"
    slow = DEVICE == "cpu" and provider == "triton" and form in heavy
    return pytest.param((form, provider), id=f"{form}-{provider}", marks=[pytest.mark.slow] * slow)


@pytest.fixture(params=[with_marks(form, name) for form in FORMS for name in providers_of(form)])
def served(request):
    """Each form under each provider that has it."""
    form, provider = request.param
    with ir.set_priority([provider]):
        assert make(form).provider == provider
        yield form


def assert_as_dense(call, close=True):
    """It is right, it writes nothing in or around its inputs, and a kernel gives the bits of contiguous copies."""
    before = [memory_of(tensor).clone() for tensor in call.tensors.values()]
    result, dense = call.assert_right(close), call.dense()
    assert_identical([memory_of(tensor) for tensor in call.tensors.values()], before)
    if call.kernel == dense.kernel and call.provider != "native":
        assert_identical(result, dense())


def can_run_in_place(call):
    named, made = call.tensors, zip(call.op.inplace_names, outputs(call.op.fake(call.args)), strict=False)
    return len(call.op.inplace_names) == len(call.op.signature.outputs) and all(
        name is None or (name in named and (named[name].shape, named[name].dtype) == (out.shape, out.dtype))
        for name, out in made
    )


def test_the_forms_cover_every_op_that_has_a_kernel():
    assert {ops.rms_norm, ops.attention} < set(BUILT_IN) <= {make(form).op for form in FORMS}
    for provider, forms in (
        ("cuda", [form for form in FORMS if form not in BLOCK_FORMS]),
        (
            "triton",
            [
                *ROW_FORMS,
                "attention:plain",
                "attention:capped",
                *GROUPED_FORMS,
                *BLOCK_FORMS,
                *PAGED_FORMS,
                *WRITE_FORMS,
            ],
        ),
    ):
        assert [form for form in FORMS if provider in providers_of(form)] == forms * (provider in PROVIDERS)


def test_a_strided_last_dimension(served):
    call = make(served)
    for name, tensor in call.tensors.items():
        assert_as_dense(call.replace(**{name: placed(tensor, step=2)}))
    assert_as_dense(call.map(lambda tensor: placed(tensor, order=range(tensor.dim())[::-1])))
    name, rows = next((name, tensor) for name, tensor in call.tensors.items() if tensor.dim() > 1)
    for expanded in (rows[:1], rows[..., :1]):  # among equal logits, a router may choose any
        assert_as_dense(call.replace(**{name: expanded.expand(rows.shape)}), close=not call.has(ops.route))


def test_a_transposed_input_by_hand(provider):
    y = ops.rms_norm(torch.arange(1.0, 9, device=DEVICE).view(4, 2).t(), None, 0.0)
    assert y[0].tolist() == pytest.approx([0.2182, 0.6547, 1.0911, 1.5275], abs=1e-4)


def test_slices_of_projections_each_with_a_row_stride_of_its_own(served):
    gaps = itertools.count(32, 16)
    call = make(served).map(lambda tensor: placed(tensor, gap=next(gaps)))
    assert call.provider == make(served).provider
    assert_as_dense(call)
    if can_run_in_place(call):
        expected, gaps = call(), itertools.count(32, 16)
        after = call.replace(
            **{name: out for name, out in zip(call.op.inplace_names, outputs(expected), strict=True) if name}
        )
        after = after.map(lambda tensor: placed(tensor, gap=next(gaps)))
        assert_identical(call.inplace(), expected)
        assert_identical(*([memory_of(tensor) for tensor in one.tensors.values()] for one in (call, after)))


def test_heads_sliced_from_a_projection_through_norm_and_quant(provider):
    heads = randn(5, 96)[:, :64].view(5, 4, 16)
    fused = ir.compose(ops.rms_norm, ops.dynamic_quant)
    assert_as_dense(Call(fused, fused.signature.bind(heads, randn(16), 1e-6)))


def test_a_misaligned_pointer_after_an_aligned_one(served):
    call = make(served).dense()
    call()
    for name, tensor in call.tensors.items():
        assert_as_dense(call.replace(**{name: placed(tensor, offset=1)}))


@pytest.mark.slow
def test_a_misaligned_pointer_after_compiling_with_an_aligned_one(provider):
    forms = ["add_norm", "silu_token", "norms_rotary", "linear:norm_gated", "fp8:per_token", "attention:plain"]
    calls = [make(form, dtype=torch.float16).dense() for form in forms]
    steps = [call.op for call in calls]
    compiled = opir.compile(lambda given: [op.signature.call(op, args) for op, args in zip(steps, given, strict=True)])
    expected = compiled([call.args for call in calls])
    assert_identical(compiled([call.map(functools.partial(placed, offset=1)).args for call in calls]), expected)


@pytest.mark.slow
def test_odd_and_wide_rows(served):
    widths = [1, 7, 46, 576, 769, 3420, 8200, 65537]
    if "attention" in served:
        calls = [make(served, 2, possible_width(served, width), other=5) for width in widths[:5]]
        # The interpreter is slow. A sharp softmax keeps the result of thousands of keys from averaging out.
        contexts = widths[:4] if DEVICE == "cpu" and calls[0].op.get_priority() == ["triton"] else widths
        sharp = {"scale": 2.0, "softcap": 60.0} if "capped" in served else {"scale": 2.0}
        calls += [make(served, 1, 16, torch.float16, other=keys).replace(**sharp) for keys in contexts]
    elif served in WRITE_FORMS:
        calls = [make(served, 2, possible_width(served, width)) for width in widths[:5]]
    elif served in RECURRENT_FORMS:
        # The sizes of a value and of a key. The last three are past what the recurrence's kernel takes.
        sizes = [(8, 1), (72, 7), (128, 255), (46, 5), (264, 3), (8, 257)]
        calls = [make(served, 2, width, other=size) for width, size in sizes]
    elif served in (*GROUPED_FORMS, "mixture:heads", *PACKED_FORMS[1:]):
        calls = [make(served, 2, possible_width(served, width), torch.float16, other=8) for width in widths[:5]]
        calls.append(make(served, 2, 32, torch.float16, other=769))
    else:
        calls = [make(served, 2, possible_width(served, width), other=24) for width in widths]
        calls += [make(served, 2, 32, other=2 * width) for width in (23, 769, 65537) if served not in ROW_FORMS]
    for number, call in enumerate(calls):
        # In a row of a few columns, a result can be all cancellation.
        assert_as_dense(call.map(placed), close=number > 0)


SPOILERS = {
    "narrower": lambda tensor: tensor[..., :-1],
    "one row": lambda tensor: tensor[:1],
    "one more dimension": lambda tensor: tensor[None],
    "no dimensions": lambda tensor: tensor.flatten()[0],
    "another device": lambda tensor: tensor.to("cpu" if tensor.is_cuda else "meta"),
    "integers": lambda tensor: tensor.to(torch.int16),
}


def refusals(call):
    """The error from each provider, or None where it returns the right result."""
    found = set()
    for provider in PROVIDERS:
        with ir.set_priority([provider]):
            try:
                result = call()
            except OpirError as error:
                found.add(str(error))
            else:
                assert_within(result, call.bounds())
                found.add(None)
    return found


@every_form
def test_impossible_shapes_get_one_error_from_every_provider(form):
    call = make(form)
    for (name, tensor), (how, spoil) in itertools.product(call.tensors.items(), SPOILERS.items()):
        if how != "another device" or len(call.tensors) > 1:
            (error,) = refusals(call.replace(**{name: spoil(tensor)}))
            assert error or how not in ("another device", "integers"), (name, how)


def test_no_tokens_and_then_some(served, monkeypatch):
    empty = make(served, tokens=0)
    calls = [empty]
    if "attention" not in served and served not in (
        *GROUPED_FORMS,
        *PACKED_FORMS[1:],
        *RECURRENT_FORMS,
        "sample",
        *WRITE_FORMS,
    ):
        calls.append(empty.map(lambda rows: rows if rows.numel() else rows.unflatten(rows.shape.index(0), (2, 0))))
    with monkeypatch.context() as patch:
        patch.setattr(RowProvider, "launcher", lambda *_: pytest.fail("an empty call prepared a launch"))
        for call in calls:
            for result in (call(), call.op.impls[call.provider].runner(call.args)(call.args)):
                assert_identical(outputs(result), outputs(call.op.signature.call(call.op.native, call.args)))
                assert served in WRITE_FORMS or all(output.numel() == 0 for output in outputs(result))
    make(served).assert_right()


@every_form
def test_a_tensor_of_another_dtype_is_used_as_it_is_or_refused(form):
    call = make(form)
    for name, tensor in call.tensors.items():
        if tensor.dtype == torch.bfloat16:
            (error,) = refusals(call.replace(**{name: tensor.float() * 1.001}))
            assert error is None or not call.op.rowwise or name in call.op.rowwise.inputs or name in ("cos", "sin")


def test_an_fp32_weight_by_hand(provider):
    ones, weight = torch.ones(2, 8, dtype=torch.bfloat16, device=DEVICE), torch.full((8,), 1.5, device=DEVICE)
    assert_identical(ops.rms_norm(ones, weight, 0.0), 1.5 * ones)
    assert_identical(ops.fused_add_rms_norm(ones, ones, weight, 0.0), (1.5 * ones, 2 * ones))
    assert_identical(ir.compose(ops.rms_norm, ops.static_quant)(ones, weight, 0.0, ones[0, 0]), (1.5 * ones).to(FP8))


@pytest.mark.parametrize("value", [0, 1e-38])
@pytest.mark.parametrize("form", [form for form in FORMS if make(form, device="cpu").has(ops.dynamic_quant)])
def test_a_row_of_zeros_has_a_positive_scale(provider, form, value):
    call = make(form)
    rows = {name: tensor for name, tensor in call.tensors.items() if name in ("x", "residual", "gate", "up")}
    for tensor in rows.values():
        tensor[0], tensor[1, :32] = value, value
    first, *others = outputs(call.assert_right())
    assert first[0].float().unique().tolist() == [0]
    if call.op.rowwise:
        assert others[0][0].unique().tolist() == [2.0**-60]


@pytest.mark.parametrize("value", [0, 1e-38])
def test_a_tensor_of_zeros_or_of_nothing_has_a_positive_scale(provider, value):
    for shape in ((2, 128), (0, 64), (2, 0, 64)):
        q, scale = ops.scaled_fp8_quant(torch.full(shape, value, dtype=torch.bfloat16, device=DEVICE))
        assert (q.shape, q.float().abs().sum(), scale.tolist()) == (shape, 0, [2.0**-60])


def test_saturation_by_hand(provider):
    x, one = torch.tensor([448, 465, 1000, -1e4, INF, NAN, 2.5, -0.5], device=DEVICE), torch.ones(1, device=DEVICE)
    saturated = x.new_tensor([448, 448, 448, -448, 448, NAN, 2.5, -0.5])
    assert ops.static_quant(x, one, torch.int8).tolist() == [127, 127, 127, -128, 127, 0, 2, 0]
    assert_identical(ops.static_quant(x, one).float(), saturated)
    # Each of these producers passes x on as it is.
    gate = torch.full_like(x, 64)
    for producer, args, options in [
        (ops.silu_and_mul, (gate,), {"up": x / 64}),
        (ops.gelu_and_mul, (gate,), {"up": x / 64}),
        (ops.rms_norm, (gate, x, 0.0), {}),
        (ops.fused_add_rms_norm, (gate, gate, x, 0.0), {}),
    ]:
        fused = ir.compose(producer, ops.static_quant)
        assert_identical(outputs(fused(*args, one, **options))[0].float(), saturated)
    q, scale = ops.dynamic_quant(x.new_tensor([[INF, -INF, 1], [NAN, 1, 1]]))
    assert_identical(q.float(), x.new_tensor([[448, -448, 0], [NAN, NAN, NAN]]))
    assert scale[0].isfinite()


def test_saturation_before_a_product(provider):
    call = make("fp8:static", tokens=2)
    x, inside = call.tensors["x"], call.tensors["x"].clone()
    x[0, :4], inside[0, :4] = x.new_tensor([4.65, 1e4, INF, -INF]), x.new_tensor([4.48, 4.48, 4.48, -4.48])
    x[1, 0] = inside[1, 0] = NAN
    assert_identical(call(), call.replace(x=inside)())
    assert call().isnan().all(-1).tolist() == [False, True]


@pytest.mark.gpu
def test_a_new_thread_a_side_stream_and_a_capture(served):
    call, late, stream, graph = make(served).dense(), make(served).dense(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    provider, expected = call.provider, call.assert_right()

    def on_new_thread():
        with ir.set_priority([provider]):
            return call()

    def refill(fill):
        for name, tensor in late.tensors.items():
            tensor.copy_(call.tensors[name]) if fill else tensor.view(torch.uint8).zero_()

    assert_identical(ThreadPoolExecutor(1).submit(on_new_thread).result(), expected)
    refill(False)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)
        refill(True)
        result = late()
    stream.synchronize()
    assert_identical(result, expected)
    refill(False)
    with torch.cuda.graph(graph):
        result = late()
    refill(True)
    graph.replay()
    assert_identical(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current(provider):
    for form in FORMS:
        result = make(form, device="cuda:1").assert_right()
        assert ({output.device.index for output in outputs(result)}, torch.cuda.current_device()) == ({1}, 0)


@pytest.mark.parametrize("form", ROW_FORMS)
def test_the_batch_does_not_change_a_row(kernel, form):
    # The interpreter is slow, and its choice of tiles has no thresholds.
    counts, width = ((1, 255, 256, 257, 5000), 4096) if DEVICE == "cuda" else ((1, 65), 512)
    # In fp32 too, where no rounding hides another order of a sum.
    for dtype in (torch.bfloat16, torch.float32):
        whole = make(form, counts[-1], 128 if "rotary" in form else width, dtype)

        def first(count, tensor, of=counts[-1]):
            return tensor.narrow(tensor.shape.index(of), 0, min(count, of)) if of in tensor.shape else tensor

        expected = outputs(whole())
        for count in (64, *counts[:-1]):
            actual = outputs(whole.map(functools.partial(first, count))())
            assert_identical(actual, [first(count, output) for output in expected])


@pytest.mark.parametrize("form", [form for form in FORMS if can_run_in_place(make(form, device="cpu"))])
def test_the_first_call_in_place_is_applied_once(provider, form):
    call = make(form, 7, 48).dense()
    allowed = call.bounds()
    assert assert_within(call.inplace(), allowed) > 0.5
