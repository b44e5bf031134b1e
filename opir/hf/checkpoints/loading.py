"""`from_pretrained`. transformers builds the model and loads what is not quantised, and opir loads the rest."""

import copy
import os
import threading
import types
from typing import Any

import attrs
import torch

from opir.errors import ArgumentError, CheckpointError
from opir.hf.checkpoints import modules, names, saving, schemes
from opir.hf.checkpoints.files import Files, read_json
from opir.hf.checkpoints.layouts import Fp8
from opir.hf.checkpoints.reading import Reader
from opir.hf.checkpoints.settings import Settings
from opir.hf.library import transformers
from opir.ir.ops.quant import E4M3
from opir.layers.saving import watch

_METHOD = "opir"
_TAKEN = "opir_has_read_this"
_REFUSED = ("quantization_config", "state_dict", "gguf_file", "distributed_config", "tp_plan", "tp_size", "device_mesh")
_CONFIG_KEYS = ("quantization_config", "compression_config")
"""Early releases of compressed-tensors wrote the second."""
_SPREAD = ("auto", "balanced", "balanced_low_0", "sequential")
# While transformers builds a model, it changes the default dtype of the whole process.
_ONE_AT_A_TIME = threading.RLock()


def from_pretrained(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """As `AutoModelForCausalLM.from_pretrained`, but a quantised checkpoint's weights stay packed, in opir's layers.

    It loads AWQ, GPTQ, compressed-tensors, block fp8 and MXFP4 with no other library, onto one device. An unquantised
    checkpoint loads as usual.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise ArgumentError(f"from_pretrained takes a model's name or folder, not a {type(name_or_folder).__name__}.")
    usual, files = transformers().AutoModelForCausalLM.from_pretrained, Files(os.fspath(name_or_folder), kwargs)
    with _ONE_AT_A_TIME:
        base = _base_of_adapter(files, kwargs)
        plan = None if kwargs.get("gguf_file") else _plan(base or files, kwargs)
        if plan is None:
            return usual(name_or_folder, **kwargs)
        model, info = plan.load(kwargs)
        if base:
            model.load_adapter(files.name, adapter_name=kwargs.get("adapter_name"), adapter_kwargs=files.options)
    return (model, info) if kwargs.get("output_loading_info") else model


def _base_of_adapter(files: Files, kwargs: dict[str, Any]) -> Files | None:
    if kwargs.get("config") or files.find("config.json") or not (path := files.find("adapter_config.json")):
        return None
    name = read_json(path).get("base_model_name_or_path")
    return Files(name, kwargs | {"revision": None, "subfolder": None}) if isinstance(name, str) else None


def _plan(files: Files, kwargs: dict[str, Any]) -> "_Plan | None":
    """None if the checkpoint is not quantised."""
    given, path = kwargs.get("config"), files.find("config.json")
    if isinstance(given, transformers().PreTrainedConfig):
        whole, path = given.to_dict(), "config"
    elif path is None:
        return None
    else:
        whole = read_json(path)
    holders = [whole, *(part for part in whole.values() if isinstance(part, dict))]
    # Tools for pruning use the older key too.
    older = (holder.get("compression_config") for holder in holders)
    schemes_of_old = (own for own in older if isinstance(own, dict) and "quant_method" in own)
    found = next(filter(None, [*(holder.get("quantization_config") for holder in holders), *schemes_of_old]), None)
    config = _with_side_file(files, Settings(found, path) if found else None)
    scheme = config and schemes.find(config)
    layouts = config and scheme and scheme.layouts(config)
    if kwargs.get("use_safetensors") is not False:
        files.open(whole.get("transformers_weights"))
    if config and scheme and layouts:
        if not files.entries:
            raise CheckpointError(
                f"{files.name} has no model.safetensors and no model.safetensors.index.json. opir supports quantised "
                "checkpoints in those files only."
            )
        return _Plan(files, scheme.marks, layouts, dict(config.values))
    return _without_a_config(files)


def _with_side_file(files: Files, config: Settings | None) -> Settings | None:
    """GPTQ's writers keep their settings in a file of their own, and transformers' copy of them lacks some."""
    if (config and config.get("quant_method") != "gptq") or not (path := files.find("quantize_config.json")):
        return config
    beside = {"quant_method": "gptq"} | read_json(path)
    if config is None:
        return Settings(beside, path)
    own = {key: value for key, value in config.values.items() if value is not None}
    for key in ("bits", "group_size", "checkpoint_format"):
        if key in own and beside.get(key) not in (None, own[key]):
            raise config.refusal(key, f"it only where it agrees with {path}, which says {beside[key]!r}")
    return Settings(beside | own, f"{config.file} with {os.path.basename(path)}")


def _without_a_config(files: Files) -> "_Plan | None":
    """`quantize_fp8` once left `save_pretrained` to write its state dict: fp8 weights with a scale for each row."""
    codes = {
        key
        for key, entry in files.entries.items()
        if entry.dtype in (torch.int8, torch.uint8, torch.int32, E4M3)
        and key.endswith(("weight", "weight_packed", "_blocks"))
    }
    for key, entry in files.entries.items():
        if key.endswith(".scale") and key.removesuffix("scale") + "weight" in codes:
            raise files.error(
                key,
                "is a key of opir's own layers, as a model writes them when only a part of it was converted. Convert a "
                "model in the same way, and pass these tensors to its load_state_dict",
            )
        if key.endswith("weight_scale_inv") or (key in codes and entry.dtype != E4M3):
            raise files.error(
                key,
                "belongs to a quantised weight, and the config has no quantization_config. opir supports one whose "
                f"quant_method is among: {', '.join(sorted(schemes.SCHEMES))}",
            )
    if not any(key.endswith(".weight") for key in codes):
        return None

    def layouts(layer: Any) -> Fp8:
        return Fp8(rounds_inputs=True, has_input_scale=f"{layer[0]}.input_scale" in files.entries)

    return _Plan(files, ("weight_scale",), layouts, None)


@attrs.define
class _Plan:
    """One load of a quantised checkpoint."""

    files: Files
    marks: tuple[str, ...]
    layouts: schemes.Layouts
    config: dict[str, Any] | None

    def load(self, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        library, files = transformers(), self.files
        for key in _REFUSED:
            if kwargs.get(key) is not None:
                raise ArgumentError(f"{files.name} is quantised, and opir loads it as it is. Leave out {key}.")
        rest = {key: value for key, value in kwargs.items() if key not in (*_REFUSED, "revision", "subfolder")}
        rest |= files.options | {"device_map": _one_device(kwargs.get("device_map")), "output_loading_info": True}
        dtypes = {key: rest.pop(key) for key in ("dtype", "torch_dtype") if key in rest}
        if isinstance(config := rest.pop("config", None), library.PreTrainedConfig):
            config = copy.deepcopy(config)
        else:
            config, unused = library.AutoConfig.from_pretrained(files.name, return_unused_kwargs=True, **rest)
            rest = (
                unused
                | files.options
                | {key: rest[key] for key in ("trust_remote_code", "code_revision") if key in rest}
            )
        for holder in (config, config.get_text_config(decoder=True)):
            for key in _CONFIG_KEYS:
                vars(holder).pop(key, None)
        AUTO_QUANTIZER_MAPPING[_METHOD] = lambda settings, **_: _quantizer(self, settings)
        try:
            method = types.SimpleNamespace(quant_method=_METHOD, to_dict=dict)
            model, info = library.AutoModelForCausalLM.from_pretrained(
                files.name, config=config, quantization_config=method, **dtypes, **rest
            )
        finally:
            del AUTO_QUANTIZER_MAPPING[_METHOD]
            files.close()
        if missing := sorted(info["missing_keys"]):
            others = f", as are {len(missing) - 1} others" * (len(missing) > 1)
            raise files.error(missing[0], f"is missing{others}. The model that the config describes needs it")
        return model, info


def _one_device(device_map: Any) -> Any:
    """transformers plans a spread from the parameters that it loads itself, which are few here."""
    if isinstance(device_map, dict):
        if len(devices := set(device_map.values())) == 1 and "disk" not in devices:
            return {"": devices.pop()}
    elif device_map not in _SPREAD:
        return device_map
    elif torch.cuda.device_count() < 2:
        return "cuda" if torch.cuda.is_available() else "cpu"
    raise ArgumentError(
        f"device_map is {device_map!r}, and opir loads a quantised model onto one device. Pass one, such as 'cuda:0'."
    )


def _quantizer(plan: _Plan, settings: Any) -> Any:
    """transformers calls a quantizer around its own loading. This one leaves no trace of itself on the model."""
    from transformers.core_model_loading import WeightRenaming
    from transformers.quantizers import HfQuantizer

    class Hide(WeightRenaming):
        """Gives the keys that opir reads a name that transformers passes over."""

        taken: set[str]

        def rename_source_key(self, key: str) -> tuple[str, None]:
            return _TAKEN if key in self.taken else key, None

    class Quantizer(HfQuantizer):
        is_trainable = True

        def is_serializable(self) -> bool:
            return True

        def preprocess_model(self, model: Any, **_: Any) -> None:
            self.model = model
            del model.config.quantization_config

        def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
            model = self.model
            self.reader = Reader(plan.files, plan.marks, plan.layouts, model, names.Loaded(model, conversions))
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            for name in sorted(tied.intersection(self.reader.sources)):
                raise plan.files.error(name, "is quantised, and tied to another. Pass tie_word_embeddings=False")
            self.unpacked = modules.obstacles(model, self.reader.sources, trusted=plan.config is None)
            for name in self.reader.sources:
                modules.withhold(model, name)
            model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _TAKEN}
            hide = Hide(_TAKEN, _TAKEN)
            hide.taken = self.reader.taken
            return [hide, *conversions]

        def postprocess_model(self, model: Any, **_: Any) -> None:
            reader, device = self.reader, model.device
            del model.hf_quantizer, self.model, self.reader
            modules.install(model, reader.sources, self.unpacked, lambda name: reader.read(name, device))
            watch(model)
            if plan.config and not self.unpacked:
                saving.remember(model, plan.config)

    return Quantizer(settings, pre_quantized=False)
