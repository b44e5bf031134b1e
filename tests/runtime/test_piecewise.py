import json
import warnings

import pytest
import torch
import torch.nn.functional as F

import opir
from opir import CompilationMode, CUDAGraphMode, OpirError, compilation_counter
from opir.ir import ops
from tests.helpers import DEVICE, assert_identical
from tests.runtime.models import CALLS, Block, Lambda, Parent, eager, fresh, make, mix, rows

SPLIT = {"splitting_ops": ["tests::mix"]}
GRAPHS = {**SPLIT, "cudagraph_mode": CUDAGraphMode.PIECEWISE, "cudagraph_capture_sizes": [1, 2]}
COUNTERS = (
    "num_graphs_seen",
    "num_piecewise_graphs_seen",
    "num_piecewise_capturable_graphs_seen",
    "num_backend_compilations",
    "num_cudagraph_captured",
)


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def serve(model, x):
    results = [model(x)]
    for tokens in (2, 1, 2):
        descriptor = opir.BatchDescriptor(tokens)
        with opir.set_forward_context({}, cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE, batch_descriptor=descriptor):
            results.append(model(x[:tokens] + len(results)))
    return results


@pytest.mark.filterwarnings("ignore:Running without CUDA graphs")
@pytest.mark.parametrize("check_guards", [True, False])
@pytest.mark.parametrize(
    ("partition", "counts"), [(False, (2, 6, 4, 4)), (True, (2, 2, 2, 2))], ids=["pieces", "partition"]
)
def test_two_children_of_an_ignored_parent(partition, counts, check_guards):
    def run(expected, **settings):
        model = make(Parent, **GRAPHS | settings, use_inductor_graph_partition=partition, check_guards=check_guards)
        with compilation_counter.expect(**dict(zip(COUNTERS, expected, strict=True))):
            return serve(model, x), model

    x = rows(32)
    expected, _ = run((0, 0, 0, 0, 0), mode=CompilationMode.NONE)
    uncaptured, _ = run((*counts, 0), cudagraph_mode=CUDAGraphMode.NONE)
    captured, model = run((*counts, 8 * (DEVICE == "cuda")))
    torch.testing.assert_close(uncaptured, expected, atol=1e-4, rtol=1e-4)
    assert_identical(captured, uncaptured)
    assert [opir.reports(child)[0].tag for child in (model.one, model.two)] == ["one", "two"]
    assert len(opir.selected_impls(model.two)["rms_norm"]) == 2


def test_asking_for_cuda_graphs_on_the_cpu_warns_once():
    model = make(Parent, **GRAPHS, priority=["native"]).cpu()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        serve(model, rows(4).cpu())
    assert ["on cpu" in str(warning.message) for warning in caught if "CUDA graphs" in str(warning.message)] == [True]
    assert "not on one GPU" in str(opir.reports(model.two)[0])


def test_identical_pieces_compile_once_and_different_ones_do_not():
    def model(x):
        for factor in (2, 2, 2, 3, 2):
            x = fresh(x * factor)[1]
        return fresh(x)[0]

    compiled, x = make(Lambda, model, splitting_ops=[fresh]), rows(3)
    with compilation_counter.expect(
        num_piecewise_graphs_seen=10, num_piecewise_capturable_graphs_seen=5, num_backend_compilations=2
    ):
        torch.testing.assert_close(compiled(x), model(x))


def test_a_splitting_op_reads_the_context_of_each_call():
    model, reference, x = make(Block, **SPLIT), eager(Block), rows(3)
    for shift in (1, 5):
        with opir.set_forward_context({"shift": shift}):
            torch.testing.assert_close(model(x), reference(x))
        assert CALLS[-2] == {"shift": shift}
    assert opir.get_forward_context().metadata is None


def through_views(x):
    out = torch.zeros(len(x), 64, device=x.device)
    left, _ = out.chunk(2, -1)
    mix(x.view(-1, 4, 8), left.unflatten(-1, (4, 8)))
    return (out + x.shape[0]).view(x.shape[0] * 2, -1)


