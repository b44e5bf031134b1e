import json

import pytest
import torch
import transformers
from torch import Tensor

import opir
from opir import ir
from opir.dispatch import priority
from opir.ir import ops
from opir.tools.cli import main
from opir.tools.explain import Explainer
from opir.tools.tune import clocks, ranking, search
from opir.tools.tune.result import Timing
from opir.tools.tune.snapshot import Snapshot
from tests.helpers import DEVICE, assert_identical, randn, unique
from tests.hf.models import tiny
from tests.providers.recurrent_calls import recurrent_call

WIDTH = 24
"""No case of `opir.check` has it, so that only the model's own calls are slow."""


ELAPSED = torch.zeros((), device=DEVICE)
"""Milliseconds that providers have pretended to take. It is a tensor, so that a CUDA graph adds to it too."""


def wait(x, milliseconds):
    if x.shape[-1] == WIDTH:
        ELAPSED.add_(milliseconds)


@pytest.fixture
def pretended_time(monkeypatch):
    """On a busy machine, a real clock loses the sign test to a few stalls."""

    def seconds(call, device):
        before = ELAPSED.item()
        call()
        return (1 + ELAPSED.item() - before) / 1e3

    monkeypatch.setattr(clocks, "seconds", seconds)
    monkeypatch.setattr(clocks, "kernel_us", lambda calls, device, capture: seconds(calls[0], device) * 1e6)
    monkeypatch.setattr(clocks, "_SECONDS_FOR_PAIRS", 0)


def doubling(default=None, **delays):
    """A new op with a provider for each delay in milliseconds."""

    @ir.register_op(name=unique("double"))
    def op(x: Tensor) -> Tensor:
        return x * 2

    op.register_input_generator(lambda tokens, width, dtype, device: (torch.randn(tokens, width).to(device, dtype),))

    def add(name, delay):
        @op.register_impl(name)
        def _(x: Tensor) -> Tensor:
            wait(x, delay)
            return x * 2

    for name, delay in delays.items():
        add(name, delay)
    op.set_default(default)
    return op


@pytest.fixture
def quick(monkeypatch, pretended_time):
    """Without Inductor and the checks, which the first test covers."""
    monkeypatch.setattr(opir.Backend, "_compile", Explainer._compile)
    monkeypatch.setattr(ranking, "_checked", lambda *_: True)


def test_it_finds_a_faster_provider_that_is_right(tmp_path, environment, pretended_time):
    environment(tmp_path / "tuned.json")  # not there yet
    op, x = doubling(["slow"], slow=20, fast=0), randn(4, WIDTH)
    op.register_impl("wrong")(lambda x: x * 3)
    op.register_impl("absent", supported=ir.Reject("needs a TPU"))(lambda x: x * 2)

    def model(x, *, shift):
        return op(op(x)) + shift

    tuning = opir.tune(model, x, shift=1)

    (timing,) = tuning.timings
    assert (timing.count, timing.shapes) == (2, (f"bfloat16[4, {WIDTH}]",))
    assert set(timing.microseconds) == {"slow", "fast", "native"}
    assert "fails opir.check (values)" in timing.left_out["wrong"]
    assert timing.left_out["absent"] == "needs a TPU"
    winner = tuning.priority[op.name][0]
    assert winner in ("fast", "native")
    assert tuning.tuned_ms < tuning.default_ms
    assert f"{op.name}: {winner}" in str(tuning)
    tuning.save(tmp_path / "tuned.json")
    for given in (tuning, tmp_path / "tuned.json"):
        backend = Explainer(opir.CompilationConfig(priority=given))
        torch.testing.assert_close(torch.compile(model, backend=backend)(x, shift=1), x * 4 + 1)
        assert set(backend.selected_impls[op.name].values()) == {winner}


@pytest.mark.usefixtures("quick")
def test_what_wins_alone_and_loses_in_the_model_is_dropped(monkeypatch):
    op = doubling(slow=20)
    monkeypatch.setattr(ranking, "_microseconds", lambda _, impl: 1.0 if impl.provider == "slow" else 9.0)
    tuning = opir.tune(op, randn(4, WIDTH))
    assert [(trial.priority, trial.kept) for trial in tuning.trials] == [({op.name: ("slow", "native")}, False)]
    assert (tuning.priority, tuning.tuned_ms) == ({}, tuning.default_ms)


