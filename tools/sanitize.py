"""Launch every rung, type and tiling once on ragged shapes, for compute-sanitizer to watch.

Usage: compute-sanitizer --tool memcheck --error-exitcode 1 python tools/sanitize.py [PART...]
The parts are listed at the end of this file, and all of them run by default.
"""

import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import kernelsteps as ks
from kernelsteps.bench.suites import random_blocks, scaled, small_backward, w4a8, w4a16
from kernelsteps.measure import runner
from kernelsteps.measure.attention_reference import paged, reference
from kernelsteps.measure.case import BenchmarkCase, Candidate
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.trials import seeded, worst
from kernelsteps.model import shapes, toy, weights
from kernelsteps.model.decoder import Cache
from kernelsteps.model.dispatch import fused_decoder
from kernelsteps.model.reference import Reference
from kernelsteps.model.session import Sampling
from kernelsteps.ops.attention import backward
from kernelsteps.ops.attention import ladder as attention_ladder
from kernelsteps.ops.attention import tilings as attention_tilings
from kernelsteps.ops.attention.arguments import checked
from kernelsteps.ops.attention.derivative import attention_gradients
from kernelsteps.ops.gemm import grouped_launch
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.ladder import LADDER, GemmRung, usual_result
from kernelsteps.ops.gemm.other_kernels import ANY_SHAPE, STREAM_K
from kernelsteps.ops.gemm.plans import EQUAL_PARTS, EVENLY, Schedule
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.linear import scaled_ladder, w4a8_ladder, w4a16_ladder
from kernelsteps.ops.linear.layer import LinearRung
from kernelsteps.ops.small import rows
from kernelsteps.quant.ggml import FORMATS, Q4_0
from kernelsteps.quant.narrow import QUANT_TYPES
from kernelsteps.runtime import backends, dtypes, gpu
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import DType

# Batches, M, N, K: unaligned; then aligned, and long enough in K to go round a ring of stages.
SHAPES = [(1, 35, 79, 19), (2, 144, 272, 656)]
# More tiles than SMs, so that a persistent block takes a second one.
MANY_TILES = (140, 16, 32, 144)


def multiply(
    rung: GemmRung, dtype: DType, shape: tuple[int, int, int, int], along_k: bool, beta: int = 3
) -> None:
    """One product with alpha and beta, which must come out exact."""
    batches, m, n, k = shape
    draw = np.random.default_rng(0).integers
    a, b = (draw(-1, 2, (batches, rows, k)).astype(dtype.numpy) for rows in (m, n))
    if not along_k:
        a, b = a.mT.copy().mT, b.mT.copy().mT
    c = np.ones((batches, m, n), usual_result(dtype).numpy)
    arrays = [describe("sanitize", name, x) for name, x in zip("ABC", (a, b, c), strict=True)]
    with calling("sanitize", arrays, arrays[2:]) as call:
        left, right, result = map(call.view, arrays)
        gemm_launch.run(call, rung, Product(left, right, result, 2, beta))
    expected = 2 * a.astype(np.float32) @ b.astype(np.float32).mT + beta
    if not np.array_equal(c, expected.astype(c.dtype)):
        raise SystemExit(f"{rung.name} is wrong for {dtype} at {shape}")


def stream_k() -> None:
    """With so long a K that the few tiles are shared."""
    if not STREAM_K.refuses(dtypes.FLOAT16, backends.card()):
        multiply(STREAM_K, dtypes.FLOAT16, (1, 150, 264, 4104), along_k=True)


def any_shape() -> None:
    """Each kind of cluster and each way to divide K, on tiles that cross both edges."""
    if ANY_SHAPE.refuses(dtypes.FLOAT16, backends.card()):
        return
    for schedule in (
        Schedule(64, 32, blocks_per_sm=2, swapped=True, parts=5),
        Schedule(128, 80, swapped=True, cluster_m=2, cluster_n=2, last_wave=EVENLY),
        Schedule(64, 96, cluster_m=4, cluster_n=2),
        Schedule(192, 144, swapped=True),
        Schedule(256, 144, swapped=True, last_wave=EVENLY),
        Schedule(128, 256, cluster_n=2, last_wave=EQUAL_PARTS),
    ):
        rung, shape = replace(ANY_SHAPE, schedule=schedule), (1, 150, 264, 1032)
        multiply(rung, dtypes.FLOAT16, shape, along_k=True, beta=0)