def overlapping_write(x):
    y = x + 1
    half = y[:, :16]
    mix(x, y)
    half.mul_(3)
    return y + 1


def inside_autocast(x):
    with torch.autocast(DEVICE):
        y = fresh(x @ x.t())[0]
        return y @ x


def reshaped_later(x):
    y = x + 1
    z = fresh(y)[0]
    y.unsqueeze_(0)
    return y + z


def writes_its_input(x):
    x.add_(1)
    mix(x * 2, x)


@pytest.mark.parametrize("model", [through_views, overlapping_write, inside_autocast, reshaped_later, writes_its_input])
def test_aliases_and_modes_survive_the_cut(model):
    compiled = make(Lambda, model, splitting_ops=["tests.mix", "tests::fresh.default"])
    for x in (rows(4), rows(7)):
        copy = x.clone()
        torch.testing.assert_close((compiled(x), x), (model(copy), copy))
    assert bool(opir.reports(compiled)[0].fallbacks) == (model in (overlapping_write, reshaped_later))


def test_gradients_cross_the_cut():
    def model(x):
        return F.scaled_dot_product_attention(*[ops.rms_norm(x[None, None], None, 1e-6).sin()] * 3).cos().sum()

    with torch.inference_mode(False), torch.enable_grad(), compilation_counter.expect(num_piecewise_graphs_seen=5):
        x = rows(4).requires_grad_()
        compiled = make(Lambda, model, splitting_ops=["aten::scaled_dot_product_attention", ops.rms_norm])
        torch.testing.assert_close(
            torch.autograd.grad(compiled(x), x), torch.autograd.grad(model(x), x), atol=1e-4, rtol=1e-4
        )


def test_a_backend_splits_too():
    compiled, x = opir.compile(through_views, opir.CompilationConfig(**SPLIT)), rows(2)
    with compilation_counter.expect(num_piecewise_graphs_seen=3):
        torch.testing.assert_close(compiled(x), through_views(x))


def test_the_report_times_each_phase_and_is_dumped_under_its_tag(tmp_path):
    with opir.set_model_tag("../a model"):
        model = make(Block, **SPLIT, dump_dir=tmp_path)
    model(rows(2))
    (report,) = opir.reports(model)
    phases = ["trace", "writes", "noop", "lift", "fuse", "counters", "launches", "lower", "split", "inductor"]
    assert list(report.seconds) == phases
    assert all(spent > 0 for spent in report.seconds.values())
    assert str(report).startswith("Model: ../a model")
    assert json.loads((tmp_path / "___a_model_0.json").read_text())["tag"] == "../a model"
    assert "rms_norm" in (tmp_path / "___a_model_0.py").read_text()


def test_the_counter_fails_when_it_should():
    with (
        pytest.raises(AssertionError, match="num_graphs_seen rose by 0, not 1"),
        compilation_counter.expect(num_graphs_seen=1),
    ):
        pass
    with pytest.raises(OpirError, match="Did you mean 'num_graphs_seen'"), compilation_counter.expect(num_graph_seen=1):
        pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(Block, splitting_ops=["tests::mixx"]), "'tests::mixx' does not exist.*Did you mean 'tests::mix'"),
        (lambda: opir.Backend(opir.CompilationConfig(splitting_ops=["attention"])), "namespace::name"),
        (lambda: opir.CompilationConfig(splitting_ops="tests::mix"), "Pass a list"),
        (lambda: opir.CompilationConfig(cudagraph_mode="FULL"), "NONE, PIECEWISE, FULL"),
        (lambda: opir.CompilationConfig(cudagraph_capture_sizes=[0]), "positive token counts"),
        (lambda: opir.CompilationConfig(cudagraph_capture_sizes=8), "positive token counts"),
        (lambda: opir.set_forward_context(batch_descriptor=2), "Pass a BatchDescriptor"),
        (lambda: opir.BatchDescriptor(-1), "number of tokens"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(OpirError, match=message):
        call()
