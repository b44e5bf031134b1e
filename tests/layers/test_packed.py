"""Layers with packed weights, and `opir.quantize` on plain PyTorch models."""

import copy
import gc
import io
import itertools
import logging
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import opir
from opir import ir
from opir.errors import ArgumentError, OpirError, UnknownNameError
from opir.ir import formats
from opir.layers import Fp8Linear, PackedLinear, PackedStack, packed, quantize
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, assert_identical, run_python

pytestmark = pytest.mark.usefixtures("native")
ERRORS = {"int4": 0.1, "mxfp4": 0.15, "fp8_block": 0.04}
"""What rounding leaves of a product: about a step of the codes over the root of 12."""
each_format = pytest.mark.parametrize("format", ERRORS)


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    widths = widths or (128, 256, 128)
    return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths))).to(DEVICE)


def rows(width=128):
    return torch.randn(3, width, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def layer_in(format):
    return PackedLinear.from_linear(mlp()[0], format, group_size=32)


def quantized(model, *args, **kwargs):
    opir.quantize(model, *args, **kwargs)
    return model


def reordered(seed=0):
    """A layer as GPTQ's act order makes it, and the weight that it stands for."""
    torch.manual_seed(seed)
    codes, groups = torch.randint(16, (8, 64)), torch.randperm(64) // 32
    scale, zero, order = torch.rand(8, 2), torch.randint(16, (8, 2)), groups.argsort(stable=True)
    stored = codes[:, order]
    tensors = (stored[:, ::2] | stored[:, 1::2] << 4).byte(), scale, zero.byte()
    layer = PackedLinear.from_tensors("int4", *tensors, group_size=32, order=order)
    return layer.to(DEVICE), ((codes - zero[:, groups]) * scale[:, groups]).to(DEVICE)


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_format
def test_a_layer_is_near_the_one_that_it_was_made_from_and_passes_gradients(format):
    layer, x = layer_in(format), rows().requires_grad_()
    result, expected = layer(x), F.linear(x, layer.unpack(), layer.bias)
    assert_identical(result, expected)
    assert 0 < relative_error(result, mlp()[0](x)) < ERRORS[format]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (result, expected)))
    assert not any(parameter.requires_grad for parameter in layer.parameters())


def test_act_order_gathers_the_inputs():
    (layer, weight), x = reordered(), rows(64)
    assert_identical(layer.unpack(), weight)
    torch.testing.assert_close(layer(x), x @ weight.T)
    with pytest.raises(ArgumentError, match="rows of 64"):
        layer(rows(128))


@each_format
def test_casts_change_only_the_bias(format):
    layer = layer_in(format)
    before = copy.deepcopy(layer.state_dict())
    for cast in (nn.Module.half, nn.Module.double, lambda module: module.type(torch.bfloat16)):
        assert_identical(dict(cast(layer).state_dict(), bias=None), dict(before, bias=None))
    assert layer(rows().bfloat16()).dtype == layer.bias.dtype == torch.bfloat16


def test_autocast_chooses_the_dtype():
    layer = layer_in("int4")
    with torch.autocast(DEVICE, torch.bfloat16):
        result = layer(rows())
    assert_identical(result, layer.bfloat16()(rows().bfloat16()))


def test_it_traces_whole_to_the_formats_op_and_can_be_copied():
    (layer, _), x, graphs = reordered(), rows(64), []
    with ir.enable_torch_wrap(True):
        traced = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
    assert "opir_int4_linear" in graphs[0].code
    for result in (traced, copy.deepcopy(layer)(x), pickle.loads(pickle.dumps(layer))(x), reloaded(layer)(x)):
        assert_identical(result, layer(x))


@torch.no_grad()
def test_act_order_leaves_no_weight_to_plain_pytorch():
    report = opir.explain(reordered()[0], rows(64))
    assert (report.plain, report.coverage) == ([], 1)


