import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import opir
from opir import CompilationConfig, PassConfig, Report
from opir.lowering import LiftPass, LoweringPass
from opir.lowering.report import PlainCall
from opir.tools.explain import explain_under
from tests.helpers import DEVICE, randn, run_passes

pytestmark = pytest.mark.usefixtures("native")
MATRIX, VECTOR = 16 * 16 * 2, 16 * 2


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Model(nn.Module):
    """A lifted product of `MATRIX` bytes, and then `rest(model, rows)`."""

    def __init__(self, rest, buffers=None, **parameters):
        super().__init__()
        self.rest, self.first = rest, nn.Parameter(randn(16, 16))
        for name, parameter in parameters.items():
            setattr(self, name, nn.Parameter(parameter))
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.rest(self, F.linear(x, self.first))


def report_of(function, *args, dynamic=None):
    return run_passes(function, [LiftPass(), LoweringPass()], *(args or [randn(4, 8, 16)]), dynamic=dynamic)[1].report


def listed(report):
    return [(entry.call, entry.weight_bytes) for entry in report.plain]


def scaled_by_root(m, x):
    return (x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)).float() * (1 + m.w)


def centred_over_std(m, x):
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) * m.w


@pytest.mark.parametrize(
    ("call", "shape", "rest"),
    [
        ("bmm", (4, 16, 16), lambda m, x: torch.bmm(x, m.w.mT)),
        ("baddbmm", (4, 16, 16), lambda m, x: x.float().baddbmm(x.float(), m.w.float())),
        ("einsum", (2, 16, 16), lambda m, x: torch.einsum("btk,enk->bten", x, m.w)),
        ("matmul", (6, 16, 16), lambda m, x: x @ m.w[x[:, 0, 0].long() % 6]),
        ("conv1d", (8, 8, 3), lambda m, x: F.conv1d(x, m.w)),
        ("group_norm", (8,), lambda m, x: F.group_norm(x, 2, m.w)),
        ("written-out norm", (16,), scaled_by_root),
        ("written-out norm", (16,), centred_over_std),
    ],
)
def test_heavy_work_is_listed_with_its_weights(call, shape, rest):
    model = Model(rest, w=randn(*shape))
    report = report_of(model)
    assert listed(report) == [(call, model.w.nbytes)]
    assert report.plain[0].source.startswith(__file__)
    assert report.coverage == MATRIX / (MATRIX + model.w.nbytes)


def test_attention_is_listed_and_its_cache_is_no_weight():
    def rest(m, x):
        weights = (x @ m.keys.mT / 4).float().softmax(-1).to(x.dtype)
        return F.scaled_dot_product_attention(weights @ m.keys, m.keys, m.keys)

    report = report_of(Model(rest, {"keys": randn(4, 8, 16)}))
    calls = ["matmul", "attention's softmax", "matmul", "scaled_dot_product_attention"]
    assert listed(report) == [(call, 0) for call in calls]
    assert "written out" in report.plain[1].reason
    assert "not of shape (batch, heads, tokens, size)" in report.plain[3].reason
    assert (report.weight_bytes, report.coverage) == (MATRIX, 1)


def test_light_work_is_not_listed():
    def rest(m, x):
        angles = m.frequencies[None, :, None] @ torch.arange(64, device=DEVICE).to(x.dtype)[None, None]
        shares = x.softmax(-1)
        return angles, shares / shares.sum(-1, keepdim=True), x[:1, :2, :2] @ x[:1, :2, :2]

    report = report_of(Model(rest, {"frequencies": randn(8)}))
    assert (report.plain, report.weight_bytes, report.coverage) == ([], MATRIX, 1)


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_counts_only_for_the_head(tied):
    def rest(m, x):
        tokens = x.argmax(-1)
        rows = F.embedding(tokens, m.table) + m.positions[tokens]
        return torch.einsum("btk,nk->btn", rows, m.table if tied else m.first)

    report = report_of(Model(rest, table=randn(32, 16), positions=randn(64, 16)))
    assert (report.covered_bytes, report.weight_bytes) == (MATRIX, 3 * MATRIX if tied else MATRIX)


def test_each_part_of_a_weight_counts_once():
    def rest(m, x):
        lifted, plain = m.both.chunk(2)
        return F.linear(x, lifted), x @ plain.expand(4, 16, 16), x @ plain.T[None]

    report = report_of(Model(rest, both=randn(32, 16)))
    assert listed(report) == [("matmul", MATRIX)] * 2
    assert (report.covered_bytes, report.weight_bytes) == (2 * MATRIX, 3 * MATRIX)