@pytest.mark.usefixtures("quick")
def test_the_default_is_the_baseline_whatever_block_is_around():
    op = doubling(slow=20)
    with op.set_priority(["slow"]):
        tuning = opir.tune(op, randn(4, WIDTH))
        assert op.get_priority() == ["slow"]
    assert (tuning.priority, tuning.trials) == ({}, ())


@pytest.mark.usefixtures("quick")
def test_a_provider_that_raises_on_the_models_shapes_is_left_out():
    op = doubling()
    op.register_impl("brittle")(lambda x: x.view(7))
    assert "raised RuntimeError" in opir.tune(op, randn(4, WIDTH)).timings[0].left_out["brittle"]


@pytest.mark.usefixtures("quick", "cuda_or_stand_in")
@torch.no_grad()
def test_a_recurrent_step_is_timed_and_its_states_are_left_as_they_were():
    op, args = recurrent_call("whole", 2, 4, 4, 16, 16, torch.bfloat16, DEVICE)
    states = [args[op.signature.names.index(name)] for name in op.inplace_names[1:]]
    before = [state.clone() for state in states]
    tuning = opir.tune(lambda: op.signature.call(op.inplace, args)[0])
    timed = {timing.op for timing in tuning.timings if {"cuda", "native"} <= set(timing.microseconds)}
    assert timed >= {"causal_conv1d_update", "gated_delta_rule", "gated_rms_norm"}
    assert_identical(states, before)


def test_an_op_that_cannot_be_checked_keeps_its_default(op):
    tuning = opir.tune(op, randn(4, WIDTH))
    assert tuning.priority == {}
    assert "input generator" in tuning.timings[0].left_out["a"]


@pytest.mark.usefixtures("quick")
def test_state_and_the_allowance_of_recompiles_are_left_as_they_were():
    op = doubling(["slow"], slow=20)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("length", torch.zeros(1, dtype=torch.int64, device=DEVICE))
            self.calls = 0

        def forward(self, x, cache, history):
            cache.index_copy_(0, self.length, op(x.add_(1)))  # a third call would write past the end
            torch._dynamo.graph_break()
            self.length += 1
            self.calls += 1
            history.append(x)
            return op(cache)

    model, x, cache, history = Model(), randn(1, WIDTH).zero_(), randn(2, WIDTH).zero_(), []
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        assert opir.tune(model, x, cache, history).priority == {op.name: ("native",)}
        assert (model.calls, model.length.item(), history, x.any(), cache.any()) == (0, 0, [], False, False)
        backend = opir.Backend()
        torch.compile(model, backend=backend)(x, cache, history)
    assert len(backend.reports) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.usefixtures("native")
def test_a_snapshot_rewinds_the_caches_of_transformers(static, mode):
    model, tokens = tiny(), torch.ones(1, 3, dtype=torch.int64, device=DEVICE)
    with mode():
        cache = transformers.StaticCache(model.config, 8) if static else transformers.DynamicCache()
        model(tokens, past_key_values=cache)

        def call():
            return model(tokens + 1, past_key_values=cache).logits

        snapshot, first = Snapshot(call), call()
        snapshot.keep_only_changed()
        for _ in range(3):
            snapshot.restore()
            assert cache.get_seq_length() == 3
            assert torch.equal(call(), first)


def test_a_snapshot_rewinds_attributes_in_slots():
    class Base:
        __slots__ = ("held", "late")

    class State(Base):
        __slots__ = "count"

    state = State()
    state.held, state.count = torch.zeros(1), 0
    snapshot = Snapshot(lambda: state)
    state.held.add_(1)
    state.count = state.late = 1
    snapshot.keep_only_changed()
    snapshot.restore()
    assert (state.held.item(), state.count, hasattr(state, "late")) == (0, 0, False)


def test_a_list_puts_first_a_provider_that_takes_only_some_calls():
    small = Timing("op", (), 10, {"narrow": 1.0, "wide": 2.0, "poor": 9.0, "native": 3.0}, {})
    large = Timing("op", (), 1, {"wide": 50.0, "poor": 900.0, "native": 500.0}, {})
    assert ranking._best_list([small, large]) == (60.0, ("narrow", "wide", "native"))


