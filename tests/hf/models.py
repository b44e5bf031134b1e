import pytest
import torch
import transformers

import opir
from tests.helpers import DEVICE, TINY_SHAPE

EAGER = opir.CompilationConfig(mode=opir.CompilationMode.NONE)
"""The fast loop and its cache, without the wait for a compiler."""
usual_providers = pytest.mark.usefixtures("native" if DEVICE == "cpu" else "fresh_state")
"""What a user gets: without a GPU, the tests' own setting would run Triton's interpreter."""
TINY = TINY_SHAPE | {
    "bos_token_id": 1,
    "eos_token_id": None,
    # With the usual small weights, a model repeats one token whatever its cache holds.
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}


def tiny(family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def prompts(*lengths):
    """Padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(2, 100, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def stock(model, *args, **kwargs):
    torch.manual_seed(1)
    # On a GPU, transformers compiles for a static cache.
    uncompiled = {"disable_compile": True} if kwargs.get("cache_implementation") == "static" else {}
    return type(model).generate(model, *args, **kwargs | uncompiled)


def fast(model, *args, **kwargs):
    torch.manual_seed(1)
    return model.generate(*args, **kwargs)


def assert_same_tokens(model, *args, **kwargs):
    actual, expected = fast(model, *args, **kwargs), stock(model, *args, **kwargs)
    assert (actual.tolist(), actual.dtype, actual.device) == (expected.tolist(), expected.dtype, expected.device)
    return actual


class Recorder:
    """A streamer."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        assert tokens.device.type == "cpu"
        self.seen.append(tokens)

    def end(self):
        self.seen = [*(tokens.tolist() for tokens in self.seen), "end"]
