import pytest
import torch

from opir.ir import ops
from opir.lowering import FusionPass, LiftPass
from opir.lowering.effects import function_name
from opir.lowering.nodes import Call
from tests.helpers import DEVICE, DTYPES, assert_agrees, assert_identical, randn, run_passes
from tests.lowering.test_lift import EXACT, calls_of, run_without_new_guards

pytestmark = pytest.mark.usefixtures("native")


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def rotate_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def rotary(x, cos, sin, partner=rotate_half):
    return x * cos + partner(x) * sin


def chunked(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.add(sin * torch.concat([second.neg(), first], 3), cos.mul(x))


def split(x, cos, sin):
    first, second = torch.split(x, 8, dim=-1)
    return x * cos - torch.cat([second, -1 * first], axis=-1) * sin


def partial(x, cos, sin, size=8, partner=rotate_half):
    return torch.cat([rotary(x[..., :size], cos[..., :size], sin[..., :size], partner), x[..., size:]], -1)


def by_halves(x, cos, sin):
    first, second, cos, sin = x[..., :8], x[..., 8:], cos[..., :8], sin[..., :8]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def partial_by_halves(x, cos, sin):
    first, second, rest = x.split([4, 4, 8], -1)
    cos, sin = cos[..., :8].chunk(2, -1)
    return torch.cat([cos * first + second * -sin, sin * first + cos * second, rest], -1)


def by_pairs(x, cos, sin):
    pairs, table = x.float().reshape(*x.shape[:-1], -1, 2), cos.unflatten(-1, (8, 2))
    turned = [
        pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1],
        pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1],
    ]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def sorting_pairs(x, cos, sin):
    first, second, cos, sin = x[..., 0::2], x[..., 1::2], cos[..., :8], sin[..., :8]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


SPELLINGS = {
    "sliced": rotary,
    "chunked": chunked,
    "split": split,
    "interleaved": lambda x, cos, sin: rotary(x, cos, sin, rotate_pairs),
    "partial": partial,
    "partial_interleaved": lambda x, cos, sin: partial(x, cos, sin, 4, rotate_pairs),
    "nothing_passes": lambda x, cos, sin: partial(x, cos, sin, 16),
    "fp32_tables": lambda x, cos, sin: rotary(x, cos.float() / 3, sin.float() / 3).to(x.dtype),
    "fp32_input": lambda x, cos, sin: rotary(x.float(), cos, sin).to(x.dtype),
    "two_casts": lambda x, cos, sin: (x.float() * cos + rotate_half(x).float() * sin).type_as(x),
    "partial_in_fp32": lambda x, cos, sin: partial(x.float(), cos, sin).to(x.dtype),
    "by_halves": by_halves,
    "partial_by_halves": partial_by_halves,
    "by_pairs": by_pairs,
    "sorting_pairs": sorting_pairs,
}


def inputs(tokens=5, dtype=torch.bfloat16, **options):
    x = randn(2, tokens, 3, 16, dtype=dtype, **options).transpose(1, 2)
    return x, randn(tokens, 16, dtype=dtype), randn(tokens, 16, dtype=dtype)


def names(backend):
    return [function_name(node) for node in backend.graph_post_pass.nodes]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_op_on_the_whole_head(name, dtype):
    model, args = SPELLINGS[name], inputs(dtype=dtype)
    result, backend = run_passes(model, [LiftPass()], *args)
    (call,) = calls_of(backend, ops.apply_rotary)
    assert (call.values()[0].dtype, call.values()[0].shape[-1]) == (dtype, 16)
    assert not {"mul", "add", "sub", "neg", "cat", "stack", "contiguous"} & set(names(backend))
    assert_identical(result, model(*args))
    assert result.stride() == model(*args).stride()


@pytest.mark.parametrize("name", ["sliced", "partial", "by_halves", "by_pairs"])
def test_sizes_may_be_symbolic(name):
    args = inputs()
    torch._dynamo.mark_dynamic(args[0], [0, 1, 2])
    for table in args[1:]:
        torch._dynamo.mark_dynamic(table, 0)
    result, backend = run_without_new_guards(SPELLINGS[name], *args)
    assert backend.op_count(ops.apply_rotary) == 1
    assert_identical(result, SPELLINGS[name](*args))


