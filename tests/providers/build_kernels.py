"""Compiles the kernels for a GPU that need not be there."""

import torch

from opir.providers import cuda, triton
from opir.providers.cuda import parts
from tests.providers.cases import CASES, MORE_CASES, build


def plans(provider):
    """Every case and dtype; narrow, ragged and wide rows in turn."""
    shapes = [(3, 2, 64), (3, 960), (3, 8192)]
    for number, name in enumerate(CASES | MORE_CASES):
        for shift, dtype in enumerate((torch.float16, torch.bfloat16, torch.float32)):
            op, args, options = build(name, shapes[(number + shift) % 3], dtype, "cpu")
            yield op.impls[provider].kernels.plan(op.signature.bind(*args, **options))


def cuda_source(plan, aligned=True):
    from opir.providers.cuda import rows

    code = parts.stages_of(plan.program.ops, cuda.PROVIDER.stages)
    return rows.source(plan.program, rows.choose_geometry(plan), aligned, code)


def skeleton_source(plan, arch, aligned):
    from opir.providers.cuda import attention, indexed, matvec, thin

    code = parts.stages_of(plan.ops, cuda.PROVIDER.stages)
    if plan.skeleton == "matvec":
        return matvec.source(plan.program, matvec.choose_tiling(plan.program, arch), aligned, code)
    if plan.skeleton == "thin":
        return thin.source(plan.program, aligned, code)
    if plan.skeleton == "indexed":
        return indexed.source(plan.program, indexed.choose_tiling(plan.program), aligned, code)
    return attention.source(plan.program, attention.choose_tiling(plan, arch)[0], aligned, code)


def triton_ptx(plan, arch):
    """Needs a process where Triton's interpreter is off."""
    from triton import compile
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from opir.providers.triton import rows

    program, geometry = plan.program, rows.choose_geometry(plan)
    function = rows.kernel(program, geometry, arch, tuple(triton.PROVIDER.stages[op] for op in program.ops))
    names = {
        "float16": "fp16",
        "bfloat16": "bf16",
        "float32": "fp32",
        "float8_e4m3fn": "u8",
        "int8": "i8",
        "int32": "i32",
        "int64": "i64",
    }
    pointers = ["*" + names[str(dtype).removeprefix("torch.")] for dtype in program.pointers]
    signature = {name: "fp32" if name[0] == "f" else "i32" for name in function.arg_names}
    signature.update(zip(function.arg_names, pointers, strict=False))
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(pointers))}
    source = ASTSource(function, signature, attrs=aligned)
    return compile(source, GPUTarget("cuda", arch, 32), rows.launch_options(geometry, arch)).asm["ptx"]
