"""`save_pretrained` for a model with opir's quantised layers, as a standard checkpoint."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor, nn

from opir.errors import CheckpointError
from opir.hf.checkpoints import names
from opir.hf.checkpoints.files import listings
from opir.hf.checkpoints.layouts import Layout
from opir.hf.checkpoints.schemes import SCHEMES, Weights
from opir.hf.checkpoints.settings import Settings
from opir.hf.checkpoints.weights import Weight, unstacked
from opir.layers import lora
from opir.layers.experts import is_experts, stack_names
from opir.layers.fp8 import Fp8Linear
from opir.layers.packed import PackedStack, PackedWeight

_ORIGIN = "_opir_origin"
_STANDARD = ("int4", "mxfp4", "fp8_block")
_INSTEAD = "torch.save(model.state_dict(), path) saves it, to be loaded into a model that was converted in the same way"
# The model's config holds the scheme while it is being written.
_ONE_AT_A_TIME = threading.RLock()


def remember(model: nn.Module, config: dict[str, Any]) -> None:
    """The config that the model was loaded with. Its lists of layers hold only while the same ones are quantised."""
    vars(model)[_ORIGIN] = config, list(_layers(model))


def _layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, Fp8Linear | PackedWeight)}


def save(model: Any, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Save the model as a standard checkpoint. `stock` is transformers' own method, and `arguments` are for that."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    layers = _layers(model)
    # With an adapter, transformers saves only that.
    if not layers or getattr(model, "_hf_peft_config_loaded", False):
        return stock(**arguments)
    if why := _against(model, arguments):
        if all(isinstance(layer, Fp8Linear) for layer in layers.values()):  # whose own keys are standard ones
            return stock(**arguments)
        raise CheckpointError(f"{why}. {_INSTEAD}.")
    origin, loaded = vars(model).get(_ORIGIN, (None, None))
    with _ONE_AT_A_TIME:
        given, original = arguments.get("state_dict"), arguments.get("save_original_format", True)
        state, places = dict(model.state_dict() if given is None else given), names.Saved(model, original)
        matrices: dict[tuple[str, str], Weight] = {}
        for name, layer in layers.items():
            matrices |= _matrices(name, layer, _take(name, layer, state), places)
        weights: Weights = {(key.removesuffix(".weight"), name): weight for (key, name), weight in matrices.items()}
        config, fitted = _choose(weights, _plain(model, places), origin if loaded == list(layers) else None)
        for key in model._keys_to_ignore_on_save or ():
            state.pop(key, None)
        state = remove_tied_weights_from_state_dict(state, model)
        state = revert_weight_conversion(model, state) if original else state
        for (key, _), (layout, weight) in zip(matrices, fitted, strict=True):
            tensors = layout.write(weight)
            # Copies, since safetensors refuses tensors that share memory.
            state |= {names.key_of(key, end): tensors[end].to("cpu", copy=True) for end in layout.tensors(weight.shape)}
        with _holding(model.config, config), _one_listing(Path(arguments["save_directory"]), arguments.get("variant")):
            return stock(**arguments | {"state_dict": state, "save_original_format": False})


def _against(model: nn.Module, arguments: Mapping[str, Any]) -> str | None:
    if getattr(model, "hf_quantizer", None) or arguments.get("distributed_checkpoint"):
        return "The model is distributed, or another library has quantised a part"
    if any(map(lora.is_wrapper, model.modules())):
        return "peft's layers are in the model. Save the PeftModel for its adapter, or call its unload() first"
    return None


@contextlib.contextmanager
def _holding(config: Any, scheme: dict[str, Any]) -> Iterator[None]:
    """A model that was built from a checkpoint's config has a scheme already, which says nothing of its layers."""
    had = {key: value for key, value in vars(config).items() if key == "quantization_config"}
    config.quantization_config = scheme
    try:
        yield
    finally:
        del config.quantization_config
        vars(config).update(had)


