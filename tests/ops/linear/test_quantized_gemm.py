"""ks.quantized_gemm gives the right answer for every quant_type, rung, layout and shape."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.bench.suites import scaled
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.ladder import RACED_TYPES
from kernelsteps.ops.linear import launch, layer, scaled_ladder
from kernelsteps.ops.linear.scaled_ladder import FEW_ROWS, LADDER, WGMMA
from kernelsteps.quant import narrow
from kernelsteps.quant.narrow import QUANT_TYPES
from kernelsteps.runtime import dtypes, gpu
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.kernel import from_course
from tests.ops.linear.test_linear import require
from tests.ops.test_compilation import CARDS, assert_in_registers, build, compiler_for
from tests.support import (
    H100,
    T4,
    V100,
    assert_equal,
    compiler_of,
    exact,
    kernel_names,
    torch_device,
)

every_type = pytest.mark.parametrize("quant_type", QUANT_TYPES)
FORMS = [(4, dtypes.INT8), (8, dtypes.INT8), (4, dtypes.FLOAT16), (8, dtypes.FLOAT16)]


@pytest.fixture(autouse=True)
def _tensor_cores():
    require(FEW_ROWS)


def operands(m, n, k, quant_type):
    """Whole numbers that use all their bits, and scales that keep the product exact."""
    kind, draw = QUANT_TYPES[quant_type], np.random.default_rng(0).integers
    a_limit, b_limit = (128 if kind.activation_bits == 8 else 8), 2 ** (kind.weight_bits - 1)
    a = draw(-a_limit, a_limit, (m, k)).astype(kind.activation_types[0].numpy)
    b = draw(-b_limit, b_limit, (k, n), np.int8)
    return a, b, *(np.ldexp(np.float32(1), draw(-8, -3, size)) for size in (m, n))


def product(a, b, scales_a, scales_b):
    return exact(a, b) * scales_a[:, None] * scales_b


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rung", "dtype"),
    [pytest.param(r, t, id=f"{r.name}-{t}") for r in LADDER for t in r.types if t in RACED_TYPES],
)
def test_random_values_are_within_their_bound(rung, dtype):
    require(rung, dtype)
    problem = scaled.ScaledProblem((37, 141, 301), dtype)
    verdict = problem.check(rung.name) if rung is FEW_ROWS else problem.attempt(rung.name)
    assert verdict.passed, verdict.detail


@pytest.mark.thorough
@every_type
@given(st.integers(0, 140), st.integers(0, 80), st.integers(0, 300), st.booleans())
def test_any_shape(quant_type, m, n, k, prepare):
    a, b, *scales = operands(m, n, k, quant_type)
    weights = ks.prepare_weights(b, quant_type) if prepare else b
    c = ks.quantized_gemm(a, weights, *scales, quant_type=quant_type)
    assert c.dtype == (np.float32 if a.dtype == np.int8 else a.dtype)
    assert_equal(c, product(a, b, *scales))


@pytest.mark.parametrize(
    ("dtype", "quant_type"), [(dtypes.BFLOAT16, "w8a16"), (dtypes.INT8, "w8a8")]
)
def test_the_usual_result_does_not_overflow(dtype, quant_type):
    require(FEW_ROWS, dtype)
    a, b = np.full((2, 64), 64, dtype.numpy), np.full((64, 8), 64, np.int8)
    assert ks.quantized_gemm(a, b, quant_type=quant_type)[0, 0] == 64**3


@pytest.mark.thorough
@pytest.mark.parametrize("tiling", FEW_ROWS.tilings, ids=str)
def test_every_tiling(tiling):
    forced = dataclasses.replace(FEW_ROWS, tiling=lambda shape, card: tiling)
    a, b, *scales = operands(tiling.tokens + 3, tiling.rows + 20, 4300, "w4a8")
    c = ks.quantized_gemm(a, b, *scales, quant_type="w4a8", kernel=forced)
    assert_equal(c, product(a, b, *scales))
    for bits, dtype in FORMS:
        options = f"-DBITS={bits}", f"-DELEMENT={dtype.c_name}", *forced.options((1, 1, 1), H100)
        assert_in_registers(
            from_course(forced.file, forced.name, compiler_of(13), "sm_90a", options)
        )


@pytest.mark.thorough
@pytest.mark.parametrize("tiling", WGMMA.tilings, ids=str)
def test_every_tiling_for_wgmma(tiling):
    """K goes round the ring, unless it is divided. The tilings take turns with the types."""
    require(WGMMA)
    turn = WGMMA.tilings.index(tiling)
    quant_type, dtype = (
        ("w8a16", "w4a16")[turn % 2],
        (dtypes.FLOAT16, dtypes.BFLOAT16)[turn // 2 % 2],
    )
    forced = dataclasses.replace(WGMMA, tiling=lambda shape, card: tiling)
    m, n, k = (tiling.tokens + 3, tiling.rows + 20, 760) if tiling.split == 1 else (70, 37, 300)
    a, b, *scales = operands(m, n, k, quant_type)
    with watching() as launches:
        c = ks.quantized_gemm(
            a.astype(dtype.numpy), b, *scales, quant_type=quant_type, kernel=forced
        )
    assert_equal(c, product(a, b, *scales))
    kernel = launches[-1].kernel
    assert_in_registers(kernel)
    assert "Potential Performance Loss" not in kernel.log  # ptxas has serialized the wgmmas


@pytest.mark.parametrize("quant_type", ["w8a16", "w4a16"])
def test_many_16_bit_rows_take_one_launch(quant_type):
    require(WGMMA)
    a, b, *scales = operands(65, 20, 72, quant_type)
    prepared = ks.prepare_weights(b, quant_type)
    with watching() as launches:
        c = ks.quantized_gemm(a, prepared, *scales, quant_type=quant_type)
    assert kernel_names(launches) == [WGMMA.name]
    assert_equal(c, product(a, b, *scales))


@pytest.mark.thorough
def test_wgmma_on_views_and_without_scales_or_k():
    require(WGMMA)
    a, b, *scales = operands(24, 40, 45, "w8a16")
    room = np.full((25, 50), np.nan, np.float32)
    for c in (
        room[:24, 1:41],
        room[:24, :40].copy("F"),
        room.copy().ravel()[1:961].reshape(24, 40),
    ):
        ks.quantized_gemm(np.asfortranarray(a), b, *scales, c, kernel=WGMMA.name)
        assert_equal(c, product(a, b, *scales))
    assert np.isnan(room).sum() == room.size - c.size
    assert_equal(ks.quantized_gemm(a[:1], b, dtype="float32", kernel=WGMMA.name), exact(a[:1], b))
    empty = np.zeros((70, 0), np.float16), ks.prepare_weights(b[:0])
    assert_equal(ks.quantized_gemm(*empty), np.zeros((70, 40)))


@pytest.mark.thorough
@pytest.mark.parametrize("other", CARDS[1:], ids=lambda other: other.architecture)
def test_the_kernels_compile_for_every_card(other):
    for rung in (narrow.NARROW, narrow.WIDEN, FEW_ROWS):
        kernel = from_course(rung.file, rung.name, compiler_for(other), other.architecture)
        assert "warning #" not in kernel.log
        assert_in_registers(kernel)
    for dtype in (dtypes.INT8, dtypes.FLOAT16):
        rung = gemm_ladder.choose("test", dtype, other)
        more = ("-DEPILOGUE=Scales",)
        assert_in_registers(build(rung, dtype, other, output=dtypes.FLOAT16, more=more))


@pytest.mark.thorough
@pytest.mark.parametrize("kernel", [None, FEW_ROWS.name])
@pytest.mark.parametrize("quant_type", ["w4a8", "w8a16"])
def test_views_in_and_out(quant_type, kernel):
    a, b, scales_a, scales_b = operands(24, 40, 48, quant_type)
    expected = product(a, b, scales_a, scales_b)
    odd = np.asfortranarray(a), b[::-1].copy()[::-1], scales_a.astype("f2")[:, None]
    odd += (scales_b.astype("f8").repeat(2)[::2],)
    for dtype in ("float16", "bfloat16", "float32"):
        room = np.full((50, 50), np.nan, dtypes.parse("", dtype).numpy)
        for c in (room[:24, 1:41], room[:24, :40].copy("F"), room[:24, :40].copy()):
            assert ks.quantized_gemm(*odd, c, quant_type=quant_type, kernel=kernel) is c
            assert_equal(c, expected)
        assert np.isnan(room).sum() == room.size - expected.size


@pytest.mark.parametrize("kernel", [None, FEW_ROWS.name])
def test_either_scale_may_be_left_out(kernel):
    a, b, rows, cols = operands(9, 20, 64, "w8a8")
    for given_rows, given_cols in ((None, None), (rows, None), (None, cols)):
        c = ks.quantized_gemm(
            a, b, given_rows, given_cols, quant_type="w8a8", dtype="float32", kernel=kernel
        )
        scales = (np.ones(n) if s is None else s for s, n in ((given_rows, 9), (given_cols, 20)))
        assert_equal(c, product(a, b, *scales))


@every_type
def test_sums_are_wide_and_zeros_are_zero(quant_type):
    a, b, *_ = operands(3, 8, 2048, quant_type)
    a[:], b[:] = a.min(), b.min()
    a[1] = b[:, 2] = 0
    scales = np.full(3, 2.0**-10, np.float32), np.ones(8, np.float32)
    for weights in (b, ks.prepare_weights(b, quant_type)):
        c = ks.quantized_gemm(a, weights, *scales, quant_type=quant_type)
        assert_equal(c, product(a, b, *scales))


@pytest.mark.thorough
@pytest.mark.parametrize("quant_type", ["w4a8", "w8a16"])
def test_slabs_of_weights_and_pieces_of_rows_keep_their_scales(quant_type, monkeypatch):
    monkeypatch.setattr(launch, "EXPANDED_BYTES", 1)
    monkeypatch.setattr(layer, "MAX_GRID", (None, 1))
    monkeypatch.setattr(gemm_launch, "MAX_GRID", (None, 1, 1))
    a, b, *scales = operands(140, 520, 32, quant_type)
    prepared = ks.prepare_weights(b, quant_type)
    for weights, kernel in ((b, None), (prepared, None), (prepared, FEW_ROWS.name)):
        c = ks.quantized_gemm(a, weights, *scales, quant_type=quant_type, kernel=kernel)
        assert_equal(c, product(a, b, *scales))


@every_type
def test_prepared_weights_are_a_small_whole_copy(quant_type):
    b = operands(1, 13, 512, quant_type)[1]
    prepared, original = ks.prepare_weights(b, quant_type.upper()), b.copy()
    b[:] = 0
    assert (prepared.shape, prepared.quant_type) == (b.shape, quant_type)
    assert prepared.nbytes * 8 == b.size * int(quant_type[1])
    stored = pickle.dumps(prepared)
    assert original.tobytes() in stored
    assert_equal(pickle.loads(stored).data, original)
    for shape in ((301, 5), (0, 5), (5, 0)):
        b = operands(1, *shape[::-1], quant_type)[1]
        assert_equal(ks.prepare_weights(b, quant_type).data, b)


@pytest.mark.parametrize("bad", [8, -9])
@pytest.mark.parametrize("order", "CF")
def test_a_value_beyond_four_bits_is_named_and_nothing_is_written(bad, order):
    a, b, *scales = operands(70, 90, 100, "w4a4")
    wide_a, wide_b, c = a.copy(order), b.copy(order), np.ones((70, 90), np.float16)
    wide_a[69, 98] = wide_b[50, 3] = wide_b[99, 89] = bad
    with pytest.raises(ValueError, match=r"A\[69, 98\] lies outside -8 to 7"):
        ks.quantized_gemm(wide_a, b, *scales, c, quant_type="w4a4")
    with pytest.raises(ValueError, match=r"B\[50, 3\] lies outside -8 to 7"):
        ks.quantized_gemm(a, wide_b, *scales, c, quant_type="w4a8")
    with pytest.raises(ValueError, match=r"prepare_weights: B\[50, 3\]"):
        ks.prepare_weights(wide_b, "w4a16")
    assert (c == 1).all()
    ks.quantized_gemm(wide_a, b, *scales, c, quant_type="w4a4", check=False)
    assert_equal(c, product(wide_a, b, *scales))


A, B, ROWS, COLS = operands(4, 6, 32, "w8a8")


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"quant_type": "w2a8"}, ValueError, "'w2a8', but must be one of w8a16, w8a8, w4a16"),
        ({"scales_a": COLS}, ValueError, r"scales_a is \(6,\), but must be \(4,\).*row of A"),
        ({"scales_b": COLS[:, None]}, ValueError, r"scales_b is \(6, 1\), but must be \(6,\)"),
        ({"scales_b": 0.5}, TypeError, "scales_b is a scalar"),
        ({"scales_a": np.ones(4, int)}, TypeError, "scales_a is int64, but must be floats"),
        ({"scales_a": torch.ones(4)}, TypeError, "of one kind"),
        ({"A": A.astype("f2")}, TypeError, "A is float16, but w8a8 takes int8"),
        ({"quant_type": "w8a16"}, TypeError, "A is int8, but w8a16 takes float16 or bfloat16"),
        ({"B": B.astype("f2")}, TypeError, "B is float16, but must be int8"),
        ({"B": B.T}, ValueError, "A's columns must equal B's rows"),
        ({"A": A[None]}, ValueError, r"must be a matrix, \(M, K\)"),
        ({"B": B[0]}, ValueError, r"must be a matrix, \(K, N\)"),
        ({"C": np.ones((6, 4), "f2")}, ValueError, r"the product is \(4, 6\)"),
        ({"C": np.ones((4, 6), "i4")}, TypeError, "C is int32, but must be float32"),
        ({"C": np.ones((4, 6), "f2"), "dtype": "float32"}, TypeError, "must agree"),
        ({"C": np.broadcast_to(np.float16(1), (4, 6))}, ValueError, "read-only"),
        ({"kernel": "gemm_naive"}, ValueError, "must be one of gemm_mma"),
        ({"kernel": "gemm_mma"}, TypeError, "takes float16 or bfloat16, not int8"),
    ],
)
def test_refused(changes, error, text):
    usual = {"A": A, "B": B, "scales_a": ROWS, "scales_b": COLS, "quant_type": "w8a8"}
    with pytest.raises(error, match=text):
        ks.quantized_gemm(**usual | changes)


def test_weights_of_another_kind_are_refused():
    with pytest.raises(ValueError, match="'w8a16', but B was prepared for w8a8"):
        ks.quantized_gemm(A, ks.prepare_weights(B, "w8a8"))
    with pytest.raises(TypeError, match=r"B is in q4_0.*use `linear`"):
        ks.quantized_gemm(A, ks.quantize(np.ones((32, 32), "f4"), "q4_0"), quant_type="w4a8")


def test_they_are_no_weights_for_linear():
    with pytest.raises(TypeError, match="w was prepared for w8a16: use `quantized_gemm`"):
        ks.linear(A.astype("f2"), ks.prepare_weights(B))


def test_a_sum_that_could_overflow_is_refused():
    a = np.full((1, 2**17), -128, np.int8)
    with pytest.raises(ValueError, match="beyond 131071 the int32 sums of w8a8 can overflow"):
        ks.quantized_gemm(a, a.T, quant_type="w8a8")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("common/include/gemm/epilogue.cuh", "* upper * scale", "* lower * scale"),
        (narrow.WIDEN.file, "widened(words, 3)", "widened(words, 2)"),
        ("common/include/quant/narrow.cuh", "0x78787878", "0x78787877"),
    ],
)
def test_a_broken_kernel_fails_the_check(edit, file, old, new):
    edit(file, old, new)
    assert not scaled.ScaledProblem((1, 1, 1), dtypes.INT8).check(FEW_ROWS.name).passed


def test_dispatch():
    def chosen(rows, name, prepared, card):
        kind, shape = QUANT_TYPES[name], (rows, 14336, 4096)
        return scaled_ladder.choose(shape, kind, kind.activation_types[0], prepared, card).name

    assert chosen(65, "w4a16", True, H100) == chosen(2048, "w8a16", True, H100) == "scaled_wgmma"
    assert chosen(64, "w4a16", True, H100) == chosen(128, "w8a16", True, T4) == "gemm_few_rows"
    assert chosen(256, "w8a16", False, H100) == "gemm_any_shape"
    assert chosen(4096, "w8a16", True, H100) == "gemm_cluster"
    assert chosen(16, "w8a8", True, H100) == chosen(64, "w4a8", True, T4) == "gemm_few_rows"
    assert chosen(64, "w8a8", True, H100) == chosen(1, "w4a8", False, H100) == "gemm_any_shape"
    assert chosen(2048, "w4a8", True, T4) == "gemm_int8"
    with pytest.raises(ValueError, match="int8 needs the tensor cores of SM75 or later"):
        chosen(1, "w8a8", True, V100)


def test_torch_arrays():
    arrays = [torch.tensor(array, device=torch_device()) for array in (A, B, ROWS, COLS)]
    c = ks.quantized_gemm(*arrays, quant_type="w8a8", dtype=torch.bfloat16)
    assert torch.equal(c.cpu(), torch.tensor(product(A, B, ROWS, COLS)).bfloat16())


@pytest.mark.gpu
def test_cupy_arrays():
    a, b, *scales = map(gpu.cupy().asarray, (A, B, ROWS, COLS))
    c = ks.quantized_gemm(a, ks.prepare_weights(b, "w8a8"), *scales, quant_type="w8a8")
    assert_equal(c.get(), product(A, B, ROWS, COLS))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 600])
def test_a_graph_follows_its_operands(rows):
    a, b, *scales = (torch.tensor(x, device="cuda") for x in operands(rows, 2048, 1024, "w4a4"))

    def twice():
        """Two products widen different weights into the same scratch memory."""
        prepared = [ks.prepare_weights(one, "w4a4") for one in (b, b.flip(1))]
        return [ks.quantized_gemm(a, one, *scales, quant_type="w4a4") for one in prepared]

    twice()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = twice()
    for _ in range(10):
        a.random_(-8, 8), b.random_(-8, 8)
        graph.replay()
        for c, weights in zip(results, (b, b.flip(1)), strict=True):
            assert torch.equal(
                c, (a.double() @ weights.double() * scales[0][:, None] * scales[1]).float()
            )
