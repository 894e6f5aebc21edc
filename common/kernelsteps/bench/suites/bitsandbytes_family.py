"""The cases of NF4, FP4 and LLM.int8. Each function makes one, on the generator's device."""

import copy
import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from kernelsteps.bench.suites import w4a16
from kernelsteps.bench.suites.operators import Shape
from kernelsteps.measure import timer
from kernelsteps.measure.case import LIBRARY, Baseline, BenchmarkCase, Candidate, Comparison
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.results import Parameters
from kernelsteps.measure.trials import random
from kernelsteps.ops.linear.api import linear
from kernelsteps.quant.tensor import QuantizedTensor, dequantize, quantize
from kernelsteps.runtime import dtypes

BITSANDBYTES = "bitsandbytes"
THRESHOLD, OUTLIERS = 6.0, 8  # and so many columns have some


def upstream() -> Any:
    """bitsandbytes. The runner reports a baseline that raises RuntimeError as unavailable."""
    logging.getLogger(f"{BITSANDBYTES}.backends.cpu").setLevel(logging.ERROR)  # which we never race
    try:
        return importlib.import_module(BITSANDBYTES)
    except ImportError:
        raise RuntimeError("it is not installed") from None


def _their_quantize(x: Tensor, format: str) -> Any:
    if format == "dynamic8":
        return upstream().functional.quantize_blockwise(x)
    return upstream().functional.quantize_4bit(x, blocksize=64, quant_type=format)


def _their_sets(x: Tensor, format: str, count: int) -> Callable[[], list[Any]]:
    """Pairs of codes and their state, made in a baseline's first call, which is not timed."""
    return functools.cache(lambda: [_their_quantize(x, format) for _ in range(count)])


def _nearest(x: Tensor, q: QuantizedTensor, dtype: torch.dtype) -> Expectation:
    """A value may be as far from x as the code book's nearest is, and then be rounded."""
    book = x.new_tensor(sorted(q.code), dtype=torch.float32)
    blocks, limits = x.float().view(-1, q.block_size or 1), torch.finfo(dtype)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = book[torch.bucketize(blocks / scales, (book[1:] + book[:-1]) / 2)] * scales
    rounding = (scales * 1e-6) + limits.eps * (nearest.abs() + limits.smallest_normal)
    return Expectation(x.float(), ((nearest - blocks).abs_() + rounding).view(x.shape))


def conversion(
    generator: Generator, format: str, dtype: torch.dtype, shape: tuple[int, int], back: bool
) -> BenchmarkCase:
    """Quantize a matrix of whole blocks or, going `back`, dequantize it.

    bitsandbytes' quantizers take no stream, so no graph can hold them. Its function for four bits
    also waits for the GPU, to upload the code book: the peer is the operator that it then calls.
    """
    x, name = random(generator, *shape, dtype=dtype), dtypes.of(dtype).name
    q, count = quantize(x, format), timer.buffer_sets(x.numel() // 2) if back else 1
    sets, theirs = [copy.deepcopy(q) for _ in range(count)], _their_sets(x, format, count)

    def ours(index: int) -> Any:
        return dequantize(sets[index], dtype) if back else quantize(x, format, check=False)

    def peer(index: int) -> Any:
        (codes, state), operators = theirs()[index], torch.ops.bitsandbytes
        if back:
            function = "dequantize_blockwise" if format == "dynamic8" else "dequantize_4bit"
            return getattr(upstream().functional, function)(codes, state)
        if format == "dynamic8":
            return operators.quantize_blockwise(x, state.code, state.blocksize)
        return operators.quantize_4bit(x, state.blocksize, format, torch.uint8)

    if back:
        label, comparison = f"{format} to {name}", Comparison(lambda: _nearest(x, q, dtype))
    else:
        label = f"{name} to {format}"
        comparison = Comparison(lambda: _nearest(x, q, torch.float32), decode=dequantize)
    return BenchmarkCase(
        Parameters(dtype=name, shape=shape, label=label),
        [Candidate(LIBRARY, ours, comparison), Baseline(BITSANDBYTES, peer)],
        [BITSANDBYTES],
        count,
        "graphs" if back else "direct",
    )


def _layer(
    x: Tensor,
    w: Tensor,
    format: str,
    count: int,
    expect: Callable[[], Expectation],
    *others: Baseline,
    **options: Any,
) -> BenchmarkCase:
    q = quantize(w, format).prepare()
    sets, dense = [copy.deepcopy(q) for _ in range(count)], [w.clone() for _ in range(count)]
    ours = Candidate(LIBRARY, lambda index: linear(x, sets[index], **options), Comparison(expect))
    peer = Baseline("cuBLAS", lambda index: functional.linear(x, dense[index]))
    parameters = Parameters(dtype="float16", shape=(len(x), *w.shape), layout=format, label=format)
    return BenchmarkCase(parameters, [ours, *others, peer], [peer.name], count)


def nf4_layer(generator: Generator, shape: Shape) -> BenchmarkCase:
    """Against float16 weights on cuBLAS, with bitsandbytes' own NF4 beside it."""
    m, n, k = shape
    x, w, count = random(generator, m, k), random(generator, n, k), timer.buffer_sets(n * k // 2)
    theirs = _their_sets(w, "nf4", count)

    def their_layer(index: int) -> Any:
        codes, state = theirs()[index]
        return upstream().matmul_4bit(x, codes.T, state)

    def expect() -> Expectation:
        return w4a16.expect(x, dequantize(quantize(w, "nf4")))

    return _layer(x, w, "nf4", count, expect, Baseline(BITSANDBYTES, their_layer))


def int8_layer(generator: Generator, shape: Shape) -> BenchmarkCase:
    """LLM.int8, from floats to floats, against float16 weights on cuBLAS."""
    m, n, k = shape
    x, w = random(generator, m, k).clamp_(-5, 5), random(generator, n, k)
    x[:, :: -(-k // OUTLIERS)] = 5 * THRESHOLD

    def expect() -> Expectation:
        usual = x.where(x < THRESHOLD, 0)
        rounded = dequantize(quantize(usual, "int8")) + (x - usual)
        exact = rounded.double() @ dequantize(quantize(w, "int8")).double().T
        return Expectation(exact, exact.abs() * 2.0**-11 + 1e-5 * exact.std())

    return _layer(x, w, "int8", timer.buffer_sets(n * k), expect, outlier_threshold=THRESHOLD)