@contextlib.contextmanager
def _one_listing(folder: Path, variant: str | None) -> Iterator[None]:
    """transformers leaves an earlier save's single file beside new shards, and would load that. So too for an index."""
    paths = [folder / name for name in listings(variant)]

    def stamps() -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in paths if path.exists()}

    before = stamps()
    yield
    if (after := stamps()) - before:
        for path, _ in after & before:
            path.unlink(missing_ok=True)


def _take(name: str, layer: Any, state: dict[str, Tensor]) -> Weight:
    """Move a layer's weight out of the state dict. Its bias stays."""
    own = {key: state.pop(f"{name}.{key}", None) for key in layer.fixed_dtypes}
    for key, tensor in own.items():
        if (tensor is None and getattr(layer, key) is not None) or (tensor is not None and tensor.is_meta):
            raise CheckpointError(f"There is no data for {name}.{key}. Save a whole model, with its weights loaded.")
    tensors: dict[str, Any] = own
    if isinstance(layer, Fp8Linear):
        inputs = {"rounds_inputs": True, "input_scale": tensors["input_scale"]}
        return Weight("fp8_block", tensors["weight"], tensors["weight_scale"], layer.in_features, **inputs)
    if layer.format.name not in _STANDARD:
        raise CheckpointError(
            f"{name} is in {layer.format.name}, and there are standard checkpoints only for fp8, "
            f"{', '.join(_STANDARD)}. {_INSTEAD}."
        )
    return Weight(
        layer.format.name, tensors.pop("weight"), **tensors, group_size=layer.group_size, group_rows=layer.group_rows
    )


def _matrices(name: str, layer: nn.Module, weight: Weight, places: names.Saved) -> dict[tuple[str, str], Weight]:
    """A layer's matrices, each by its key and by the name of the module that loads it."""
    if not isinstance(layer, PackedStack):
        return {(places.matrices(f"{name}.weight", weight.shape)[0], name): weight}
    keys, weight = places.matrices(name, weight.shape), attrs.evolve(weight, rounds_inputs=None)
    pieces = unstacked(weight, len(keys) // weight.shape[0]) if names.ONE_EXPERT.fullmatch(keys[0]) else [weight]
    return {(key, name): piece for key, piece in zip(keys, pieces, strict=True)}


def _plain(model: nn.Module, places: names.Saved) -> list[str]:
    """The unquantised layers, by their names in the model and in the checkpoint. Some readers count routers as such."""
    found = set()
    for name, module in model.named_modules():
        if isinstance(module, Fp8Linear | PackedWeight | nn.Embedding):
            continue
        for leaf in stack_names(module) if is_experts(module) else ("weight",):
            if isinstance(own := getattr(module, leaf, None), Tensor) and own.dim() == 2 + is_experts(module):
                found |= {name, *(key.removesuffix(".weight") for key in places.matrices(f"{name}.{leaf}", own.shape))}
    return sorted(found)


def _choose(
    weights: Weights, plain: list[str], origin: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[tuple[Layout, Weight]]]:
    """The first config under which loading gives these weights back, and each weight as that config stores it."""
    described = ((method, scheme.describe(weights, plain)) for method, scheme in SCHEMES.items())
    for config in [*filter(None, [origin]), *({"quant_method": method} | own for method, own in described if own)]:
        layouts = SCHEMES[config["quant_method"].lower()].layouts(Settings(config, "the config to be saved"))
        fitted: list[Any] = []
        for layer, weight in weights.items():
            if not ((layout := layouts(layer)) and (held := layout.fitted(weight))):
                break
            fitted.append((layout, held))
        else:
            return dict(config), fitted
    kinds = {f"{w.format} in groups of {w.group_rows} by {w.group_size}": layer[1] for layer, w in weights.items()}
    listed = "; ".join(f"{kind}, as in {name}" for kind, name in kinds.items())
    raise CheckpointError(
        f"No standard checkpoint holds this model's layers: {listed}. Convert it with groups that divide its rows. "
        f"Or, {_INSTEAD}."
    )
