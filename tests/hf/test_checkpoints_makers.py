"""Checkpoints against the code of those who defined them.

tests/stored/makers.safetensors has weights that AutoAWQ, AutoGPTQ and GPTQModel packed, and MXFP4 that transformers
unpacked. Its metadata names each release and function. compressed-tensors itself runs here.
"""

import pytest
import torch
from safetensors.torch import load_file

import opir
from opir.hf.checkpoints import schemes
from opir.hf.checkpoints.settings import Settings
from opir.layers import Fp8Linear
from opir.layers.packed import PackedLinear
from tests.helpers import ROOT, assert_identical
from tests.hf import checkpoints as c

pytestmark = pytest.mark.usefixtures("native")

BY_GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
MAKERS = {
    "autoawq": c.awq()[0],
    "autogptq": c.gptq(sym=False)[0],
    "gptqmodel_symmetric": c.gptq()[0],
    "gptqmodel_v1": c.gptq(sym=False, desc_act=True)[0] | BY_GPTQMODEL,
    "gptqmodel_v2": c.gptq(sym=False, desc_act=True, version="gptq_v2")[0],
    "mxfp4": {"quant_method": "mxfp4"},
}


def layout_of(config):
    settings = Settings(config, "config.json")
    return schemes.find(settings).layouts(settings)(["layer"])


def made_by(maker):
    stored = load_file(ROOT / "tests/stored/makers.safetensors")
    tensors = {key.partition(".")[2]: held for key, held in stored.items() if key.startswith(f"{maker}.")}
    return tensors, tensors.pop("expected")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("maker", MAKERS)
def test_the_makers_tensors_are_read_and_written_bit_for_bit(maker):
    (tensors, expected), layout = made_by(maker), layout_of(MAKERS[maker])
    weight = layout.read(tensors, tuple(expected.shape))
    assert_identical(weight.unpacked(expected.dtype), expected)
    written = layout.write(weight)
    assert_identical({key: written[key] for key in tensors}, tensors)


def test_zero_points_that_autogptq_would_have_lost_get_a_warning():
    tensors, expected = made_by("gptqmodel_v1")
    with pytest.warns(UserWarning, match="zero points of 0 in version 1"):
        layout_of(c.gptq(sym=False, desc_act=True)[0]).read(tensors, tuple(expected.shape))


@pytest.mark.parametrize(("version", "stored"), [("gptq", 7), ("gptq_v2", 8)])
def test_gptqs_two_zero_points(version, stored):
    words = {"qweight": c.words(torch.full((8, 8), 9)).T, "qzeros": c.words(torch.full((1, 8), stored))}
    weight = layout_of(c.gptq(8, version=version)[0]).read(words | {"scales": torch.full((1, 8), 0.5)}, (8, 8))
    assert_identical(weight.unpacked(torch.float32), torch.full((8, 8), 0.5))


def test_awqs_nibble_order():
    tensors = {"qweight": torch.full((2, 1), 0x75316420).int(), "qzeros": torch.zeros(1, 1).int()}
    weight = layout_of(c.awq(2)[0]).read(tensors | {"scales": torch.ones(1, 8)}, (8, 2))
    assert weight.unpacked(torch.float32).T.tolist() == [list(range(8))] * 2


def test_the_block_size_comes_from_the_config(tmp_path):
    def write(n, k):
        return {"weight": torch.ones(n, k).to(c.FP8), "weight_scale_inv": torch.arange(1.0, 6)[:, None]}, torch.ones(
            n, k
        )

    folder = c.checkpoint(
        tmp_path, (c.block(128, 128)[0], write), chosen="up_proj", hidden_size=128, intermediate_size=576
    )
    weight = c.load(folder).model.layers[0].mlp.up_proj.unpack()
    assert (weight[120].unique().tolist(), weight[575].unique().tolist()) == ([1], [5])


@pytest.fixture
def library():
    return pytest.importorskip("compressed_tensors")


def decompressed(folder):
    """By compressed-tensors, which does it at the first call of a model that transformers has loaded."""
    model, info = c.load_stock(folder, output_loading_info=True)
    assert not any(info.values())
    c.logits(model)
    return model


def assert_same_linears(model, theirs):
    layers = c.quantised_layers(model)
    assert len(layers) == 7
    for name, layer in layers.items():
        assert_identical(c.values(layer), theirs.get_submodule(name).weight.detach().float())


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
@torch.no_grad()
def test_what_compressed_tensors_writes_loads(preset, library, tmp_path):
    model = c.model_of("llama", hidden_size=128, intermediate_size=256, head_dim=64)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for name, held in model.named_parameters():
        if name.endswith("_scale"):
            held.copy_(torch.randint(8, 32, held.shape) / 256)
        elif name.endswith("weight_zero_point") and preset == "W4A16_ASYM":
            held.copy_(torch.randint(-8, 8, held.shape))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    ours = c.load(tmp_path)
    assert_same_linears(ours, model)
    assert (type(ours.model.layers[0].mlp.up_proj) is Fp8Linear) == (preset in ("FP8", "FP8_DYNAMIC"))


def two_kinds(model):
    opir.quantize(model, "int4", skip=["lm_head", "mlp"], group_size=32)
    opir.quantize(model, "fp8_block", group_size=32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: opir.quantize(model, "int4", group_size=32),
        lambda model: opir.quantize(model, "mxfp4"),
        opir.quantize_fp8,
        lambda model: opir.quantize_fp8(model, calibration=c.logits),
        two_kinds,
    ],
    ids=["int4", "mxfp4", "fp8", "static fp8", "two kinds"],
)
def test_compressed_tensors_loads_what_opir_writes(convert, library, tmp_path):
    convert(model := c.model_of("llama"))
    if isinstance(layer := model.model.layers[0].mlp.up_proj, PackedLinear) and layer.format.name == "mxfp4":
        model.bfloat16()  # compressed-tensors unpacks it to no other dtype
    model.save_pretrained(tmp_path)
    assert_same_linears(model, decompressed(tmp_path))


@pytest.mark.slow
def test_compressed_tensors_loads_the_zero_points_that_opir_writes(library, tmp_path):
    model = c.load(c.checkpoint(tmp_path, c.packed(symmetric=False)))
    model.save_pretrained(tmp_path / "again")
    assert_same_linears(model, decompressed(tmp_path / "again"))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int4", "fp8_block"])
def test_transformers_loads_the_experts_that_opir_writes(format, library, tmp_path):
    model = c.model_of("qwen3_moe", hidden_size=128, moe_intermediate_size=128, head_dim=64, num_experts=2)
    opir.quantize(model, format, group_size=128)
    model.save_pretrained(tmp_path)
    dequantised = c.transformers.FineGrainedFP8Config(dequantize=True)
    theirs = decompressed(tmp_path) if format == "int4" else c.load_stock(tmp_path, quantization_config=dequantised)
    for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
        expected = theirs.model.layers[0].get_parameter(name).detach()
        assert_identical(model.model.layers[0].get_submodule(name).unpack(expected.dtype), expected)
