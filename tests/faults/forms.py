"""Every op and every fused form, as calls of any size, and the ways to lay their tensors out."""

import attrs
import torch

from opir import ir
from opir.ir import ops
from opir.ir.ops import backward
from opir.providers.skeletons.many import UnpackFirstKernels
from opir.tools.check.cases import Case
from tests.faults.bounds import assert_within, bounds_of
from tests.helpers import DEVICE, outputs
from tests.mixtures import LAYOUTS, experts_call
from tests.providers import launches
from tests.providers.packed_calls import STORAGES, packed_call
from tests.providers.paged_calls import paged_batch, write_call
from tests.providers.recurrent_calls import RECURRENCES, recurrent_call

_INT8, _GEMMA = {"dtype": torch.int8}, {"weight_offset": 1.0, "multiply_in_fp32": True}
_ROWS = {
    "norm": (ops.rms_norm, {}),
    "add_norm": (ops.fused_add_rms_norm, _GEMMA),
    "gated_norm": (ops.gated_rms_norm, {}),
    "add": (ops.residual_add, {}),
    "scaled_add": (ops.scaled_add, {}),
    "silu": (ops.silu_and_mul, {}),
    "gelu_halves": (ops.gelu_and_mul, {"up": None}),
    "clamped": (ops.clamped_silu_and_mul, {"limit": 1.1}),
    "layer_norm": (ops.layer_norm, {}),
    "add_layer_norm": (ir.compose(ops.residual_add, ops.layer_norm), {"multiply_in_fp32": False, "bias": None}),
    "lone_gelu": (ops.gelu, {"approximate": "tanh"}),
    "lone_silu": (ops.silu, {}),
    "relu": (ops.relu, {}),
    "squared_relu": (ops.squared_relu, {}),
    "static": (ops.static_quant, {}),
    "token": (ops.dynamic_quant, _INT8),
    "groups": (ops.dynamic_quant, {"group_size": 16}),
    "rotary": (ops.rotary_embedding, {}),
    "apply_rotary": (ops.apply_rotary, {"is_neox": False}),
    "norm_backward": (backward.rms_norm_backward, {}),
    "silu_backward": (backward.silu_and_mul_backward, {}),
    "gelu_backward": (backward.gelu_and_mul_backward, {}),
    "rotary_backward": (backward.apply_rotary_backward, {}),
    "norm_static": (ir.compose(ops.rms_norm, ops.static_quant), _INT8),
    "norm_groups": (ir.compose(ops.rms_norm, ops.dynamic_quant), {"group_size": 64}),
    "add_norm_static": (ir.compose(ops.fused_add_rms_norm, ops.static_quant), {}),
    "add_norm_token": (ir.compose(ops.fused_add_rms_norm, ops.dynamic_quant), {}),
    "silu_static": (ir.compose(ops.silu_and_mul, ops.static_quant), {"up": None}),
    "silu_token": (ir.compose(ops.silu_and_mul, ops.dynamic_quant), {}),
    "gelu_groups": (
        ir.compose(ops.gelu_and_mul, ops.dynamic_quant),
        {"approximate": "tanh", "group_size": 32, **_INT8},
    ),
    "norms_rotary": (ir.compose(ops.rms_norm, ops.rotary_embedding, into=("query", "key")), {"is_neox": False}),
    "norm_apply_rotary": (ir.compose(ops.rms_norm, ops.apply_rotary), {}),
}
ROW_FORMS = list(_ROWS)
PRODUCT_FORMS = [
    *(f"linear:{name}" for name in launches.DIRECT + launches.STAGED + launches.K_OUTER),
    *(f"fp8:{name}" for name in launches.FP8_DIRECT + launches.FP8_STAGED),
]
ATTENTION_FORMS = [f"attention:{name}" for name in launches.ATTENTIONS]
BLOCK_FORMS = ["attention_blocks:plain", "attention_blocks:capped"]
GROUPED_FORMS = [f"mixture:{name}" for name in ("experts", "transposed", "up", "down")]
MIXTURE_FORMS = [*GROUPED_FORMS, "mixture:heads", "mixture:route", "mixture:widened"]
_PACKED = {"packed:bias": "int4 in 32 with zeros", "packed:slots": "mxfp4", "packed:down": "fp8_block"}
PACKED_FORMS = list(_PACKED)
RECURRENT_FORMS = [f"recurrent:{name}" for name in RECURRENCES]
FORMS = ROW_FORMS + PRODUCT_FORMS + ATTENTION_FORMS + MIXTURE_FORMS + PACKED_FORMS + RECURRENT_FORMS + ["sample"]
PAGED_FORMS = ["paged_attention:decode", "paged_attention:capped"]
WRITE_FORMS = ["paged_write:plain", "paged_write:rotary"]
FORMS += BLOCK_FORMS + PAGED_FORMS + WRITE_FORMS


