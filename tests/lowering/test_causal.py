"""The conditions under which a mask becomes `is_causal`, and repeated heads become `enable_gqa`."""

import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode

from opir import Report
from opir.ir import ops
from opir.ir.ops.attention import takes_grouped_heads
from opir.lowering import LiftPass
from tests.helpers import DEVICE, assert_agrees, randn, run_passes
from tests.test_models import tiny_model

pytestmark = pytest.mark.usefixtures("native")


def ones(*shape, dtype=torch.bool):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def at(tokens):
    return torch.arange(tokens, device=DEVICE)


def dropped(report):
    return any(note.rule == "drop_causal_mask" for note in report.rewrites)


def written_out(q, k, v, mask, scale):
    scores = (q.double() @ k.double().mT * scale).masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1) @ v.double()).to(q.dtype)


@pytest.mark.parametrize("scale", [0.0, -0.0, -0.5, 1e-60])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_scale_that_is_not_positive(scale, dtype):
    q, k, v = (randn(1, 2, 9, 16, dtype=dtype) for _ in "qkv")
    mask, close = ones(9, 9).tril(), {"atol": 2**-6, "rtol": 2**-6}
    expected = written_out(q, k, v, mask, scale)
    lifted, backend = run_passes(lambda *heads: sdpa(*heads, ones(9, 9).tril(), scale=scale), [LiftPass()], q, k, v)
    assert not dropped(backend.report)
    for actual in (lifted, ops.attention(q, k, v, mask, False, scale), ops.attention(q, k, v, None, True, scale)):
        torch.testing.assert_close(actual, expected, **close)
    torch.testing.assert_close(ops.attention(q, k, v, scale=scale), written_out(q, k, v, ones(9, 9), scale), **close)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_every_provider_decodes_with_such_a_scale(provider, scale):
    q, k, v, mask = randn(1, 2, 1, 16), randn(1, 2, 70, 16), randn(1, 2, 70, 16), at(70)[None] < 41
    assert_agrees(ops.attention, ops.attention(q, k, v, mask, False, scale), written_out(q, k, v, mask, scale))


@pytest.mark.parametrize(
    ("query", "keys", "grouped"),
    [((2, 1), (2, 2), False), ((1, 4), (2, 2), False), ((2, 4), (1, 2), False), ((2, 4), (2, 2), True)],
)
def test_broadcast_heads_and_batches_keep_their_repeat(query, keys, grouped):
    def model(q, k, v):
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), ones(5, 5).tril())

    args = randn(*query, 5, 16), randn(*keys, 5, 16), randn(*keys, 5, 16)
    actual, backend = run_passes(model, [LiftPass()], *args)
    assert dropped(backend.report)
    assert ("repeat_interleave" not in str(backend.graph_post_pass)) == grouped
    torch.testing.assert_close(actual, model(*args), atol=2**-6, rtol=2**-6)


@pytest.fixture(params=[(7, 0), (7, 5), (8, 0)], ids=str)
def has_flash(request, monkeypatch):
    """The GPU says that it has this capability."""
    if torch.cuda.is_available():
        torch.cuda.init()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: request.param)
    return request.param >= (8, 0)


@pytest.mark.gpu
def test_in_training_the_repeat_stays_on_a_card_without_flash_attention(has_flash):
    def model(q, k):
        return sdpa(q, k.repeat_interleave(2, 1), k.repeat_interleave(2, 1), ones(5, 5).tril())

    heads = (randn(1, count, 5, 16, dtype=torch.float16, requires_grad=True) for count in (4, 2))
    _, backend = run_passes(model, [LiftPass()], *heads)
    (call,) = backend.graph_post_pass.find_nodes(op="call_function", target=sdpa)
    assert (call.kwargs["is_causal"], call.kwargs["enable_gqa"]) == (True, has_flash)


def test_grouped_heads_are_asked_for_only_where_flash_attention_takes_them(has_flash):
    def heads(tokens):
        return types.SimpleNamespace(device=torch.device("cuda"), shape=(1, 2, tokens, 16))

    for dtype, mask, causal, keys in itertools.product((torch.float16, torch.float32), *[(False, True)] * 2, (5, 7)):
        flash = has_flash and dtype == torch.float16 and not mask and (keys == 5 or not causal)
        assert takes_grouped_heads(heads(5), heads(keys), dtype, mask, causal) == flash


