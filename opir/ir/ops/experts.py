"""Products with a stack of matrices: the experts of a mixture, and a matrix for each head."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError, choices
from opir.ir.op import Op, register_op
from opir.ir.ops._common import allow_for_cancellation, check_one_device, check_rows, empty, widen
from opir.ir.ops.activation import clamped_silu_and_mul, gelu, gelu_and_mul, relu, silu, silu_and_mul, squared_relu
from opir.ir.roles import Composite, IndexedProduct

ACTIVATIONS: dict[str, Op] = {
    op.name: op for op in (silu_and_mul, gelu_and_mul, clamped_silu_and_mul, silu, gelu, relu, squared_relu)
}
_ALIGNMENT = 8
"""cuBLAS is fastest on rows that are a multiple of this long."""


def each_by_its_expert(rows: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Row `i` is `F.linear(rows[i], weight[indices[i]], bias[indices[i]])`, or zeros if there is no such expert."""
    traced = _torch.dynamo_tracing() or _torch.is_fake(rows) or _torch.observed() or _torch.transformed()
    if traced or not rows.is_cpu:
        return _in_blocks(rows, indices, weight, bias)
    result, matrices = rows.new_zeros(len(rows), weight.shape[1]), weight.unbind()
    for expert in indices.unique().tolist():
        if 0 <= expert < len(weight):
            own = indices == expert
            result[own] = F.linear(rows[own], matrices[expert], None if bias is None else bias[expert])
    return result