@attrs.frozen
class Call:
    op: ir.Op
    args: tuple

    def __call__(self):
        return self.op.signature.call(self.op, self.args)

    def inplace(self):
        return self.op.signature.call(self.op.inplace, self.args)

    @property
    def provider(self):
        return self.op.signature.call(self.op.dispatch, self.args).provider

    @property
    def kernel(self):
        """The provider, and the skeleton where that has several for the op."""
        kernels = self.op.impls[self.provider].kernels
        return self.provider, type(kernels.serving(self.args)) if hasattr(kernels, "serving") else None

    @property
    def tensors(self):
        return {name: arg for name, arg in zip(self.op.signature.names, self.args, strict=True) if torch.is_tensor(arg)}

    def has(self, *members):
        return any(member in members for member in self.op._members)

    def replace(self, **changes):
        return Call(self.op, tuple(map(changes.get, self.op.signature.names, self.args)))

    def map(self, change):
        return self.replace(**{name: change(tensor) for name, tensor in self.tensors.items()})

    def dense(self):
        return self.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))

    def bounds(self):
        return bounds_of(self.op, self.args, library=self.provider == "native" or self.kernel[1] is UnpackFirstKernels)

    def assert_right(self, close=True):
        """Returns the result, which lies within float64's bounds. Loose ones would prove little."""
        result = self()
        assert assert_within(result, self.bounds()) > 0.5 or not close
        assert all(output is None or output.is_contiguous() for output in outputs(result))
        return result


def make(form, tokens=3, width=64, dtype=torch.bfloat16, *, other=46, heads=(4, 2), device=DEVICE):
    """A call with rows or heads of `width`. `other` is a product's outputs, attention's keys, or a key's size."""
    family, _, name = form.partition(":")
    if family == "linear":
        op, args, options = launches.linear_call(name, (tokens,), width, other, dtype, device)
    elif family == "fp8":
        op, args, options = launches.fp8_call(name, (tokens,), width, other, device)
    elif family == "mixture":
        op, args, options = _mixture_call(name, tokens, width, -(-other // 8) * 8, dtype, device)
    elif family == "packed":
        return Call(*packed_call(name, STORAGES[_PACKED[form]], tokens, width, other, dtype, device, count=3, slots=2))
    elif family == "sample":
        op, args = ops.sample, ops.sample.generate_inputs(tokens, width, dtype, device)
        options = {"repetition_penalty": 1.5}
    elif family == "recurrent":
        op, args = recurrent_call(name, tokens, *heads, other, width, dtype, device)
        op.check(args)
        return Call(op, args)
    elif family == "paged_attention":
        # The second also has drafts, an idle sequence, a window, sinks, and values of another size.
        capped = name == "capped"
        batch = [((3, 1, 0)[n % 3] if capped else 1, max(other - 5 * n, 3 if capped else 1)) for n in range(tokens)]
        sinks = torch.randn(heads[0], device=device).to(dtype) + 2
        options = {"window": max(other * 3 // 4, 1), "softcap": 3.0, "sinks": sinks} if capped else {}
        sizes = width, (width + 8 if width % 16 else width // 2) if capped else width
        op, args = ops.paged_attention, paged_batch(batch, heads, sizes, dtype, device, window=options.get("window"))
    elif family == "paged_write":
        op, args, options = *write_call(name, tokens, width, dtype, device), {}
    elif family in ("attention", "attention_blocks"):
        queries = 9 if form in BLOCK_FORMS else 1
        op, args, options = launches.attention_call(name, tokens, *heads, width, other, dtype, device, queries=queries)
    else:
        op, options = _ROWS[form]
        case = Case(dtype, tuple(options.items()), tokens=tokens, width=width)
        call = Call(op, case.build(op, torch.device(device)))
        if form != "norms_rotary":
            return call
        # A norm before a rotary works on heads.
        counts = zip(op.rowwise.inputs, (3, 1), strict=True)
        return call.replace(**{name: torch.randn(tokens, n, width, dtype=dtype, device=device) for name, n in counts})
    call = Call(op, op.signature.bind(*args, **options))
    op.check(call.args)
    return call


def _mixture_call(name, tokens, width, inner, dtype, device):
    if name == "route":
        return ops.route, (torch.randn(tokens, width, device=device).to(dtype), min(width, 3)), {"renormalise": True}
    layout = LAYOUTS["clamped" if name == "transposed" else "usual"] | {"biased": True}
    args, options = experts_call(tokens, dtype, device, count=3, hidden=width, inner=inner, **layout)
    x, indices, shares, weight, _, bias, _ = args
    by_slot = torch.stack([x, x.flip(-1)], 1)
    return {
        "up": (ops.experts_up, (x, indices, weight, bias), {}),
        "down": (ops.experts_down, (by_slot, indices, shares, weight, bias), {}),
        "heads": (ops.head_linear, (by_slot, weight[:2]), {}),
        "widened": (ops.widened_linear, (x, weight[0], bias[0]), {}),
    }.get(name, (ops.experts, args, options))


def possible_width(form, width):
    """The first width from `width` on that the form can have."""
    step = _ROWS.get(form, (None, {}))[1].get("group_size", 1)
    if form in ("gelu_halves", "silu_static", "attention:normed_cached", *PACKED_FORMS) or "rotary" in form:
        step = 2
    return -(-width // step) * step


def placed(tensor, *, offset=0, gap=0, step=1, order=None):
    """A copy of `tensor` between guard bands. They and its gaps read as NaN, or as -1.

    It starts `offset` elements past an aligned address, with `gap` elements after each row and `step` from one
    element to the next. `order` lists the dimensions as they lie in memory.
    """
    strides, reach = [0] * tensor.dim(), step
    for number, dim in enumerate(reversed(order or range(tensor.dim()))):
        strides[dim] = reach
        reach = reach * max(tensor.shape[dim], 1) + (gap if number == 0 and tensor.shape[dim] > 1 else 0)
    memory = torch.full(((reach + offset + 128) * tensor.itemsize,), 255, dtype=torch.uint8, device=tensor.device)
    if tensor.dtype == torch.bool:
        memory.fill_(1)
    return memory.view(tensor.dtype).as_strided(tensor.shape, strides, 64 + offset).copy_(tensor)
