"""A name that a user chooses ends up in schemas, generated source and paths. It works, or is refused whole."""

# ruff: noqa: F811
import functools
import inspect
import json
import pickle

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import opir
from opir import OpirError, ir, providers
from opir.ir import ops, registry
from opir.lowering import FusionPass, LoweringPass
from tests.helpers import DEVICE, add_marked, assert_identical, randn, run_passes, run_python, scale_op, unique
from tests.ir.fixtures import forget_new_ops, install  # noqa: F401

HOSTILE = ["", "a b", "a-b", "1a", "a/b", "../a", "..", "a.b", "a::b", "a;b", 'a"b', "a'b", "a\nb", "a\n", "a\0", "é"]
LONG = "long" * 300
AWKWARD = ["class", "lambda", "async", "None", "NoneType", "int", "auto", "torch", "_a", "a_", "a__b", LONG]
X = torch.ones(2, device=DEVICE)


def double(x: Tensor) -> Tensor:
    return x * 2


def registered():
    return {op.name: list(op.impls) for op in registry.all_ops()}, list(torch.ops.opir)


def assert_refused(call, message):
    before = registered()
    with pytest.raises(OpirError, match=message):
        call()
    assert registered() == before


def assert_double_in_every_way(calls):
    """Eagerly, as lowered ops, and in the backward of each."""

    def model(x):
        return [call(x) for call in calls]

    x = X.clone().requires_grad_()
    for results in (model(X), model(x), run_passes(model, [LoweringPass()], x)[0]):
        assert [result.tolist() for result in results] == [[2, 2]] * len(calls)
        if results[0].requires_grad:
            assert [torch.autograd.grad(result.sum(), x)[0].tolist() for result in results] == [[2, 2]] * len(calls)


@pytest.mark.parametrize("name", [*HOSTILE, "__a", 5, b"a"], ids=repr)
def test_a_bad_op_or_provider_name(name):
    assert_refused(lambda: ir.register_op(name=name)(double), "cannot name an op.*ASCII letters")
    assert_refused(lambda: ops.rms_norm.register_impl(name), "cannot name a provider.*ASCII letters")
    impl = ir.Impl(ops.rms_norm.signature, name, ops.rms_norm.native)
    assert_refused(lambda: ops.rms_norm.add_impl(impl), "cannot name a provider")


@pytest.mark.parametrize("name", ["name", "_dir"])
def test_an_op_name_that_pytorch_has_taken(name):
    assert_refused(lambda: ir.register_op(name=name)(double), "is taken. Choose another name")


@triton.jit
def _double(x, width: tl.constexpr):
    return x * 2


@pytest.fixture
@functools.cache
def awkward_ops():
    return [ir.register_op(name=name, rowwise=ir.Rowwise("x", span=1, epilogue=True))(double) for name in AWKWARD]


def test_keywords_and_long_names_work_for_ops_and_providers(awkward_ops, tmp_path):
    assert_double_in_every_way(awkward_ops)
    for op in awkward_ops:
        op.register_impl(op.name, backward=lambda grad, x: [grad * 2])(double)
    with ir.set_priority(AWKWARD, strict=True):
        assert_double_in_every_way(awkward_ops)
        config = opir.CompilationConfig(splitting_ops=["opir::class", awkward_ops[1]], dump_dir=tmp_path)
        compiled = opir.compile(lambda x: [op(x) for op in awkward_ops], config, fullgraph=True)
        with opir.compilation_counter.expect(num_piecewise_graphs_seen=2):
            assert_identical(compiled(X), [X * 2] * len(AWKWARD))
    assert opir.selected_impls(compiled) == {name: {name: name} for name in AWKWARD}


@pytest.mark.skipif("triton" not in ops.rms_norm.supported_providers(), reason="needs Triton")
def test_keywords_and_long_names_work_in_a_generated_triton_kernel(awkward_ops):
    first, second = awkward_ops[0], awkward_ops[-1]
    for op in (first, second):
        providers.triton.register_stage(op)(_double)
    fused, x = ir.compose(first, second), randn(2, 8, dtype=torch.float32)
    assert_identical(fused.impls["triton"](x), x * 4)


