"""`accelerate` follows the model: between calls, within a reply, after a failure and after an interrupt."""

import functools
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama as llama

import opir
from opir import _torch
from opir.hf import loop, support
from opir.ir import registry
from opir.runtime import backend
from tests.helpers import DEVICE, ROOT
from tests.hf.models import EAGER, Recorder, assert_same_tokens, fast, prompts, stock, tiny, usual_providers
from tests.runtime.test_keys import misalign

CALL = {"max_new_tokens": 8}


def small(config=None, family="llama", **settings):
    return opir.hf.accelerate(tiny(family, num_hidden_layers=1, **settings), config)


def negated(self, x):
    return -self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.slow
def test_code_patched_between_calls_takes_effect(no_inductor):
    model = small()
    before = assert_same_tokens(model, **prompts(5), **CALL)
    patches = [
        (llama.LlamaMLP, "forward", functools.wraps(llama.LlamaMLP.forward)(lambda self, x: negated(self, x))),
        (llama.LlamaMLP.forward, "__code__", negated.__code__),
        (llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, -k)),
        (llama.LlamaMLP, "__call__", negated),
        (llama.LlamaMLP, "_call_impl", negated),
    ]
    for patch in patches:
        with pytest.MonkeyPatch.context() as patching:
            patching.setattr(*patch)
            assert not torch.equal(assert_same_tokens(model, **prompts(5), **CALL), before), patch
    with opir.compilation_counter.expect(num_graphs_seen=0):
        assert torch.equal(fast(model, **prompts(5), **CALL), before)
    assert len(opir.hf.reports(model)) == 1 + len(patches)


@pytest.mark.parametrize(
    ("module", "name"), [(F, "scaled_dot_product_attention"), (F, "silu"), (F, "linear"), (torch, "rsqrt")]
)
def test_a_patched_torch_function_takes_effect_once(module, name, no_inductor, monkeypatch):
    model, original = small(), getattr(module, name)
    before = assert_same_tokens(model, **prompts(5), **CALL)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: original(*args, **kwargs) * -0.5)
    assert not torch.equal(assert_same_tokens(model, **prompts(5), **CALL), before)
    assert [f"{name} is replaced" in str(report) for report in opir.hf.reports(model)] == [False, True]


def negating_values(update):
    return functools.wraps(update)(lambda self, k, v, *args, **kwargs: update(self, k, -v, *args, **kwargs))


@pytest.mark.parametrize("name", ["DynamicLayer", "StaticLayer", "Cache"])
def test_a_patched_cache_method_goes_to_the_stock_loop(name, monkeypatch):
    kind = getattr(transformers.cache_utils, name)
    monkeypatch.setattr(kind, "update", negating_values(kind.update))
    with pytest.warns(UserWarning, match=f"{name}.update has been replaced"):
        assert_same_tokens(small(EAGER), **prompts(5), **CALL)


class Counting(torch.nn.Module):
    def __init__(self, inner, rebinds):
        super().__init__()
        self.inner, self.rebinds, self.count = inner, rebinds, torch.nn.Buffer(torch.zeros(1, device=DEVICE))

    def forward(self, x):
        if self.rebinds:
            self.count = self.count + 1
        else:
            self.count.add_(1)
        return self.inner(x) * self.count


@pytest.mark.parametrize(("config", "rebinds"), [(None, False), (EAGER, False), (EAGER, True)])
def test_only_the_replys_own_steps_write_to_the_model(config, rebinds, no_inductor, ahead):
    model = small(config)
    mlp = model.model.layers[0].mlp = Counting(model.model.layers[0].mlp, rebinds).eval()
    last = stock(model, **prompts(5), max_new_tokens=4)[0, -1].item()
    results = []
    for generate in (fast, stock):
        mlp.count.zero_()
        results.append((generate(model, **prompts(5), **CALL, eos_token_id=last).tolist(), mlp.count.item()))
    assert results[0] == results[1]


def test_trials_copy_no_weight(monkeypatch):
    model, cloned, clone = small(EAGER), [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda self, **more: cloned.append(self) or clone(self, **more))
    mlp = model.model.layers[0].mlp = Counting(model.model.layers[0].mlp, False).eval()
    fast(model, **prompts(5), **CALL)
    assert set(map(id, cloned)) & set(map(id, (*model.parameters(), *model.buffers()))) == {id(mlp.count)}


