"""Every kernel compiles for each architecture that it claims, and the top rungs never spill."""

import itertools

import pytest

from kernelsteps.ops.extras import conv
from kernelsteps.ops.gemm import grouped_launch, other_kernels, plans
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.ladder import DEPTHS, LADDER, SUM_TYPES
from kernelsteps.ops.ladders import LADDERS
from kernelsteps.primitives import copy
from kernelsteps.runtime import cards, dtypes, nvrtc, sources
from kernelsteps.runtime.kernel import from_course
from kernelsteps.runtime.spec import macro_options
from tests.support import A100, H100, RTX5090, T4, V100

CARDS = [V100, T4, A100, H100, RTX5090]


def compiler_for(card):
    return nvrtc.find(cards.cuda_majors(card.sm, 13))


def build(rung, dtype, card, *, output=None, compiler=None, more=(), **variant):
    output = output or gemm_ladder.usual_result(dtype)
    options = (*rung.options(dtype, output, **variant), *more)
    compiler = compiler or compiler_for(card)
    kernel = from_course(
        rung.file, rung.name, compiler, card.architecture, options, rung.expressions
    )
    assert "warning #" not in kernel.log
    assert "Potential Performance Loss" not in kernel.log  # ptxas has serialized the wgmmas
    shared = kernel.resources.static_shared_bytes + kernel.constants[rung.shared_bytes]
    assert shared <= card.shared_bytes
    return kernel


def assert_in_registers(kernel):
    assert kernel.resources.registers > 0
    assert (kernel.resources.spilled_bytes, kernel.resources.local_bytes) == (0, 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rung", "dtype", "card"),
    [
        pytest.param(rung, dtype, card, id=f"{rung.name}-{dtype}-{card.architecture}")
        for rung, card in itertools.product(LADDER, CARDS)
        for dtype in rung.types
        if not rung.refuses(dtype, card)
    ],
)
def test_gemm_rungs(rung, dtype, card):
    kernel = build(rung, dtype, card)
    if rung is gemm_ladder.choose("test", dtype, card):
        assert_in_registers(kernel)
        assert_in_registers(build(rung, dtype, card, output=SUM_TYPES[dtype]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rung", "dtype", "tiling"),
    [
        pytest.param(rung, dtype, tiling, id=f"{dtype}-{tiling}")
        for rung in LADDER
        for dtype, tiling in ((t, tiling) for t in rung.types for tiling in rung.tilings_for(t))
        if dtype not in (dtypes.BFLOAT16, dtypes.FP8[1])
    ],
)
def test_every_tiling_in_every_layout(rung, dtype, tiling):
    for along_k in itertools.product(*rung.layouts(dtype)):
        kernel = build(rung, dtype, H100, along_k=along_k, tiling=tiling)
        assert_in_registers(kernel)
        assert [kernel.constants[size] for size in rung.tile] == [tiling.m, tiling.n]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "tile", [(64, 64, 2), (64, 256, 1), (128, 256, 1), (192, 192, 1), (256, 176, 1)], ids=str
)
def test_the_largest_tiles_of_a_plan_leave_registers_for_a_bias_and_gelu(tile):
    fused = "-DACTIVATION=gelu", "-DBIAS=__half", "-DBIAS_BY_ROW=0", "-DBIAS_BY_COLUMN=1"
    rung, schedule = other_kernels.ANY_SHAPE, plans.Schedule(*tile)
    for more in ((), fused):
        kernel = build(rung, dtypes.FLOAT16, H100, tiling=schedule, more=more)
        assert_in_registers(kernel)
        assert "Potential Performance Loss" not in kernel.log


@pytest.mark.thorough
@pytest.mark.parametrize("tile", [(128, 256, 1), (192, 192, 1), (256, 128, 1)], ids=str)
def test_they_also_leave_registers_for_scales_and_for_the_producers_of_any_layout(tile):
    rung, schedule = other_kernels.ANY_SHAPE, plans.Schedule(*tile)
    scales = {"output": dtypes.FLOAT32, "more": ("-DEPILOGUE=Scales",)}
    assert_in_registers(build(rung, dtypes.INT8, H100, tiling=schedule, **scales))
    assert_in_registers(build(rung, dtypes.FLOAT16, H100, along_k=(False, False), tiling=schedule))