def test_a_cuda_stage_named_by_a_keyword_gives_the_compilers_message(awkward_ops):
    compiler = pytest.importorskip("opir.providers.cuda.compiler")
    from opir.providers.cuda import parts, rows

    def build(name):
        op, code = registry.find(name), f"auto {name}(auto x) {{ return widen(x) * 2.f; }}"
        plan = providers.cuda.PROVIDER.impl_for(op).kernels.plan((randn(2, 8),))
        stages = ((op, parts.StageSource(code, name)),)
        return compiler.compile_source(rows.source(plan.program, rows.choose_geometry(plan), True, stages), 90)

    assert build(LONG).startswith(b"\x7fELF")
    with pytest.raises(OpirError, match=r"(?s)does not compile.*auto class"):
        build("class")


def with_parameter(name, annotation=Tensor, default=inspect.Parameter.empty):
    """Doubles its first argument, if the second has its default."""

    def function(x, given=default):
        return x * (2 if annotation is Tensor or repr(given) == repr(default) else 9)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter("x", kind, annotation=Tensor)] * (annotation is not Tensor)
    parameters.append(inspect.Parameter(name, kind, annotation=annotation, default=default))
    function.__signature__ = inspect.Signature(parameters, return_annotation=Tensor)
    return ir.register_op(name=unique("odd"))(function)


@pytest.mark.parametrize("name", ["é", "NoneType", "Ellipsis", "__debug__"])
def test_a_bad_parameter_name(name):
    assert_refused(lambda: with_parameter(name), f"'{name}' cannot name a parameter.*Rename it")


def test_awkward_parameter_names_and_defaults_work():
    names = ["_type", "_plain", "type", "self", "int", "Tensor", "bind", "__x", LONG]
    defaults = ['a"b', "a'b", "a\nb", "a\\tb", "é", ") -> (", float("inf")]
    assert_double_in_every_way(
        [*map(with_parameter, names), *(with_parameter("given", type(default), default) for default in defaults)]
    )


def test_a_parameter_named_tensor_is_not_taken_for_one():
    def function(Tensor: int) -> Tensor: ...

    assert_refused(lambda: ir.register_op(function), "no Tensor parameter")


def test_a_composed_name_may_be_taken(native):
    first, second = (ir.register_op(name=unique("rows"), rowwise=ir.Rowwise("x", 1, True))(double) for _ in "ab")
    theirs = ir.register_op(name=f"{first.name}__{second.name}")(double)
    results, backend = run_passes(lambda x: (second(first(x)), theirs(x)), [FusionPass(), LoweringPass()], X)
    assert_identical(results, (X * 4, X * 2))
    assert [selection.op for selection in backend.report.selections] == [f"{theirs.name}_other", theirs.name]


def test_a_composed_parameter_name_may_be_taken():
    @ir.register_op
    def clash(x: Tensor, factor: float = 1.0, clash_factor: float = 1.0) -> Tensor:
        return x * factor + clash_factor

    scale = scale_op()
    fused = ir.compose(clash, scale)
    assert fused.signature.names == ("x", "clash_factor_", "clash_factor", f"{scale.name}_factor")
    assert fused(X, clash_factor_=3.0, clash_factor=5.0).tolist() == [16, 16]


def test_ops_and_providers_whose_names_join_alike_stay_apart():
    short = scale_op()
    long = ir.register_op(name=f"{short.name}__b")(short.native)
    add_marked(short, "b__c", 1)
    add_marked(long, "c", 2)
    x = X.clone().requires_grad_()
    with ir.set_priority(["b__c", "c"]), ir.enable_torch_wrap(False):
        assert (short(x)[0], long(x)[0]) == (3, 4)