def test_finished_tensors_are_not_copied_and_a_layer_on_meta_can_be_loaded():
    source, _ = reordered()
    given = source.weight, source.scale, source.zero
    layer = PackedLinear.from_tensors("int4", *given, group_size=32, order=source.order)
    assert [own.data_ptr() for own in layer.parameters()] == [own.data_ptr() for own in source.parameters()]
    blank = PackedLinear("int4", 64, 8, group_size=32, zero=True, order=True, device="meta")
    assert blank(torch.empty(2, 64, device="meta")).shape == (2, 8)
    blank.load_state_dict(source.state_dict(), assign=True)
    assert_identical(blank(rows(64)), source(rows(64)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 16}, r"scale has shape \(8, 2\)"),
        ({"group_size": 0}, "positive integers"),
        ({"weight": torch.zeros(8, 32)}, "weight is torch.float32"),
        ({"weight": torch.zeros(32, dtype=torch.uint8)}, "Pass 2 dimensions"),
        ({"order": torch.zeros(64, dtype=torch.int32)}, "each number from 0 to 63 once"),
        ({"order": torch.arange(32)}, r"of shape \(64,\)"),
        ({"bias": torch.zeros(7)}, "Pass 8 floats"),
        ({"format": "mxfp4"}, "scale is torch.float32"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, message):
    given = {"format": "int4", "weight": torch.zeros(8, 32, dtype=torch.uint8), "scale": torch.ones(8, 2)}
    with pytest.raises(ArgumentError, match=message):
        PackedLinear.from_tensors(**given | {"group_size": 32} | change)


def test_an_order_of_many_columns_is_checked_exactly():
    assert PackedLinear("int4", 28672, 1, group_size=128, order=True).order[-1] == 28671


@pytest.mark.parametrize("shape", [(300, 64), (5, 20, 64), (2, 300, 64)])
@pytest.mark.parametrize(("format", "group_rows"), [("int4", 1), ("fp8_block", 32)])
def test_rounding_in_chunks_bounds_the_temporaries_and_changes_nothing(monkeypatch, shape, format, group_rows):
    weight, seen, pack = torch.randn(shape), [], formats.PackedFormat.pack
    expected = formats.find(format).pack(weight, 32, group_rows)
    monkeypatch.setattr(packed, "_PACKED_AT_ONCE", 4096)
    monkeypatch.setattr(formats.PackedFormat, "pack", lambda *args: seen.append(args[1].numel()) or pack(*args))
    assert_identical(packed._rounded(formats.find(format), weight, 32, group_rows), expected)
    assert len(seen) > 1
    assert max(seen) <= 4096


def test_each_expert_has_its_own_order():
    layers, weights = zip(*map(reordered, range(3)), strict=True)
    *tensors, order = (torch.stack(own) for own in zip(*(layer.parameters() for layer in layers), strict=True))
    stack, weights = PackedStack.from_tensors("int4", *tensors, group_size=32, order=order), torch.stack(weights)
    x, indices = rows(64), torch.tensor([[0, 2], [1, 3], [2, -1]], device=DEVICE)
    assert_identical(stack.unpack(), weights)
    torch.testing.assert_close(stack.up(x, indices, None), ir.ops.experts_up(x, indices, weights))
    routed = torch.stack([x, x.flip(-1)], 1), indices, rows(2)
    torch.testing.assert_close(stack.down(*routed, None), ir.ops.experts_down(*routed, weights))


@pytest.mark.parametrize(
    ("format", "options", "words", "scales"),
    [
        ("int4", {}, "int4 in groups of 128", (128, 2)),
        ("int4", {"group_size": -1}, "int4 in groups of a whole row", (128, 1)),
        (formats.find("int4"), {"group_size": 32}, "int4 in groups of 32", (128, 8)),
        ("mxfp4", {}, "mxfp4 in groups of 32", (128, 8)),
        ("fp8_block", {}, "fp8_block in groups of 128 by 128", (1, 2)),
    ],
)
def test_quantize_converts_in_place(format, options, words, scales):
    model = mlp()
    done = opir.quantize(model, format, **options)
    assert (done.converted, done.skipped) == (("0", "1"), {})
    assert str(done) == f"Linear layers converted to {words}: 2"
    assert model[1].scale.shape == scales
    assert 0 < relative_error(model(rows()), mlp()(rows())) < 2**0.5 * ERRORS[model[1].format.name]


def test_fp8_is_what_quantize_fp8_makes():
    model, twin = quantized(mlp(), "fp8"), mlp()
    opir.quantize_fp8(twin)
    assert type(model[0]) is Fp8Linear
    assert_identical(model.state_dict(), twin.state_dict())


