"""Random small programs for the passes, as source text, so that a failing one can be pasted into a test.

A program is a few blocks, each something that a rule looks for. Between any two lines there may be a hazard: what a
rule must notice before it moves or drops a line.
"""

import contextlib
import random
import re
import warnings

import attrs
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from opir import OpirError, ir
from opir.ir import ops
from tests.helpers import DEVICE
from tests.lowering import hidden

# Blocks read the rows `{x}` and `{y}`, of shape (tokens, 64), and their last line gives such rows. `$a` is a name of
# the block's own, `<a|b>` is a choice, and `@name` stands for the lines of one of that part's blocks.
PARTS = {
    "written_norm": [
        "$a = {x}.float(); $b = $a.pow(2).mean(-1, keepdim=True); $c = $a * torch.rsqrt($b + <0.01|epsilon>);"
        "<w * $c.to(dtype)|($c * (1.0 + w.float())).type_as({x})|$c.to(dtype)>",
    ],
    "norm": [
        "ops.rms_norm({x}, <w|None>, <0.01|epsilon>)",
        "ops.rms_norm.inplace({x}, w, 0.01)",
        "$a, $b = ops.fused_add_rms_norm<|.inplace>({x}, {y}, w, 0.01); $a",
        "@written_norm",
        "$a = {x} + {y}; ops.rms_norm($a, w, 0.01)",
        "$a = {x} + {y}; F.rms_norm($a, (64,), None, 0.01)",
    ],
    "layer_norm": [
        "$a = {x}<| + {y}>; $b = $a<|.view(1, -1, 64)>; F.layer_norm($b, (64,), <w|None>, <w|None>).view(-1, 64)",
        "$a = {x}.float(); $b = F.layer_norm($a, (64,), eps=0.01); $b.to(dtype)",
    ],
    "ungated": ["F.<gelu|relu|silu>({x})", "$a = {x}.relu(); $a * $a"],
    "gated": [
        "ops.<silu|gelu>_and_mul<|.inplace>({x}, {y})",
        "$a = F.gelu({x}, approximate=approximate); $a * {y}",
        "$a = F.<silu|gelu>({x}); <$a * {y}|{y} * $a>",
    ],
    "linear": [
        "F.linear({x}, <m1|m2><|, w>)",
        "$a = m1.<t()|T>; {x} @ $a",
        "ops.linear({x}, m2)",
        "<{x} @ m1|torch.addmm(w, {x}, m2)>",
    ],
    "view": [
        "F.dropout({x}, 0.5, training=False)",
        "{x}.<view(-1, 64)|reshape(-1, 64)|contiguous()|to(dtype)|detach()|clone()|flip(-1)>",
        "$a = {x}<[columns]|.squeeze(0)|[None].squeeze()|.unflatten(-1, shape)|.to(dtype, copy=flag)>;"
        "$a.reshape(-1, 64)",
        "$a = {x}.<view(-1, 4, 16)|ravel()|unsqueeze(0)>; $a.reshape(-1, 64)",
        "$a = {x}.t(); $a<|.contiguous()>.t()",
        "$a, $b = ({x} * 2).expand(2, -1, -1).unbind(); ops.rms_norm.inplace($a, w, 0.01); $b",
    ],
    "quant": [
        "$a = ops.static_quant({x}, scale<|, torch.int8>); ($a.float() * 0.05).to(dtype)",
        "$a, $b = ops.dynamic_quant({x}.<view(-1, 64)|reshape(-1, 1, 64)>); ($a.float() * $b).to(dtype).view(-1, 64)",
        "$a, $b = ops.dynamic_quant({x}); $c = ops.scaled_linear($a, $b, m8, scale, None, dtype);"
        "$d, $e = ops.dynamic_quant({x}); $f = ops.scaled_linear($d, $e, m8, scale, w, dtype); $c + $f",
    ],
    "written_rotary": [
        "$a = {x}.reshape(-1, 1, 4, 16).transpose(1, 2); $b = cos * 2;"
        "$c, $d = <$a.chunk(2, -1)|$a[..., :8], $a[..., 8:]>; $e = torch.cat([-$d, $c], -1); $f = $a * $b;"
        "($f + $e * sin).reshape(-1, 64)",
    ],
    "rotary": [
        "@written_rotary",
        "$a = {x}.reshape(-1, 1, 4, 16); ops.apply_rotary<|.inplace>($a, cos, sin).reshape(-1, 64)",
        "$a, $b = ops.rotary_embedding<|.inplace>(positions, {x}, {y}, 16, table, <True|False|flag>); $a + $b",
    ],
}
_ATTEND = (
    "<F.scaled_dot_product_attention($q, keys, values, enable_gqa=True)|ops.attention($q, keys, values)"
    "|F.scaled_dot_product_attention($q, keys.repeat_interleave(2, 1), values.repeat_interleave(2, 1))>"
)
_SPLIT = "$a = <F.linear({x}, wide)|torch.cat([{x}, {y}], -1)>; $b, $c = $a.<chunk(2, -1)|split([64, 64], -1)>;"
SPLITS = [
    _SPLIT + "ops.rotary_embedding.inplace(positions, $b, $c, 16, table, True); $d = @view($b); $d + $c",
    _SPLIT + "<ops.rms_norm.inplace($b, w, 0.01)|$b.mul_(2)>; $d = @view($b); @gated($d, $c)",
    _SPLIT + "$b.mul_(2); $d = @norm($c); $e = <$b|$a[:, :64]|$a[:, 32:96]|$a[:, -64:]>; @gated($d, $e)",
]
PREFILL = (
    "$q = {x}.reshape(1, -1, 4, 16).transpose(1, 2); $k = {y}.reshape(1, -1, 4, 16).transpose(1, 2);"
    "$m = torch.ones(len({x}), len({x}), dtype=dtype, device=DEVICE).tril();"
    "$a = F.scaled_dot_product_attention($q, $k, $k, <is_causal=True|$m.bool()|$m.bool(), scale=factor>);"
    "$b = $a.transpose(1, 2).reshape(-1, 64); @linear($b)"
)
DECODE = (
    "$q = {x}.reshape(-1, 1, 4, 16); $k, $v = {y}.reshape(-1, 4, 1, 16).chunk(2, 1);"
    "$q = <$q|ops.apply_rotary($q, cos, sin)|ops.rms_norm($q, None, 0.01)>; $q = $q.transpose(1, 2);"
    "$k = <$k|ops.apply_rotary($k, cos, sin)>;"
    "<keys.index_copy_(2, index, $k)|keys[:, :, index] = $k>; values.index_copy_(2, index, $v);"
    f"$a = {_ATTEND}; $a.reshape(-1, 64)"
)
PAGED = (
    "$q, $k = ops.rotary_embedding(positions, {x}, {y}[:, :32], 16, table, True); $h = $q.view(-1, 4, 16);"
    "$k = $k<|.view(-1, 2, 16)>; $v = {y}[:, 32:]<|.reshape(-1, 2, 16)| * 2>;"
    "$c, $d = keys.transpose(1, 2), values.transpose(1, 2); $s = positions * 3 - 1;"
    "<ops.write_paged_cache.inplace|ops.write_paged_cache.inplace|$c, $d = ops.write_paged_cache>($k, $v, $c, $d, $s);"
    "$t = torch.arange(len(keys) + 1, dtype=torch.int32, device=DEVICE);"
    "$a = ops.paged_attention($h, $c, $d, $t[:-1, None], $t[1:] * 2, $t); $a.flatten(1)"
)
BLOCKS = [
    "$a = @written_norm; @<view|gated|linear>($a)",
    "$a = @<norm|gated>; @quant($a)",
    "$a = @norm; @<rotary|view>($a)",
    "$a = @written_rotary; @written_rotary($a)",
    "$a = @norm; $b = @linear($a); $c = @linear($a); $d = @gated($b, $c); $e = @linear($d); $e + {y}",
    "$a = F.linear({x}, wide); $b, $c = $a.chunk(2, -1); @gated($b, $c)",
    "$a = <{x} * 2|{x}|torch.zeros_like({x})>; $b = @norm({y}); $a.copy_($b); @view($a)",
    "$a = torch.arange(1, device=DEVICE) + count1; count1.add_(1); keys.index_copy_(2, $a, values[:, :, :1]);"
    "count2.add_(1); {x} + keys[:, :, 1:3].reshape(-1, 64)",
    *SPLITS,
    PREFILL,
    DECODE,
    "$a = {x} + {y}; $b = @layer_norm($a); $c = @linear($b); $d = @view($c); $e = @ungated($d); $e + $a",
    "$a = @layer_norm; $b = $a @ m1; $c = F.gelu($b.view(1, -1, 64)); $e = $c.view(-1, 64); $d = @linear($e); $d + {y}",
    PAGED,
]
# `{t}` is a tensor that the lines nearby use. Whatever a hazard names `$r` or `$s` is returned.
HAZARDS = [
    "{t}.<mul_(-0.5)|add_(1)|neg_()>",
    "{t}<[..., :8]|.ravel()|.view(-1)|.detach()|.transpose(0, -1)|.contiguous()|.data>.mul_(-0.5)",
    "<{t}[..., :8] = 1|{t} *= -0.5|torch.neg({t}, out={t})|F.relu({t}, inplace=True)>",
    "with torch.no_grad(): {t}.<mul_(-0.5)|copy_(ops.rms_norm({t}, None, 0.01))>",
    # On a GPU, eager's own result of this varies from call to call.
    "F.embedding(index * 0, {t}, max_norm=0.5)" if DEVICE == "cpu" else "{t}.mul_(0.5)",
    "<index|positions|count1>.bitwise_xor_(1)",
    "$r = {t}<|[..., :8]|.view_as({t})| * 2|.contiguous()|.ravel()>",
    "$r = {t}.as_strided((2, 4), (8, 1)<|, 4>) * 1",
    "with torch.no_grad(): {t} = {t}.view_as({t})",
    "torch.set_grad_enabled(not torch.is_grad_enabled())",
    "$r = {t} * 1; {t}.<unsqueeze_(0)|transpose_(0, -1)|detach_()>; $s = {t} * 1",
]
# Ops with hidden state. They reach the inputs, and each tensor that they were given to keep.
UNKNOWN = [
    "$r = hidden.<peek|peek|disturb|disturb|disturb_in_graph>(scale)",
    "$r = hidden.keep({t})",
]
MODES = ["torch.no_grad()", "torch.enable_grad()", "torch.autocast(DEVICE, dtype)"]
_WRITABLE = (torch.float16, torch.float32)
REFUSALS = (RuntimeError, IndexError, ValueError, OpirError)
SCOPE = {"torch": torch, "F": F, "ops": ops, "hidden": hidden, "DEVICE": DEVICE}
ARGUMENTS = "x, y, w, m1, m2, wide, m8, scale, cos, sin, table, positions, keys, values, index, count1, count2"
# The arguments that are not tensors, each with the values that it may have.
OPTIONS = {
    "epsilon": (0.01, 1),
    "factor": (0.5, 0.0, -0.0, -0.5, 1, None),
    "flag": (True, False),
    "approximate": ("none", "tanh"),
    "columns": (slice(None), (..., slice(0, 64)), None),
    "shape": ((4, 16), [1, 64]),
}
# How `x` and `y` lie in memory, given random rows of twice their width.
LAYOUTS = {
    "apart": lambda rows: [half.clone() for half in rows.chunk(2, -1)],
    "one tensor": lambda rows: [rows[:, :64].clone()] * 2,
    "halves": lambda rows: rows.chunk(2, -1),
    "by columns": lambda rows: [half.t().contiguous().t() for half in rows.chunk(2, -1)],
}


