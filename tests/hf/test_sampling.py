"""Sampling through `ops.sample`, which gives the stock loop's tokens and leaves the generator as that does."""

import pytest
import torch

import opir
from opir.ir import ops
from tests.helpers import DEVICE
from tests.hf import families

ALL = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.7}


@pytest.fixture(scope="module")
def model():
    eager = opir.CompilationConfig(opir.CompilationMode.NONE)
    return opir.hf.accelerate(families.build("llama3", torch.float32).to(DEVICE), eager)


@pytest.mark.usefixtures("cuda_or_stand_in")
@pytest.mark.parametrize(
    ("settings", "taken"),
    [
        (ALL, set(ALL)),
        ({"top_k": 0, "repetition_penalty": 5.0, "eos_token_id": list(range(40))}, {"repetition_penalty"}),
        (ALL | {"no_repeat_ngram_size": 2}, set(ALL) - {"repetition_penalty"}),
        (ALL | {"typical_p": 0.9}, set()),
        (ALL | {"min_p": torch.tensor(0.02)}, set()),
        (ALL | {"return_dict_in_generate": True, "output_scores": True}, None),
    ],
)
def test_the_last_processors_and_the_draw_are_one_op(model, monkeypatch, settings, taken):
    given, real = [], type(ops.sample).__call__
    monkeypatch.setattr(
        type(ops.sample),
        "__call__",
        lambda op, *args, **options: (
            given.append(set(options)) if op is ops.sample else 0,
            real(op, *args, **options),
        )[1],
    )
    prompt, results = {name: held.to(DEVICE) for name, held in families.prompt(3).items()}, []
    for generate in (model.generate.__wrapped__, model.generate):
        torch.manual_seed(3)
        made = generate(**prompt, do_sample=True, max_new_tokens=12, **settings)
        results.append((getattr(made, "sequences", made), torch.rand(2, device=DEVICE)))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert given == [taken] * (results[0][0].shape[1] - prompt["input_ids"].shape[1]) * (taken is not None)
