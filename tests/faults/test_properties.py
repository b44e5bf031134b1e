"""Every form on random shapes, strides, offsets, dtypes and magnitudes, against float64."""

import math

import pytest
import torch
from hypothesis import note
from hypothesis import strategies as st

from opir import ir
from opir.tools.check.cases import memory_of
from tests.faults.bounds import assert_within
from tests.faults.forms import (
    ATTENTION_FORMS,
    BLOCK_FORMS,
    GROUPED_FORMS,
    MIXTURE_FORMS,
    PACKED_FORMS,
    PAGED_FORMS,
    PRODUCT_FORMS,
    RECURRENT_FORMS,
    ROW_FORMS,
    WRITE_FORMS,
    make,
    placed,
    possible_width,
)
from tests.helpers import DEVICE, DTYPES, assert_identical

SOFTMAX_FORMS = ATTENTION_FORMS + BLOCK_FORMS + PAGED_FORMS


def sizes(largest, multiple=1):
    """Small ones, any, and those around a power of two."""
    edges = [2**power + shift for power in range(1, largest.bit_length()) for shift in (-1, 0, 1)]
    either = st.integers(1, min(largest, 40)) | st.integers(1, largest) | st.sampled_from(edges)
    return either.map(lambda size: min(size, largest) * multiple)


@st.composite
def shapes(draw, form):
    if form in PRODUCT_FORMS:
        tokens, run = draw(st.integers(1, 4) | st.integers(1, 16)), 16 if "fp8" in form else 8
        other = draw(sizes(4200 if DEVICE == "cuda" else 100))
        return {
            "tokens": tokens,
            "width": draw(sizes(4800 // run, run)),
            "other": other + other % 2 * ("halves" in form),
        }
    if form in MIXTURE_FORMS + PACKED_FORMS:
        # Enough tokens for each skeleton, and whole groups of a packed weight.
        tokens, run = draw(sizes(70 if DEVICE == "cuda" else 5)), 32 if form in PACKED_FORMS else 8
        largest = 1200 if DEVICE == "cuda" else 64
        return {"tokens": tokens, "width": draw(sizes(largest // run, run)), "other": draw(sizes(largest // 8, 8))}
    if form in SOFTMAX_FORMS:
        key_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 9))
        sized = {"tokens": draw(st.integers(1, 3)), "width": draw(sizes(32, 8))}
        return sized | {
            "other": draw(sizes(6000 if DEVICE == "cuda" else 150)),
            "heads": (key_heads * group, key_heads),
        }
    if form in RECURRENT_FORMS:
        key_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 4))
        largest = 176 if DEVICE == "cuda" else 40
        sized = {"tokens": draw(st.integers(1, 3)), "width": draw(sizes(largest // 8, 8))}
        return sized | {"other": draw(sizes(largest)), "heads": (key_heads * group, key_heads)}
    width = possible_width(form, draw(sizes(256 if "rotary" in form or form in WRITE_FORMS else 9000)))
    return {"tokens": draw(sizes(min(600, (1 << (21 if DEVICE == "cuda" else 16)) // width))), "width": width}


@st.composite
def layouts(draw, tensor, gaps):
    leading = draw(st.permutations(range(max(tensor.dim() - 1, 0))))
    order = [*leading, tensor.dim() - 1][: tensor.dim()]
    return {"offset": draw(st.sampled_from([0, 0, 0, 16, 1, 2, 4])), "gap": draw(st.sampled_from(gaps)), "order": order}


@st.composite
def recipes(draw, form, device):
    """Plain data, so that a failure prints the whole of its case."""
    dtypes = DTYPES if form in ROW_FORMS + RECURRENT_FORMS else DTYPES[:2]
    options = draw(shapes(form)) | {"dtype": draw(st.sampled_from(dtypes))}
    tensors, gaps = make(form, **options, device=device).tensors, [0, 16, 1, 2, 4] if form in ROW_FORMS else [0, 16]
    # From 1e-4 at 0 to the dtype's largest at 1. None leaves the values as they are.
    levels = st.none() | st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
    rounds = st.lists(st.dictionaries(st.sampled_from(list(tensors)), levels, max_size=3), min_size=4, max_size=4)
    return form, options, {name: draw(layouts(tensor, gaps)) for name, tensor in tensors.items()}, draw(rounds)


def scaled(tensor, level):
    if level is None or not tensor.is_floating_point():
        return tensor
    largest = torch.finfo(tensor.dtype).max
    magnitude, wide = 1e-4 * math.exp(level * math.log(largest / 1e-4)), tensor.double()
    return (
        (wide / wide.nan_to_num(0.0).abs().max().clamp(min=1e-9) * magnitude).clamp(-largest, largest).to(tensor.dtype)
    )


def try_forms(for_all, forms, provider, device, examples):
    """So many examples of each form. The first is always the smallest."""
    served, held = [], []

    def check(recipe):
        form, options, layout, rounds = recipe
        torch.manual_seed(0)
        # A sharp softmax keeps the result of thousands of keys from averaging out.
        base = make(form, **options, device=device)
        base = base.replace(scale=4 / options["width"] ** 0.5) if form in SOFTMAX_FORMS else base
        for levels in ({}, *rounds):
            note(f"levels: {levels}")
            call = base.replace(**{n: placed(scaled(t, levels.get(n)), **layout[n]) for n, t in base.tensors.items()})
            before = [memory_of(tensor).clone() for tensor in call.tensors.values()]
            held.append(assert_within(call(), call.bounds()))
            assert_identical([memory_of(tensor) for tensor in call.tensors.values()], before)
        served.append(call.provider == provider)

    with ir.set_priority([provider]):
        for form in forms:
            for_all(recipes(form, device), check, examples=examples)
    assert sum(served) > len(served) / 3
    assert sum(held) > len(held) / 2


def test_row_kernels(kernel, for_all):
    # On a GPU each example compiles a kernel.
    try_forms(for_all, ROW_FORMS, kernel, DEVICE, examples=2 if DEVICE == "cuda" else 4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "forms",
    [PRODUCT_FORMS, ATTENTION_FORMS, RECURRENT_FORMS, MIXTURE_FORMS, PACKED_FORMS],
    ids=["products", "attention", "recurrent", "mixtures", "packed"],
)
def test_the_kernels_of_a_decode_step(forms, for_all):
    try_forms(for_all, forms, "cuda", "cuda", examples=2)


def test_attention_in_triton(for_all):
    try_forms(for_all, ["attention:plain", "attention:capped"], "triton", DEVICE, examples=3)


@pytest.mark.slow
def test_attention_in_blocks(for_all):
    try_forms(for_all, BLOCK_FORMS, "triton", DEVICE, examples=2)


@pytest.mark.slow
def test_a_paged_cache(kernel, for_all):
    try_forms(for_all, PAGED_FORMS + WRITE_FORMS, kernel, DEVICE, examples=3)


@pytest.mark.slow
def test_grouped_products(for_all):
    try_forms(for_all, GROUPED_FORMS, "triton", DEVICE, examples=2)


@pytest.mark.parametrize(
    "forms",
    [
        ROW_FORMS + PRODUCT_FORMS,
        ATTENTION_FORMS + PAGED_FORMS + WRITE_FORMS + RECURRENT_FORMS,
        MIXTURE_FORMS + PACKED_FORMS,
    ],
    ids=["rows and products", "attention and recurrent", "mixtures and packed"],
)
def test_native_on_the_cpu(forms, for_all, without_onednn):
    try_forms(for_all, forms, "native", "cpu", examples=2)
