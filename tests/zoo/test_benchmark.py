"""Plausible wrong kernels that `benchmark` must fail without a GPU, each for the right reason."""

import pytest

import kernelsteps as ks
from tests.course import kernels
from tests.zoo.solutions import compiled

pytestmark = pytest.mark.thorough

# Two tiles of K in each round, in two buffers, and one more after the loop if their number is odd.
TILED = """(const TYPE* A, const TYPE* B, TYPE* C, int M, int N, int K) {
  __shared__ float a[2][16][16], b[2][16][16];
  const int x = threadIdx.x, y = threadIdx.y, col = blockIdx.x * 16 + x, row = blockIdx.y * 16 + y;
  const int tiles = (K + 15) / 16;
  float sum = 0;
  const auto step = [&](int tile, int buffer) {
    const int k = tile * 16;
    a[buffer][y][x] = row < M && k + x < K ? float(A[row * K + k + x]) : 0;
    b[buffer][y][x] = col < N && k + y < K ? float(B[(k + y) * N + col]) : 0;
    __syncthreads();
    for (int i = 0; i < 16; ++i) sum += a[buffer][y][i] * b[buffer][i][x];
  };
  for (int tile = 0; tile + 1 < tiles; tile += 2) step(tile, 0), step(tile + 1, 1);
  if (tiles % 2) step(tiles - 1, 0);
  if (row < M && col < N) C[row * N + col] = sum;
}"""


def tiled(element, dtype):
    def make(*edit):
        kernel = compiled(TILED.replace("TYPE", element), [edit] if edit else [])

        def launch(A, B, C):
            (M, K), N = A.shape, C.shape[1]
            kernel((-(-N // 16), -(-M // 16)), (16, 16), (A, B, C, M, N, K))

        return launch

    return make, {"shape": (64, 64, 48), "dtype": dtype}


RIGHT = {
    "float32": tiled("float", "float32"),
    "float16": tiled("half", "float16"),
    "bfloat16": tiled("__nv_bfloat16", "bfloat16"),
    "attention": (kernels.attention, {"operation": "attention", "shape": (1, 2, 1, 8, 64, 32)}),
    "w4a16": (kernels.w4a16, {"operation": "w4a16", "shape": (2, 64, 128)}),
    "w4a8": (kernels.w4a8, {"operation": "w4a8", "shape": (2, 64, 128)}),
}
ODD = "if (tiles % 2) step(tiles - 1, 0);"
TERM = "a[buffer][y][i] * b[buffer][i][x]"
LARGE = "with large values"

# For each mistake: the right kernel, the edit, options, and a pattern that the error must have.
ZOO = {
    "no last tile": ("float32", (ODD, ""), {}, r"\(1, 1, 1\)"),
    "no last tile, in whole tiles": ("float32", (ODD, ""), {"ragged": False}, r"\(64, 64, 48\)"),
    "no last tile, at shapes of its own choice": (
        "float32",
        (ODD, ""),
        {"check_shapes": [(16, 16, 32)]},
        r"\(64, 64, 48\)",
    ),
    "no last tile, with K a multiple of 16": (
        "float32",
        (ODD, ""),
        {"multiples": {"K": 16}, "shape": (64, 64, 64)},
        r"\(1, 1, 16\)",
    ),
    "one buffer with one barrier": ("float32", ("tile + 1, 1", "tile + 1, 0"), {}, "data race"),
    "a row in eight bits": ("float32", ("C[row", "C[row % 256"), {}, r"\(259, "),
    "no store to the last column": ("float32", ("col < N) C", "col < N - 1) C"), {}, "never"),
    "float32 through float16": ("float32", (TERM, f"float(half({TERM}))"), {}, "wrong"),
    "a float16 accumulator": ("float16", (f"+= {TERM}", f"= half(sum + {TERM})"), {}, "wrong"),
    "a result that is truncated": ("float16", ("= sum;", "= __float2half_rz(sum);"), {}, "wrong"),
    "bfloat16 through float16": (
        "bfloat16",
        ("A[row * K + k + x]", "half(float(A[row * K + k + x]))"),
        {},
        LARGE,
    ),
    "attention without its maximum": ("attention", ("fmaxf(largest, score)", "0"), {}, LARGE),
    "attention whose maximum starts at 0": ("attention", ("-1e30f", "0"), {}, "very negative"),
    "attention with its first score for a maximum": (
        "attention",
        ("fmaxf(largest, score)", "key ? largest : score"),
        {},
        "growing",
    ),
    "attention with the maximum of 256 keys": (
        "attention",
        ("fmaxf(largest, score)", "key < 256 ? fmaxf(largest, score) : largest"),
        {},
        "peaks",
    ),
    "attention whose maximum skips a tail": (
        "attention",
        ("fmaxf(largest, score)", "key && key >= seen / 4 * 4 ? largest : fmaxf(largest, score)"),
        {},
        "peaks",
    ),
    "attention with heads that take turns": (
        "attention",
        ("head / group", "head % (gridDim.y / group)"),
        {},
        "wrong",
    ),
    "W4A16 with one scale for a row": (
        "w4a16",
        (
            "const Q4_0 block = W[(row * K + k) / 32];",
            "Q4_0 block = W[(row * K + k) / 32]; block.d = W[row * K / 32].d;",
        ),
        {},
        "wrong",
    ),
    "W4A8 that divides by a scale": (
        "w4a8",
        ("(float(a.d) * sumi - 8 * a.sum())", "float(a.d) * (sumi - 8 * a.sum() / float(a.d))"),
        {},
        "with blocks of zeros",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_unbroken_kernel_passes(name):
    make, keywords = RIGHT[name]
    assert "and at this size." in repr(ks.benchmark(make(), rungs=[], **keywords))


@pytest.mark.parametrize("mistake", ZOO)
def test_it_fails(mistake):
    name, edit, options, pattern = ZOO[mistake]
    make, keywords = RIGHT[name]
    with pytest.raises((AssertionError, ks.KernelError), match=pattern):
        ks.benchmark(make(*edit), rungs=[], **keywords | options)