def test_a_registered_format_converts_and_its_state_dict_is_told_from_one_of_the_same_shapes():
    int4 = formats.find("int4")

    @ir.register_format(bits=4, quantise=lambda groups: int4.quantise(-groups), replace=True)
    def negated(codes, scale, zero):
        return -int4.dequantise(codes, scale, zero)

    model = quantized(mlp(), "negated")
    assert model[0].format is negated
    assert relative_error(model(rows()), mlp()(rows())) < 2**0.5 * ERRORS["int4"]
    with pytest.raises(ArgumentError, match="saved as negated in groups of 128, and the layer is int4"):
        quantized(mlp(), "int4").load_state_dict(reloaded(model.state_dict()))


def test_a_width_that_does_not_suit_is_reported_and_can_be_converted_next(caplog):
    model = mlp(128, 192, 48, 8)
    with caplog.at_level(logging.WARNING):
        done = opir.quantize(model, "int4")
    assert done.converted == ("0",)
    assert "192 inputs are not whole groups of 128; group_size=64" in done.skipped["1"]
    assert "multiple of 32 inputs" in done.skipped["2"]
    assert str(done) in caplog.text
    again = opir.quantize(model, "int4", group_size=64)
    assert (again.converted, again.skipped["0"]) == (("1",), "it is quantised already")
    assert opir.quantize(mlp(192, 200), "fp8_block").converted == ("0",)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "int3"}, UnknownNameError, "fp8, .*Did you mean 'int4'"),
        ({"format": None}, UnknownNameError, "no weight format named None"),
        ({"format": "int4", "group_size": 48}, ArgumentError, "multiple of 32"),
        ({"format": "int4", "group_size": 64.0}, ArgumentError, "multiple of 32"),
        ({"format": "mxfp4", "group_size": 64}, ArgumentError, "always has groups of 32"),
        ({"format": "fp8", "group_size": 64}, ArgumentError, "a scale for each row"),
        ({"format": "int4", "skip": ["head"]}, UnknownNameError, "quantize: no module matches 'head'"),
        ({"format": "int4"}, ArgumentError, "quantize: 1.weight holds NaN"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = mlp()
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(error, match=message):
        opir.quantize(model, **arguments)
    assert {type(layer) for layer in model} == {nn.Linear}


def test_a_failure_at_the_last_layer_changes_nothing(monkeypatch):
    model, rounded = mlp(), packed._rounded

    def failing(format, weight, *sizes):
        if weight is model[1].weight:
            raise torch.OutOfMemoryError
        return rounded(format, weight, *sizes)

    monkeypatch.setattr(packed, "_rounded", failing)
    with pytest.raises(torch.OutOfMemoryError):
        opir.quantize(model, "int4")
    assert_identical(model.state_dict(), mlp().state_dict())


def test_each_old_weight_is_freed_before_the_next_layer_is_installed(monkeypatch):
    model = mlp(128, 128, 128, 128)
    old, alive, install = [weakref.ref(layer.weight) for layer in model], [], quantize._install
    monkeypatch.setattr(quantize, "_install", lambda *a: alive.append(sum(w() is not None for w in old)) or install(*a))
    gc.disable()
    try:
        opir.quantize(model, "int4")
    finally:
        gc.enable()
    assert alive == [3, 2, 1]


class AsksForAShape(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(128, 128))
        self.first = self.inner[0]

    def width(self):
        return self.first.weight.shape[1]

    def forward(self, x):
        return self.inner(x) / self.width()


def test_a_layer_stays_if_the_model_asks_for_a_shape_that_packing_would_change():
    assert not opir.quantize(AsksForAShape(), "int4").converted
    assert opir.quantize(AsksForAShape(), "fp8_block").converted == ("inner.0", "first")


@each_format
def test_a_state_dict_loads_back(format):
    model, twin = quantized(mlp().bfloat16(), format), quantized(mlp(seed=1).half(), format).bfloat16()
    twin.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert_identical(twin.state_dict(), model.state_dict())


def test_the_saved_layer_says_whether_there_is_an_order_and_a_shared_one_is_not_overwritten():
    saved = nn.ModuleList(reordered(seed)[0] for seed in (0, 1))
    model = nn.ModuleList(PackedLinear("int4", 64, 8, group_size=32, device=DEVICE) for _ in saved)
    for _ in range(2):
        model.load_state_dict(saved.state_dict())
        assert_identical(model.state_dict(), saved.state_dict())
        model[1].order = model[0].order
    safetensors.torch.save(model.state_dict())
    model[0].load_state_dict(PackedLinear("int4", 64, 8, group_size=32).state_dict())
    assert model[0].order is model[0].zero is None


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda model: None, "1.weight is saved in torch.float32"),
        (lambda model: opir.quantize(model, "int4", group_size=64), r"saved 1.weight .* scale has shape \(128, 4\)"),
        (lambda model: opir.quantize(model, "mxfp4"), "saved 1.weight .* scale is torch.uint8"),
        (lambda model: opir.quantize(model, "fp8"), "1.weight is saved in torch.float8_e4m3fn"),
    ],
)
def test_a_state_dict_of_another_kind_is_refused_before_anything_is_loaded(last, message):
    model, other = quantized(mlp(), "int4"), quantized(mlp(seed=1), "int4", skip=["1"])
    last(other)
    with pytest.raises(ArgumentError, match=message):
        model.load_state_dict(dict(other.state_dict()), strict=False)
    assert_identical(model.state_dict(), quantized(mlp(), "int4").state_dict())


