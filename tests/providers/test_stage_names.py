"""Two ops' stages do not clash, whatever they and their helpers are called."""

from tests.helpers import run_python


def test_a_users_op_with_a_built_in_stages_name_and_users_with_the_same_helper():
    code = """
        import torch, opir
        from opir import ir
        from opir.providers.cuda import compiler
        from tests.helpers import randn
        from tests.providers.build_kernels import skeleton_source

        def declare(name, factor):
            @ir.register_op(name=name, rowwise=ir.Rowwise("x", span=1))
            def op(x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
                return (x.float() + factor * residual.float()).to(x.dtype)

            helper = f"constexpr float FACTOR = {factor};"
            stage = f"auto {name}(auto x, auto residual) {{ return widen(x) + widen(residual) * stage::FACTOR; }}"
            opir.providers.cuda.register_stage(op, helper + stage)
            return op

        fused = ir.compose(ir.compose(ir.ops.linear, declare("residual_add", 2)), declare("another_add", 4))
        args = randn(1, 64).round(), randn(8, 64).round(), randn(1, 8).round(), randn(1, 8).round()
        plan = fused.impls["cuda"].kernels.plan(fused.signature.bind(*args))
        print(len(compiler.compile_source(skeleton_source(plan, 90, True), 90)) > 0)
        if torch.cuda.is_available():
            torch.testing.assert_close(fused.impls["cuda"](*args), fused.native(*args), rtol=0, atol=0)
    """
    assert run_python(code).split() == ["True"]


def test_triton_stages_that_share_a_python_name(tmp_path):
    (script := tmp_path / "stages.py").write_text(
        """
import torch, triton, opir
from opir import ir
from opir.providers.triton.language import widen
from tests.providers.build_kernels import triton_ptx

def declare(name):
    @ir.register_op(name=name, rowwise=ir.Rowwise("x", span=1))
    def op(x: torch.Tensor) -> torch.Tensor:
        return x
    return op

@opir.providers.triton.register_stage(first := declare("first"))
@triton.jit
def _(x, width):
    return widen(x) * 3.0

@opir.providers.triton.register_stage(second := declare("second"))
@triton.jit
def _(x, width):
    return widen(x) + 5.0

ptx = triton_ptx(ir.compose(first, second).impls["triton"].kernels.plan((torch.ones(2, 8),)), 90)
print("0f40400000" in ptx, "0f40A00000" in ptx)  # 3.0 and 5.0
"""
    )
    assert run_python(script, TRITON_INTERPRET=None).split() == ["True", "True"]
