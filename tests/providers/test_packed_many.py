"""Many rows times a packed weight: the tiled product, the kernel that unpacks, and the dense product after that."""

import attrs
import pytest
import torch

import opir
from opir import ir
from opir.dispatch import table
from opir.dispatch.impl import KernelFailure
from opir.ir import ops
from opir.ir.operands import Decline
from opir.providers import cuda
from opir.providers.cuda import compiler, parts, tiled, unpack
from opir.providers.skeletons import many
from opir.providers.skeletons.many import TiledKernels, UnpackFirstKernels, UnpackKernels
from opir.providers.skeletons.matvec import MatvecKernels
from tests.faults.forms import Call, placed
from tests.helpers import DEVICE, assert_identical, without_inductor
from tests.providers.packed_calls import STORAGES, Storage, assert_as_exact_as_eager, packed_call

BF16, FP16 = torch.bfloat16, torch.float16
INT4, ZEROS = STORAGES["int4"], STORAGES["int4 in 32 with zeros"]
MORE_STORAGES = STORAGES | {"int4 in 96": Storage("int4", 96, zeros=True), "int4 in 256 by 8": Storage("int4", 256, 8)}
needs_sm90 = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")


def product(storage, rows, depth=256, width=48, dtype=BF16, device=DEVICE):
    return Call(*packed_call("bias", storage, rows, depth, width, dtype, device))


def skeleton_of(call):
    assert call.provider == "cuda"
    return type(call.op.impls["cuda"].kernels.serving(call.args))


def unpacking(storage, shape, dtype, device=DEVICE):
    op = storage.op("unpack")
    return Call(op, op.signature.bind(**storage.weight(shape, dtype, device), dtype=dtype))


def assert_waits_first(ptx, *accesses):
    assert "ld.global.nc" not in ptx
    assert 0 < ptx.index("griddepcontrol.wait") < min(map(ptx.index, ("ld.global", "st.global", *accesses)))


@pytest.mark.parametrize(("number", "storage"), list(enumerate(STORAGES)))
def test_the_tiled_kernel_builds_and_waits_before_it_touches_memory(number, storage):
    call = product(STORAGES[storage], 20, 256 + number % 2 * 32, 48 + number % 3, (BF16, FP16)[number % 2], "cpu")
    program = tiled.program_of(TiledKernels(cuda.PROVIDER, call.op).plan(call.args), 132)
    program = attrs.evolve(program, tiling=tiled.Tiling(*tiled._BLOCKS[number % 6], cluster=1 + number % 2))
    source = tiled.source(program, parts.stages_of([call.op], cuda.PROVIDER.stages))
    assert_waits_first(compiler.compile_source(source, tiled.ARCHITECTURE, ptx=True).decode(), "cp.async.bulk")


@pytest.mark.parametrize(("storage", "vector"), [("int4 in 32 with zeros", 4), ("mxfp4", 1), ("fp8_block", 8)])
def test_the_unpacking_kernel_builds_and_waits_before_it_touches_memory(storage, vector):
    call = unpacking(STORAGES[storage], (2, 46, 160), BF16, "cpu")
    decoding = UnpackKernels(cuda.PROVIDER, call.op).plan(call.args).decoding
    source = unpack.source(decoding, 46, 160, vector, parts.stages_of([call.op], cuda.PROVIDER.stages))
    assert_waits_first(compiler.compile_source(source, 90, ptx=True).decode())
    assert storage == "fp8_block" or compiler.compile_source(source, 80)


@needs_sm90
@pytest.mark.parametrize(
    ("rows", "depth", "storage", "skeleton"),
    [
        (16, 256, INT4, MatvecKernels),
        (17, 256, INT4, TiledKernels),
        (many.MAX_TILED_ROWS, 256, INT4, TiledKernels),
        (many.MAX_TILED_ROWS + 1, 256, INT4, UnpackFirstKernels),
        (17, 264, INT4, UnpackFirstKernels),
        (2, 256, Storage("int4", 16), UnpackFirstKernels),
    ],
)
def test_the_first_skeleton_that_takes_a_call_serves_it(cuda_or_stand_in, rows, depth, storage, skeleton):
    call = product(storage, rows, depth)
    assert skeleton_of(call) is skeleton
    assert_as_exact_as_eager(call.op, call.args, call())