def require_right(case: BenchmarkCase) -> None:
    """The runner's checks, without its timing."""
    for entry in runner.check(case):
        if entry.status != "ok":
            raise SystemExit(f"{entry.kernel} is {entry.status} on {case.parameters}: {entry.note}")


def variants(rung: LinearRung) -> Iterator[tuple[Any, tuple[int, int, int]]]:
    """The rung as it is, and then held to each of its tilings, with a shape that is ragged."""
    yield rung, (3, 77, 416)
    for tiling in rung.tilings:
        forced = dataclasses.replace(rung, tiling=lambda *_, one=tiling: one)
        yield forced, (tiling.tokens - 3, tiling.rows + 5, 2208)


def every_tiling(
    make: Callable[[tuple[int, ...], DType], Problem],
    ladder: Sequence[LinearRung],
    dtype: DType = dtypes.FLOAT16,
) -> None:
    """The trials of a layer's problem, on each variant of each rung that the card has."""

    def case(rung: Any, shape: tuple[int, ...]) -> BenchmarkCase:
        problem = make(shape, dtype)
        trials = problem.trials(rung, [shape])
        untimed = Candidate(rung.name, lambda _: None, lambda: worst(trials))
        return BenchmarkCase(problem.parameters, [untimed])

    for rung in ladder:
        if not rung.refuses(dtype, backends.card()):
            for variant in variants(rung):
                require_right(case(*variant))
            print(f"{rung.name}: {dtype}", flush=True)


def formats() -> None:
    """Each of ggml's formats, through its conversions and the plain rungs."""
    x = np.ones((7, 768), np.float32)
    for form in FORMATS:
        if FORMATS[form].writable:
            q = ks.quantize(x, form)
        else:
            data = random_blocks.random_blocks(form, *x.shape, 0.05, torch.Generator())
            q = ks.QuantizedTensor.from_bytes(data.numpy(), form, x.shape)
        values = ks.dequantize(q)
        if not FORMATS[form].for_weights:
            continue
        small_blocks = FORMATS[form].block_size == Q4_0.block_size
        for name in (w4a16_ladder.NAIVE.name, w4a16_ladder.WARP.name) if small_blocks else [None]:
            if not np.allclose(ks.linear(x[:3], q, kernel=name), x[:3] @ values.T, 1e-4, 1e-4):
                raise SystemExit(f"{name or 'linear'} is wrong for {form}")
    if not np.array_equal(ks.dequantize(ks.quantize(x, Q4_0.name).prepare()), x):
        raise SystemExit("repacked weights do not come back as they were")


def layers() -> None:
    """Every W4A16 rung, in every tiling, and the two kernels beside them."""
    every_tiling(w4a16.W4A16Problem, w4a16_ladder.LADDER)
    sms = backends.card().multiprocessors
    for form, (m, n, k) in [
        ("q4_1", (11, 32 * sms - 5, 2592)),  # w4a16_ring, with K divided
        ("nf4", (3, 48 * sms - 5, 2624)),  # and not
        ("nf4", (37, 136, 2624)),  # w4a16_persistent, in clusters
        ("q4_0", (70, 232 * sms + 8, 96)),  # and with several tiles for a block
    ]:
        q = ks.quantize(np.ones((n, k), np.float16), form)
        if not np.all(ks.linear(np.ones((m, k), np.float16), q.prepare()) == k):
            raise SystemExit(f"linear is wrong for {form} at {m, n, k}")