def test_a_loop_method_patched_on_the_mixin_is_used(monkeypatch):
    model, sample = small(EAGER), transformers.GenerationMixin._sample
    patched = functools.wraps(sample)(lambda *args, **kwargs: -sample(*args, **kwargs))
    monkeypatch.setattr(transformers.GenerationMixin, "_sample", patched)
    with pytest.warns(UserWarning, match="its own _sample"):
        assert assert_same_tokens(model, **prompts(5), **CALL).max() <= 0


def test_the_order_of_dynamos_entries_does_not_matter(no_inductor):
    model = small()
    torch._C._dynamo.eval_frame._set_lru_cache(False)
    try:
        for model.model.layers[0].mlp.act_fn in [torch.nn.SiLU(), torch.nn.Tanh()] * 2:
            assert_same_tokens(model, **prompts(5), **CALL)
    finally:
        torch._C._dynamo.eval_frame._set_lru_cache(True)


def test_modes_in_force_keep_the_step_fast(no_inductor):
    model, call = small(), CALL | prompts(5) | {"logits_processor": [lambda ids, scores: scores]}
    for mode in (torch.device(DEVICE), torch.inference_mode()):
        with mode:
            assert_same_tokens(model, **call)
    with torch.compiler.set_stance("force_eager"):
        assert_same_tokens(small(), **call)


class Changing(Recorder):
    """Calls `change` with the count of its calls, as a processor, a criterion or a streamer."""

    def __init__(self, change):
        super().__init__()
        count = itertools.count(1)
        self.tick = lambda: change(next(count))

    def put(self, tokens):
        super().put(tokens)
        self.tick()

    def given_as(self, role):
        return {
            "processor": {"logits_processor": [lambda ids, scores: (self.tick(), scores)[1]]},
            "criterion": {"stopping_criteria": [lambda ids, scores: (self.tick(), False)[1]]},
            "prefix": {"prefix_allowed_tokens_fn": lambda row, ids: (self.tick(), list(range(100)))[1]},
            "streamer": {"streamer": self},
        }[role]


def assert_follows(model, role, change, undo, lengths=(5,)):
    results = []
    for generate in (fast, stock):
        results.append(generate(model, **prompts(*lengths), **CALL, **Changing(change).given_as(role)).tolist())
        undo()
    assert results[0] == results[1] != stock(model, **prompts(*lengths), **CALL).tolist()


@pytest.fixture
def ahead(monkeypatch):
    """The order of work that a GPU gets."""
    monkeypatch.setattr(loop, "_runs_ahead", lambda _: True)


def test_an_attribute_set_in_mid_reply_takes_effect(no_inductor, ahead):
    model = small()
    attention = model.model.layers[0].self_attn
    undo = functools.partial(setattr, attention, "scaling", attention.scaling)
    for role in ("processor", "criterion", "prefix", "streamer"):
        assert_follows(model, role, lambda count: count == 3 and setattr(attention, "scaling", -1.0), undo)
    assert len(opir.hf.reports(model)) == 2


@pytest.mark.parametrize("at", [1, 3], ids=["with the prompt", "later"])
def test_a_streamer_may_write_to_a_weight(at, ahead):
    model = small(EAGER)
    negate = model.lm_head.weight.data.neg_
    assert_follows(model, "streamer", lambda count: count == at and negate(), negate)


def test_a_hook_added_in_mid_reply_takes_effect(no_inductor, ahead):
    model, hooks = small(), []

    def add(count):
        if count == 3:
            hooks.append(model.model.norm.register_forward_hook(lambda module, args, output: -output))

    with pytest.warns(UserWarning, match="eager steps from here on: the model has forward hooks"):
        assert_follows(model, "processor", add, lambda: hooks.pop().remove(), lengths=(7, 3, 5))


def test_a_cache_method_patched_in_mid_reply_sees_only_later_tokens(monkeypatch):
    patch = transformers.DynamicLayer, "update", negating_values(transformers.DynamicLayer.update)
    with pytest.warns(UserWarning, match="from here on: DynamicLayer.update"):
        assert_follows(small(EAGER), "processor", lambda n: n == 3 and monkeypatch.setattr(*patch), monkeypatch.undo)


