"""Loading quantised checkpoints."""

import concurrent.futures
import json
import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import opir
from opir.errors import ArgumentError, CheckpointError
from opir.layers import Fp8Linear
from opir.layers.packed import PackedLinear, PackedStack
from tests.helpers import DEVICE, ROOT, assert_identical
from tests.hf import checkpoints as c
from tests.hf.models import EAGER, assert_same_tokens, prompts

pytestmark = pytest.mark.usefixtures("native")

SCHEMES = {
    "awq": c.awq(),
    "awq whole rows": c.awq(-1),
    "gptq": c.gptq(),
    "gptq zeros": c.gptq(sym=False),
    "gptq v2 act order": c.gptq(sym=False, desc_act=True, version="gptq_v2"),
    "gptq short group": c.gptq(64, desc_act=True),
    "gptq whole rows": c.gptq(-1, desc_act=True),
    "packed": c.packed(),
    "packed zeros act order": c.packed(False, "group"),
    "block": c.block(),
    "block across the gate": c.block(128, 128),
    "block ue8m0": c.block(stored=torch.float8_e8m0fnu),
    "block ue8m0 bytes": c.block(stored=torch.uint8),
    "channel": c.floats("channel"),
    "tensor": c.floats("tensor"),
    "compressed block": c.floats("block", dynamic=True),
}
QUICK = ("awq", "gptq v2 act order", "packed zeros act order", "block across the gate", "tensor")
Q = "model.layers.0.self_attn.q_proj"


def assert_loads(root, **kwargs):
    model, info = c.load(root / "quantised", output_loading_info=True, **kwargs)
    plain = c.load_stock(root / "plain", **kwargs)
    assert not any(info.values())
    c.assert_same_weights(model, plain)
    torch.testing.assert_close(c.logits(model), c.logits(plain), rtol=1e-4, atol=1e-4)
    return model


@pytest.mark.parametrize(
    "scheme", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in SCHEMES]
)
def test_each_scheme_loads_packed_and_is_saved_as_it_came(scheme, tmp_path):
    folder = c.checkpoint(tmp_path, SCHEMES[scheme], "mixtral", num_local_experts=3)
    model = assert_loads(tmp_path)
    assert [type(layer) for layer in c.quantised_layers(model).values()] == [PackedLinear] * 4 + [PackedStack] * 2

    model.save_pretrained(tmp_path / "again")
    assert c.config_in(tmp_path / "again") == c.config_in(folder)
    saved, original = c.tensors_in(tmp_path / "again"), c.tensors_in(folder)
    assert saved.keys() == original.keys()
    # Scales of fp8 are saved in fp32.
    same = [key for key in saved if saved[key].dtype == original[key].dtype and original[key].dim()]
    assert all("weight_scale" in key for key in saved.keys() - same)
    assert_identical([saved[key] for key in same], [original[key] for key in same])
    c.assert_same_model(c.load(tmp_path / "again"), model)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen2_moe", "deepseek_v3"])
@pytest.mark.parametrize("scheme", ["awq", "gptq v2 act order", "block across the gate"])
def test_other_families_load(family, scheme, tmp_path):
    c.checkpoint(tmp_path, SCHEMES[scheme], family)
    assert_loads(tmp_path)