@pytest.mark.parametrize(
    ("depth", "dtype", "reason"), [(256, torch.float32, "not to torch.float32"), (260, BF16, "multiple of 8 long")]
)
def test_what_no_skeleton_takes_is_declined(cuda_or_stand_in, depth, dtype, reason):
    call = product(INT4, 40, depth, dtype=dtype)
    assert reason in call.op.impls["cuda"].accepts(call.args).reason
    assert call.provider == "native"


def test_fp8_is_not_unpacked_on_a_gpu_without_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    call = unpacking(STORAGES["fp8_block"], (8, 128), BF16, "cpu")
    kernels = UnpackKernels(cuda.PROVIDER, call.op)
    with pytest.raises(Decline, match="sm_89"):
        kernels.check(kernels.plan(call.args), torch.device("cuda"))


@pytest.mark.parametrize("rows", [40, many.MAX_TILED_ROWS + 1])
def test_in_place_takes_what_only_the_later_skeletons_take(cuda_or_stand_in, rows):
    call = product(INT4, rows, 32, 32)
    call = call.replace(bias=placed(call.tensors["bias"], step=2))
    expected = call()
    call.op.inplace(*call.args)
    assert_identical(call.tensors["x"], expected)


def test_unpacking_joins_no_other_op(cuda_or_stand_in):
    op = ir.compose(ops.int4_unpack, ops.silu)
    args = op.signature.bind(**INT4.weight((8, 256), BF16, DEVICE))
    assert "cannot join" in op.impls["cuda"].accepts(args).reason


@needs_sm90
def test_the_next_skeleton_takes_over_from_a_kernel_that_failed(cuda_or_stand_in, monkeypatch):
    monkeypatch.setattr(cuda.PROVIDER, "failures", {})
    call, failure = product(INT4, 40), KernelFailure("it does not load")
    call.op.impls["cuda"].kernels.give_up(call.args, failure)
    assert skeleton_of(call) is UnpackFirstKernels
    call.op.impls["cuda"].kernels.give_up(call.args, failure)
    assert isinstance(call.op.impls["cuda"].accepts(call.args), KernelFailure)


@pytest.mark.parametrize("form", ["up", "slots", "down"])
@pytest.mark.parametrize("storage", ["int4 in 32 with zeros", "mxfp4", "fp8_block"])
def test_experts_of_many_tokens_are_unpacked_for_the_grouped_product(cuda_or_stand_in, storage, form):
    op, args = packed_call(form, STORAGES[storage], 40, 160, 24, BF16, DEVICE, count=6)
    first = op._members[0]
    call = Call(first, tuple(args[op.signature.names.index(name)] for name in first.signature.names))
    call.tensors["indices"][3, 1] = -1
    assert skeleton_of(call) is UnpackFirstKernels
    assert_as_exact_as_eager(call.op, call.args, call())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_of_many_rows_is_lowered_to_cuda(cuda_or_stand_in, dynamic):
    up, down = (
        opir.layers.PackedLinear.from_linear(
            torch.nn.Linear(*sizes, bias=False, dtype=BF16, device=DEVICE), "int4", group_size=128
        )
        for sizes in ((256, 512), (256, 256))
    )

    def model(x):
        return x + down(ops.silu_and_mul(up(x)))

    backend = opir.Backend()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    with without_inductor(), torch.no_grad():
        for rows in (40, 3, many.MAX_TILED_ROWS + 1) if dynamic else (40,):
            x = torch.randn(rows, 256, dtype=BF16, device=DEVICE)
            result = compiled(x)
            with ir.set_priority(["native"]):
                assert (result - model(x)).norm() < 0.005 * x.norm()
    (report,) = backend.reports
    products = [chosen for chosen in report.selections if "int4_linear" in chosen.op]
    assert [chosen.candidates[0] for chosen in products] == ["cuda"] * 2
    assert dynamic or [(chosen.op, chosen.provider) for chosen in products] == [("int4_linear", "cuda")] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    "storage", ["int4", "int4 in 32 with zeros", "int4 in 96", "int4 in 256 by 8", "mxfp4", "fp8_block"]
)
def test_unpacking_gives_the_bits_that_native_gives(storage, dtype):
    for shape in (3, 131, 328), (1, 8):
        call = unpacking(MORE_STORAGES[storage], shape, dtype)
        moved = call.map(lambda tensor: placed(tensor, offset=1, gap=3))
        assert (call.provider, moved.provider) == ("cuda", "cuda")
        assert_identical([call(), moved()], [call.op.native(*call.args)] * 2)


