"""The recurrent layers of transformers' models, one token at a time."""

import copy
import itertools

import pytest
import torch

import opir
from opir.lowering import WriteForwardingPass
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, PassesOnly, without_inductor
from tests.hf import families
from tests.lowering.test_launches import all_passes, launches, no_grad  # noqa: F401

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")
WHOLE = "causal_conv1d_update gated_delta_rule gated_rms_norm chain"
BF16, F32 = torch.bfloat16, torch.float32
_DELTA_NET = families.FAMILIES["qwen3_5"].settings
_MORE = {
    "olmo_hybrid": families.Family("olmo_hybrid", {k: v for k, v in _DELTA_NET.items() if k != "head_dim"}),
    "qwen3_5_moe": families.Family("qwen3_5_moe_text", families.FAMILIES["qwen3_next"].settings),
    "qwen4": families.Family("qwen4_text", _DELTA_NET),
}


@pytest.fixture(autouse=True)
def more_families(monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", families.FAMILIES | _MORE)


def states_of(cache):
    """The tensors of the first layer, which is the recurrent one."""
    held = vars(cache.layers[0])
    states = [held[name] for name in ("conv_states", "recurrent_states")]
    return [leaf for leaf in torch.utils._pytree.tree_leaves(states) if torch.is_tensor(leaf)]


def mixer_of(model):
    return next(module for module in model.modules() if "conv1d" in dict(module.named_children()))


class Steps:
    """The model's first recurrent layer after a prompt, as a function of the next token's hidden state."""

    def __init__(self, model, batch):
        calls, self.mixer = [], mixer_of(model)
        prompt = families.prompt(batch)["input_ids"]
        self.cache = model(prompt, use_cache=True).past_key_values
        with self.mixer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
            model(prompt[:, -1:], past_key_values=self.cache)
        ((args, options),) = calls
        self.like = args[0] if args else options["hidden_states"]
        self.keyword = next(name for name, given in options.items() if given is self.cache)

    def __call__(self, x, cache):
        return self.mixer(x, **{self.keyword: cache})

    def assert_as_eager(self, compiled, tokens=1, count=3):
        cache, addresses = copy.deepcopy(self.cache), [state.data_ptr() for state in states_of(self.cache)]
        for _ in range(count):
            x = torch.randn_like(self.like.repeat(1, tokens, 1))
            actual, expected = [compiled(x, self.cache), *states_of(self.cache)], [self(x, cache), *states_of(cache)]
            assert max(map(relative_error, actual, expected)) < (1e-5 if x.dtype == F32 else 2**-7)
        assert [state.data_ptr() for state in states_of(self.cache)] == addresses


def through_the_passes(steps, tokens=1, **options):
    backend = PassesOnly(WriteForwardingPass(), *all_passes())
    steps.assert_as_eager(torch.compile(steps.__call__, backend=backend, fullgraph=True, **options), tokens, count=2)
    return backend


def recurrent(report):
    return {name: count for name, count in launches(report).items() if "conv1d" in name or "gated" in name}


def cases():
    quick = [("qwen3_5", BF16, 2, 1), ("qwen3_next", F32, 4, 3)]
    every = itertools.product(["qwen3_5", "qwen3_next", *_MORE], [BF16, F32], [2, 4], [1, 3])
    return [pytest.param(*case, marks=[pytest.mark.slow] * (case not in quick)) for case in every]


def skip_without_clusters():
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")


@pytest.mark.parametrize(("name", "dtype", "key_heads", "batch"), cases())
def test_a_layer_is_one_launch_that_updates_both_states_in_place(name, dtype, key_heads, batch):
    skip_without_clusters()
    model = families.build(name, dtype, linear_num_key_heads=key_heads)
    backend = through_the_passes(Steps(model, batch))
    assert recurrent(backend.report) == {WHOLE: 1}
    assert [str(graph).count("target=copy_") for graph in (backend.graph_pre_pass, backend.graph_post_pass)] == [2, 0]
    # The states are neither weights nor plain work.
    weights = sum(weight.nbytes for weight in mixer_of(model).parameters())
    assert (backend.report.plain, backend.report.weight_bytes, backend.report.covered_bytes) == ([], weights, weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "olmo_hybrid"])
def test_one_graph_serves_every_batch(name):
    skip_without_clusters()
    model = families.build(name, BF16)
    first, second = Steps(model, 3), Steps(model, 5)
    backend = PassesOnly(WriteForwardingPass(), *all_passes())
    compiled = torch.compile(first.__call__, backend=backend, fullgraph=True, dynamic=True)
    first.assert_as_eager(compiled, count=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        second.assert_as_eager(compiled, count=1)
    assert recurrent(backend.report) == {WHOLE: 1}


@pytest.mark.slow
def test_two_tokens_take_only_the_norm():
    assert recurrent(through_the_passes(Steps(families.build("qwen3_5"), 3), tokens=2).report) == {"gated_rms_norm": 1}


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steps_in_a_row_through_the_real_backend(inductor, request):
    skip_without_clusters()
    if not inductor:
        patch = without_inductor()
        patch.start()
        request.addfinalizer(patch.stop)
    steps = Steps(families.build("qwen3_5"), 3)
    compiled = opir.compile(steps.__call__, fullgraph=True)
    steps.assert_as_eager(compiled, count=5)
    assert recurrent(opir.reports(compiled)[-1]) == {WHOLE: 1}


@pytest.mark.parametrize(
    "name", ["granite_hybrid", *(pytest.param(name, marks=pytest.mark.slow) for name in ("falcon_h1", "nemotron_h"))]
)
def test_a_mamba_layer_takes_only_the_convolution(name):
    assert recurrent(through_the_passes(Steps(families.build(name), 3)).report) == {"causal_conv1d_update": 1}


@pytest.mark.slow
def test_a_convolution_with_no_activation_is_lifted():
    model, backend = families.build("lfm2"), PassesOnly(WriteForwardingPass(), *all_passes())
    prompt = families.prompt(3)["input_ids"]
    cache = model(prompt, use_cache=True).past_key_values
    expected = model(prompt[:, -1:], past_key_values=copy.deepcopy(cache)).logits
    actual = torch.compile(model, backend=backend)(prompt[:, -1:], past_key_values=cache).logits
    assert relative_error(actual, expected) < 1e-5
    assert (recurrent(backend.report), backend.report.plain) == ({"causal_conv1d_update": 1}, [])
