"""`sample`: native against transformers' processors, and the kernel against native."""

import pytest
import torch
import transformers

from opir import ir
from opir.errors import ArgumentError
from opir.ir import ops
from opir.providers.cuda import compiler, launch, sampler
from tests.helpers import DEVICE

SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    {"top_k": 1},
    {"top_k": 50, "min_p": 0.2},
    {"top_p": 0.9, "temperature": 1.6, "repetition_penalty": 3.0},
    {"top_p": 0.0},
    {"min_p": 1.0, "top_k": 10**6},
]
WARPERS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_it_draws_what_transformers_draws_from_the_same_seed(settings):
    logits, ids = 3 * torch.randn(64, 300, device=DEVICE), torch.randint(300, (64, 90), device=DEVICE)
    scores = logits
    for name in filter(settings.__contains__, WARPERS):
        scores = WARPERS[name](settings[name])(ids, scores)
    torch.manual_seed(1)
    expected, after = torch.multinomial(scores.softmax(-1), 1)[:, 0], torch.rand(1, device=DEVICE)
    torch.manual_seed(1)
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids, True)
    assert torch.equal(ops.sample(logits, torch.empty_like(logits).exponential_(), seen, **settings), expected)
    assert torch.rand(1, device=DEVICE) == after


def test_top_k_keeps_ties_and_a_row_with_no_distribution_gives_minus_one():
    inf = torch.inf
    rows = [[2, 1, 1, 0], [0, -inf, -inf, -inf], [-inf] * 4, [0, inf, 0, 0], [0, 0, torch.nan, 1]]
    noise = torch.tensor([[1, 1, 0.01, 1e-6]], device=DEVICE).expand(5, 4)
    assert ops.sample(torch.tensor(rows, device=DEVICE), noise, top_k=2).tolist() == [2, 0, -1, -1, -1]


@pytest.mark.parametrize("wrong", [{"temperature": 0.0}, {"top_k": -1}, {"top_p": 1.1}, {"min_p": torch.nan}])
def test_an_impossible_setting_is_named(wrong):
    with pytest.raises(ArgumentError, match=f"{next(iter(wrong))} is"):
        ops.sample(torch.ones(1, 4), torch.ones(1, 4), **wrong)


def test_the_kernel_builds_and_waits_before_it_reads():
    args = ops.sample.signature.bind(*ops.sample.generate_inputs(1, 151936, torch.float32))
    source = sampler.source(ops.sample.impls["cuda"].kernels.plan(args).program)
    ptx = compiler.compile_source(source, 90, ptx=True).decode()
    assert "ld.global.nc" not in ptx
    assert 0 < ptx.find("griddepcontrol.wait") < ptx.index("ld.global")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 7, 4097, 50257, 128256, 327680])
def test_the_kernel_draws_what_native_draws_and_no_setting_compiles(width):
    logits, noise, seen = ops.sample.generate_inputs(33, width, torch.float32, "cuda")
    logits[1::2, 1::3] = -torch.inf
    logits[2] -= 1e4
    with ir.set_priority(["cuda"], strict=True):
        ops.sample(logits, noise, seen)
        loaded = launch.load.cache_info().misses
        for settings in SETTINGS:
            # Rounding has left equal scores in that row, which top-p may split.
            rows = [row for row in range(33) if row != 2 or "top_p" not in settings]
            expected = ops.sample.native(logits, noise, seen, **settings)
            assert torch.equal(ops.sample(logits, noise, seen, **settings)[rows], expected[rows])
    assert launch.load.cache_info().misses == loaded