@pytest.mark.gpu
@needs_sm90
@pytest.mark.parametrize("storage", MORE_STORAGES)
def test_both_paths_are_as_exact_as_eager_and_repeat_their_bits(storage):
    shapes = (17, 2880, 300, BF16), (300, 1056, 131, FP16), (many.MAX_TILED_ROWS + 1, 576, 46, BF16)
    for shape, skeleton in zip(shapes, (TiledKernels, TiledKernels, UnpackFirstKernels), strict=True):
        call = product(MORE_STORAGES[storage], *shape)
        assert skeleton_of(call) is skeleton
        assert_as_exact_as_eager(call.op, call.args, result := call())
        assert_identical(call(), result)


@pytest.fixture
def force_tiling(monkeypatch):
    def force(*tiling):
        monkeypatch.setattr(tiled, "choose_tiling", lambda *_: tiled.Tiling(*tiling))
        table.forget_orders()

    yield force
    table.forget_orders()


@pytest.mark.gpu
@needs_sm90
@pytest.mark.parametrize("cluster", [1, 3, 8])
@pytest.mark.parametrize("block", tiled._BLOCKS)
def test_every_tiling_multiplies_by_the_very_weights_that_native_unpacks(force_tiling, block, cluster):
    """Rows of the identity pick out single weights."""
    force_tiling(*block, cluster)
    storage = STORAGES["fp8_block"] if cluster == 3 else ZEROS
    given, op = storage.weight((300, 1312), BF16, "cuda"), storage.op("linear")
    calls = [Call(op, op.signature.bind(x, **given)) for x in torch.eye(1312, dtype=BF16, device="cuda").chunk(4)]
    assert skeleton_of(calls[0]) is TiledKernels
    assert torch.equal(torch.cat([call() for call in calls]).t(), storage.op("unpack").native(**given))


@pytest.mark.gpu
@needs_sm90
@pytest.mark.parametrize("place", [{"offset": 1}, {"gap": 16}, {"gap": 3}, {"step": 2}], ids=str)
def test_tensors_off_alignment_and_between_nans_give_the_same_bits(place):
    call = product(ZEROS, 40, 160)
    moved = call.map(lambda tensor: placed(tensor, **place))
    assert skeleton_of(moved) is TiledKernels
    assert_identical(moved(), call())


@pytest.mark.gpu
@needs_sm90
def test_the_codes_past_the_end_of_a_row_count_for_nothing():
    """A code of 0 would overflow float16 with this scale."""
    weight = torch.full((8, 16), 0x98, dtype=torch.uint8, device="cuda")
    scale, x = torch.full((8, 1), 1e4, dtype=FP16, device="cuda"), torch.eye(32, dtype=FP16, device="cuda")
    call = Call(ops.int4_linear, ops.int4_linear.signature.bind(x, weight, scale))
    assert skeleton_of(call) is TiledKernels
    assert call()[:, 0].tolist() == [0, 1e4] * 16


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "rows"), [("bias", 64), ("bias", many.MAX_TILED_ROWS + 1), ("down", 64)])
def test_a_cuda_graph_replays_on_new_values(form, rows):
    call, new = (Call(*packed_call(form, ZEROS, rows, 512, 256, BF16, "cuda")) for _ in range(2))
    assert call.provider == "cuda"
    expected, graph = new(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    for name, tensor in call.tensors.items():
        tensor.copy_(new.tensors[name])
    graph.replay()
    assert_identical(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [64, many.MAX_TILED_ROWS + 1])
def test_a_chain_of_overlapping_launches_gives_the_bits_of_one_at_a_time(rows):
    call = product(INT4, rows, 2048, 2048)

    def chain(between):
        x = call.tensors["x"]
        for _ in range(20):
            x = call.replace(x=x)()
            between()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert_identical(result, expected)