def test_one_token_needs_no_views():
    _, backend = run_passes(rotary, [LiftPass()], *inputs(tokens=1))
    assert [node.target for node in backend.graph_post_pass.nodes if "call" in node.op] == [ops.apply_rotary.torch_op]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, cos, sin: rotary(x.float(), cos, sin),
        lambda x, cos, sin: rotary(x.float(), cos, sin).half(),
        lambda x, cos, sin: (lambda y: (y.to(x.dtype), y))(rotary(x.float(), cos, sin)),
        lambda x, cos, sin: (lambda p: (x * cos + p * sin, p))(rotate_half(x)),
        lambda x, cos, sin: torch.cat([rotary(x[..., :8], cos[:, :8], sin[:, :8]), x[..., :8]], -1),
        lambda x, cos, sin: torch.cat([rotary(x[..., :8], cos[:, :8], sin[:, :8]), x.flip(0)[..., 8:]], -1),
        lambda x, cos, sin: torch.cat([x[..., :8], rotary(x[..., 8:], cos[:, :8], sin[:, :8])], -1),
        lambda x, cos, sin: by_halves(torch.cat([x, x * 2], -1)[..., 4:20], cos, sin),
        lambda x, cos, sin: rotary((x * 2).mul_(3), cos, sin),
    ],
    ids=[
        "left_in_fp32",
        "third_dtype",
        "read_before_the_cast",
        "partner_returned",
        "other_columns_behind",
        "other_rows_behind",
        "columns_in_front",
        "inner_columns",
        "written_before",
    ],
)
def test_what_surrounds_the_rotation_is_kept(model):
    args = inputs()
    result, backend = run_passes(model, [LiftPass()], *args)
    assert backend.op_count(ops.apply_rotary) == 1
    assert_identical(result, model(*args))


def written_between(x, cos, sin):
    x = x.clone()
    partner = rotate_half(x)
    x[0] = 1
    return x * cos + partner * sin


def written_between_casts(x, cos, sin):
    x = x.clone()
    early = x.float()
    x.mul_(2)
    return early * cos + rotate_half(x.float()) * sin


def with_partner(partner):
    return lambda x, cos, sin: rotary(x, cos, sin, partner)


def halves(join):
    return lambda x, cos, sin: join(*x.chunk(2, -1), cos[:, :8], sin[:, :8])