def _in_blocks(rows: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same with no look at the indices from the host. Each expert's rows are padded to whole blocks."""
    (pairs, width), count = rows.shape, weight.shape[0]
    # In both cases the last block is free whenever a row has no expert.
    blocks, size = (pairs, 1) if _torch.certainly(pairs <= count) else (2 * count, (pairs + count - 1) // count)
    chosen = indices[:, None] == torch.arange(count, device=rows.device)
    found, own_blocks = chosen.any(1, keepdim=True), (chosen.sum(0) + size - 1) // size
    ends = own_blocks.cumsum(0)
    places = ((chosen.cumsum(0) - 1 + (ends - own_blocks) * size) * chosen).sum(1)
    places = torch.where(found[:, 0], places, blocks * size - 1)
    owners = (torch.arange(blocks, device=rows.device)[:, None] >= ends[:-1]).sum(1)
    padded = rows.new_zeros(blocks * size, width).index_put((places,), torch.where(found, rows, 0))
    matrices = weight[owners]
    if bias is not None:
        # On a GPU, `baddbmm` rounds the sum before it adds the bias. As one more input, the bias is part of the sum.
        padded = F.pad(padded, (0, _ALIGNMENT), value=1)
        matrices = torch.cat([matrices, F.pad(bias[owners, :, None], (0, _ALIGNMENT - 1))], dim=2)
    sums = torch.bmm(padded.view(blocks, size, padded.shape[1]), matrices.mT)
    return torch.where(found, sums.flatten(0, 1)[places], 0)


def gate_first(sums: Tensor) -> Tensor:
    """The even columns, and then the odd ones."""
    return torch.cat([sums[:, ::2], sums[:, 1::2]], dim=1)


def weighted_sum(sums: Tensor, indices: Tensor, routing_weights: Tensor, count: int) -> Tensor:
    """Each token's sum over its slots' rows, in fp32. A slot that names none of the `count` experts adds nothing."""
    shares = torch.where((indices >= 0) & (indices < count), routing_weights, 0)
    return (widen(sums.view(*indices.shape, sums.shape[1])) * shares[..., None]).sum(1).to(sums.dtype)


@register_op(role=IndexedProduct(index="indices", bias="bias", k_outer="transposed", interleaved="interleaved"))
def experts_up(
    x: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
) -> Tensor:
    """The first product of `experts`: `linear` of each token by each of its experts, as (tokens, k, outputs).

    With `interleaved`, the even outputs come first and then the odd ones, so that gate and up are halves.
    """
    rows = x.repeat_interleave(indices.shape[1], dim=0)
    sums = each_by_its_expert(rows, indices.flatten(), weight.mT if transposed else weight, bias)
    return (gate_first(sums) if interleaved else sums).view(*indices.shape, sums.shape[1])


@register_op(role=IndexedProduct(index="indices", bias="bias", shares="routing_weights", k_outer="transposed"))
def experts_down(
    x: Tensor,
    indices: Tensor,
    routing_weights: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """The second product of `experts`: `linear` of each row of `x`, (tokens, k, inputs), by its expert.

    A token's `k` results are weighted and summed in fp32. A kernel need not round them before that.
    """
    sums = each_by_its_expert(x.flatten(0, 1), indices.flatten(), weight.mT if transposed else weight, bias)
    return weighted_sum(sums, indices, routing_weights, weight.shape[0])


@register_op(role=IndexedProduct(k_outer="transposed"))
def head_linear(x: Tensor, weight: Tensor, transposed: bool = False) -> Tensor:
    """`linear` of each head of `x`, (..., heads, inputs), by its own matrix of `weight`, (heads, outputs, inputs).

    With `transposed`, the weight is (heads, inputs, outputs).
    """
    return torch.einsum("...hk,hkn->...hn", x, weight if transposed else weight.mT)


def _parts(call: Callable[..., Tensor], x: Tensor, indices: Tensor, routing_weights: Tensor, *rest: Any) -> Tensor:
    gate_up, down, gate_up_bias, down_bias, name, transposed, interleaved, approximate, alpha, limit = rest
    activation, options = ACTIVATIONS[name], {"up": None, "approximate": approximate, "alpha": alpha, "limit": limit}
    hidden = call(experts_up, x, indices, gate_up, gate_up_bias, transposed, interleaved)
    hidden = call(activation, hidden, *(options[option] for option in activation.signature.names[1:]))
    return call(experts_down, hidden, indices, routing_weights, down, down_bias, transposed)


@register_op(role=Composite(_parts, weights=("gate_up", "down")))
def experts(
    x: Tensor,
    indices: Tensor,
    routing_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu_and_mul",
    transposed: bool = False,
    interleaved: bool = False,
    approximate: str = "none",
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """A mixture of experts: for each token, the weighted sum of the outputs of the `k` small networks that it chose.

    `x` is (tokens, hidden); `indices` and `routing_weights` are (tokens, k). An index that is not an expert's number
    chooses none. `gate_up` is (experts, 2 * inner, hidden), with the gate's rows first, and `down` is
    (experts, hidden, inner). With `transposed`, each has its last two dimensions swapped. With `interleaved`, gate
    and up alternate.

    `activation` names one of opir's: "silu_and_mul", "gelu_and_mul" or "clamped_silu_and_mul"; or, for a `gate_up` of
    `inner` rows and no gate, "silu", "gelu", "relu" or "squared_relu". It gets those of the last three options that
    it takes.
    """
    tensors = x, indices, routing_weights, gate_up, down, gate_up_bias, down_bias
    options = activation, transposed, interleaved, approximate, alpha, limit
    return _parts(lambda op, *args: op.native(*args), *tensors, *options)


def _outputs(weight: Tensor, transposed: bool) -> int:
    return weight.shape[2 if transposed else 1]


@experts_up.register_fake
def _(x: Tensor, indices: Tensor, weight: Tensor, _: Tensor | None, transposed: bool, __: bool) -> Tensor:
    return _torch.empty_beside(x, (*indices.shape, _outputs(weight, transposed)))


@experts_down.register_fake
def _(x: Tensor, _: Tensor, __: Tensor, weight: Tensor, ___: Tensor | None, transposed: bool) -> Tensor:
    return _torch.empty_beside(x, (x.shape[0], _outputs(weight, transposed)))


@experts.register_fake
def _(x: Tensor, *tensors: Tensor, transposed: bool, **_: Any) -> Tensor:
    return empty(x, width=_outputs(tensors[3], transposed))


head_linear.register_fake(lambda x, weight, transposed: empty(x, width=_outputs(weight, transposed)))


def _check_stack(
    op: str, x: Tensor, inputs: int, name: str, weight: Tensor, bias: Tensor | None, transposed: bool
) -> None:
    """That `weight` is matrices that take so many `inputs`, in the dtype of `x`, and `bias` a row for each."""
    bias_name = "bias" if name == "weight" else f"{name}_bias"
    check_one_device(op, x=x, **{name: weight, bias_name: bias})
    for own, other in ((name, weight), (bias_name, bias)):
        if other is not None and other.dtype != x.dtype:
            raise ArgumentError(f"{op}: x is {x.dtype}, but {own} is {other.dtype}. Cast them to one dtype.")
    if weight.dim() != 3 or weight.shape[0] == 0 or _outputs(weight, not transposed) != inputs:
        layout = f"{inputs}, outputs" if transposed else f"outputs, {inputs}"
        raise ArgumentError(
            f"{op}: {name} has shape {tuple(weight.shape)}, and its rows have {inputs} inputs. "
            f"Pass one or more matrices, as (count, {layout}), or transposed={not transposed} for the other layout."
        )
    if bias is not None and bias.shape != (shape := (weight.shape[0], _outputs(weight, transposed))):
        raise ArgumentError(f"{op}: {bias_name} has shape {tuple(bias.shape)}. Pass one of shape {shape}, or None.")


def check_routing(op: str, x: Tensor, layout: str, indices: Tensor, routing_weights: Tensor | None = None) -> None:
    check_rows(op, "x", x)
    check_one_device(op, x=x, indices=indices, routing_weights=routing_weights)
    if indices.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"{op}: indices is {indices.dtype}. Pass the experts' numbers, as int32 or int64.")
    if indices.dim() != 2 or x.dim() != layout.count(",") + 1 or x.shape[:-1] != indices.shape[: x.dim() - 1]:
        raise ArgumentError(
            f"{op}: x has shape {tuple(x.shape)}, and indices {tuple(indices.shape)}. "
            f"Pass x as ({layout}) and indices as (tokens, k)."
        )
    if routing_weights is not None:
        check_rows(op, "routing_weights", routing_weights)
        if routing_weights.shape != indices.shape:
            raise ArgumentError(
                f"{op}: routing_weights has shape {tuple(routing_weights.shape)}. "
                f"Pass a weight for each index, in the shape {tuple(indices.shape)}."
            )


def check_pairs(op: str, name: str, outputs: int) -> None:
    if outputs % 2:
        raise ArgumentError(f"{op}: {name} has {outputs} outputs. Pass an even number: as many for the gate as for up.")


@experts_up.register_check
def _(x: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, interleaved: bool) -> None:
    check_routing("experts_up", x, "tokens, inputs", indices)
    _check_stack("experts_up", x, x.shape[-1], "weight", weight, bias, transposed)
    if interleaved:
        check_pairs("experts_up", "weight", _outputs(weight, transposed))


@experts_down.register_check
def _(
    x: Tensor, indices: Tensor, routing_weights: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> None:
    check_routing("experts_down", x, "tokens, k, inputs", indices, routing_weights)
    _check_stack("experts_down", x, x.shape[-1], "weight", weight, bias, transposed)


@head_linear.register_check
def _(x: Tensor, weight: Tensor, transposed: bool) -> None:
    check_rows("head_linear", "x", x)
    _check_stack("head_linear", x, x.shape[-1], "weight", weight, None, transposed)
    if x.dim() < 2 or x.shape[-2] != weight.shape[0]:
        raise ArgumentError(f"head_linear: x has shape {tuple(x.shape)}. Pass it as (..., {weight.shape[0]}, inputs).")


@experts.register_check
def _(
    x: Tensor, indices: Tensor, routing_weights: Tensor, gate_up: Tensor, down: Tensor, *biases: Any, **options: Any
) -> None:
    op, name, transposed = "experts", options["activation"], options["transposed"]
    if name not in ACTIVATIONS:
        raise ArgumentError(f"{op}: activation is {name!r}. {choices(name, ACTIVATIONS)}")
    if options["approximate"] not in ("none", "tanh"):
        raise ArgumentError(f"{op}: approximate is {options['approximate']!r}. Pass 'none' or 'tanh'.")
    check_routing(op, x, "tokens, hidden", indices, routing_weights)
    _check_stack(op, x, x.shape[-1], "gate_up", gate_up, biases[0], transposed)
    inner = _outputs(gate_up, transposed)
    if gated := "up" in ACTIVATIONS[name].signature.names:
        check_pairs(op, "gate_up", inner)
    elif options["interleaved"]:
        raise ArgumentError(f"{op}: {name} has no gate to interleave. Pass interleaved=False, or a gated activation.")
    _check_stack(op, x, inner // 2 if gated else inner, "down", down, biases[1], transposed)
    if down.shape[0] != gate_up.shape[0]:
        raise ArgumentError(f"{op}: gate_up has {gate_up.shape[0]} experts, and down {down.shape[0]}. Pass as many.")


@experts.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    count, inner, randn = 6, 24, functools.partial(torch.randn, device=device)
    routing_weights, indices = randn(tokens, count).softmax(-1).topk(2)
    gate_up, down = randn(count, 2 * inner, width) / max(width, 1) ** 0.5, randn(count, width, inner) / inner**0.5
    floats = routing_weights, gate_up, down, randn(count, 2 * inner) / 4, randn(count, width) / 4
    return randn(tokens, width).to(dtype), indices, *(tensor.to(dtype) for tensor in floats)


@experts_up.register_input_generator
def _(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    x, indices, _, gate_up, _, bias, _ = experts.generate_inputs(*args, **kwargs)
    return x, indices, gate_up, bias


@experts_down.register_input_generator
def _(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    x, indices, routing_weights, gate_up, _, bias, _ = experts.generate_inputs(*args, **kwargs)
    return torch.stack([x, x.flip(-1)], dim=1), indices, routing_weights, gate_up, bias


@head_linear.register_input_generator
def _(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    x, _, _, weight, _ = experts_down.generate_inputs(*args, **kwargs)
    return x, weight[:2]


allow_for_cancellation(experts, experts_up, experts_down, head_linear)
