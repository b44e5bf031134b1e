import gc
import io
import json
import logging
import weakref

import pytest
import torch
from rich.console import Console

import opir
from opir import CompilationConfig, PassConfig, Report, ir
from opir.ir import ops
from opir.lowering.report import Note, Selection
from opir.tools import bench, views
from opir.tools.cli import main
from opir.tools.explain import Explainer
from opir.tools.tune.snapshot import Snapshot
from tests.helpers import DEVICE, add_marked, assert_identical, randn, run_python
from tests.providers.launches import NORM_QKV

REASON = "takes [bold] rows of up to 256 columns :smile: and these have 4096"


def limited(count):
    return CompilationConfig(pass_config=PassConfig(max_rewrites=count))


def layer(x, weight, scale):
    normed = torch.nn.functional.rms_norm(x.view(x.shape), x.shape[-1:], weight, 1e-6)
    return ops.static_quant(ops.silu_and_mul.inplace(normed, x), scale)


@pytest.mark.parametrize("width", [30, 60, 80, 200])
def test_layers_are_grouped_trouble_comes_first_and_nothing_is_cut(width):
    shapes = ("bfloat16[1, 2048]",) * 2 + ("bfloat16[2048]", "bfloat16[2048, 2048]", *["bfloat16[512, 2048]"] * 2)
    node = Selection("", NORM_QKV.name, "cuda", ("cuda",), {"mine": REASON}, shapes, "/models/llama.py:7")
    report = Report(near_misses=[Note("lift", REASON, "a.py:1")] * 16, fallbacks=[Note("cudagraphs", REASON, "")])
    report.select([node] * 16)
    console = Console(file=io.StringIO(), width=width)
    views.print_report(console, report)
    text = console.file.getvalue()
    places = [text.index(title) for title in ("Near misses", "Fallbacks", "Providers passed over", "Ops")]
    assert places == sorted(places)
    assert max(map(len, text.splitlines())) <= width
    assert all(text.split().count(word) >= 3 for word in REASON.split())
    assert (text.count("llama.py:7"), text.split().count("16")) == (1, 4)
    if width == 200:
        assert "fused_add_rms_norm + 3 linear" in text
        assert "bf16[1,2048]x2 [2048] [2048,2048] [512,2048]x2" in text


