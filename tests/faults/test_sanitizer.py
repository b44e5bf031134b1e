"""Every CUDA kernel under compute-sanitizer. Run as a program, this file launches them."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch import Tensor

from opir import ir, providers
from opir.providers.cuda import launch
from tests.faults.forms import (
    BLOCK_FORMS,
    FORMS,
    MIXTURE_FORMS,
    PAGED_FORMS,
    PRODUCT_FORMS,
    RECURRENT_FORMS,
    ROW_FORMS,
    WRITE_FORMS,
    Call,
    make,
    possible_width,
)
from tests.helpers import DEVICE, ROOT
from tests.providers import packed_calls, test_attention_tokens, test_low_rank
from tests.providers.recurrent_calls import recurrent_call

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the toolkit")]
SHARES = 4
PACKED_FORMS = packed_calls.DIRECT + packed_calls.STAGED + packed_calls.INDEXED
ALL_FORMS = [form for form in FORMS if not form.startswith("packed:") and form not in BLOCK_FORMS]
ALL_FORMS += PACKED_FORMS + test_low_rank.FORMS


def variants(form):
    """Ragged sizes that between them take each path of the form's skeleton."""
    if form in ROW_FORMS:
        widths = (22, 120, 256) if "rotary" in form else (22, 1032, 9003)
        return [make(form, 5, possible_width(form, width)) for width in widths]
    if form in PRODUCT_FORMS:
        rows = 3 if "norm" in form or form in ("fp8:static", "fp8:quant") else 11
        return [make(form, 1, 4112, other=2054), make(form, rows, 592, other=46)]
    if form in MIXTURE_FORMS:
        return [make(form, 1, 1000, other=520), make(form, 3, 72, other=40)]
    if form in PACKED_FORMS:
        return packed_variants(form)
    if form in RECURRENT_FORMS:
        # Spare threads and a cluster; several channels for a thread; and the most threads, with no cluster.
        sizes = {4: (2, 6, 2, 37, 24), 2: (3, 4, 2, 250, 8), 7: (1, 2, 2, 130, 248)}
        name = form.partition(":")[2]
        return [Call(*recurrent_call(name, *size, torch.bfloat16, DEVICE, taps)) for taps, size in sizes.items()]
    if form in WRITE_FORMS:
        return [make(form, 5, width) for width in (22, 128)]
    if form in PAGED_FORMS:
        return [make(form, 3, size, other=keys, heads=(6, 2)) for size, keys in ((24, 37), (64, 1001), (96, 9001))]
    if form == "sample":
        return [make(form, 2, width).replace(top_k=9, top_p=0.8) for width in (5, 9001)]
    if form in test_low_rank.FORMS:
        return [Call(*test_low_rank.call(form, *sizes, DEVICE)) for sizes in ((3, 584, 40, 8), (1, 1152, 2056, 20))]
    # One block, a cluster, and a second launch. Then several tokens.
    calls = [make(form, 2, size, other=keys, heads=(6, 2)) for size, keys in ((24, 37), (64, 1001), (96, 2503))]
    if "latent" not in form:
        op, args, options = test_attention_tokens.call(form.partition(":")[2], (2, 6, 2, 96, 1001), 509, 5, DEVICE)
        calls.append(Call(op, op.signature.bind(*args, **options)))
    return calls


def packed_variants(form):
    """For a lone linear layer also in tiles, with a cluster or with several laps of the ring, and unpacked."""
    sizes = [(1, 4128, 1030), (11 if form in packed_calls.DIRECT else 3, 2080, 46)]
    sizes += [(40, 2080, 131), (300, 1184, 8200), (2100, 96, 46)] * (form == "bias")
    storages = [*packed_calls.STORAGES.values()] * 2
    pairs = zip(storages[PACKED_FORMS.index(form) % 7 :], sizes, strict=False)
    return [Call(*packed_calls.packed_call(form, own, *size, torch.bfloat16, "cuda", count=4)) for own, size in pairs]


def misaligned(tensor):
    """It ends where its allocation does."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def launch_share(number):
    for form in ALL_FORMS[number::SHARES]:
        first, *others = (call.dense() for call in variants(form))
        for call in (first, first.map(misaligned), *others):
            # A parameter's second launch loads it before the wait.
            held = call.map(lambda tensor: torch.nn.Parameter(tensor, requires_grad=False))
            assert call.provider == "cuda"
            held(), held()


def launch_blocks():
    """Ragged sizes, the last with split-KV."""
    with ir.set_priority(["triton"], strict=True):
        for form, (size, keys) in zip(BLOCK_FORMS, ((24, 37), (96, 2503)), strict=True):
            make(form, 2, size, other=keys, heads=(6, 2)).dense()()


def launch_paged():
    """Both providers on whatever the indices may hold."""
    for provider, form in itertools.product(("cuda", "triton"), PAGED_FORMS + WRITE_FORMS):
        call = variants(form)[-1].dense()
        indices = {name: tensor for name, tensor in call.tensors.items() if not tensor.is_floating_point()}
        with ir.set_priority([provider], strict=True):
            call()
            for (name, tensor), reach in itertools.product(indices.items(), (4, 1 << 14, 1 << 31)):
                for _ in range(3):
                    call.replace(**{name: torch.randint_like(tensor, -reach, reach - 1)})()


def launch_faulty():
    @ir.register_op(rowwise=ir.Rowwise("x"))
    def racing(x: Tensor) -> Tensor:
        return x

    source = """auto racing(auto x) {
      __shared__ volatile float mine[128];
      mine[threadIdx.x] = x[0];
      return x + mine[(threadIdx.x + 32) % 128];
    }"""
    providers.cuda.register_stage(racing, source)
    x = torch.ones(4, 1024, device="cuda")
    racing(x)
    racing.impls["cuda"].runner((x,))((x[:1].clone(),))


def sanitize(tool, what):
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=opir_", "--print-limit", "5"]
    # Each tensor is an allocation of its own with a gap after it, so that a step outside it is seen.
    command += ["--padding", "65536"] * (tool == "memcheck")
    command += ["--report-api-errors", "no", sys.executable, "-m", __name__, str(what)]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True, check=False)
    printed = done.stdout + done.stderr
    if "Device not supported" in printed:
        pytest.skip("compute-sanitizer does not run on this machine")
    return int(re.search(r"SUMMARY: (\d+)", printed)[1]), printed


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_every_cuda_kernel_is_clean(tool, share):
    faults, printed = sanitize(tool, share)
    assert faults == 0, printed[:3000]
    assert "kernels ran" in printed, printed[-3000:]
    assert int(re.search(r"(\d+) kernels ran", printed)[1]) >= 3 * len(ALL_FORMS[share::SHARES])


@pytest.mark.parametrize("kernels", ["blocks", "paged"])
def test_attention_stays_within_its_tensors(kernels):
    faults, printed = sanitize("memcheck", kernels)
    assert faults == 0, printed[:3000]
    assert "kernels ran" in printed, printed[-3000:]


@pytest.mark.parametrize(("tool", "finding"), [("memcheck", "Invalid __global__ read"), ("racecheck", "Race reported")])
def test_a_planted_fault_is_found(tool, finding):
    assert finding in sanitize(tool, "faulty")[1]


if __name__ == "__main__":
    with ir.set_priority(["cuda"], strict=True):
        named = {"faulty": launch_faulty, "blocks": launch_blocks, "paged": launch_paged}
        named[sys.argv[1]]() if sys.argv[1] in named else launch_share(int(sys.argv[1]))
    torch.cuda.synchronize()
    print(launch.load.cache_info().currsize, "kernels ran")