@pytest.mark.parametrize("name", [*HOSTILE, "yield", "x" * 5000], ids=lambda name: repr(name)[:12])
def test_an_unknown_name_in_a_priority_or_among_the_splitting_ops(name, tmp_path):
    def from_file(lists):
        (tmp_path / "tuned.json").write_text(json.dumps({"format_version": 1, "device": None, "priority": lists}))
        return opir.CompilationConfig(priority=tmp_path / "tuned.json")

    for lists in ({name: ["native"]}, {f"rms_norm__{name}": ["native"]}, {"rms_norm": [name]}):
        for use in (from_file, lambda lists: ir.set_priority(**lists)):
            with pytest.raises(OpirError, match=r"(no op|no provider).*Choose from"):
                use(lists)
    for given in (name, f"opir::{name}"):
        with pytest.raises(OpirError, match="Name a torch op"):
            opir.Backend(opir.CompilationConfig(splitting_ops=[given]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ir.set_priority([["native"]]), "Give each provider's name"),
        (lambda: opir.CompilationConfig(priority={5: ["native"]}), "no op 5"),
        (lambda: opir.CompilationConfig(priority="a\0.json"), "Give a file"),
        (lambda: opir.CompilationConfig(cache_dir="a\0"), "Pass a path"),
        (lambda: opir.Backend(tag=5), "Pass a str"),
        (lambda: opir.set_model_tag(b"a"), "Pass a str"),
    ],
)
def test_what_is_no_name_at_all(call, message):
    assert_refused(call, message)


def test_any_tag_is_dumped_inside_the_folder(tmp_path):
    op, tags = scale_op(), [*HOSTILE, str(tmp_path / "outside"), "\ud800", LONG]
    add_marked(op, "a", 1)
    config = opir.CompilationConfig(dump_dir=tmp_path / "deep" / "dump", priority=["a"])
    for tag in tags:
        torch.compiler.reset()
        torch.compile(lambda x: op(x), backend=opir.Backend(config, tag=tag))(X)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {config.dump_dir}
    assert sorted(json.loads(path.read_text())["tag"] for path in files if path.suffix == ".json") == sorted(tags)
    assert len({path.read_text() for path in files if path.suffix == ".py"}) == 1


@pytest.mark.parametrize("name", ["a/../b", 'a"b', "é"])
def test_a_plugin_with_a_bad_provider_name_is_left_out_whole(install, name, caplog):
    op = scale_op()
    plugin = install(op, f"add()\nadd({name!r})")
    with ir.set_priority([plugin]):
        assert op(X).tolist() == [2, 2]
    assert list(op.impls) == ["native"]
    assert "cannot name a provider" in caplog.text


def test_a_plugins_own_name_reaches_nothing(install, tmp_path):
    op = scale_op()
    plugin = install(op, "add()")
    (tmp_path / f"{plugin}-1.dist-info/entry_points.txt").write_text(f"[opir.providers]\n../a'b\" = {plugin}\n")
    with ir.set_priority([plugin], strict=True):
        assert run_passes(lambda x: op(x), [LoweringPass()], X)[0].tolist() == [8, 8]


def test_a_pickle_keeps_a_users_op_and_the_built_in_one_of_that_name_apart(tmp_path):
    (tmp_path / "their_ops.py").write_text(
        "import torch, opir\n@opir.ir.register_op\ndef gelu(x: torch.Tensor) -> torch.Tensor: return x * 3\n"
    )
    theirs = b"copir.ir.registry\nfind\n(Vgelu\ntR."
    with pytest.raises(OpirError, match="no op of yours named 'gelu'"):
        pickle.loads(theirs)
    (info := tmp_path / "their_ops-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: their_ops\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opir.providers]\ntheir_ops = their_ops\n")
    code = f"""
        import pickle, sys, torch, opir
        sys.path.append({str(tmp_path)!r})
        theirs, built_in, x = pickle.loads({theirs!r}), pickle.loads({pickle.dumps(ir.ops.gelu)!r}), torch.ones(1)
        print(theirs(x).item(), torch.ops.opir.gelu(x).item(), round(built_in(x).item(), 2), built_in.name)
    """
    assert run_python(code).split() == ["3.0", "3.0", "0.84", "builtin_gelu"]