def scaled_products() -> None:
    """Every quant_type on the library's two rungs, and its own kernels in every tiling."""
    for dtype in (dtypes.INT8, dtypes.FLOAT16):
        every_tiling(scaled.ScaledProblem, [scaled_ladder.FEW_ROWS, scaled_ladder.WGMMA], dtype)
    draw, (m, n, k) = np.random.default_rng(0).integers, (150, 79, 301)
    for name, kind in QUANT_TYPES.items():  # from a row-major B into float32, unlike the trials
        a = draw(-2, 3, (m, k)).astype(kind.activation_types[0].numpy)
        b, scales = draw(-8, 8, (k, n), np.int8), [draw(1, 4, size) / 4 for size in (m, n)]
        given = a, ks.prepare_weights(b, name), *scales
        c = ks.quantized_gemm(*given, quant_type=name, dtype="float32")
        if not np.array_equal(c, a.astype(float) @ b * scales[0][:, None] * scales[1]):
            raise SystemExit(f"quantized_gemm is wrong for {name} at {m, n, k}")


def code_books_and_outliers() -> None:
    """NF4, FP4, the 8-bit map and LLM.int8, on values that each format holds exactly."""

    def require(name: str, result: np.ndarray, expected: np.ndarray) -> None:
        if not np.allclose(result, expected, rtol=1e-3, atol=1e-3):
            raise SystemExit(f"{name} is wrong at {result.shape}")

    draw = np.random.default_rng(0).integers
    for form, size, k in itertools.product(("nf4", "dynamic8"), (32, 64, 1024, 4096), (77, 320)):
        w = draw(0, 2, (37, k)).astype(np.float16)
        q = ks.quantize(w, form, block_size=size, nested=size == 64).prepare()
        require(form, ks.dequantize(q, w.dtype), w)
    x = draw(-1, 2, (19, 320)).astype(np.float16)
    for rung in w4a16_ladder.LADDER:
        if rung.packed and not rung.refuses(dtypes.FLOAT16, backends.card()):
            require(rung.name, ks.linear(x, ks.quantize(w, "fp4"), kernel=rung.name), x @ w.T)
    x[:, 33] = 50
    for k, threshold in itertools.product((77, 320), (None, 6)):
        y = ks.linear(x[:, :k], ks.quantize(w[:, :k], "int8"), outlier_threshold=threshold)
        require("LLM.int8", y, x[:, :k] @ w[:, :k].T)
    many = np.where(np.arange(320) < 270, 8 * x, x)  # more outliers than are gathered beforehand
    y = ks.linear(many, ks.quantize(w, "int8"), outlier_threshold=6)
    require("LLM.int8", y, many @ w.T)
    y = ks.linear(x.astype(np.float32), ks.quantize(w, "int8"), outlier_threshold=6)
    require("add_outliers", y, x @ w.T)
    a, b = x.astype(np.int8), w.T.astype(np.int8)
    require("int8_matmul", ks.int8_matmul(a, b, np.ones(19), dtype="int8"), (x @ w.T).clip(max=127))
    tokens, channels = x.nonzero()
    require("spmm_coo", ks.spmm_coo(tokens, channels, x[x != 0], x.shape, b), x @ w.T)
    print("code books and LLM.int8", flush=True)


def optimizers() -> None:
    """Every rule in every format, with both measuring passes, on a short last block."""
    place = "cuda" if ks.backend() == "gpu" else "cpu"
    rules = [(name, dict[str, float]()) for name in ("Adam", "AdEMAMix", "Lion", "SGD", "RMSprop")]
    rules += [(name, {"momentum": 0.9}) for name in ("SGD", "RMSprop")]
    static = {"state_bits": 8, "block_wise": False, "percentile_clipping": 5, "max_unorm": 9}
    forms: list[dict[str, int]] = [{}, {"state_bits": 8}, static]
    types = itertools.cycle((torch.float32, torch.float16, torch.bfloat16, torch.float32))
    for (name, own), form in itertools.product(rules, forms):
        p = torch.ones(4355, dtype=next(types), device=place)
        p.grad = torch.ones_like(p)
        getattr(ks.optim, name)([p], lr=0.125, **own, **form).step()
        if not (p[0] < 1 and (p == p[0]).all()):
            raise SystemExit(f"{name} is wrong with {own} and {form} for {p.dtype}")
    print("optimizers", flush=True)