def test_mxfp4_experts_load_as_transformers_unpacks_them(tmp_path):
    plain, folder = c.model_of("gpt_oss", layer_types=["full_attention"]), tmp_path / "quantised"
    plain.save_pretrained(folder)
    tensors = c.tensors_in(folder)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        count, k, n = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(121, 124, (count, n, k // 32), dtype=torch.uint8)
        plain.get_parameter(key).data.copy_(convert_moe_packed_tensors(blocks, scales))
    plain.save_pretrained(tmp_path / "plain")
    c.store(folder, tensors)
    c.configure(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    assert_loads(tmp_path).save_pretrained(tmp_path / "again")
    assert_identical(c.tensors_in(tmp_path / "again"), c.tensors_in(folder))


@pytest.mark.parametrize(("strategy", "dynamic"), [("channel", True), ("tensor", False)])
def test_fp8_inputs_give_fp8_layers(strategy, dynamic, tmp_path):
    model = c.load(c.checkpoint(tmp_path, c.floats(strategy, dynamic), "qwen3_moe"))
    c.assert_same_weights(model, c.load_stock(tmp_path / "plain"))
    attention = model.model.layers[0].self_attn
    assert type(attention.q_proj) is Fp8Linear and attention.q_proj.input_scale is attention.k_proj.input_scale
    assert attention.q_proj.input_scale is None if dynamic else attention.q_proj.input_scale.tolist() == [0.25]
    model.save_pretrained(tmp_path / "again")
    c.assert_same_model(c.load(tmp_path / "again"), model)


def test_a_folder_from_the_first_release_loads_as_fp8():
    folder = ROOT / "tests/stored/fp8-folder"
    model = opir.hf.from_pretrained(folder)
    assert "quantization_config" not in c.config_in(folder)
    assert_identical(dict(sorted(model.state_dict().items())), c.tensors_in(folder))
    assert [type(layer) for layer in c.quantised_layers(model).values()] == [Fp8Linear] * 7
    expected = load_file(folder / "logits.safetensors")["logits"]
    torch.testing.assert_close(model(torch.arange(4)[None]).logits, expected, rtol=1e-5, atol=1e-5)


def test_an_unquantised_checkpoint_loads_as_usual(tmp_path):
    c.model_of("llama").save_pretrained(tmp_path)
    model = c.load(tmp_path, dtype=torch.bfloat16)
    c.assert_same_model(model, c.load_stock(tmp_path, dtype=torch.bfloat16))
    assert "save_pretrained" not in vars(model)


def test_options_reach_transformers_and_scales_keep_their_dtype(tmp_path):
    pytest.importorskip("accelerate")
    c.checkpoint(tmp_path, c.awq(), attention_bias=True, tie_word_embeddings=True)
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    with torch.inference_mode():
        model = opir.hf.from_pretrained(str(tmp_path), subfolder="quantised", device_map={"": DEVICE}, **options)
    layer = model.get_submodule(Q)
    assert (model.dtype, layer.bias.dtype, layer.scale.dtype) == (torch.bfloat16, torch.bfloat16, torch.float16)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not layer.weight.is_inference()
    assert {held.device.type for held in model.state_dict().values()} == {DEVICE}
    assert not any(module.training for module in model.modules())
    assert_same_tokens(opir.hf.accelerate(model, EAGER), **prompts(3), max_new_tokens=3)


def test_a_config_that_is_passed_is_followed_and_left_alone(tmp_path):
    folder = c.checkpoint(tmp_path, c.awq())
    config = c.transformers.AutoConfig.from_pretrained(folder)
    c.configure(folder, quantization_config=None)
    assert c.quantised_layers(c.load(folder, config=config))
    assert config.quantization_config == c.awq()[0]


def shard(folder):
    """The tensors of each layer are spread over both files."""
    tensors = c.tensors_in(folder)
    files = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(tensors)}
    (folder / "model.safetensors").unlink()
    for file in set(files.values()):
        c.store(folder, {key: held for key, held in tensors.items() if files[key] == file}, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def test_shards_load_and_a_lost_one_is_named(tmp_path):
    shard(folder := c.checkpoint(tmp_path, c.awq(), "qwen3_moe"))
    assert_loads(tmp_path)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"index.json puts \S+ in model-00002-of-00002.safetensors, which is not"):
        c.load(folder)


def test_no_quantised_weight_is_ever_held_in_floats(tmp_path):
    folder, sizes = c.checkpoint(tmp_path, c.gptq(desc_act=True), intermediate_size=512), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    with Watch():
        c.load(folder)
    assert max(sizes) == 100 * 64 < 512 * 64  # the embeddings


def test_act_order_is_shared_and_a_trivial_one_is_dropped(tmp_path):
    attention = c.load(c.checkpoint(tmp_path, c.gptq(desc_act=True))).model.layers[0].self_attn
    assert attention.q_proj.order is attention.k_proj.order is attention.v_proj.order is not None
    folder = c.checkpoint(tmp_path, (c.gptq(desc_act=True)[0], c.gptq()[1]))
    assert all(layer.order is layer.zero is None for layer in c.quantised_layers(c.load(folder)).values())


def test_gptq_follows_its_own_file_for_overrides_and_the_head(tmp_path):
    config, usual = c.gptq()

    def write(n, k):
        tensors, weight = (c.gptq(16)[1] if n == 96 else usual)(n, k)
        return tensors | {"bias": torch.zeros(n)}, weight

    folder = c.checkpoint(tmp_path, (config, write), chosen=r"([qkv]_proj|up_proj|lm_head)\.weight", vocab_size=104)
    dynamic = {r"-:.*\.(o|gate|down)_proj": {}, r"+:.*mlp\.": {"group_size": 16}}
    (folder / "quantize_config.json").write_text(json.dumps(config | {"dynamic": dynamic, "lm_head": True}))
    model = assert_loads(tmp_path)
    sizes = {name.rpartition(".")[2]: layer.group_size for name, layer in c.quantised_layers(model).items()}
    assert sizes == {"q_proj": 32, "k_proj": 32, "v_proj": 32, "up_proj": 16, "lm_head": 32}
    assert model.lm_head.bias is None and type(model.model.layers[0].mlp.down_proj) is nn.Linear
    with pytest.raises(CheckpointError, match=r"lm_head.weight is quantised, and tied"):
        c.load(folder, tie_word_embeddings=True)
    c.configure(folder, quantization_config=None)
    assert_loads(tmp_path)
    c.configure(folder, quantization_config=config | {"group_size": 64})
    with pytest.raises(CheckpointError, match=r"group_size is 64.*quantize_config.json, which says 32"):
        c.load(folder)


def test_a_layer_that_stores_its_weight_transposed_is_replaced(tmp_path):
    config, write = c.gptq()

    def turned(k, n):
        tensors, weight = write(n, k)
        return tensors, weight.T

    folder = c.checkpoint(tmp_path, (config, turned), "gpt2", r"c_(attn|fc|proj)\.weight")
    model = c.load(folder)
    assert len(c.quantised_layers(model)) == 4
    torch.testing.assert_close(c.logits(model), c.logits(c.load_stock(tmp_path / "plain")), rtol=1e-4, atol=1e-4)


def test_a_quantised_router_is_unpacked_with_a_warning(tmp_path, caplog):
    c.checkpoint(tmp_path, c.gptq(desc_act=True), "qwen3_moe", r"(_proj|gate)\.weight")
    with caplog.at_level(logging.WARNING, "opir"):
        model = assert_loads(tmp_path)
    assert "unpacked to the model's dtype: 1. The first is model.layers.0.mlp.gate.weight" in caplog.text
    model.save_pretrained(tmp_path / "again")
    assert "model.layers.0.mlp.gate" in c.config_in(tmp_path / "again")["quantization_config"]["ignore"]


def test_a_layer_whose_weight_the_model_reads_is_unpacked(tmp_path, monkeypatch):
    def forward(self, x):
        return self.down_proj(x @ self.up_proj.weight.T)

    c.checkpoint(tmp_path, c.block())
    monkeypatch.setattr(c.transformers.models.llama.modeling_llama.LlamaMLP, "forward", forward)
    layer = assert_loads(tmp_path).model.layers[0]
    assert (type(layer.mlp.up_proj), type(layer.mlp.gate_proj)) == (nn.Linear, PackedLinear)


def test_threads_load_side_by_side_and_transformers_is_left_as_it_was(tmp_path):
    before = dict(AUTO_QUANTIZER_MAPPING)
    folders = [c.checkpoint(tmp_path / name, SCHEMES[name]) for name in ("awq", "block")]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        models = list(pool.map(c.load, folders * 2))
    for model, folder in zip(models, folders * 2, strict=True):
        c.assert_same_weights(model, c.load_stock(folder.parent / "plain"))
    with pytest.raises(CheckpointError):
        c.load(folders[0], intermediate_size=32)
    assert before == AUTO_QUANTIZER_MAPPING


@pytest.mark.slow
def test_an_adapters_folder_loads_onto_its_quantised_base(tmp_path):
    peft = pytest.importorskip("peft")

    folder = c.checkpoint(tmp_path, c.awq())
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(c.load_stock(tmp_path / "plain"), settings)
    tuned.peft_config["default"].base_model_name_or_path = str(folder)
    tuned.save_pretrained(tmp_path / "adapter")
    model = c.load(tmp_path / "adapter")
    assert type(model.get_submodule(Q).base_layer) is PackedLinear
    torch.testing.assert_close(c.logits(model), c.logits(tuned), rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (f"{Q}.qzeros", None, r"is missing. .* supports torch.int32 of shape \(2, 8\)"),
        (f"{Q}.qweight", None, "is missing"),
        (f"{Q}.g_idx", None, "is missing"),
        ("model.norm.weight", None, "is missing"),
        ("model.layers.0.mlp.experts.5.up_proj.scales", None, "is missing"),
        (f"{Q}.scales", lambda held: held[:1], r"is torch.float16 of shape \(1, 64\).*groups of 1 by 32.*\(2, 64\)"),
        (f"{Q}.qweight", lambda held: held.long(), "is torch.int64 .* supports torch.int32"),
        (f"{Q}.g_idx", lambda held: held * 0, "does not put 32 columns in each group"),
        (f"{Q}.qzeros", lambda held: held + 0x11111111, "gives zero points of 9.*'gptq_v2'"),
        ("model.layers.0.mlp.experts.5.up_proj.g_idx", lambda held: 1 - held, "differs from the gate's"),
        ("model.norm.weight", lambda held: held[:3], r"is torch.float32 of shape \(3,\).*\(64,\)"),
        ("lm_head.weight", lambda held: held.char(), "is torch.int8"),
        ("model.layers.0.mlp.experts.act_fn.scales", lambda _: torch.ones(32), "has no place"),
        (f"{Q}.bias", lambda _: torch.ones(64), "has no place"),
        ("model.layers.0.mlp.experts.8.up_proj.g_idx", lambda _: torch.ones(64), "has no place"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(key, change, message, act_order, tmp_path):
    tensors = c.tensors_in(act_order)
    old = tensors.pop(key, None)
    c.store(tmp_path, tensors | ({key: change(old)} if change else {}))
    (tmp_path / "config.json").write_text((act_order / "config.json").read_text())
    with pytest.raises(CheckpointError, match=f"{tmp_path}/model.safetensors: {key} {message}"):
        c.load(tmp_path)


@pytest.fixture(scope="module")
def act_order(tmp_path_factory):
    return c.checkpoint(tmp_path_factory.mktemp("act_order"), c.gptq(desc_act=True), "qwen3_moe")


def test_a_file_cut_short_is_named_with_the_tensor(tmp_path):
    file = c.checkpoint(tmp_path, c.awq()) / "model.safetensors"
    whole = file.read_bytes()
    for size, message in [(len(whole) - 1, r"in the tensor model\.layers\S+scales"), (100, ", or is not"), (0, ", or")]:
        file.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=f"{file} is cut short ?{message}"):
            c.load(file.parent)
    file.unlink()
    with pytest.raises(CheckpointError, match=r"has no model\.safetensors"):
        c.load(file.parent)


def with_weights(**changes):
    return c.compressed("pack-quantized", c.packed()[0]["config_groups"]["group_0"]["weights"] | changes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"quant_method": "hqq"},
            'quant_method is "hqq". opir supports "awq", "compressed-tensors", "fp8", "gptq", "m',
        ),
        ({"load_in_4bit": True}, "quant_method is missing"),
        ("awq", "quantization_config is 'awq'"),
        (c.awq()[0] | {"version": "gemv"}, 'version is "gemv". opir supports "gemm"'),
        (c.awq()[0] | {"group_size": "128"}, 'group_size is "128"'),
        (c.gptq()[0] | {"bits": 8}, "bits is 8. opir supports 4"),
        (c.gptq()[0] | {"sym": "false"}, 'sym is "false"'),
        (c.gptq()[0] | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (c.gptq()[0] | {"pack_dtype": "int16"}, "pack_dtype"),
        (c.gptq()[0] | {"dynamic": {"+:.*": {"bits": 3}}}, r"dynamic.\+:.\*.bits is 3"),
        (c.gptq()[0] | {"dynamic": {"+:(": {}}}, "regular expressions"),
        ({"quant_method": "fp8"}, "weight_block_size is missing"),
        (with_weights(num_bits=8), "group_0.weights.num_bits is 8"),
        (with_weights(strategy="tensor_group"), "strategy"),
        (c.packed()[0] | {"format": "marlin-24"}, 'format is "marlin-24"'),
        (c.packed()[0] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (c.packed()[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
    ],
)
def test_an_unsupported_config_is_refused_before_any_weight_is_fetched(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(CheckpointError, match=f"{tmp_path}/config.json: .*{message}"):
        c.load(tmp_path)


def test_a_config_under_its_early_name_is_followed(tmp_path):
    folder = c.checkpoint(tmp_path, c.packed())
    c.configure(folder, quantization_config=None, compression_config=c.packed()[0])
    assert not hasattr(assert_loads(tmp_path).config, "compression_config")


def test_int8_codes_with_no_config_are_not_taken_for_weights(tmp_path):
    def write(n, k):
        return {"weight": torch.ones(n, k, dtype=torch.int8), "weight_scale": torch.ones(n, 1)}, torch.ones(n, k)

    with pytest.raises(CheckpointError, match=r"_proj.weight belongs to a quantised weight"):
        c.load(c.checkpoint(tmp_path, (None, write)))


def test_tensors_that_contradict_the_config_are_refused(tmp_path):
    folder = c.checkpoint(tmp_path, c.packed())
    for config, message in [
        (c.packed()[0] | {"ignore": ["re:.*q_proj"]}, "q_proj.weight_packed is quantised, and the config leaves"),
        (c.packed(symmetric=False)[0], "weight_zero_point is missing"),
        (None, "weight_packed belongs to a quantised weight, and the config has no quantization_config"),
        (c.awq()[0], r"down_proj.weight is missing, as are 6 others"),
    ]:
        c.configure(folder, quantization_config=config)
        with pytest.raises(CheckpointError, match=message):
            c.load(folder)


@pytest.mark.parametrize(
    "options", [{"device_map": {"model": "cpu", "lm_head": "disk"}}, {"quantization_config": {}}, {"tp_plan": "auto"}]
)
def test_options_that_cannot_be_followed_are_refused(options, act_order):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        opir.hf.from_pretrained(act_order, **options)