@attrs.frozen
class Setting:
    """How a program is called."""

    mode: str = "inference"
    tokens: int = 2
    dtype: torch.dtype = torch.float16
    layout: str = "apart"
    provider: str = "cuda"
    dynamic: bool = False
    options: tuple[int, ...] = (0,) * len(OPTIONS)
    """Which of its values each of `OPTIONS` has."""

    def keywords(self):
        return {name: values[place] for (name, values), place in zip(OPTIONS.items(), self.options, strict=True)}

    def inputs(self, dtype=None, device=DEVICE):
        """The same values at each call, in `dtype` if one is given."""
        generator, tokens = torch.Generator().manual_seed(0), self.tokens

        def normal(*shape, scale=1.0):
            drawn = torch.randn(shape, generator=generator) * scale
            return drawn.to(self.dtype).to(device, dtype or self.dtype)

        x, y = LAYOUTS[self.layout](normal(tokens, 128))
        weights = [normal(64), *(normal(rows, 64, scale=1 / 8) for rows in (64, 64, 128))]
        for weight in weights:
            weight.requires_grad_(self.mode == "training")
        quantised = normal(64, 64).to(torch.float8_e4m3fn), torch.tensor([0.05], device=device)
        tables = normal(tokens, 1, 1, 16), normal(tokens, 1, 1, 16), normal(4, 16), torch.arange(tokens, device=device)
        caches = normal(tokens, 2, 8, 16), normal(tokens, 2, 8, 16)
        integers = (torch.tensor(number, device=device) for number in ([2], 0, 1))
        return [x, y, *weights, *quantised, *tables, *caches, *integers]

    @contextlib.contextmanager
    def active(self):
        with torch.set_grad_enabled(self.mode == "training"), ir.set_priority([self.provider]):
            yield


