"""A packed format with the size of its groups, as a conversion applies it to each layer."""

import math

import attrs

from opir.errors import ArgumentError, UnknownNameError, choices
from opir.ir import formats
from opir.ir.formats import PackedFormat

WHOLE_ROW = -1
_USUAL_SIZE = 128
_STEP = 32
"""The kernels need a row's length and a group's to be multiples of this."""


@attrs.frozen
class Rounding:
    """A packed format, and how many inputs and rows share a scale."""

    format: PackedFormat
    group_size: int
    """Or `WHOLE_ROW`."""
    group_rows: int

    @classmethod
    def checked(cls, format: str | PackedFormat, group_size: int | None) -> "Rounding":
        """From the arguments of `quantize`."""
        if not isinstance(format, PackedFormat):
            try:
                format = formats.find(format)
            except UnknownNameError:
                known = choices(str(format), [formats.FP8.name, *formats.names()])
                raise UnknownNameError(f"quantize: there is no weight format named {format!r}. {known}") from None
        if format.quantise is None:
            raise ArgumentError(
                f"quantize: nothing says how to round to {format.name}. Give register_format a quantise=."
            )
        if format.group_size is not None:
            if group_size not in (None, format.group_size):
                raise ArgumentError(
                    f"quantize: group_size is {group_size!r}, and {format.name} always has groups of "
                    f"{format.group_size}. Leave group_size out."
                )
            return cls(format, format.group_size, format.group_rows)
        size = _USUAL_SIZE if group_size is None else group_size
        if type(size) is not int or not (size == WHOLE_ROW or (size > 0 and size % _STEP == 0)):
            raise ArgumentError(
                f"quantize: group_size is {size!r}. Pass a multiple of {_STEP}, or {WHOLE_ROW} for a whole row."
            )
        return cls(format, size, format.group_rows)

    def sizes(self, inputs: int) -> dict[str, int]:
        """The keywords that make a layer with so many inputs."""
        return {
            "group_size": inputs if self.group_size == WHOLE_ROW else self.group_size,
            "group_rows": self.group_rows,
        }

    def against(self, outputs: int, inputs: int) -> str | None:
        """Why a matrix of this shape must stay. In checkpoints a block may be cut short, and a row's group may not."""
        if not outputs or not inputs or inputs % _STEP:
            return f"packed products need a multiple of {_STEP} inputs, and it is {outputs} by {inputs}"
        if self.group_rows > 1 or inputs % self.group_size == 0:
            return None
        fix = "" if self.format.group_size else f"; group_size={math.gcd(inputs, self.group_size)} would suit it"
        return f"its {inputs} inputs are not whole groups of {self.group_size}{fix}"

    def __str__(self) -> str:
        groups = "a whole row" if self.group_size == WHOLE_ROW else self.group_size
        return f"{self.format.name} in groups of {f'{self.group_rows} by ' * (self.group_rows > 1)}{groups}"
