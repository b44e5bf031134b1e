"""`save_pretrained` after a conversion."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers

import opir
from opir.errors import CheckpointError
from opir.layers.packed import PackedLinear
from tests.helpers import DEVICE, assert_identical
from tests.hf import checkpoints as c

pytestmark = pytest.mark.usefixtures("native")

ONE_FULL_LAYER = {"layer_types": ["full_attention"]}
slow = pytest.mark.slow


def converted(format="int4", family="llama", **settings):
    model = c.model_of(family, **settings | (ONE_FULL_LAYER if family == "gpt_oss" else {}))
    opir.quantize(model, format, group_size=None if format == "fp8" else 32)
    return model


def round_trip(model, folder, **options):
    """Returns the config that was written."""
    before = copy.deepcopy(model.state_dict())
    model.save_pretrained(folder, **options)
    assert_identical(model.state_dict(), before)
    assert not hasattr(model.config, "quantization_config")
    c.assert_same_model(c.load(folder), model)
    return c.config_in(folder)["quantization_config"]


@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8_block", "fp8"])
@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", *(pytest.param(name, marks=slow) for name in ("mixtral", "gpt_oss", "granitemoe", "gpt_neox"))],
)
def test_a_converted_model_loads_back_to_the_same_bits(format, family, tmp_path):
    config = round_trip(converted(format, family), tmp_path, max_shard_size="40KB")
    # Mixtral's gate has 96 rows here, so a block of 128 lies across two matrices.
    in_blocks = format == "fp8_block" and family != "mixtral"
    assert config["quant_method"] == ("fp8" if in_blocks else "compressed-tensors")
    assert format == "fp8_block" or len(config["config_groups"]) == 1
    assert len(list(tmp_path.glob("*.safetensors"))) > 1


def test_each_expert_is_saved_under_its_familys_own_keys(tmp_path):
    model = converted(family="mixtral", tie_word_embeddings=True)
    config, keys = round_trip(model, tmp_path), c.tensors_in(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.7.w3.weight_packed" in keys and "lm_head.weight" not in keys
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} <= set(config["ignore"])
    round_trip(model, tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj_packed" in c.tensors_in(tmp_path)


def test_stacked_experts_alone_in_mxfp4_are_saved_as_such(tmp_path):
    model = c.model_of("gpt_oss", **ONE_FULL_LAYER)
    opir.quantize(model, "mxfp4", skip=["lm_head", "self_attn"])
    assert round_trip(model, tmp_path)["quant_method"] == "mxfp4"
    assert c.tensors_in(tmp_path)["model.layers.0.mlp.experts.down_proj_blocks"].shape == (8, 64, 3, 16)


def test_fp8_is_saved_as_its_state_dict_with_a_group_for_each_kind_of_input(tmp_path):
    model = c.model_of("llama")
    opir.quantize_fp8(model, calibration=lambda model: model.model.layers[0].mlp(torch.randn(8, 64).to(model.device)))
    groups = round_trip(model, tmp_path)["config_groups"].values()
    assert [group["input_activations"]["dynamic"] for group in groups] == [True, False]
    assert_identical(c.tensors_in(tmp_path), {key: held.cpu() for key, held in sorted(model.state_dict().items())})


def test_a_loaded_model_that_is_converted_further_gets_a_new_config(tmp_path):
    model = c.load(c.checkpoint(tmp_path, c.gptq(sym=False, desc_act=True), chosen=r"self_attn.*weight"))
    opir.quantize_fp8(model)
    assert round_trip(model, tmp_path / "again")["format"] == "mixed-precision"


def test_a_config_that_lists_a_layer_as_unquantised_is_not_saved_with_that_layer_quantised(tmp_path):
    config, write = c.awq()
    model = c.load(
        c.checkpoint(tmp_path, (config | {"modules_to_not_convert": ["mlp"]}, write), chosen=r"attn.*weight")
    )
    opir.quantize(model, "int4", group_size=32)
    saved = round_trip(model, tmp_path / "again")
    assert (saved["quant_method"], saved["ignore"]) == ("compressed-tensors", ["lm_head"])


def test_a_save_takes_the_place_of_an_earlier_one_sharded_or_not(tmp_path):
    c.model_of("llama").save_pretrained(tmp_path)
    round_trip(converted(), tmp_path, max_shard_size="40KB")
    round_trip(converted("fp8"), tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


def test_a_model_built_from_a_saved_config_saves_its_own_scheme(tmp_path):
    converted("fp8_block").save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    opir.quantize_fp8(model)
    model.save_pretrained(tmp_path)
    c.assert_same_model(c.load(tmp_path), model)
    assert model.config.quantization_config["quant_method"] == "fp8"


@slow
def test_a_model_that_peft_has_wrapped_is_refused_unless_its_keys_are_standard(tmp_path):
    peft = pytest.importorskip("peft")
    packed, fp8 = converted(), converted("fp8")
    wrappers = [peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) for model in (packed, fp8)]
    with pytest.raises(CheckpointError, match=r"peft's layers.*unload"):
        packed.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    round_trip(wrappers[0].unload(), tmp_path / "out")
    fp8.save_pretrained(tmp_path)
    assert c.tensors_in(tmp_path).keys() == fp8.state_dict().keys()


@pytest.mark.parametrize("format", ["int4", "fp8_block"])
def test_opirs_own_keys_in_a_folder_are_named_as_such(format, tmp_path):
    model = c.model_of("llama")
    opir.quantize(model.model, format, group_size=32)
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"scale is a key of opir's own layers.*load_state_dict"):
        c.load(tmp_path)


@pytest.mark.parametrize("how", ["fp8", "int4", "loaded"])
def test_del_frees_the_weights_at_once(how, tmp_path):
    folder = c.checkpoint(tmp_path, c.awq())
    gc.disable()
    try:
        model = c.load(folder) if how == "loaded" else converted(how)
        model.save_pretrained(tmp_path / "again")
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert all(weight() is None for weight in weights)
    finally:
        gc.enable()


def with_a_short_group(model):
    mlp = model.model.layers[0].mlp
    mlp.down_proj = PackedLinear.from_linear(mlp.down_proj, "int4", group_size=64)
    return model


def test_a_short_last_group_is_saved_as_gptq(tmp_path):
    model = c.model_of("llama")
    opir.quantize(model, "int4", skip=["lm_head", "down_proj"], group_size=64)
    assert round_trip(with_a_short_group(model), tmp_path)["quant_method"] == "gptq"


def test_a_mix_that_no_standard_holds_is_refused_with_nothing_written(tmp_path):
    model = with_a_short_group(c.model_of("llama"))
    opir.quantize_fp8(model)
    with pytest.raises(
        CheckpointError, match=r"No standard.*int4 in groups of 1 by 64, as in \S+down_proj.*torch.save"
    ):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_users_format_is_refused_with_nothing_written(tmp_path):
    @opir.ir.register_format(bits=8, dtype=torch.int8, quantise=lambda w: (w.char(), w[..., :1], None), replace=True)
    def whole_numbers(codes, scale, zero):
        return codes.float()

    with pytest.raises(CheckpointError, match="is in whole_numbers, and there are standard checkpoints only for"):
        converted("whole_numbers").save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_state_dict_that_is_passed_is_the_one_saved(tmp_path):
    model, key = converted(), "model.layers.0.mlp.up_proj.scale"
    state = model.state_dict()
    model.save_pretrained(tmp_path, True, state | {key: 2 * state[key]})
    assert_identical(c.load(tmp_path).state_dict()[key], 2 * state.pop(key))
    with pytest.raises(CheckpointError, match=f"no data for {key}"):
        model.save_pretrained(tmp_path, state_dict=state)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_itself(duplicate, tmp_path):
    model = duplicate(c.load(c.checkpoint(tmp_path, c.awq())))
    model.lm_head.weight.data += 1
    assert round_trip(model, tmp_path / "quantised")["quant_method"] == "awq"
    assert "max_shard_size" in inspect.signature(model.save_pretrained).parameters


class PassesOn(transformers.LlamaForCausalLM):
    def save_pretrained(self, *args, **options):
        super().save_pretrained(*args, **options)


class Renames(transformers.LlamaForCausalLM):
    def save_pretrained(self, path, **options):
        super().save_pretrained(path, **options)


@pytest.mark.parametrize("kind", [PassesOn, Renames])
def test_a_class_may_have_a_save_pretrained_of_its_own(kind, tmp_path):
    model = c.model_of("llama")
    model.__class__ = kind
    opir.quantize(model, "int4", group_size=32)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_identical(c.logits(c.load(tmp_path)), c.logits(model))


def test_a_converted_model_is_copied_after_a_class_is_mixed_into_it():
    model = converted()
    model.__class__ = type("Mixed", (type("Mixin", (), {}), type(model)), {})
    twin = copy.deepcopy(model)
    assert type(twin) is type(model)
    assert_identical(twin.state_dict(), model.state_dict())


def test_another_tools_compression_config_is_no_scheme(tmp_path):
    model = c.model_of("llama")
    model.config.compression_config = {"algorithm": "magnitude_sparsity"}
    model.save_pretrained(tmp_path)
    assert_identical(c.load(tmp_path).state_dict(), model.state_dict())