@attrs.frozen
class Program:
    setting: Setting
    lines: tuple[str, ...] = attrs.field(repr=False)
    returned: tuple[str, ...] = attrs.field(repr=False)

    @property
    def source(self):
        body = ("dtype = x.dtype", *self.lines, f"return [{', '.join(self.returned)}]")
        return "\n    ".join([f"def program({ARGUMENTS}, *, {', '.join(OPTIONS)}):", *body])

    def function(self):
        exec(self.source, scope := dict(SCOPE))
        return scope["program"]

    def shortened(self, fails):
        """Without each result and line that it still `fails` without."""
        program = self
        for field in ("returned", "lines"):
            for place in reversed(range(len(getattr(program, field)))):
                parts = getattr(program, field)
                if fails(shorter := attrs.evolve(program, **{field: parts[:place] + parts[place + 1 :]})):
                    program = shorter
        return program


class _Writer:
    """Runs each line on the CPU as it is written, and so leaves out what PyTorch refuses, such as a bad index."""

    def __init__(self, setting, random, unknown):
        inputs = dict(zip(ARGUMENTS.split(", "), setting.inputs(device="cpu"), strict=True))
        self.scope = {**SCOPE, **inputs, **setting.keywords(), "dtype": setting.dtype, "DEVICE": "cpu"}
        self.inputs, self.unknown = list(inputs.values()), unknown
        self.hazards, self.random = random.choice([0.05, 0.15, 0.3]), random
        self.training = setting.mode == "training"
        self.lines, self.rows, self.returned, self.count = [], ["x", "y"], [], 0

    def add_block(self, block):
        x, y = self.random.choice(self.rows[-2:]), self.random.choice(self.rows)
        with contextlib.suppress(*REFUSALS):
            self.rows.append(self._write(block, x, y))
            self.returned.append(self.rows[-1])
            if x in self.returned[:-1] and self.random.random() < 0.7:
                self.returned.remove(x)

    def _write(self, block, x, y):
        """Returns the name of the block's result."""
        statements = self._statements(block.replace("{x}", x).replace("{y}", y))
        result = f"rows_{self.count}"
        for statement in (*statements[:-1], f"{result} = {statements[-1]}"):
            if part := re.fullmatch(r"(\w+) = @(\w+)(?:\((.*)\))?", statement):
                operands = [*part[3].split(", "), y] if part[3] else [x, y]
                statement = f"{part[1]} = {self._write(self.random.choice(PARTS[part[2]]), *operands[:2])}"
            if self.random.random() < self.hazards / 8:
                statement = f"with {self.random.choice(MODES)}: {statement}"
            self._run(statement)
            if self.random.random() < self.hazards:
                self._add_hazard(HAZARDS)
            if self.random.random() < self.unknown:
                self._add_hazard(UNKNOWN)
        return result

    def _add_hazard(self, hazards):
        nearby = re.findall(r"\w+", " ".join(self.lines[-self.random.choice([1, 1, 2, 4]) :]))
        tensors = [name for name in nearby if getattr(self.scope.get(name), "dtype", None) in _WRITABLE]
        hazard = self.random.choice(hazards).replace("{t}", self.random.choice(tensors or ["x"]))
        if self.training:
            # A write that autograd cannot see leaves eager's own gradients wrong.
            hazard = hazard.replace("|.data>", "|.detach()>")
        with contextlib.suppress(*REFUSALS):
            for statement in self._statements(hazard):
                self._run(statement)
                self.returned += re.findall(r"^([rs]_\d+) = ", statement)

    def _statements(self, text):
        self.count += 1
        text = re.sub(r"<(.*?)>", lambda choice: self.random.choice(choice[1].split("|")), text)
        return [statement.strip() for statement in re.sub(r"\$(\w)", rf"\g<1>_{self.count}", text).split(";")]

    def _run(self, statement):
        exec(statement, self.scope)
        self.lines.append(statement)


def write(first, modes, seed, unknown):
    source = random.Random(f"{first} {seed}")
    choice = source.choice
    setting = Setting(
        mode=choice(modes),
        tokens=choice([1, 2, 3]),
        dtype=choice([torch.float16] * 5 + [torch.float32]),
        layout=choice(["apart"] * 4 + list(LAYOUTS)),
        provider=choice(["cuda"] * 5 + ["native"]),
        dynamic=choice([False] * 11 + [True]),
        options=tuple(source.randrange(len(values)) for values in OPTIONS.values()),
    )
    writer = _Writer(setting, source, unknown)
    with setting.active(), hidden.reaching(writer.inputs), warnings.catch_warnings(action="ignore"):
        for block in (first, *(choice(BLOCKS) for _ in range(choice([0, 1, 2])))):
            writer.add_block(block)
    return Program(setting, tuple(writer.lines), tuple(dict.fromkeys(writer.returned or ["x"])))


def programs(first, modes, unknown=0.0):
    """Those that start with this block, and have an unknown op after this share of their lines.

    One seed makes all choices, since Hypothesis's own cluster in so few draws.
    """

    @st.composite
    def program(draw):
        return write(first, modes, draw(st.binary(min_size=4, max_size=4)), unknown)

    return program()