def test_a_state_dict_with_a_missing_scale_or_another_skip_is_refused():
    state = quantized(mlp(), "fp8_block").state_dict()
    with pytest.raises(ArgumentError, match="1 is saved in a packed format"):
        quantized(mlp(), "fp8_block", skip=["1"]).load_state_dict(state, strict=False)
    del state["1.scale"]
    with pytest.raises(ArgumentError, match="not both saved"):
        quantized(mlp(), "fp8_block").load_state_dict(state, strict=False)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def lora(peft, **options):
    return peft.LoraConfig(**{"r": 32, "target_modules": ["0", "1"], "init_lora_weights": False} | options)


@pytest.mark.parametrize("format", ["int4", "fp8_block", "fp8"])
def test_an_adapter_gives_the_same_before_and_after_the_conversion_and_cannot_be_merged(peft, format, tmp_path):
    first = peft.get_peft_model(mlp(), lora(peft))
    first.save_pretrained(tmp_path)
    opir.quantize(first, format)
    model = peft.PeftModel.from_pretrained(quantized(mlp(), format), tmp_path, is_trainable=True)
    assert_identical(model(rows()), first(rows()))
    assert not torch.equal(model(rows()), quantized(mlp(), format)(rows()))
    model(rows()).sum().backward()
    assert {"lora_" in name for name, own in model.named_parameters() if own.grad is not None} == {True}
    model.load_adapter(tmp_path, "second")
    for adapted in (first, model, copy.deepcopy(model), reloaded(model)):
        with pytest.raises(OpirError, match="Cannot merge an adapter into a layer whose weight is quantised"):
            adapted.merge_and_unload()
        adapted.add_adapter("third", lora(peft))
        assert "third" in adapted.base_model.model[0].lora_A
    assert_identical(model.unload().state_dict(), quantized(mlp(), format).state_dict())


@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize("kind", ["dora", "pissa", "ia3", "parameter", "saved"])
def test_an_adapter_that_would_read_the_codes_is_refused(peft, format, kind):
    config = {
        "dora": lambda: lora(peft, use_dora=True),
        "pissa": lambda: lora(peft, init_lora_weights="pissa"),
        "ia3": lambda: peft.IA3Config(target_modules=["0"], feedforward_modules=[]),
        "parameter": lambda: lora(peft, target_modules=[], target_parameters=["0.weight"]),
        "saved": lambda: lora(peft, target_modules=["0"], modules_to_save=["1"]),
    }[kind]()
    model = quantized(mlp(), format)
    with pytest.raises(OpirError, match="quantised"):
        peft.get_peft_model(model, config)
    assert_identical(model[1].state_dict(), quantized(mlp(), format)[1].state_dict())


@pytest.mark.slow
def test_a_process_that_unpickles_a_layer_guards_it_too(peft, tmp_path):
    torch.save(quantized(mlp(), "fp8_block"), tmp_path / "model.pt")
    code = f"""
import peft, pytest, torch
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
with pytest.raises(Exception, match="Cannot merge"):
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])).merge_and_unload()
"""
    run_python(code)