def test_a_buffer_is_a_weight_where_heavy_work_reads_it_and_nothing_writes_it():
    def rest(m, x):
        m.state[0] = x[0, 0]
        m.steps += 1
        return F.linear(x * m.table, m.frozen), x @ (m.fp8.to(x.dtype) * m.scale), x @ m.state[None]

    buffers = {name: randn(16, 16) for name in ("state", "frozen")} | {"steps": randn(1), "table": randn(8, 16)}
    report = report_of(Model(rest, buffers | {"fp8": randn(4, 16, 16).to(torch.float8_e4m3fn), "scale": randn(16)}))
    assert listed(report) == [("matmul", 2 * MATRIX + VECTOR), ("matmul", 0)]
    assert (report.covered_bytes, report.weight_bytes) == (2 * MATRIX, 4 * MATRIX + VECTOR)


def test_subgraphs_are_looked_into():
    def rest(m, x):
        def either(x):
            return torch.cond(x.sum() > 0, lambda x: x @ m.stack, lambda x: F.linear(x, m.second), (x,))

        return checkpoint(either, x, use_reentrant=False)

    report = report_of(Model(rest, stack=randn(4, 16, 16), second=randn(16, 16)))
    assert listed(report) == [("matmul", 4 * MATRIX)]
    assert report.coverage == 2 / 6


def test_a_functions_weights_are_its_arguments_and_their_sizes_stay_symbolic():
    def function(x, weight, stack):
        return torch.bmm(F.linear(x, weight), stack)

    sizes = []

    class Sizes(opir.lowering.Pass):
        def run(self, graphs, report):
            mode = graphs[0].find_nodes(op="placeholder")[-1].meta["example_value"].fake_mode
            sizes.append(len(mode.shape_env.guards))

    passes = [LiftPass(), Sizes(), LoweringPass(), Sizes()]
    report = run_passes(function, passes, randn(4, 8, 16), randn(16, 16), randn(4, 16, 16), dynamic=True)[1].report
    assert listed(report) == [("bmm", 4 * MATRIX)]
    assert report.coverage == 1 / 5
    assert sizes[0] == sizes[1]


def test_with_no_weights_coverage_says_whether_anything_is_left():
    assert report_of(lambda x: x + 1).coverage == 1
    assert report_of(lambda x: x @ x.mT).coverage == 0


def test_the_reason_is_the_near_miss_even_on_a_later_node():
    def rest(m, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * m.w + m.b

    report = report_of(Model(rest, w=randn(16), b=randn(16)))
    assert listed(report) == [("written-out norm", 2 * VECTOR)]
    assert report.plain[0].reason in [note.detail for note in report.near_misses]


@pytest.mark.parametrize(
    ("settings", "reasons"),
    [
        ({}, ["opir has no op for this convolution"]),
        ({"enable_lifting": False}, ["lifting is off"] * 2),
        ({"max_rewrites": 0}, ["the limit of 0 rewrites was reached"] * 2),
    ],
)
def test_the_reason_without_a_near_miss(settings, reasons):
    model, x = Model(lambda m, x: F.conv1d(x, m.w), w=randn(8, 8, 3)), randn(4, 8, 16)
    report = explain_under(CompilationConfig(pass_config=PassConfig(**settings)), lambda: model(x))
    assert [entry.reason for entry in report.plain] == reasons


def test_merged_reports_weigh_coverage_by_bytes():
    entry = PlainCall("conv2d", 3072, "/models/vision.py:7", "no op")
    parts = Report(plain=[entry], weight_bytes=3072), Report(), Report(weight_bytes=1024, covered_bytes=1024)
    whole = Report.merged(parts)
    assert (whole.plain, whole.coverage) == ([entry], 0.25)
    assert "conv2d  1      3.0 KiB  vision.py:7  no op" in str(whole)
    assert "read 25% of 4.0 KiB" in str(whole)
    saved = json.loads(whole.to_json())
    assert ([PlainCall(**fields) for fields in saved["plain"]], saved["coverage"]) == ([entry], 0.25)


def test_a_weight_that_plain_pytorch_unpacks_is_not_covered():
    packed = torch.nn.Parameter(torch.ones(16, 16, dtype=torch.int8), requires_grad=False)
    report = opir.explain(lambda x: F.linear(x, packed.float() * 0.5), torch.ones(2, 16))
    assert "linear" in report.selected_impls and (report.weight_bytes, report.coverage) == (256, 0)