@pytest.mark.thorough
@pytest.mark.parametrize("rung", [rung for rung in LADDER if rung.pipelined], ids=lambda r: r.name)
def test_each_depth_takes_more_shared_memory(rung):
    kernels = [build(rung, next(iter(rung.types)), H100, stages=stages) for stages in DEPTHS]
    two, three, four = (kernel.constants[rung.shared_bytes] for kernel in kernels)
    assert two < three < four


@pytest.mark.thorough
@pytest.mark.parametrize("card", [T4, A100, H100], ids=lambda card: card.architecture)
def test_with_a_cuda_12_driver(card):
    for rung in LADDER:
        for dtype in (dtype for dtype in rung.types if not rung.refuses(dtype, card)):
            kernel = build(rung, dtype, card, compiler=nvrtc.find((12,)))
            if rung is gemm_ladder.choose("test", dtype, card):
                assert_in_registers(kernel)


@pytest.mark.thorough
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.architecture)
def test_the_small_kernels(card):
    specs = [rung for name in ("fill", "arange", "mul") for rung in LADDERS[name]]
    for spec, dtype in itertools.product([*specs, copy.COPY], dtypes.ALL):
        options = macro_options(ELEMENT=dtype, OUTPUT=dtype)
        target = compiler_for(card), card.architecture
        assert_in_registers(from_course(spec.file, spec.name, *target, options))


@pytest.mark.thorough
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.architecture)
def test_the_kernels_beside_the_ladder(card):
    half, fused = dtypes.FLOAT16, ("-DEPILOGUE=Fused", "-DACTIVATION=gelu", "-DBIAS=float")
    fused += ("-DBIAS_BY_ROW=0", "-DBIAS_BY_COLUMN=1")
    tunable = other_kernels.tunable(half, card)
    for rung in (*other_kernels.GEMV_LADDER, tunable, gemm_ladder.choose("test", half, card)):
        tiling = rung.tilings[0] if rung.tilings else None
        assert_in_registers(build(rung, half, card, tiling=tiling, more=fused))

    tiling = gemm_tilings.WGMMA[0] if card is H100 else tunable.tilings[0]
    others = conv.CONV2D, conv.CHANNELS_LAST, other_kernels.SUM_PARTS, *grouped_launch.LADDER
    for rung in (rung for rung in others if not rung.refuses(half, card)):
        options = tunable.options(half, half, tiling=tiling)
        kernel = from_course(rung.file, rung.name, compiler_for(card), card.architecture, options)
        assert_in_registers(kernel)
        assert "Potential Performance Loss" not in kernel.log


def test_a_spill_is_noticed(edit):
    rung = gemm_ladder.named("test", "gemm_warp_tiles")
    edit(rung.file, "__launch_bounds__(kThreads, 2)", "__launch_bounds__(kThreads, 4)")
    with pytest.raises(AssertionError):
        assert_in_registers(build(rung, dtypes.FLOAT32, T4))


def test_an_edited_tile_size_changes_the_geometry(edit):
    rung = gemm_ladder.named("test", "gemm_register_tiles")
    assert build(rung, dtypes.FLOAT32, T4).constants["kThreads"] == 256
    edit(rung.file, "kTileM = 128", "kTileM = 64")
    constants = build(rung, dtypes.FLOAT32, T4).constants
    assert (constants["kTileM"], constants["kThreads"]) == (64, 128)


def test_every_kernel_file_is_a_rung():
    files = {
        path.relative_to(sources.BUNDLED).as_posix()
        for path in sources.BUNDLED.glob("step*/**/*.cu")
        if path.parent.name
        not in ("exercises", "solutions", "bridge_to_work", ".ipynb_checkpoints")
    }
    assert files == {rung.file for ladder in LADDERS.values() for rung in ladder}