def small_operators() -> None:
    """Softmax, RMSNorm, the activations and RoPE, on inputs whose results are known."""

    def require(name: str, result: np.ndarray, expected: float) -> None:
        if not np.allclose(result.astype(float), expected, rtol=4e-3, atol=0):
            raise SystemExit(f"{name} is wrong for {result.dtype} at {result.shape}")

    for dtype in (dtypes.FLOAT32, dtypes.BFLOAT16):
        # Teams inside a warp and of several warps, aligned and ragged; then too long to be held.
        for cols in (3, 64, 77, 4096, 5001, 70001):
            x = np.full((3, cols), 16, dtype.numpy)
            for rung in rows.SOFTMAX_LADDER:
                if not rung.refuses(dtype, backends.card()):
                    require(rung.name, ks.softmax(x, kernel=rung.name), 1 / cols)
            require("rmsnorm", ks.rmsnorm(x, x[0]), 16)
            require("add_rmsnorm", ks.add_rmsnorm(x, x, x[0])[0], 16)
            require("silu", ks.silu(x), 16)
            for approximate in ("none", "tanh"):
                require("gelu", ks.gelu(x, approximate), 16)
        for style, dim in itertools.product(("neox", "interleaved"), (6, 64)):
            x = np.ones((2, 7, 5, dim), dtype.numpy).swapaxes(1, 2)
            require("rope", ks.rope(x, np.zeros((2, 7), np.int32), style=style), 1)
            cos, sin = np.ones((7, 2), np.float32), np.zeros((7, 2), np.float32)
            require("rope_table", ks.rope_table(x.swapaxes(1, 2), cos, sin, style=style), 1)
    print("softmax, rmsnorm, silu, gelu, rope", flush=True)


def small_backward_passes() -> None:
    """Those of the study, on a few entries of a batch."""
    for one, dtype in itertools.product(small_backward.OPERATORS, (torch.float32, torch.bfloat16)):
        batch = 1 if len(one.entry) > 1 else 35
        require_right(small_backward.case(seeded(), one, dtype, batch))
    print("the small operators' backward passes", flush=True)


def attention() -> None:
    """Every rung, and autograd, on ragged tiles, shared heads and packed sequences."""
    place, starts = "cuda" if ks.backend() == "gpu" else "cpu", [0, 3, 150, 150, 290]
    for dim, causal in ((40, True), (128, False), (256, True)):
        q, k, v = (torch.randn(290, heads, dim, device=place).half() for heads in (2, 1, 1))
        arrays = [x.transpose(0, 1).requires_grad_() for x in (q, k, v)]
        exact = reference(arrays[0], arrays[1], arrays[2], causal)[0]
        given = torch.tensor(starts, device=place)
        packed = {"causal": causal, "cu_seqlens_q": given, "cu_seqlens_k": given}
        for rung in attention_ladder.LADDER:
            if not rung.refuses(dtypes.FLOAT16, backends.card()) and (
                rung.tensor_cores or dim == 40
            ):
                o = ks.flash_attention(*arrays, causal=causal, kernel=rung.name)
                few = ks.flash_attention(q, k, v, kernel=rung.name, **packed)  # type: ignore[arg-type]
                if not ((o - exact).abs().max() < 0.01 and few.isfinite().all()):
                    raise SystemExit(f"{rung.name} is wrong for heads of {dim}")
        ks.flash_attention(*arrays, causal=causal).sum().backward()
        ks.flash_attention(q.requires_grad_(), k, v, **packed).sum().backward()  # type: ignore[arg-type]
        print(f"attention with heads of {dim}", flush=True)
    if not attention_ladder.OVERLAP.refuses(dtypes.FLOAT16, backends.card()):
        for dim, tiles in attention_tilings.STEP_TIMES.items():
            for tile in tiles:  # with more tiles than SMs, so that a block takes a second one
                x = torch.ones(140, 20, dim, device=place).half()
                forced: Any = dataclasses.replace(attention_ladder.OVERLAP, tile=tile)
                if not torch.equal(ks.flash_attention(x, x, x, causal=True, kernel=forced), x):
                    raise SystemExit(f"attention_overlap is wrong with tiles of {tile}")


