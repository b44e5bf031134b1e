"""After `quantize_fp8` a model runs, adapters included, or is as it was."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opir
from opir import OpirError
from opir.layers import Fp8Linear
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, assert_identical, randn
from tests.layers.test_fp8 import ONE_PRODUCT


def stack():
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).to(DEVICE)


def inputs():
    return randn(8, 32, dtype=torch.float32)


def fail_once(monkeypatch, owner, name, at, error):
    real, calls = getattr(owner, name), itertools.count()

    def failing(*args):
        if next(calls) == at:
            raise error
        return real(*args)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("at", [0, 3])
def test_a_failure_while_layers_are_made_changes_nothing(monkeypatch, error, at):
    model, x = stack(), inputs()
    layers, expected, state = list(model), model(x), copy.deepcopy(model.state_dict())
    fail_once(monkeypatch, Fp8Linear, "from_linear", at, error)
    with pytest.raises(error):
        opir.quantize_fp8(model, calibration=[x])
    assert list(model) == layers and model.training
    model.load_state_dict(state)
    assert_identical(model(x), expected)


@pytest.mark.parametrize("at", [0, 2])
def test_an_interrupt_while_layers_are_put_in_comes_after_the_last(monkeypatch, at):
    model, x = stack(), inputs()
    twin, plain = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    opir.quantize_fp8(twin)
    fail_once(monkeypatch, nn.Module, "set_submodule", at, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        opir.quantize_fp8(model)
    assert_identical(model(x), twin(x))
    with pytest.raises(OpirError, match="same skip"):
        model.load_state_dict(plain)


def product(layer, x):
    return F.linear(x, layer.weight)


def product_of_child(parent, x):
    return F.linear(x, parent.read.weight)


class Product(nn.Module):
    def forward(self, layer, x):
        return F.linear(x, layer.weight)


class Borrower:
    def __init__(self, parent):
        self.parent = parent

    def __call__(self, x):
        return x @ self.parent.read.weight

    def method(self, x):
        return self(x)


def first_parameter(module):
    return next(iter(module.parameters()))


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.borrower, self.borrowers = Borrower(self), [Borrower(self)]
        self.read, self.called, self.product = nn.Linear(32, 32), nn.Linear(32, 32), Product()

    @property
    def head(self):
        return self.read

    def layer(self):
        return self.read

    def forward(self, x):
        return self.called(x) + self.reads(x)


DENSE = (nn.Conv1d, nn.Linear)
READS = {
    "function": lambda self, x: product(self.read, x),
    "function of the parent": lambda self, x: product_of_child(self, x),
    "module": lambda self, x: self.product(self.read, x),
    "variable": lambda self, x: sum(x @ layer.weight for layer in [self.read]),
    "property": lambda self, x: x @ self.head.weight,
    "method": lambda self, x: x @ self.layer().weight,
    "getattr": lambda self, x: x @ getattr(self.read, "weight", None),
    "dtype": lambda self, x: x.to(next(self.parameters()).dtype),
    "dtype in a comprehension": lambda self, x: x.to(next(p.dtype for p in self.parameters())),
    "get_parameter": lambda self, x: x @ self.get_parameter("read.weight"),
    "get_parameter of the layer": lambda self, x: x @ self.read.get_parameter("weight"),
    "state_dict": lambda self, x: x @ self.state_dict()["read.weight"],
    "whole state_dict": lambda self, x: F.linear(x, **self.read.state_dict()),
    "first parameter": lambda self, x: x @ next(self.read.parameters()).to(x.device),
    "first parameter in a function": lambda self, x: x @ first_parameter(self.read),
    "all parameters": lambda self, x: F.linear(x, *self.read.parameters()),
    "some parameters": lambda self, x: sum(x @ p for p in self.read.parameters() if p.shape == (32, 32)),
    "table of parameters": lambda self, x: x @ self.read._parameters["weight"],
    "callable object": lambda self, x: self.borrower(x),
    "method of an object": lambda self, x: self.borrower.method(x),
    "object in a list": lambda self, x: self.borrowers[0](x),
    "isinstance": lambda self, x: x if isinstance(self.read, nn.Linear) else -x,
    "tuple of classes": lambda self, x: x if isinstance(self.read, DENSE) else -x,
    "class": lambda self, x: x if self.read.__class__ is nn.Linear else -x,
}


@pytest.mark.parametrize("way", READS)
def test_a_weight_that_is_read_indirectly_stays(way):
    model, x = type("Reader", (Holder,), {"reads": READS[way]})().to(DEVICE), inputs()
    expected = model.reads(x)
    assert opir.quantize_fp8(model).converted == ("called",)
    assert_identical(model.reads(x), expected)


@pytest.mark.parametrize(
    ("reads", "converted"),
    [
        (lambda self, x: x.to(next(self.parameters()).device), ("read", "called")),
        (lambda self, x: x.to(next(p.device for p in self.parameters())), ("read", "called")),
        (lambda self, x: x @ self.get_parameter(f"{self.which}.weight"), ()),
        (lambda self, x: x @ list(self.parameters())[2], ()),
    ],
)
def test_asking_for_the_device_keeps_no_layer_and_an_unknown_parameter_keeps_all(reads, converted):
    assert opir.quantize_fp8(type("Reader", (Holder,), {"reads": reads})()).converted == converted


def test_a_layer_that_is_only_called_from_a_list_or_compared_with_none_is_converted():
    def reads(self, x):
        return product(self.read, x) if self.called is None else self.listed[0](x) @ self.indexed[0].weight.float()

    model = type("Reader", (Holder,), {"reads": reads})()
    model.listed, model.indexed = nn.ModuleList([nn.Linear(32, 32)]), nn.ModuleList([nn.Linear(32, 32)])
    assert opir.quantize_fp8(model).converted == ("called", "listed.0")


def test_a_model_whose_first_parameter_is_a_linear_weight_keeps_its_dtype():
    transformers = pytest.importorskip("transformers")
    model = transformers.PatchTSTModel(transformers.PatchTSTConfig(patch_length=16, d_model=32, num_hidden_layers=1))
    done = opir.quantize_fp8(model)
    assert model.dtype == torch.float32 and len(done.converted) == 6


def test_weights_that_a_loop_over_children_or_a_hook_reads_stay():
    looping = type("Loop", (Holder,), {"reads": lambda self, x: x @ next(self.children()).weight})()
    assert "read" in opir.quantize_fp8(looping).skipped
    hooked = nn.ModuleDict({"read": nn.Linear(32, 32), "called": nn.Linear(32, 32)})
    hooked.register_forward_hook(lambda module, args, out: product_of_child(module, out))
    assert opir.quantize_fp8(hooked).converted == ("called",)


def test_what_was_added_to_a_layer_is_kept():
    model = stack()
    model[0].gain = 3.0
    model[1].register_buffer("mask", torch.ones(32))
    nn.utils.parametrizations.weight_norm(model[2])
    assert opir.quantize_fp8(model).converted == ("0", "3")
    assert model[0].gain == 3.0 and model[1].mask.sum() == 32


@pytest.mark.parametrize("options", [{}, {"preload_module_classes": ["Sequential"]}])
def test_offloaded_weights_stay(options):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(stack().cpu()), inputs()
    accelerate.cpu_offload(model, torch.device(DEVICE), **options)
    expected = model(x)
    assert not opir.quantize_fp8(model).converted
    assert_identical(model(x), expected)


def test_a_model_on_the_meta_device_converts_and_loads():
    source, model, x = stack(), stack().to("meta"), inputs()
    assert opir.quantize_fp8(source) == opir.quantize_fp8(model)
    model.load_state_dict(source.state_dict(), assign=True)
    assert_identical(model(x), source(x))


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def config(peft, targets=("0", "1"), **options):
    return peft.LoraConfig(r=16, lora_alpha=32, target_modules=list(targets), init_lora_weights=False, **options)


def near(actual, expected):
    return relative_error(actual, expected) < 2 * ONE_PRODUCT  # the errors of four products add in quadrature


@pytest.mark.parametrize("static", [False, True])
def test_lora_base_layers_are_converted_and_every_adapter_is_kept(peft, static):
    model, x = peft.get_peft_model(stack(), config(peft, modules_to_save=["3"])), inputs()
    model.add_adapter("second", config(peft, ["1"]))

    def results():
        found = []
        for name in ("second", "default"):
            model.set_adapter(name)
            found.append(model(x))
        with model.disable_adapter():
            return [*found, model(x)]

    expected, adapters = results(), copy.deepcopy(peft.get_peft_model_state_dict(model))
    assert not any(near(*pair) for pair in itertools.combinations(expected, 2))
    done = opir.quantize_fp8(model, calibration=[4 * x] if static else None)
    assert [name.removeprefix("base_model.model.") for name in done.converted] == ["0.base_layer", "1.base_layer", "2"]
    assert all(map(near, results(), expected))
    assert_identical(peft.get_peft_model_state_dict(model), adapters)
    assert_identical(copy.deepcopy(model)(x), model(x))
    model(x).sum().backward()
    assert model.base_model.model[0].lora_A["default"].weight.grad.any()


def test_merging_or_adding_an_adapter_afterwards_is_refused(peft):
    model, x = peft.get_peft_model(stack(), config(peft)), inputs()
    opir.quantize_fp8(model)
    expected = model(x)
    for change in (
        model.merge_adapter,
        lambda: model.merge_and_unload(safe_merge=True),
        lambda: model.add_adapter("late", config(peft, use_dora=True)),
    ):
        with pytest.raises(OpirError, match="before quantize_fp8"):
            change()
        assert_identical(model(x), expected)
    with model.disable_adapter():
        bare = model(x)
    assert_identical(model.unload()(x), bare)


@pytest.mark.parametrize("kind", ["dora", "merged", "ia3", "parameter"])
def test_a_layer_whose_adapter_uses_its_weight_stays(peft, kind):
    settings = {
        "dora": config(peft, use_dora=True),
        "ia3": peft.IA3Config(target_modules=["0", "1"], feedforward_modules=[], init_ia3_weights=False),
        "parameter": config(peft, [], target_parameters=["0.weight", "1.weight"]),
    }
    model, x = peft.get_peft_model(stack(), settings.get(kind, config(peft))), inputs()
    if kind == "merged":
        model.merge_adapter()
    expected = model(x)
    assert opir.quantize_fp8(model).converted == ("base_model.model.2", "base_model.model.3")
    assert near(model(x), expected)
    if kind == "merged":
        model.unmerge_adapter()
    assert near(model.merge_and_unload()(x), expected)


@pytest.mark.parametrize("kind", ["PromptEncoderConfig", "PrefixTuningConfig"])
def test_the_network_that_makes_a_learned_prompt_stays_trainable(peft, kind):
    options = {"prefix_projection": True} if kind == "PrefixTuningConfig" else {}
    settings = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32, **options)
    model = peft.get_peft_model(opir.hf.load_decoder("tiny", torch.float32, DEVICE), settings)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    bare = opir.quantize_fp8(copy.deepcopy(model.base_model)).converted
    assert bare and opir.quantize_fp8(model).converted == tuple(f"base_model.{name}" for name in bare)
    model(torch.arange(4, device=DEVICE)[None]).logits.sum().backward()
    assert {name for name, parameter in model.named_parameters() if parameter.grad is not None} == trainable


def test_the_layers_beside_an_adalora_are_converted(peft):
    model = peft.get_peft_model(stack(), peft.AdaLoraConfig(total_step=10, target_modules=["0", "1"]))
    assert opir.quantize_fp8(model).converted == ("base_model.model.2", "base_model.model.3")


def test_a_base_layer_that_is_read_through_its_wrapper_stays(peft):
    reader = type("Reader", (Holder,), {"reads": READS["function"]})()
    done = opir.quantize_fp8(peft.get_peft_model(reader, config(peft, ["read", "called"])))
    assert done.converted == ("base_model.model.called.base_layer",)
