"""`accelerate` on a `PeftModel`: whatever is done to the adapters takes effect."""

import pytest

import opir
from opir.hf import decoder
from tests.hf.models import EAGER, fast, prompts, tiny, usual_providers
from tests.hf.test_states import count_calls

peft = pytest.importorskip("peft")
pytestmark = usual_providers
CALL = prompts(6, 4) | {"max_new_tokens": 6}


def lora(**options):
    settings = {"r": 4, "target_modules": ["v_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**settings | options)


def adapted(config=None, **options):
    return peft.get_peft_model(tiny(num_hidden_layers=1), config or lora(), **options).eval()


def checked_reply(model, **more):
    """The accelerated reply, which must be that of the stock loop."""
    actual = fast(model, **CALL, **more).tolist()
    inner = next(module for module in model.modules() if "generate" in vars(module))
    ours = vars(inner).pop("generate")
    assert actual == fast(model, **CALL, **more).tolist()
    inner.generate = ours
    return actual


@pytest.mark.parametrize("options", [{}, {"config": lora(task_type=None)}, {"mixed": True}])
def test_the_three_calls_take_a_wrapper(options, monkeypatch):
    model, steps = adapted(**options), count_calls(monkeypatch, decoder.Decoder, "step")
    assert opir.hf.accelerate(model, EAGER) is model
    checked_reply(model)
    assert (len(steps), opir.hf.reports(model)) == (5, [])
    assert opir.hf.restore(model) is model
    fast(model, **CALL)
    assert len(steps) == 5
    with pytest.raises(opir.errors.ArgumentError, match="not accelerated"):
        opir.hf.reports(model)


@pytest.mark.slow
def test_each_change_to_the_adapters_reaches_the_compiled_step(no_inductor, tmp_path):
    model = opir.hf.accelerate(adapted())
    first = checked_reply(model)
    with model.disable_adapter():
        plain = checked_reply(model)
    assert checked_reply(model) == first != plain
    assert len(opir.hf.reports(model)) == 2
    model.merge_adapter()
    assert checked_reply(model) == first
    model.unmerge_adapter()
    assert checked_reply(model) == first
    with peft.helpers.rescale_adapter_scale(model, 3.0):
        assert checked_reply(model) != first

    adapted(lora(r=8)).save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "second")
    model.set_adapter("second")
    second = checked_reply(model)
    assert second not in (first, plain)
    model.delete_adapter("second")
    assert checked_reply(model) == first
    merged = model.merge_and_unload()
    assert checked_reply(merged) == first


def test_adapter_names_go_to_the_stock_loop():
    model = opir.hf.accelerate(adapted(), EAGER)
    both = checked_reply(model)
    with pytest.warns(UserWarning, match="forward hooks"):
        mixed = checked_reply(model, adapter_names=["default", "__base__"])
    assert (mixed[0] == both[0], mixed[1] == both[1]) == (True, False)
    assert checked_reply(model) == both


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_a_learned_prompt_goes_to_the_stock_loop(kind):
    model = opir.hf.accelerate(adapted(getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)), EAGER)
    with pytest.warns(UserWarning, match="opir leaves this call"):
        checked_reply(model)
