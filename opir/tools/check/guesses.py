"""Made-up arguments, for the patterns of an op whose input generator is missing or leaves a tensor out."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.arguments import Args
from opir.ir import Attention, Kind, Lookup, Op, Product

Guess = Mapping[str, str]
"""For some tensor parameters, the name of a shape."""

_MOST_GUESSES = 200
_ANY_SHAPE = ("columns", "rows", "matrix", "number", "column", "index")
_BY_KIND = {
    Kind.PER_ELEMENT: ("rows", "columns"),
    Kind.PER_COLUMN: ("columns",),
    Kind.PER_ROW: ("column", "index"),
    Kind.NUMBER: ("number",),
}


def guesses(op: Op, needed: Collection[str], generated: Mapping[str, Any]) -> Iterator[Guess]:
    """Shapes for the `needed` tensors that were not generated, likeliest first."""
    shapes = {name: _shapes(op, name) for name in needed if not isinstance(generated.get(name), Tensor)}
    for chosen in itertools.islice(itertools.product(*shapes.values()), _MOST_GUESSES):
        yield dict(zip(shapes, chosen, strict=True))


def _shapes(op: Op, name: str) -> tuple[str, ...]:
    role = op.role
    if name in (role.rows if role else op.signature.tensor_names[:1]):
        return ("heads",) if isinstance(role, Attention) else ("rows",)
    kind = role.kinds.get(name) if role else None
    if isinstance(kind, Lookup) or (isinstance(role, Product) and name == role.weight):
        return ("matrix",)
    return _BY_KIND[kind] if kind else _ANY_SHAPE


def generate(guess: Guess, op: Op, tokens: int, width: int, dtype: torch.dtype, device: str) -> Args:
    """The generator's arguments, or else the defaults and None, with the tensors of `guess` among them."""
    if op.has_input_generator:
        args = op.signature.complete(op.generate_inputs(tokens, width, dtype, device))
    else:
        args = tuple(None if p.default is p.empty else p.default for p in op.signature.parameters)
    sizes = {"columns": (width,), "rows": (tokens, width), "matrix": (width, width), "number": (1,)}
    sizes |= {"column": (tokens, 1), "heads": (1, 2, tokens, width)}

    def tensor(shape: str) -> Tensor:
        if shape == "index":
            return torch.randint(width, (tokens,), device=device)
        values = torch.randn(sizes[shape], device=device)
        # A product's sums stay near 1, and a lone number is mostly a scale.
        return (values / width**0.5 if shape == "matrix" else values.abs() + 0.5 if shape == "number" else values).to(
            dtype
        )

    return tuple(
        tensor(guess[name]) if name in guess else arg for name, arg in zip(op.signature.names, args, strict=True)
    )
