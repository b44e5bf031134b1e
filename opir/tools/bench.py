"""One decode step of a Hugging Face model: eager, under `torch.compile` and under opir."""

import contextlib
import gc
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch, ir
from opir.errors import ArgumentError, OpirError, UnknownNameError, choices
from opir.hf import support
from opir.hf.library import first_line, text_config
from opir.layers.frozen import FrozenLayer
from opir.layers.quantize import check_arguments, check_device
from opir.runtime.backend import Backend
from opir.tools.demo import relative_error
from opir.tools.models import convert
from opir.tools.reply_speed import reply_speed
from opir.tools.single_step import DecodeStep, check_has_step, fp32_logits
from opir.tools.tune.clocks import seconds

CONTENDERS = ("eager", "compile", "opir")
_WARM_UP_STEPS = 4


@attrs.frozen
class Measurement:
    """The speed, memory and accuracy of one contender."""

    name: str
    step_ms: float
    first_call_s: float
    peak_mib: float | None
    """The most that PyTorch had allocated on the GPU, weights and cache included. None on the CPU."""
    logit_error: float
    """The norm of the difference from an fp32 run, over that run's norm."""
    first_token_ms: float | None = None
    """Of a whole call of `generate`, as is `tokens_per_s`. Both are None where no reply was timed."""
    tokens_per_s: float | None = None


def random_tokens(model: Any, batch: int, context: int) -> Tensor:
    """`context` tokens for the cache and one for the step, in each row. They are the same in every run."""
    if context >= (most := support.position_limit(model)):
        raise ArgumentError(f"The model has {most} positions, too few for a context of {context}. Give a smaller one.")
    generator = torch.Generator().manual_seed(0)
    return torch.randint(text_config(model).vocab_size, (batch, context + 1), generator=generator).to(model.device)


def contender(model: Any, name: str) -> Callable[..., Any]:
    """The model's `forward`, as one of `CONTENDERS` runs it."""
    if name not in CONTENDERS:
        raise UnknownNameError(f"There is no contender {name!r}. {choices(name, CONTENDERS)}")
    if name == "eager":
        return model.forward
    backend: Any = Backend() if name == "opir" else "inductor"
    mode = "reduce-overhead" if model.device.type == "cuda" else None
    forward = torch.compile(model.forward, backend=backend, mode=mode, fullgraph=True, dynamic=False)
    if name == "opir" or not any(isinstance(module, FrozenLayer) for module in model.modules()):
        return forward

    def in_plain_pytorch(**inputs: Any) -> Any:
        with ir.set_priority(["native"]), ir.enable_torch_wrap(False):
            return forward(**inputs)

    return in_plain_pytorch


@torch.no_grad()
def step_ms(step: DecodeStep, forward: Callable[..., Any], steps: int = 30, rounds: int = 5) -> float:
    """The milliseconds of a step, with the host's share: the median over rounds that start from the same cache."""

    def run(count: int) -> float:
        step.rewind()
        return seconds(lambda: step(forward), step.device, count) * 1e3

    run(min(_WARM_UP_STEPS, step.room))
    return statistics.median(run(steps) for _ in range(rounds))


@torch.no_grad()
def measure(name: str, forward: Callable[..., Any], step: DecodeStep, exact: Tensor, steps: int = 30) -> Measurement:
    """Time a `forward` that has not run yet. This resets Dynamo, so that earlier contenders hold no memory."""
    on_gpu = step.device.type == "cuda"
    torch.compiler.reset()
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(step.device)
    step.rewind()
    try:
        first_call = seconds(lambda: _torch.call_compiled(step, (forward,), contextlib.nullcontext), step.device)
    except Exception as error:
        if not _torch.is_compile_error(error):
            raise
        why = f"{name!r} cannot compile this model's step as one graph ({first_line(error)})"
        raise OpirError(f"{why}. Leave it out with --only, or give another model.") from error
    milliseconds = step_ms(step, forward, steps)
    peak = torch.cuda.max_memory_allocated(step.device) / 2**20 if on_gpu else None
    # Last, so that the logits are those of a replayed graph.
    step.rewind()
    return Measurement(name, milliseconds, first_call, peak, relative_error(step(forward), exact))


def bench(
    model: Any,
    batch: int = 1,
    context: int = 512,
    steps: int = 30,
    names: Sequence[str] = CONTENDERS,
    format: str | None = None,
    group_size: int | None = None,
) -> list[Measurement]:
    """Measure each contender. With a `format`, convert the model and measure again, against the same fp32 run."""
    check_has_step(model)
    if format is not None and check_arguments(format, group_size)[0] is None:
        check_device(model.device)
    tokens = random_tokens(model, batch, context)

    def measured(label: str) -> list[Measurement]:
        step = DecodeStep(model, tokens, room=max(512, steps))
        found = [measure(name + label, contender(model, name), step, exact, steps) for name in names]
        del step
        # `generate` has no counterpart of a compiled forward on every device.
        replies = {
            name: reply_speed(model, tokens[:, :-1], steps, name == "opir") for name in names if name != "compile"
        }
        speeds = (replies.get(name, (None, None)) for name in names)
        return [attrs.evolve(m, first_token_ms=a, tokens_per_s=b) for m, (a, b) in zip(found, speeds, strict=True)]

    exact = fp32_logits(model, tokens)
    results = measured("")
    if format is not None:
        torch.compiler.reset()
        convert(model, format, group_size)
        results += measured(f" {format}")
    return results


def table(measurements: Sequence[Measurement]) -> str:
    """Speed is relative to the first row."""
    rows: list[tuple[str, ...]] = [
        ("", "ms a step", "speed", "first token, ms", "tokens/s", "first call, s", "peak MiB", "logit error")
    ]
    for m in measurements:
        speed, peak = measurements[0].step_ms / m.step_ms, "-" if m.peak_mib is None else f"{m.peak_mib:.0f}"
        reply = ("-" if figure is None else f"{figure:.1f}" for figure in (m.first_token_ms, m.tokens_per_s))
        rows.append(
            (m.name, f"{m.step_ms:.3f}", f"{speed:.2f}x", *reply, f"{m.first_call_s:.1f}", peak, f"{m.logit_error:.2e}")
        )
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