@pytest.mark.usefixtures("native")
def test_the_command_stops_at_a_limit_and_does_not_wrap_in_a_pipe(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    assert main(["explain", "tiny", "--decode", "--context", "4", "--max-rewrites", "3", "-vv"]) == 0
    printed = capsys.readouterr()
    assert "The limit of 3 rewrites was reached. The last was drop_idle_views (simplified)." in printed.out
    assert "modeling_llama.py:" in printed.out
    assert "Rewrite 3: drop_idle_views" in printed.err
    assert not logging.getLogger("opir").handlers


@pytest.mark.usefixtures("native")
def test_the_command_shows_what_stays_plain(capsys):
    assert main(["explain", "tiny", "--fp8", "--json"]) == 0
    whole = json.loads(capsys.readouterr().out)
    assert (whole["plain"], whole["coverage"]) == ([], 1)
    assert main(["explain", "tiny", "--max-rewrites", "0"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Left in plain PyTorch")
    assert all(words in printed for words in ("written-out norm", "limit of 0 rewrites", "ops read 0% of"))


def test_explaining_takes_a_callable_and_uses_up_none_of_its_recompiles(op):
    def broken(x):
        x = op(x)
        torch._dynamo.graph_break()
        return op(x)

    x, backend = randn(2), Explainer()
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        assert len(opir.explain(broken, x).selections) == 2
        torch.compile(broken, backend=backend)(x)
    assert len(backend.reports) == 2
    with pytest.raises(opir.OpirError, match="explain takes a model or a function"):
        opir.explain("llama-1b")


def test_explaining_frees_the_rewritten_code():
    """Left to the end of the thread, PyTorch would free it under a lock that can deadlock with another thread."""

    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    rewritten = []
    with torch._dynamo.convert_frame.register_bytecode_hook(lambda _, code: rewritten.append(weakref.ref(code))):
        opir.explain(broken, randn(2))
    gc.collect()
    assert rewritten
    assert not [code() for code in rewritten if code()]


def test_providers_says_why_one_is_not_available(op, capsys):
    add_marked(op, "absent", 3, supported=ir.Reject("needs a TPU"))
    assert main(["providers", op.name, "--json"]) == 0
    offer = {"available": ["native", "a", "b"], "unavailable": {"absent": "needs a TPU"}, "priority": ["native"]}
    assert json.loads(capsys.readouterr().out) == [{"op": op.name, **offer}]
    assert main(["providers"]) == 0
    assert "needs a TPU" in capsys.readouterr().out
    assert main(["providers", "gelu_and_mul__dynamic_quant"]) == 0
    assert "gelu_and_mul + dynamic_quant" in capsys.readouterr().out
    assert main(["providers", "rmsnorm"]) == 1
    assert "Did you mean 'rms_norm'" in capsys.readouterr().err


@pytest.mark.usefixtures("native")
def test_the_limit_counts_over_all_passes(monkeypatch):
    args = randn(2, 64), randn(64), torch.ones(1, device=DEVICE)
    whole = opir.explain(layer, *args)
    assert len({note.rule for note in whole.rewrites}) >= 4
    for count in range(len(whole.rewrites) + 2):
        monkeypatch.setenv("OPIR_MAX_REWRITES", str(count))
        report = opir.explain(layer, *args)
        assert report.rewrites == whole.rewrites[:count]
        assert (f"limit of {count} rewrites was reached" in str(report)) == (count <= len(whole.rewrites))
        if 0 < count <= len(whole.rewrites):
            assert f"The last was {whole.rewrites[count - 1].rule}" in report.fallbacks[0].detail
    monkeypatch.setenv("OPIR_MAX_REWRITES", "-1")
    with pytest.raises(opir.OpirError, match="OPIR_MAX_REWRITES is '-1'"):
        opir.explain(layer, *args)
    with pytest.raises(opir.OpirError, match="whole number"):
        limited(True)


@pytest.mark.usefixtures("native")
def test_a_warm_cache_follows_the_limit(monkeypatch):
    """The rewrite is wrong on purpose, as one that is being bisected would be."""

    def spoil(node):
        return opir.lowering.Replace([], [node], torch.abs, node.args) if node.target == "neg" else None

    monkeypatch.setattr(opir.lowering.NoOpEliminationPass, "rules", (spoil,))
    monkeypatch.setenv("OPIR_MAX_REWRITES", "5")  # the config wins
    x = torch.ones(2, device=DEVICE)
    assert [opir.compile(lambda x: x.neg(), limited(count))(x)[0] for count in (1, 0, 1)] == [1, -1, 1]


@pytest.mark.usefixtures("cuda_or_stand_in")
@torch.no_grad()
def test_a_decode_step_is_right_wherever_its_launches_stop():
    model = opir.hf.load_decoder("tiny", torch.bfloat16, DEVICE)
    step = opir.hf.DecodeStep(model, bench.random_tokens(model, 1, 4), room=4)
    snapshot = Snapshot(lambda: step)

    def run(count):
        snapshot.restore()
        torch.compiler.reset()
        backend = Explainer(limited(count))
        with ir.set_priority(["cuda"]):
            return step(torch.compile(model.forward, backend=backend, fullgraph=True)), backend.reports[0].rewrites

    expected, rewrites = run(None)
    rules = [note.rule for note in rewrites]
    for rule in ("lift_rotary", "join_cache_writes", "join_products"):
        actual, made = run(rules.index(rule) + 1)
        assert made[-1].rule == rule
        torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.03)


@pytest.mark.gpu
def test_kernels_carry_their_ops_name_in_the_profiler(kernel):
    x, weight = randn(4, 256), randn(256)
    fused = ir.compose(ops.rms_norm, ops.dynamic_quant)

    def model(x):
        return ops.silu_and_mul(x), fused(x, weight, 1e-6)

    for version in (model, opir.compile(model)):
        expected = version(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            actual = version(x)
            torch.cuda.synchronize()
        assert {"opir_silu_and_mul", f"opir_{fused.name}"} <= {event.name for event in profile.events()}
        assert_identical(actual, expected)


def test_importing_opir_does_not_import_rich():
    code = "import sys, torch; before = set(sys.modules); import opir; print('rich' in set(sys.modules) - before)"
    assert run_python(code) == "False\n"
