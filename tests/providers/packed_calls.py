"""Calls of packed products, alone and with the stages that a decode step joins to them."""

import attrs
import torch

from opir import ir
from opir.ir import ops
from tests.helpers import outputs
from tests.providers.launches import joined


@attrs.frozen
class Storage:
    format: str
    group_size: int
    group_rows: int = 1
    zeros: bool = False
    scale_dtype: torch.dtype | None = None

    def weight(self, shape, dtype, device):
        """Its arguments by name. The groups' magnitudes differ widely, so that a wrong scale shows."""
        format = ir.formats.find(self.format)
        matrix = (torch.randn(shape, device=device) * shape[-1] ** -0.5).to(dtype)
        weight, scale, zero = format.pack(matrix, self.group_size, self.group_rows)
        shifts = torch.randint_like(scale, 0, 3)
        scale = (
            (scale * 0.5**shifts).to(self.scale_dtype or scale.dtype) if scale.is_floating_point() else scale - shifts
        )
        zero = torch.randint_like(scale, 0, 16, dtype=torch.uint8) if self.zeros else zero
        sizes = {"group_size": self.group_size, "group_rows": self.group_rows}
        return {"weight": weight, "scale": scale, "zero": zero, **sizes}

    def op(self, ending):
        return ir.formats.find(self.format).ops[ending]


STORAGES = {
    "int4": Storage("int4", 128),
    "int4 in 32 with zeros": Storage("int4", 32, zeros=True),
    "int4 in 64 with fp16 scales": Storage("int4", 64, zeros=True, scale_dtype=torch.float16),
    "int4 by row with fp32 scales": Storage("int4", 1 << 20, scale_dtype=torch.float32),
    "mxfp4": Storage("mxfp4", 32),
    "fp8_block": Storage("fp8_block", 128, 128),
    "fp8 by row": Storage("fp8_block", 1 << 20, scale_dtype=torch.bfloat16),
}
DIRECT, STAGED, INDEXED = ["bias", "residual", "halves"], ["norm_qkv", "norm_gated"], ["up", "slots", "routed", "down"]


def _bound(op, *given):
    """The op and all its arguments, from a dictionary for each member."""
    if len(given) == 1:
        return op, op.signature.bind(**given[0])
    names = op.group.input_names
    return op, op.signature.bind(**{names[n, own]: v for n, args in enumerate(given) for own, v in args.items()})


def packed_call(name, storage, rows, depth, width, dtype, device, count=20, slots=3):
    """The op and its arguments. Experts choose `slots` of `count`."""

    def new(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    def weight(*shape):
        return storage.weight((*shape, depth), dtype, device)

    def biased(*shape):
        return weight(*shape) | {"bias": new(*shape) / 4}

    linear, up, x = storage.op("linear"), storage.op("experts_up"), {"x": new(rows, depth)}
    norm = x | {"residual": new(rows, depth), "weight": 1 + new(depth) / 10, "epsilon": 1e-5}
    fan, narrow = [((n, "x"), (0, 0)) for n in (1, 2, 3)], max(width // 4, 1)
    # Gate and up meet at the edge of a group of rows.
    both = 2 * -(-width // storage.group_rows) * storage.group_rows
    chosen = {"indices": torch.randint(count, (rows, slots), device=device)}
    by_slot = {"x": new(rows, slots, depth)} | chosen
    match name:
        case "bias":
            return _bound(linear, x | biased(width))
        case "residual":
            return _bound(ir.compose(linear, ops.residual_add), x | weight(width), {"residual": new(rows, width)})
        case "halves":
            return _bound(ir.compose(linear, ops.silu_and_mul), x | biased(both), {})
        case "norm_qkv":
            op = joined([ops.fused_add_rms_norm, *[linear] * 3], fan)
            return _bound(op, norm, weight(width), biased(narrow), weight(narrow))
        case "norm_gated":
            links = [*fan[:2], ((3, "gate"), (1, 0)), ((3, "up"), (2, 0))]
            op = joined([ops.fused_add_rms_norm, linear, linear, ops.silu_and_mul], links)
            return _bound(op, norm, weight(width), weight(width), {})
        case "up":
            layout = {"interleaved": True}
            return _bound(ir.compose(up, ops.clamped_silu_and_mul), x | chosen | biased(count, both) | layout, {})
        case "slots":
            return _bound(up, by_slot | biased(count, width))
        case "routed":
            op = joined([ops.route, up, ops.silu_and_mul], [((1, "indices"), (0, 1)), ((2, "gate"), (1, 0))])
            logits = torch.rand(rows, count, device=device).argsort().to(dtype) / 4  # no ties
            return _bound(op, {"logits": logits, "k": slots, "dtype": dtype}, x | weight(count, both), {})
    shares = {"routing_weights": new(rows, slots).softmax(-1)}
    return _bound(storage.op("experts_down"), by_slot | shares | biased(count, width))


def assert_as_exact_as_eager(op, args, actual):
    """Against the unpacked weights in float64, each output's error is at most 1.25 times that of 16-bit eager."""

    def wide(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() and value.itemsize > 1 else value

    exact, eager = (op.signature.call(op.native, given) for given in (tuple(map(wide, args)), args))
    for got, native, wanted in zip(*map(outputs, (actual, eager, exact)), strict=True):
        assert (got.shape, got.dtype) == (native.shape, native.dtype)
        if not got.is_floating_point():
            assert torch.equal(got, native)
            continue
        # Among few numbers, one that rounds the other way would decide the ratio.
        unit = torch.finfo(got.dtype).eps * wanted.abs().max()
        assert (got - wanted).norm() <= 1.25 * (native - wanted).norm() + unit
        assert (got - wanted).abs().max() <= (native - wanted).abs().max() + 2 * unit
