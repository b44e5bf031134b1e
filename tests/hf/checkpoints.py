"""Quantised checkpoints of tiny models, written with none of opir's code, each beside its unquantised twin."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import opir
from opir.layers import Fp8Linear
from opir.layers.packed import PackedWeight
from tests.helpers import DEVICE, assert_identical
from tests.hf.models import prompts, tiny
from tests.hf.test_mixtures import MODELS, build

FP8 = torch.float8_e4m3fn
PROJECTIONS = r"(_proj(_with_mqa)?|\.w\d)\.weight$"


def words(nibbles, order=range(8)):
    """Eight along the last dimension to a word."""
    eights = nibbles.long().unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).int()


def int4(n, k, size, symmetric, shuffled):
    """Codes, zero points, scales, each column's group, and the weight. Layers of one width share an act order."""
    size = k if size == -1 else size
    groups = torch.arange(k) // size
    groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(k))] if shuffled else groups
    grid = n, int(groups.max()) + 1
    codes, zero = torch.randint(16, (n, k)), torch.full(grid, 8) if symmetric else torch.randint(1, 16, grid)
    scale = torch.randint(1, 16, grid) / 256
    return codes, zero, scale.half(), groups.int(), (codes - zero[:, groups]) * scale[:, groups]


def awq(size=32):
    def write(n, k):
        codes, zero, scale, _, weight = int4(n, k, size, False, False)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": words(codes.T, order), "qzeros": words(zero.T, order), "scales": scale.T}, weight

    return {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM", "zero_point": True}, write


def gptq(size=32, sym=True, desc_act=False, version="gptq"):
    def write(n, k):
        codes, zero, scale, groups, weight = int4(n, k, size, sym, desc_act)
        zeros = words(zero.T - int(version == "gptq"))
        return {"qweight": words(codes).T, "qzeros": zeros, "scales": scale.T, "g_idx": groups}, weight

    config = {"bits": 4, "group_size": size, "sym": sym, "desc_act": desc_act, "checkpoint_format": version}
    return {"quant_method": "gptq", **config}, write


def compressed(format, weights, inputs=None):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    status = {"format": format, "quantization_status": "compressed", "ignore": ["lm_head", "re:.*gate$"]}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **status}


def packed(symmetric=True, actorder=None):
    def write(n, k):
        codes, zero, scale, groups, weight = int4(n, k, 32, symmetric, actorder)
        tensors = {"weight_packed": words(codes), "weight_scale": scale, "weight_shape": torch.tensor([n, k])}
        tensors |= {} if symmetric else {"weight_zero_point": words(zero.T).T}
        return tensors | ({"weight_g_idx": groups} if actorder else {}), weight

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    return compressed("pack-quantized", weights | {"symmetric": symmetric, "actorder": actorder}), write


def fp8(n, k, rows, size):
    codes, exponents = torch.randn(n, k).to(FP8), torch.randint(-4, -1, (-(-n // rows), -(-k // size)))
    each = exponents[torch.arange(n) // rows][:, torch.arange(k) // size]
    return codes, exponents, codes.float() * 2.0**each


def block(rows=32, size=32, stored=torch.float32):
    def write(n, k):
        codes, exponents, weight = fp8(n, k, rows, size)
        scale = 2.0**exponents if stored == torch.float32 else (exponents + 127).byte().view(stored)
        return {"weight": codes, "weight_scale_inv": scale}, weight

    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [rows, size]}, write


def floats(strategy, dynamic=None):
    def write(n, k):
        codes, exponents, weight = fp8(n, k, *{"channel": (1, k), "tensor": (n, k), "block": (16, 32)}[strategy])
        scale = (2.0**exponents).bfloat16()
        tensors = {"weight": codes, "weight_scale": scale[0, 0] if strategy == "tensor" else scale}
        return tensors | ({"input_scale": torch.tensor([0.25])} if dynamic is False else {}), weight

    weights = {"num_bits": 8, "type": "float", "strategy": strategy}
    weights |= {"block_structure": [16, 32]} if strategy == "block" else {}
    inputs = {"num_bits": 8, "type": "float", "dynamic": dynamic, "strategy": "token" if dynamic else "tensor"}
    return compressed("float-quantized", weights, None if dynamic is None else inputs), write


def model_of(family, **settings):
    return (build if family in MODELS else tiny)(family, **{"num_hidden_layers": 1} | settings)


def checkpoint(root, scheme, family="llama", chosen=PROJECTIONS, **settings):
    """Write `root / "quantised"`, which is returned, and `root / "plain"`, which has the same numbers."""
    (config, write), model = scheme, model_of(family, **settings)
    for folder in (root / "plain", root / "quantised"):
        model.save_pretrained(folder)
    plain, quantised = load_file(folder / "model.safetensors"), {}
    for key, tensor in plain.items():
        if re.search(chosen, key):
            own, plain[key] = write(*tensor.shape)
            quantised |= {key.removesuffix("weight") + ending: held for ending, held in own.items()}
        else:
            quantised[key] = tensor
    store(root / "plain", plain)
    store(folder, quantised)
    configure(folder, quantization_config=config)
    return folder


def store(folder, tensors, file="model.safetensors"):
    save_file({key: held.clone().contiguous() for key, held in tensors.items()}, folder / file, {"format": "pt"})


def tensors_in(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return dict(sorted((key, held.clone()) for file in files for key, held in load_file(file).items()))


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def _on_the_device(loaded):
    """`device_map` would need accelerate."""
    (loaded[0] if isinstance(loaded, tuple) else loaded).to(DEVICE)
    return loaded


def load(folder, **kwargs):
    return _on_the_device(opir.hf.from_pretrained(folder, **kwargs))


def load_stock(folder, **kwargs):
    return _on_the_device(transformers.AutoModelForCausalLM.from_pretrained(folder, **kwargs))


def quantised_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Fp8Linear | PackedWeight)}


def values(layer):
    return layer.weight.float() * layer.weight_scale if isinstance(layer, Fp8Linear) else layer.unpack()


@torch.no_grad()
def logits(model):
    return model(**prompts(5)).logits


def assert_same_weights(model, plain):
    """Every tensor of the unquantised model has the same numbers in the quantised one."""
    layers, own = quantised_layers(model), model.state_dict()
    assert layers
    for key, expected in plain.state_dict().items():
        layer = layers.get(key.removesuffix(".weight"))
        turned = layer is not None and getattr(plain.get_submodule(key.rpartition(".")[0]), "is_transposed", False)
        assert_identical(own[key] if layer is None else values(layer), expected.mT if turned else expected)


def assert_same_model(actual, expected):
    assert [type(module) for module in actual.modules()] == [type(module) for module in expected.modules()]
    assert_identical(dict(sorted(actual.state_dict().items())), dict(sorted(expected.state_dict().items())))
    assert_identical(logits(actual), logits(expected))