ROTATION = "not those of a rotation"
NEAR_MISSES = {
    "no_sign": (with_partner(lambda x: torch.cat([x[..., 8:], x[..., :8]], -1)), ROTATION),
    "other_sign": (with_partner(lambda x: torch.cat([x[..., 8:], -x[..., :8]], -1)), ROTATION),
    "swapped": (with_partner(lambda x: torch.cat([-x[..., :8], x[..., 8:]], -1)), ROTATION),
    "uneven": (with_partner(lambda x: torch.cat([-x[..., 6:], x[..., :6]], -1)), ROTATION),
    "pairs_joined_as_halves": (with_partner(lambda x: torch.cat([-x[..., 1::2], x[..., ::2]], -1)), ROTATION),
    "subtracted": (lambda x, cos, sin: x * cos - rotate_half(x) * sin, ROTATION),
    "backwards": (halves(lambda a, b, cos, sin: torch.cat([a * cos + b * sin, b * cos - a * sin], -1)), ROTATION),
    "other_tables": (halves(lambda a, b, cos, sin: torch.cat([a * cos - b * sin, b * sin + a * cos], -1)), None),
    "axis": (with_partner(lambda x: torch.cat([-x[1:], x[:1]], 0)), None),
    "other_input": (with_partner(lambda x: rotate_half(x + 1)), None),
    "other_rows": (lambda x, cos, sin: x[:1] * cos + rotate_half(x[1:]) * sin, None),
    "rounded_partner": (lambda x, cos, sin: x * cos + rotate_half(x.half().to(x.dtype)) * sin, None),
    "scaled_sum": (lambda x, cos, sin: torch.add(x * cos, rotate_half(x) * sin, alpha=2), None),
    "one_angle": (lambda x, cos, sin: rotary(x, cos[:, :1], sin[:, :1]), "a value for each column"),
    "broadcast": (lambda x, cos, sin: rotary(x[:, :, :1], cos, sin), "broadcast the input"),
    "two_precisions": (lambda x, cos, sin: rotary(x, cos, sin.float()), "torch.bfloat16 and torch.float32"),
    "double": (lambda x, cos, sin: rotary(x.double(), cos, sin), "torch.float64"),
    "promoted": (lambda x, cos, sin: rotary(x, cos.float(), sin.float()), "the input is narrower"),
    "written_between": (written_between, "part-way"),
    "written_between_casts": (written_between_casts, "part-way"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is_and_says_why(name):
    (model, reason), args = NEAR_MISSES[name], inputs()
    result, backend = run_passes(model, [LiftPass()], *args)
    assert backend.report.rewrites == []
    assert reason is None or reason in str(backend.report)
    assert_identical(result, model(*args))


def test_columns_that_pass_are_not_sorted_with_the_pairs():
    def model(x, cos, sin):
        return torch.cat([sorting_pairs(x[..., :8], cos[..., :4], sin[..., :4]), x[..., 8:]], -1)

    args = inputs()
    result, backend = run_passes(model, [LiftPass()], *args)
    assert backend.op_count(ops.apply_rotary) == 1
    assert_identical(result, model(*args))


@pytest.mark.parametrize(
    ("model", "lifted"),
    [(rotary, 1), (partial, 1), (by_pairs, 1), (with_partner(lambda x: rotate_half(x.detach())), 0)],
    ids=["whole", "partial", "by_pairs", "detached_partner"],
)
def test_gradients_reach_the_input_and_the_tables(model, lifted):
    x, cos, sin = inputs(dtype=torch.float32, requires_grad=True)
    x, cos = x.detach().requires_grad_(), cos.requires_grad_()
    result, backend = run_passes(model, [LiftPass()], x, cos, sin)
    assert backend.op_count(ops.apply_rotary) == lifted
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), (x, cos)) for y in (result, model(x, cos, sin))))


def test_under_autocast():
    args = inputs(dtype=torch.float32)
    with torch.autocast(DEVICE, torch.float16):
        result, backend = run_passes(by_pairs, [LiftPass()], *args)
        assert_identical(result, by_pairs(*args))
    assert backend.op_count(ops.apply_rotary) == 1


def widening(x, cos, sin):
    return rotary(x.float(), *(table[..., :8].repeat_interleave(2, -1) for table in (cos, sin))).to(x.dtype)


@pytest.mark.parametrize("layer", [rotary, widening, by_halves, by_pairs])
@pytest.mark.parametrize(("written", "shared"), [(0, True), (2, False)], ids=["before", "between"])
def test_layers_share_their_tables_until_they_are_written(layer, written, shared):
    def model(x, cos, sin):
        cos = cos.clone()
        for depth in range(3):
            if depth == written:
                cos.mul_(0.5)
            x = layer(x, cos[None, None], sin[None, None])
        return x

    args = inputs()
    result, backend = run_passes(model, [LiftPass()], *args)
    distinct = len({call["cos"] for call in calls_of(backend, ops.apply_rotary)})
    assert backend.op_count(ops.apply_rotary) == 3
    assert (distinct == 1) == shared
    assert_identical(result, model(*args))


def test_tables_that_the_caller_gets_stay_apart():
    def model(x, cos, sin):
        one, other = cos * 2, cos * 2
        return rotary(rotary(x, one, sin), other, sin), one, other

    (_, one, other), _ = run_passes(model, [LiftPass()], *inputs())
    assert one.data_ptr() != other.data_ptr()


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("norm_first", [True, False])
def test_the_norm_of_each_head_fuses_with_no_copy(tokens, norm_first):
    def model(x, w, cos, sin):
        norm = EXACT["gemma"]
        return rotary(norm(x, w).transpose(1, 2) if norm_first else norm(x.transpose(1, 2), w), cos, sin)

    args = randn(2, tokens, 3, 16), randn(16), *inputs(tokens)[1:]
    result, backend = run_passes(model, [LiftPass(), FusionPass()], *args)
    (call,) = filter(None, map(Call.of, backend.graph_post_pass.nodes))
    assert call.op.name == "rms_norm__apply_rotary"
    assert call.values()[0].is_contiguous()
    assert "contiguous" not in names(backend)
    assert_identical(result, model(*args))


