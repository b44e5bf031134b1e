"""Files that the first release wrote. Users have such files, so these are never written again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import opir
from opir.dispatch import priority_file
from opir.ir import ops
from opir.layers import RotaryEmbedding
from tests.helpers import assert_identical

HERE = Path(__file__).parent


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_an_fp8_state_dict_loads_whole_and_gives_the_stored_results(kind):
    saved = load_file(HERE / f"fp8-{kind}.safetensors")
    x, y = saved.pop("x"), saved.pop("y")
    model = nn.Sequential(nn.Linear(32, 48), nn.RMSNorm(48), nn.Linear(48, 16, bias=False))
    opir.quantize_fp8(model, skip=[])
    for parameter in model.parameters():
        parameter.copy_(torch.ones(parameter.shape))
    model.load_state_dict(saved)
    assert_identical(dict(sorted(model.state_dict().items())), dict(sorted(saved.items())))
    assert (model[0].input_scale is not None) == (kind == "static")
    torch.testing.assert_close(model(x), y, rtol=1e-5, atol=1e-5)


@torch.no_grad()
def test_pickled_layers_run_and_can_be_cast_and_loaded():
    saved = torch.load(HERE / "layers.pt", weights_only=False)
    model, rope, x = saved["model"], saved["rope"], saved["x"]
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x), saved["y"], rtol=1e-5, atol=1e-5)
    assert model.half()[0].weight.dtype == torch.float8_e4m3fn

    fresh = RotaryEmbedding(16, 8, 4, 100, rope_scaling={"type": "linear", "factor": [1, 2]})
    assert rope.dtype == torch.bfloat16 and vars(rope).keys() == vars(fresh).keys()
    assert_identical(rope.to("meta").float().to_empty(device="cpu").cos_sin_cache, fresh.cos_sin_cache)
    positions = torch.arange(2)[None]
    assert_identical(rope(positions, x.clone()), fresh(positions, x.clone()))


def test_a_priority_file_is_read_whole_and_followed():
    config = opir.CompilationConfig(priority=str(HERE / "priority-1.json"))
    fused = ("rms_norm__dynamic_quant", "rms_norm__linear", "fused_add_rms_norm__linear__linear__linear__39dfd0")
    expected = {"rms_norm": ["triton", "cuda", "native"]} | {name: ["cuda", "native"] for name in fused}
    stored = priority_file.read(HERE / "priority-1.json")
    assert {name: list(providers) for name, providers in stored.priority.items()} == expected
    assert stored.device is None

    backend = opir.Backend(config)
    compiled = torch.compile(lambda x: ops.rms_norm(x, None, 0.0), backend=backend)
    assert_identical(compiled(torch.full((2, 8), 2.0)), torch.ones(2, 8))
    (selection,) = backend.reports[-1].selections
    assert [*selection.passed_over, selection.provider][0] == "triton"