def test_noise_is_not_a_gain(monkeypatch):
    monkeypatch.setattr(clocks, "_SECONDS_FOR_PAIRS", 0)
    lucky = iter([0.5, 0.5, 2.0] * 5)
    assert not clocks.compare(lambda: 1.0, lambda: next(lucky)).faster
    assert not clocks.compare(lambda: 1.0, lambda: 0.999).faster
    assert clocks.compare(lambda: 1.0, lambda: 0.9) == clocks.Comparison(1000, 900, True)


@pytest.mark.usefixtures("cuda_or_stand_in", "quick")
@torch.no_grad()
def test_a_change_to_a_member_is_tried_with_its_launch_kept_and_broken_up():
    x, weight, matrix = randn(1, 256), randn(256), randn(256, 256)

    def call():
        return ops.linear(ops.rms_norm(x, weight, 1e-6), matrix), ops.rms_norm(matrix, weight, 1e-6)

    trials = search._Search(call, Snapshot(call), x.device)
    default = trials.compile({})
    kept, broken = (trials.compile(lists).selected for lists in search._variants(default, {"rms_norm": ("native",)}))
    assert default.selected == {"rms_norm__linear": {"rms_norm__linear": "cuda"}, "rms_norm": {"rms_norm": "cuda"}}
    assert kept == default.selected | {"rms_norm": {"rms_norm": "native"}}
    assert set(broken) == {"rms_norm", "linear"}


@pytest.mark.usefixtures("quick")
def test_the_command_tunes_a_decode_step(tmp_path, capsys, monkeypatch, environment):
    def pretend(workload, impl):
        return 1.0 if impl.provider == "native" and workload.op is ops.silu_and_mul else 2.0

    # Triton's interpreter is slow, so few ops and calls go through it.
    for op in (ops.rms_norm, ops.fused_add_rms_norm, ops.apply_rotary, ops.attention):
        monkeypatch.setattr(op, "_default", ("native",))
    monkeypatch.setattr(search, "_WARM_UP_CALLS", 1)
    monkeypatch.setattr(ranking, "_microseconds", pretend)
    monkeypatch.setattr(clocks, "_FEWEST_PAIRS", 1)
    path = tmp_path / "tuned.json"
    environment(path)  # not there yet
    assert main(["tune", "tiny", "--context", "8", "--batch", "2", "-o", str(path), "-v"]) == 0
    printed = capsys.readouterr()
    assert "bf16[2,1,256]x2" in printed.out
    assert "silu_and_mul: native" in printed.out
    assert "Trying native for silu_and_mul" in printed.err
    assert priority.load(path).device == (torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu")


@pytest.mark.gpu
def test_a_decode_step_is_tuned_under_cuda_graphs(tmp_path, capsys):
    assert main(["tune", "tiny", "--context", "8", "-o", str(tmp_path / "tuned.json"), "--json"]) == 0
    for timing in json.loads(capsys.readouterr().out)["timings"]:
        assert not [why for why in timing["left_out"].values() if why.startswith(("raised", "fails"))]
        assert {"cuda", "native"} <= set(timing["microseconds"])


def test_errors_come_before_the_wait(tmp_path, capsys):
    assert main(["tune", "no-such-model", "-o", str(tmp_path / "missing" / "tuned.json")]) == 1
    assert "is not a writable folder" in capsys.readouterr().err
    with pytest.raises(opir.OpirError, match="takes a model or a function"):
        opir.tune("llama-1b")


def test_a_model_without_ops():
    tuning = opir.tune(torch.neg, randn(2))
    assert json.loads(tuning.to_json())["priority"] == {}
    assert "Nothing is measurably faster" in str(tuning)


def test_a_built_in_native_is_timed_under_a_graph_as_its_rivals_are(monkeypatch):
    captures = []
    monkeypatch.setattr(clocks, "kernel_us", lambda calls, device, capture: captures.append(capture) or 1.0)
    monkeypatch.setattr(ranking, "_checked", lambda *_: True)
    (timing,) = opir.tune(ir.ops.silu_and_mul, randn(2, 64)).timings
    assert "native" in timing.microseconds
    assert captures == [True] * len(timing.microseconds)