def attention_options() -> None:
    """A window, a cap and sinks on every rung that takes them, with padding and with pages."""
    place, spans = "cuda" if ks.backend() == "gpu" else "cpu", [(0, 290), (131, 201)]
    q = torch.randn(2, 2, 37, 40, device=place).half()
    k, v = torch.randn(2, 2, 1, 290, 40, device=place).half()
    starts, lengths = torch.tensor(spans, device=place).T
    options: dict[str, Any] = {
        "causal": True,
        "window": 150,
        "softcap": 3.0,
        "sinks": q[0, :, 0, 0],
    }

    def require(name: str, o: torch.Tensor, padded: bool) -> None:
        for b, (start, end) in enumerate(spans):
            own_k, own_v = (x[b, :, start if padded else 0 : end] for x in (k, v))
            if not (o[b] - reference(q[b], own_k, own_v, **options)[0]).abs().max() < 0.01:
                raise SystemExit(f"{name} is wrong")

    for rung in attention_ladder.LADDER:
        if rung.stores_scores or rung.refuses(dtypes.FLOAT16, backends.card()):
            continue
        attend: Callable[..., torch.Tensor] = functools.partial(
            ks.flash_attention, Q=q, kernel=rung.name, kv_lengths=lengths, **options
        )
        require(f"{rung.name} with padding", attend(K=k, V=v, kv_starts=starts), padded=True)
        for size in (8, 48) if rung.tensor_maps else (1, 48):
            k_pool, v_pool, table = paged(k, v, size)
            on_pages = functools.partial(attend, K=k_pool, V=v_pool)
            require(f"{rung.name} on pages of {size}", on_pages(page_table=table), padded=False)
            if place == "cuda":  # where no check of the host refuses pages outside the pool
                for wrong in (-1, len(k_pool), 2**31 - 1):
                    on_pages(page_table=torch.full_like(table, wrong))
        print(f"{rung.name} with options and pages", flush=True)


