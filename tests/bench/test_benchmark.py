"""`ks.benchmark` in the simulator, and its paths for a GPU with the timer mocked."""

import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench import check_shapes, examining
from kernelsteps.bench.suites import attention
from tests.bench.pretence import SECONDS, pretend_gpu
from tests.course import kernels
from tests.course.kernels import OPERATIONS

pytestmark = pytest.mark.usefixtures("in_simulator")

SHAPE = (64, 96, 32)
NO_GUARD = "if (col >= N) return;", ""


@pytest.mark.thorough
@pytest.mark.parametrize("operation", OPERATIONS)
def test_without_a_gpu_it_is_counted_and_estimated_beside_the_ladder(operation):
    make, shape, rung = OPERATIONS[operation]
    found = ks.benchmark(make(), operation, shape=shape)
    assert rung in [entry.kernel for entry in found.race.entries[:-1]]
    assert all(entry.counts["instructions"] and not entry.seconds for entry in found.race.entries)
    assert "(yours) |" in found._repr_markdown_() and "Measured" not in repr(found)
    assert [e.kernel for e in found.estimated.entries if e.seconds] == [
        entry.kernel for entry in found.race.entries
    ]
    assert found.plot().png().startswith(b"\x89PNG")


def test_the_counts_are_of_the_real_shape():
    found = ks.benchmark(kernels.gemm(), shape=(1024, 1024, 1024), rungs=["gemm_coalesced"])
    sectors = [entry.counts["global_load_sectors"] for entry in found.race.entries]
    assert sectors == [5 * 1024**3 // 32] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("operation", OPERATIONS)
def test_on_a_gpu_it_is_in_one_race_with_the_rungs_and_the_peer(monkeypatch, operation):
    make, shape, rung = OPERATIONS[operation]
    races = pretend_gpu(monkeypatch)
    found = ks.benchmark(make(), operation, shape=shape, rungs=[rung])
    assert len(races) == 1 and {rung, found.yours.kernel} <= set(races[0])
    assert found.yours.kernel.endswith("(yours)") and found.yours.seconds.median == SECONDS
    assert "at this size on the GPU" in repr(found) and found.plot().png()


@pytest.mark.parametrize(
    ("operation", "edit", "error", "text"),
    [
        ("gemm", NO_GUARD, ks.KernelError, r"shape \(1, 1, 1\)(?s:.*)out of bounds(?s:.*)ragged"),
        ("gemm", ("k * N + col", "col * K + k"), AssertionError, r"wrong at the shape \(35,"),
        (
            "gemm",
            ("C[row", "if (row < 34) C[row"),
            AssertionError,
            "79 of 2765 elements were never",
        ),
        ("gemm", ("] = sum", "] += sum"), AssertionError, "gave nan"),
        ("gemm", ("] = sum", "] = sum; if (N == 1) *(float*)A = 0"), AssertionError, "input A"),
        ("gemm", ("] = sum", "+ (N == 96)] = sum"), ks.KernelError, r"shape \(96, 96, 64\)"),
        ("gemm", ("float sum", "flot sum"), ks.CompileError, "kernel.cu:4"),
        ("attention", ("sum * shrink", "sum"), AssertionError, "wrong at the shape"),
        ("w4a16", ("token * K + ", ""), AssertionError, "wrong at the shape"),
        ("w4a8", (" - 8 * a.sum()", ""), AssertionError, "wrong at the shape"),
    ],
)
def test_a_broken_kernel_never_reaches_the_gpu(monkeypatch, operation, edit, error, text):
    make, shape, _ = OPERATIONS[operation]
    races = pretend_gpu(monkeypatch)
    monkeypatch.setattr("kernelsteps.bench.benchmark.measuring_card", pytest.fail)
    with pytest.raises(error, match=text):
        ks.benchmark(make(*edit), operation, shape=(96, 96, 64) if operation == "gemm" else shape)
    assert not races


def test_a_kernel_that_is_wrong_only_at_the_real_size_is_not_timed(monkeypatch):
    races = pretend_gpu(monkeypatch)
    with pytest.raises(AssertionError, match=r"shape \(64, 96, 32\)"):
        ks.benchmark(kernels.gemm("sum = 0", "sum = N == 96"), shape=SHAPE)
    assert not races


@pytest.mark.parametrize("choice", [{"ragged": False}, {"check_shapes": [(3, 64, 5)]}])
def test_a_kernel_for_whole_tiles_may_leave_ragged_shapes_out(choice):
    assert ks.benchmark(kernels.gemm(*NO_GUARD), shape=SHAPE, rungs=[], **choice).yours.counts
    with pytest.raises(ks.KernelError, match=r"shape \(64, 90, 32\)") as caught:
        ks.benchmark(kernels.gemm(*NO_GUARD), shape=(64, 90, 32), rungs=[], **choice)
    assert caught.value.diagnosis == "access out of bounds"


UNROLLED = (
    "++k) sum += A[row * K + k] * B[k * N + col];",
    "k += 8) for (int j = k; j < k + 8; ++j) sum += A[row * K + j] * B[j * N + col];",
)


def test_a_limit_on_one_axis_keeps_the_other_edges():
    keywords = {"shape": SHAPE, "rungs": [], "multiples": {"K": 8}}
    found = repr(ks.benchmark(kernels.gemm(*UNROLLED), **keywords))
    assert "(K a multiple of 8), on large values and blocks of zeros, and at this size" in found
    with pytest.raises(ks.KernelError, match=r"shape \(1, 1, 8\)(?s:.*)add its other limits"):
        ks.benchmark(kernels.gemm(*NO_GUARD), **keywords)


@pytest.mark.parametrize(
    ("edit", "hinted"),
    [
        (UNROLLED, True),
        (("sum = 0", "sum"), False),
        (("sum = 0", "sum = 1"), False),
        (("k < K", "k < K - K % 64"), False),  # right in whole tiles, but not at the real shape
        (("k * N + col", "k * (N == 96 ? N : min(N, K)) + col"), False),  # hidden by a square
    ],
)
def test_whole_tiles_are_suggested_only_where_they_are_the_cure(edit, hinted):
    with pytest.raises((ks.KernelError, AssertionError)) as caught:
        ks.benchmark(kernels.gemm(*edit), shape=SHAPE, rungs=[])
    assert ("multiples=" in str(caught.value)) == hinted


@pytest.mark.parametrize("operation", ["gemm", pytest.param("w4a8", marks=pytest.mark.thorough)])
def test_without_a_gpu_a_large_shape_is_compared_on_a_sample(monkeypatch, operation):
    monkeypatch.setattr(examining, "_MOST_WORK", 0)
    make, keywords = OPERATIONS[operation][0], {"rungs": [], "check_shapes": [(1, 1, 32)]}
    found = ks.benchmark(make(), operation, shape=(90, 320, 64), **keywords)
    assert "a sample of its blocks, which wrote 128 elements" in repr(found)
    with pytest.raises(AssertionError, match=r"in a sample of its blocks .* at \(30, 96\)"):
        wrong = make("sum = 0", "sum = blockIdx.y == 30")
        ks.benchmark(wrong, operation, shape=(90, 320, 64), **keywords)


def with_rows(most, loop):
    """A product whose grid has at most so many rows, and whose blocks take those of this loop."""
    code = kernels.GEMM.replace("int N,", "int M, int N,").replace("row = blockIdx.y, ", "")
    kernel = ks.RawKernel(code.replace("float sum", f"for ({loop}) {{ float sum") + "}", "mine")

    def launch(A, B, C):
        (M, K), N = A.shape, C.shape[1]
        kernel((-(-N // 32), min(M, most)), (32,), (A, B, C, M, N, K))

    return launch


TALL = {"shape": (2048, 256, 512), "rungs": []}


@pytest.mark.thorough
def test_a_grid_that_is_too_small_only_at_the_real_size():
    capped = with_rows(1024, "int row = blockIdx.y; row == blockIdx.y; ++row")
    with pytest.raises(AssertionError, match=r"\(2048, 1, 1\): 1024 of 2048 elements were never"):
        ks.benchmark(capped, **TALL)
    assert "only 50% of the result" in repr(ks.benchmark(capped, **TALL, check_shapes=[(1, 1, 1)]))


@pytest.mark.thorough
@pytest.mark.parametrize("shapes", [None, [(1, 1, 1)]])
@pytest.mark.parametrize(
    ("most", "loop"),
    [
        (1500, "int row = blockIdx.y; row < M; row += gridDim.y"),
        (1100, "int row = (blockIdx.y + 7) % gridDim.y; row < M; row += gridDim.y"),
    ],
)
def test_a_persistent_or_swizzled_grid_is_not_too_small(most, loop, shapes):
    found = repr(ks.benchmark(with_rows(most, loop), **TALL, check_shapes=shapes))
    assert "a sample of its blocks" in found and "of the result" not in found


@pytest.mark.thorough
@pytest.mark.parametrize("keys", [40, 200])
def test_a_sample_of_causal_attention(monkeypatch, keys):
    monkeypatch.setattr(examining, "_MOST_WORK", 0)
    shapes = {"shape": (2, 4, 2, 100, keys, 32), "check_shapes": [(1, 2, 1, 1, 1, 32)]}
    keywords = {"rungs": [], "causal": True, **shapes}
    assert "a sample" in repr(ks.benchmark(kernels.attention(causal=True), "attention", **keywords))
    with pytest.raises(AssertionError, match="in a sample"):
        wrong = kernels.attention("head / group", "head % 2 * (keys > 1)", causal=True)
        ks.benchmark(wrong, "attention", **keywords)


@pytest.mark.thorough
def test_blocks_that_share_a_sum_are_compared_at_the_real_depth(monkeypatch):
    monkeypatch.setattr(examining, "_MOST_WORK", 0)
    adding = kernels.gemm("C[row * N + col] = sum", "atomicAdd(C + row * N + col, sum)")
    found = ks.benchmark(lambda A, B, C: adding(A, B, C.zero_()), shape=(90, 320, 64), rungs=[])
    assert "and at (1, 1, 64). This size is too large to compare" in repr(found)


def test_b_can_be_transposed():
    launch = kernels.gemm("k * N + col", "col * K + k")
    assert "layout is NT" in repr(ks.benchmark(launch, shape=SHAPE, rungs=[], trans_b=True))


@pytest.mark.thorough
def test_attention_can_be_causal():
    keywords = {"shape": (1, 2, 2, 64, 64, 32), "rungs": ["attention_flash"], "causal": True}
    found = ks.benchmark(kernels.attention(causal=True), "attention", **keywords)
    assert found.race.layout == "causal"
    with pytest.raises(AssertionError, match="wrong"):
        ks.benchmark(kernels.attention(), "attention", **keywords)


def test_small_shapes_keep_what_a_kernel_may_be_written_for():
    decoding = attention.AttentionProblem((1, 32, 8, 1, 8192, 128), None)
    for _, heads, kv_heads, queries, _, dim in check_shapes.small_shapes(decoding, True, {}):
        assert (heads // kv_heads, queries, dim) == (4, 1, 128)


@pytest.mark.parametrize(
    ("launch", "keywords", "text"),
    [
        (ks.RawKernel(kernels.GEMM, "mine"), {}, r"function of \(A, B, C\)"),
        (lambda a, b: None, {}, r"launch takes \(a, b\)"),
        (lambda a, b, c: c.copy_(a @ b), {}, "started no kernel"),
        (None, {"operation": "softmax"}, "one of gemm, attention, w4a16, w4a8"),
        (None, {"dtype": "float64"}, "dtype is float64, but gemm takes (?!.*fp8)"),
        (None, {"dtype": "fp8_e4m3"}, "dtype is fp8_e4m3, but .* only in float32"),
        (None, {"shape": 64}, "three sizes"),
        (None, {"shape": (10**5,) * 3}, "choose a smaller one"),
        (None, {"rungs": "gemm_naive"}, "list of rungs"),
        (None, {"rungs": ["gemm_mma"]}, "gemm_mma takes float16"),
        (None, {"rungs": ["w4a16_mma"]}, "must be one of gemm_naive"),
        (None, {"causal": True}, "causal is for attention"),
        (None, {"ragged": 0}, "True or False"),
        (None, {"multiples": 8}, "a dict such as"),
        (None, {"multiples": {"k": 8}}, "axes of gemm are M, N and K"),
        (None, {"multiples": {"K": 0}}, "a whole number from 1"),
        (None, {"multiples": {"K": 5}, "shape": SHAPE}, "K = 32, but multiples says"),
        (None, {"multiples": {"K": 8}, "check_shapes": [SHAPE]}, "leave one out"),
        (None, {"check_shapes": []}, "must list some shapes"),
        (None, {"check_shapes": (8, 8, 8)}, "check_shapes: shape is 8"),
        (None, {"check_shapes": [torch.tensor([8, 8, 8])]}, "must be three sizes"),
        (None, {"check_shapes": [(10**5,) * 3]}, "choose a smaller one"),
    ],
)
def test_bad_arguments_are_named(launch, keywords, text):
    with pytest.raises((TypeError, ValueError), match=text):
        ks.benchmark(launch or kernels.gemm(), **keywords)


def test_a_query_without_keys_is_tried_only_if_the_real_shape_has_one():
    launch = kernels.attention("seen > 0 ? sum / total : 0", "sum / total", causal=True)
    keywords = {"rungs": [], "causal": True}
    assert ks.benchmark(launch, "attention", shape=(1, 1, 1, 16, 64, 32), **keywords).yours.counts
    with pytest.raises(AssertionError, match=r"\(1, 1, 1, 70, 33, 32\).* nan instead of 0"):
        ks.benchmark(launch, "attention", shape=(1, 1, 1, 64, 16, 32), **keywords)
