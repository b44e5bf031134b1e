import itertools

import pytest
import torch

from opir import OpirError
from opir.layers import RotaryEmbedding, get_rope
from tests.helpers import DEVICE, assert_identical, randn

LAYOUTS = {
    "flat": lambda *tokens: randn(*tokens, 17 * 80),
    "by_head": lambda *tokens: randn(*tokens, 17, 80),
    "padded": lambda *tokens: randn(*tokens, 17, 144)[..., :80],
}


@pytest.mark.parametrize("with_key", [True, False])
@pytest.mark.parametrize("tokens", [(7,), (5, 11), pytest.param((5, 8192), marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_forward_rotates_in_place_as_forward_native_does(provider, layout, tokens, with_key):
    rope = RotaryEmbedding(80, 32, 8192, 10000, True, torch.bfloat16).to(DEVICE)
    at, query = torch.randint(8192, tokens, device=DEVICE), LAYOUTS[layout](*tokens)
    key, before = LAYOUTS[layout](*tokens) if with_key else None, query.clone()
    expected = rope.forward_native(at, query, key)
    assert_identical(query, before)
    result = rope(at, query, key)
    assert result[0] is query
    assert result[1] is key
    assert_identical(result, expected)


@pytest.mark.gpu
def test_forward_is_one_kernel_on_slices_of_one_projection(kernel):
    rope = get_rope(64, 64, 16, 10000, dtype=torch.bfloat16)
    at, qkv = torch.arange(5, device=DEVICE), randn(5, 1024)
    query, key, _ = qkv.split([512, 256, 256], -1)
    expected = torch.cat([*rope.forward_native(at, query, key), qkv[:, 768:]], -1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rope(at, query, key)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert launched == ["opir_rotary_embedding"]
    assert_identical(qkv, expected)


@pytest.mark.parametrize("flat", [True, False])
def test_offsets_pick_among_stacked_linear_tables(provider, flat):
    def linear(factor):
        return get_rope(16, 16, 8, 10000, rope_scaling={"rope_type": "linear", "factor": factor}, dtype=torch.float32)

    stacked = linear((1, 2, 4))
    assert (stacked.scaling_factor_to_offset, len(stacked.cos_sin_cache)) == ({1: 0, 2: 8, 4: 24}, 56)
    at, query = torch.randint(8, (3, 5), device=DEVICE), randn(3, 5, 32)
    offsets = torch.tensor([0, 8, 24], device=DEVICE)[:, None].expand(3, 5)
    expected = torch.stack([linear(f).forward_native(at[n], query[n])[0] for n, f in enumerate((1, 2, 4))])
    assert_identical(
        stacked(at.flatten() if flat else at, query, None, offsets.flatten() if flat else offsets)[0], expected
    )
    with pytest.raises(OpirError, match="5 offsets for 15 positions"):
        stacked(at, query, None, offsets[0])


def test_positions_and_offsets_of_the_tokens_transposed_are_refused():
    rope, at, query = get_rope(8, 8, 16, 10000), torch.arange(6).view(2, 3), torch.randn(2, 3, 8)
    assert_identical(rope.forward_native(at.view(1, 6), query), rope.forward_native(at, query))
    with pytest.raises(OpirError, match="a position for each token"):
        rope(at.t(), query)
    with pytest.raises(OpirError, match=r"shapes \(3, 2\) and \(2, 3\)"):
        rope(at, query, None, at.t())


def test_get_rope_shares_a_layer_between_equal_settings_alone():
    scalings = (None, {"rope_type": "linear", "factor": (1,)}, {"rope_type": "dynamic", "factor": 1})
    choices = (
        (64, 80, 128),
        (32, 64),
        (123, 1234, 12),
        (1e4, 1e6),
        (True, False),
        scalings,
        (torch.float16, torch.bfloat16, torch.float32),
    )
    settings = list(itertools.product(*choices))
    identities = [id(get_rope(*setting)) for setting in settings]
    assert len(set(identities)) == len(settings) == 648
    assert [id(get_rope(*setting)) for setting in settings] == identities
    assert all(buffer.dtype == setting[-1] for setting in settings for buffer in get_rope(*setting).buffers())
    assert get_rope(8, 8, 4, 10, True, {"type": "linear", "factor": [2]}) is get_rope(
        8, 8, 4, 10.0, True, {"factor": (2.0,), "rope_type": "linear"}
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((5, 16, 10000), "even number"),
        ((10, 16, 10000), "from 2 to the head size"),
        ((8, 0, 10000), "positive numbers"),
        ((8, 16, None), "positive numbers"),
        ((8, 16, float("inf")), "positive numbers"),
    ],
)
def test_bad_sizes(settings, message):
    with pytest.raises(OpirError, match=message):
        get_rope(8, *settings)