def attention_backward() -> None:
    """Every backward rung: plain, packed with every option, and with more tiles than SMs."""
    place = "cuda" if ks.backend() == "gpu" else "cpu"

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=place).half()

    starts = torch.tensor([0, 3, 290, 290, 400], device=place)
    packed: dict[str, Any] = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "causal": True}
    packed |= {"kv_starts": starts.diff() // 8, "window": 150, "softcap": 3.0, "sinks": draw(2)}
    cases: list[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = [
        *(((2, 150, dim), (1, 290, dim), {}) for dim in (40, 128, 256)),
        *(((400, 2, dim), (400, 1, dim), packed) for dim in (40, 128, 256)),
        ((70, 20, 64), (70, 140, 64), {"causal": True}),
    ]
    for of_q, of_k, options in cases:
        q, k, v, d_o = draw(*of_q), draw(*of_k), draw(*of_k), draw(*of_q)
        o, lse = ks.flash_attention(q, k, v, return_lse=True, **options)
        rungs = [r for r in backward.LADDER if not r.refuses(dtypes.FLOAT16, backends.card())]
        found = {
            rung.name: attention_gradients(checked(q, k, v, **options), o, lse, d_o, rung=rung)
            for rung in rungs
            if rung is not backward.ORDERED or of_q[-1] <= 128
        }
        for name, results in found.items():
            pairs = zip(results, found[backward.FLASH.name], strict=True)
            if not all(torch.allclose(x, y, atol=0.01, rtol=0.01) for x, y in pairs):
                raise SystemExit(f"{name} and {backward.FLASH.name} differ where Q is {of_q}")
        print(f"attention's backward pass where Q is {of_q}", flush=True)


def products() -> None:
    """The first kernels, and every GEMM rung."""
    card = backends.card()
    ks.mul(ks.arange(1000), ks.fill(np.empty(1000, np.int32), 3))
    for rung in LADDER:
        types = [dtype for dtype in rung.types if not rung.refuses(dtype, card)]
        sizes = [*SHAPES, MANY_TILES] if rung.persistent else SHAPES
        for dtype, shape in itertools.product(types, sizes):
            multiply(rung, dtype, shape, along_k=True)
        for dtype, tiling in itertools.product(types[:1], rung.tilings):
            multiply(dataclasses.replace(rung, tilings=(tiling,)), dtype, SHAPES[1], along_k=False)
        print(f"{rung.name}: {', '.join(map(str, types)) or 'not on this card'}", flush=True)


def operators() -> None:
    """The kernels beside the GEMM ladder, and the fused epilogue, on ragged and aligned shapes."""
    draw, card = np.random.default_rng(0).integers, backends.card()

    def require(name: str, result: object, expected: np.ndarray) -> None:
        if not np.array_equal(np.asarray(result), expected):
            raise SystemExit(f"{name} is wrong at {expected.shape}")

    for m, n, k in ((1, 2120, 1040), (35, 79, 19), (144, 272, 656), (1100, 2056, 72)):
        a, b, bias = (draw(-1, 2, size).astype(np.float16) for size in ((m, k), (k, n), n))
        exact = a.astype(np.float32) @ b.astype(np.float32)
        for stored in (b, ks.to_layout(b, "column_major"), ks.to_layout(b, "zn")):
            fused = ks.gemm_with_bias(a, stored, bias, activation="relu")
            require("gemm_with_bias", fused, np.maximum(exact + bias, 0))
        require("splitk_gemm", ks.splitk_gemm(a, b, split_k=3), exact)
        require("gemm_tunable", ks.matmul(a, b, kernel="gemm_tunable"), exact)
        require("optimized_gemm", ks.optimized_gemm(a, b, enable_padding=False), exact)
        for rung in grouped_launch.LADDER:
            if not rung.refuses(dtypes.FLOAT16, card):
                results = ks.grouped_gemm([(m, n, k)] * 3, [a] * 3, [b] * 3, kernel=rung.name)
                require(rung.name, results[-1], exact)
    for dtype, (images, filters) in itertools.product(
        (np.float16, np.float32), ((1, 6), (70, 260))
    ):
        sizes = (images, 10, 9, 11), (filters, 5, 3, 3)
        x, w = (draw(-1, 2, size).astype(dtype) for size in sizes)
        floats = (torch.tensor(one).float() for one in (x, w))
        expected = torch.conv2d(*floats, padding=1, groups=2).numpy()  # type: ignore[call-overload]
        require("conv2d", ks.conv2d(x, w, padding=1, groups=2), expected)
    print("epilogues, GEMV, split-K, blocks, grouped products, conv2d", flush=True)


def model() -> None:
    """A toy Llama's prefill and decoding. Without a graph, which needs torch's pool."""
    wide = replace(toy.TINY, hidden=2048, intermediate=256, qk_norm=True, tied=True)
    gemma = replace(toy.TINY, gemma=True, qk_norm=True, head_dim=256, sliding_layers=(0,), window=7)
    for loaded in (
        weights.load(shapes.random("toy", gemma), "float16"),
        weights.load(shapes.random("toy", toy.TINY)),
        weights.load(shapes.random("toy", toy.TINY), "q4_0"),
        weights.load(random_blocks.like_file("Q4_K_M", "toy", wide)),
    ):
        tokens = torch.arange(20, dtype=torch.int32, device=loaded.norm.device)
        decoder, cache = fused_decoder(loaded), Cache(loaded, 20)
        logits = torch.cat([decoder(tokens[:19], cache), decoder.step(tokens[19:], cache)])
        Sampling(1.0, 0, 5, 0.9).draw(logits[-1:], tokens[:1].clone(), cache.length)
        if not (logits - Reference(loaded, torch.float64, 20)(tokens)).abs().max() < 0.1:
            sys.exit(f"the model in {weights.format_of(loaded.head)} is wrong")
    print("the plain and the fused decoder, and sampling", flush=True)


if __name__ == "__main__":
    # With the libraries' pools off, each array is an allocation of its own, so an overrun is seen.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if ks.backend() == "gpu":
        gpu.cupy().cuda.set_allocator(None)
    parts = {
        "gemm": products,
        "operators": operators,
        "attention": attention,
        "attention_options": attention_options,
        "stream_k": stream_k,
        "any_shape": any_shape,
        "attention_backward": attention_backward,
        "formats": formats,
        "w4a16": layers,
        "w4a8": lambda: every_tiling(w4a8.W4A8Problem, w4a8_ladder.LADDER),
        "quantized_gemm": scaled_products,
        "small": small_operators,
        "small_backward": small_backward_passes,
        "bitsandbytes": code_books_and_outliers,
        "optimizers": optimizers,
        "model": model,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