def test_a_window_widened_in_mid_reply_brings_no_token_back():
    model, results = small(EAGER, "mistral", sliding_window=3), []
    window = functools.partial(setattr, model.config, "sliding_window")
    with pytest.warns(UserWarning, match="sliding window"):
        for generate in (fast, stock):
            widening = Changing(lambda count: count == 3 and window(10)).given_as("processor")
            results.append(generate(model, **prompts(5), **CALL, **widening).tolist())
            window(3)
    assert results[0] == results[1]


def test_a_model_that_changes_at_each_token_goes_on_eagerly(no_inductor):
    model = small()
    scale = functools.partial(setattr, model.model.layers[0].self_attn, "scaling")
    with pytest.warns(UserWarning, match="keeps changing"):
        assert_follows(model, "criterion", lambda count: scale(-0.5 * count), lambda: scale(0.25))
    assert len(opir.hf.reports(model)) == 3


def test_only_the_users_code_or_a_replaced_op_brings_checks_at_each_token(no_inductor, monkeypatch):
    model, checks, real = small(), [], _torch.compiled_for
    fast(model, **prompts(5), **CALL)
    monkeypatch.setattr(_torch, "compiled_for", lambda *args: checks.append(1) or real(*args))

    def count(**settings):
        checks.clear()
        fast(model, **prompts(5), **CALL, **settings)
        return len(checks)

    assert count(do_sample=True, top_p=0.9, repetition_penalty=1.2, min_new_tokens=8, eos_token_id=3, max_time=1e9) == 1
    assert count(streamer=Recorder()) == 8
    revisions = itertools.chain([0] * 3, itertools.repeat(1))
    monkeypatch.setattr(registry, "revision", lambda: next(revisions))
    assert count() == 2


def test_transformers_own_streamer_is_the_users_once_it_is_changed():
    class Derived(transformers.TextStreamer):
        pass

    streamer = transformers.TextIteratorStreamer(transformers.ByT5Tokenizer())
    assert not support.runs_user_code(streamer)
    assert not support.runs_user_code(transformers.TextStreamer(Recorder()))  # a tokenizer of the user's
    streamer.on_finalized_text = print
    assert support.runs_user_code(streamer)
    assert support.runs_user_code(Derived(None))


def ignore_the_mask(model, monkeypatch):
    attend = llama.eager_attention_forward
    monkeypatch.setattr(
        llama, "eager_attention_forward", lambda m, q, k, v, _, **more: attend(m, q, k, v, None, **more)
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model.config, "is_causal", False),
        # Too wide for a ring, which would come with a mask of its own.
        lambda model, _: setattr(model.config, "sliding_window", 1020),
        ignore_the_mask,
    ],
    ids=["not causal", "a window that only the cache keeps", "no mask"],
)
def test_rows_that_the_stock_cache_lacks_are_never_attended_to(change, monkeypatch):
    model = small(EAGER, attn_implementation="eager")
    fast(model, **prompts(5), **CALL)
    change(model, monkeypatch)
    with pytest.warns(UserWarning, match="empty or past its window. That loop is the fastest"):
        assert_same_tokens(model, **prompts(5), **CALL)


@pytest.mark.skipif(DEVICE == "cuda", reason="there the bad index ends the CUDA context, under any loop")
def test_a_prompt_at_the_position_limit_raises_as_in_stock_and_is_forgotten(no_inductor, ahead):
    model = small(family="gpt2", n_positions=16)
    assert_same_tokens(model, **prompts(5), **CALL)
    for generate, length in itertools.product((stock, fast), (16, 14)):
        with pytest.raises(IndexError, match="index out of range in self"):
            generate(model, **prompts(length), **CALL)
    last = stock(model, **prompts(16), max_new_tokens=1)[0, -1].item()
    assert_same_tokens(model, **prompts(16), **CALL, eos_token_id=last)
    assert_same_tokens(model, **prompts(5), **CALL)
    assert len(opir.hf.reports(model)) == 1


def test_rotary_positions_go_on_past_the_limit():
    assert_same_tokens(small(EAGER, max_position_embeddings=8), **prompts(5, 3), **CALL)