def as_complex(x):
    return torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))


def turned(x, table):
    return torch.view_as_real(as_complex(x) * table).flatten(3).type_as(x)


COMPLEX = {
    "usual": turned,
    "table_first": lambda x, table: torch.view_as_real(table * as_complex(x)).view(x.shape).to(x.dtype),
    "cast_last": lambda x, table: (
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2)).float()) * table).flatten(-2).type_as(x)
    ),
    "conjugate": lambda x, table: turned(x, table.conj()),
    "real_table": lambda x, table: turned(x, torch.view_as_complex(torch.stack([table.imag, table.real], -1))),
    "partial": lambda x, table: torch.cat([turned(x[..., :8], table[..., :4]), x[..., 8:]], -1),
    "last_columns": lambda x, table: turned(x[..., 8:], table[..., 4:]),
    "transposed": lambda x, table: turned(x.transpose(1, 2), table.transpose(0, 1)),
}
NOT_ROTATIONS = {
    "scaled": lambda x, table: turned(x, table.real),
    "one_angle": lambda x, table: turned(x, table[..., :1]),
    "conjugate_input": lambda x, table: torch.view_as_real(as_complex(x).conj() * table).flatten(3).type_as(x),
    "wider_table": lambda x, table: turned(x, table.to(torch.complex128)),
    "broadcast_input": lambda x, table: turned(x[:, :1], table),
}


def complex_inputs(dtype):
    angles = 6 * torch.rand(5, 1, 8, device=DEVICE)
    return randn(2, 5, 3, 16, dtype=dtype), torch.polar(torch.full_like(angles, 1.2), angles)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", COMPLEX)
def test_a_complex_product_is_a_rotation(name, dtype):
    args = complex_inputs(dtype)
    result, backend = run_passes(COMPLEX[name], [LiftPass()], *args)
    (call,) = calls_of(backend, ops.apply_rotary)
    assert call.values()[0].dtype == dtype
    assert "mul" not in map(function_name, backend.graph_post_pass.nodes)
    assert_agrees(ops.apply_rotary, result, COMPLEX[name](*args))


@pytest.mark.parametrize("name", NOT_ROTATIONS)
def test_other_complex_products_stay(name):
    args = complex_inputs(torch.bfloat16)
    result, backend = run_passes(NOT_ROTATIONS[name], [LiftPass()], *args)
    assert calls_of(backend, ops.apply_rotary) == []
    assert_identical(result, NOT_ROTATIONS[name](*args))


def test_layers_share_the_parts_of_a_complex_table():
    def model(x, table):
        return turned(turned(x, table[None]) + 1, table[None])

    args = complex_inputs(torch.float32)
    result, backend = run_passes(model, [LiftPass()], *args)
    first, second = calls_of(backend, ops.apply_rotary)
    assert (first["cos"], first["sin"]) == (second["cos"], second["sin"])
    torch.testing.assert_close(result, model(*args))


def test_gradients_of_a_complex_product():
    args = [arg.requires_grad_() for arg in complex_inputs(torch.float32)]
    result, backend = run_passes(turned, [LiftPass()], *args)
    assert len(calls_of(backend, ops.apply_rotary)) == 1
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), args) for y in (result, turned(*args))))


def stacked(x, table):
    even, odd = x[..., ::2], x[..., 1::2]
    cos, sin = table.real.contiguous(), table.imag.contiguous()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)


@pytest.mark.parametrize("product", [stacked, lambda x, table: as_complex(x) * table])
def test_a_write_into_the_pairs_reaches_their_flattened_view(product):
    def model(x, table):
        pairs = product(x, table)
        flat = (torch.view_as_real(pairs) if pairs.is_complex() else pairs).flatten(3)
        pairs.mul_(2)
        return flat

    args = complex_inputs(torch.float32)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert "shares its memory with the result" in str(backend.report)
    assert_identical(result, model(*args))