@pytest.mark.gpu
def test_the_op_repeats_the_heads_on_a_card_without_flash_attention(has_flash, monkeypatch):
    asked = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *_, **options: asked.append(options) or q)
    ops.attention.native(randn(1, 4, 5, 16), *[randn(1, 2, 5, 16)] * 2, None, True)
    assert [options["enable_gqa"] for options in asked] == [has_flash]


CAUSAL = {
    "tril": lambda n: ones(n, n).tril(),
    "not_triu": lambda n: ~torch.triu(ones(n, n), diagonal=1),
    "compared": lambda n: (at(n) <= at(n)[:, None])[None, None].expand(2, 1, n, n),
    "distance": lambda n: at(n)[:, None] - at(n)[None] >= 0,
    "wide_window": lambda n: (at(n) <= at(n)[:, None]) & (at(n) > at(n)[:, None] - n),
    "corner": lambda n: ones(n + 3, n + 4).tril().view(1, 1, n + 3, n + 4)[..., :n, :n],
    "lower_corner": lambda n: ones(2 * n, 2 * n).tril()[n:, n:],
    "last_rows": lambda n: ones(1, n + 2, n + 4).tril()[None, ..., -n:, 2:-2],
    "filled": lambda n: ones(n, n, dtype=torch.bfloat16).mul(0).masked_fill(ones(n, n).tril() == 0, -torch.inf),
    "where": lambda n: torch.where(at(n) <= at(n)[:, None], 0.0, -torch.inf).to(torch.bfloat16),
}
NOT_CAUSAL = {
    "one_ahead": lambda n: ones(n, n).tril(1),
    "window": lambda n: (at(n) <= at(n)[:, None]) & (at(n) > at(n)[:, None] - n + 1),
    "band": lambda n: ones(n, n).tril().triu(2 - n),
    "hole": lambda n: ones(n, n).tril() & (at(n)[:, None] - at(n) != 2),
    "hidden_key": lambda n: ones(n, n).tril() & (at(n) != 2),
    "extra_key": lambda n: ones(n, n).tril() | (at(n) == 2),
    "cast_distance": lambda n: ones(n, n).tril() & (2 * at(n)[:, None] - 2 * at(n) - 2).bool(),
    "shifted": lambda n: ones(n + 1, n).tril()[1:],
    "lower_corner_with_a_hole": lambda n: (ones(2 * n, 2 * n).tril() & (at(2 * n) != n + 2))[n:, n:],
    "off_the_diagonal": lambda n: ones(2 * n, 2 * n).tril()[n:, n - 1 : -1],
    "retyped": lambda n: (-ones(n, n, dtype=torch.int8)).triu(1).view(torch.uint8) >= 0,
    "strided": lambda n: ones(2 * n, n).tril()[::2],
    "reshaped": lambda n: ones(n * 3, n // 3).tril().reshape(n, n),
    "one_batch": lambda n: at(n) <= at(n)[:, None] + at(2).view(2, 1, 1, 1),
    "additive_ones": lambda n: ones(n, n, dtype=torch.bfloat16).tril(),
}


@pytest.mark.parametrize("name", CAUSAL | NOT_CAUSAL)
def test_only_a_causal_mask_is_proven_so(name):
    def model(q):
        return sdpa(q, q.flip(2), q, (CAUSAL | NOT_CAUSAL)[name](6))

    actual, backend = run_passes(model, [LiftPass()], q := randn(2, 2, 6, 16))
    assert dropped(backend.report) == (name in CAUSAL)
    torch.testing.assert_close(actual, model(q), atol=2**-6, rtol=2**-6)


class Counted(TorchDispatchMode):
    """The bytes of all real tensors that are made."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is Tensor and not result.is_meta:
            self.total += result.untyped_storage().nbytes()
        return result


@pytest.mark.parametrize("name", ["tril", "distance", "filled", "model"])
@torch.no_grad()
def test_the_proof_is_linear_in_the_tokens(name):
    def cost(tokens):
        def backend(module, _):
            with counted:
                LiftPass()(module, report)
            return lambda *_: [None]

        counted, report = Counted(), Report()
        torch.compiler.reset()
        torch.compile(run, backend=backend, fullgraph=True)(randn(2, 1, tokens, 8))
        assert dropped(report)
        return counted.total

    def run(q):
        if name == "model":
            return model(q[:, 0, :, 0].long(), use_cache=False).logits
        return sdpa(q, q, q, CAUSAL[name](q.shape[2]))

    model = tiny_model("llama", num_hidden_layers=1)
    assert 0 < cost(10240) <= 10 * cost(1024)
