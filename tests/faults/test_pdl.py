"""Launches that overlap give the bits of launches that do not."""

import hashlib
import json
from unittest import mock

import pytest
import torch
import transformers

import opir
from opir import OpirError
from opir.hf import models
from opir.hf.single_step import DecodeStep
from opir.providers.cuda import launch
from opir.providers.rows import pdl
from tests.helpers import DEVICE, finish, start_python

REPLAYS, CONTEXT, ROOM = 10_000, 300, 250


@torch.no_grad()
def replay(batch, fp8):
    """Each step is fed the last one's token, so that one wrong bit changes all that follows."""
    torch.manual_seed(0)
    shape = models.SHAPES["llama-1b"] | {"num_hidden_layers": 2, "vocab_size": 4096, "tie_word_embeddings": False}
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if fp8:
        opir.quantize_fp8(model)
    step = DecodeStep(model, torch.randint(4096, (batch, CONTEXT + 1), device=DEVICE), room=ROOM)
    compiled, graph = opir.compile(model.forward, fullgraph=True, dynamic=False), torch.cuda.CUDAGraph()
    with mock.patch.object(launch, "bind", wraps=launch.bind) as bind:
        for _ in range(2):
            step(compiled)
    with torch.cuda.graph(graph):
        logits = step(compiled)
        step.inputs["input_ids"].copy_(logits.argmax(-1))
        step.inputs["position_ids"].add_(1)
    factors = torch.randint(1 << 30, logits.shape, device=DEVICE)
    sums = torch.empty(REPLAYS, dtype=torch.int64, device=DEVICE)
    for number in range(REPLAYS):
        if number % ROOM == 0:
            step.rewind()
        graph.replay()
        sums[number] = (logits.view(torch.int16) * factors).sum()
    return {
        "digest": hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest(),
        "distinct": len(sums.unique()),
        "finite": bool(logits.isfinite().all()),
        "overlapping": sorted({call.kwargs["pdl"] for call in bind.call_args_list}),
    }


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "fp8"), [(1, False), (16, False), (2, True)])
def test_ten_thousand_replays_of_a_decode_step(batch, fp8):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("launches overlap from sm_90 on")
    code = f"import json; from {__name__} import replay; print(json.dumps(replay({batch}, {fp8})))"
    started = [start_python(code, OPIR_PDL=setting) for setting in "10"]
    on, off = (json.loads(finish(process)[0].splitlines()[-1]) for process in started)
    assert (on.pop("overlapping"), off.pop("overlapping")) == ([True], [False])
    assert on == off
    assert on["finite"] and on["distinct"] > 0.99 * REPLAYS


def test_the_switch(monkeypatch):
    assert [pdl.enabled(architecture) for architecture in (89, 90)] == [False, True]
    monkeypatch.setenv("OPIR_PDL", "0")
    assert not pdl.enabled(90)
    monkeypatch.setenv("OPIR_PDL", "off")
    with pytest.raises(OpirError, match="Set it to 0"):
        pdl.enabled(90)