BRANCHES = True


class Branching(torch.nn.Module):
    def forward(self, x):
        return -x if BRANCHES and x.sum() > 1e9 else x


def test_a_failure_lasts_as_long_as_its_cause(no_inductor, monkeypatch):
    model, tries, real = small(), [], _torch.call_compiled
    monkeypatch.setattr(_torch, "call_compiled", lambda *args: tries.append(1) or real(*args))
    model.model.norm = Branching()
    with pytest.warns(UserWarning, match="cannot be compiled"):
        fast(model, **prompts(5), **CALL)
    assert_same_tokens(model, **prompts(5), **CALL)
    # One trace for all sizes, and one for these alone.
    assert (len(tries), opir.hf.reports(model)) == (2, [])
    monkeypatch.setitem(globals(), "BRANCHES", False)
    assert_same_tokens(model, **prompts(5), **CALL)
    assert len(opir.hf.reports(model)) == 1


@pytest.mark.parametrize("place", ["torch", "registry"])
def test_a_failure_ends_with_the_patch_that_caused_it(place, no_inductor):
    attention = transformers.AttentionInterface._global_mapping
    table, name = (vars(F), "silu") if place == "torch" else (attention, "sdpa")
    model, original = small(), table[name]

    def breaking(*args, **kwargs):
        torch._dynamo.graph_break()
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="cannot be compiled"):
        patch.setitem(table, name, breaking)
        fast(model, **prompts(5), **CALL)
    assert_same_tokens(model, **prompts(5), **CALL)
    assert len(opir.hf.reports(model)) == 1


@pytest.mark.slow
def test_a_failure_of_the_compiler_is_tried_again(no_inductor):
    model = small()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="cannot be compiled.*ZeroDivision"):
        patch.setattr(backend.Backend, "_compile", lambda *_: 1 / 0)
        fast(model, **prompts(5), **CALL)
    assert_same_tokens(model, **prompts(5), **CALL)
    assert len(opir.hf.reports(model)) == 1


def global_state():
    configs = torch._dynamo.config, torch._inductor.config, torch.compiler.config
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.compiler.is_compiling()
    return [config.get_config_copy() for config in configs], modes


def interrupted(call, chosen):
    """Is there a line that `chosen` picks by its frame? The call is interrupted at the first."""

    def trace(frame, event, _):
        if event == "line" and chosen(frame):
            raise KeyboardInterrupt
        return trace

    outer = sys.gettrace()
    try:
        sys.settrace(trace)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
    return False


@pytest.mark.slow
def test_an_interrupt_leaves_nothing_changed(no_inductor):
    model, folder = small(), str(ROOT / "opir" / "hf")
    call = functools.partial(model.generate, **prompts(3), max_new_tokens=2)
    call()
    before, seen = global_state(), set()

    def at_a_new_line(frame):
        place = frame.f_code.co_filename, frame.f_lineno
        watched = place[0].startswith(folder) or place[0].endswith("_config_module.py")
        # An interrupt cannot come between the end of a `with` block and the release of its lock.
        return watched and frame.f_code.co_name != "_fast" and place not in seen and not seen.add(place)

    while interrupted(call, at_a_new_line):
        assert global_state() == before
    assert len(seen) > 100
    assert_same_tokens(model, **prompts(5), **CALL)


@pytest.mark.slow
def test_an_interrupt_in_a_compile_leaves_no_setting_changed(no_inductor, monkeypatch):
    def half_patched(*_):
        torch._inductor.config.patch(max_fusion_size=3).__enter__()
        raise KeyboardInterrupt

    model = small()
    fast(small(), **prompts(5), **CALL)  # a first compile imports what makes settings of its own
    before = global_state()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend.Backend, "_compile", half_patched)
        fast(model, **prompts(5), **CALL)
    assert global_state() == before
    assert_same_tokens(model, **prompts(5), **CALL)


@pytest.mark.gpu
@usual_providers
def test_weights_may_lose_their_alignment():
    model = small()
    before = assert_same_tokens(model, **prompts(5), **CALL)
    with torch.no_grad():
        misalign(model)
    assert model.lm_head.weight.data_ptr() % 16
    assert torch.equal(fast(model, **prompts(5), **CALL), before)
