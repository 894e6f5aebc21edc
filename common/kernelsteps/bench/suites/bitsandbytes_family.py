"""The contests of NF4, FP4 and LLM.int8. Each function makes one, on the generator's device."""

import copy
import functools
import importlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from kernelsteps.bench.suites import w4a16
from kernelsteps.bench.suites.operators import LIBRARY, Shape, random, sets_for
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.contest import Contest, Run
from kernelsteps.ops.linear.api import linear
from kernelsteps.quant.tensor import QuantizedTensor, dequantize, quantize
from kernelsteps.runtime import dtypes

BITSANDBYTES = "bitsandbytes"
THRESHOLD, OUTLIERS = 6.0, 8  # and so many columns have some


def upstream() -> Any:
    """bitsandbytes. A contest reports a rival that raises RuntimeError as unavailable."""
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
    """Pairs of codes and their state. They are made in a rival's first call, which is not timed."""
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
) -> Contest:
    """Quantize a matrix of whole blocks or, going `back`, dequantize it.

    bitsandbytes' quantizers take no stream, so no graph can hold them. Its function for four bits
    also waits for the GPU, to upload the code book: the peer is the operator that it then calls.
    """
    x, name = random(generator, *shape, dtype=dtype), dtypes.of(dtype).name
    q, count = quantize(x, format), sets_for(generator, x.numel() // 2) if back else 1
    sets, theirs = [copy.deepcopy(q) for _ in range(count)], _their_sets(x, format, count)

    def ours(index: int, _: Tensor) -> Any:
        return dequantize(sets[index], dtype) if back else quantize(x, format, check=False)

    def peer(index: int, _: Tensor) -> Any:
        (codes, state), operators = theirs()[index], torch.ops.bitsandbytes
        if back:
            function = "dequantize_blockwise" if format == "dynamic8" else "dequantize_4bit"
            return getattr(upstream().functional, function)(codes, state)
        if format == "dynamic8":
            return operators.quantize_blockwise(x, state.code, state.blocksize)
        return operators.quantize_4bit(x, state.blocksize, format, torch.uint8)

    return Contest(
        f"{format} to {name}" if back else f"{name} to {format}",
        shape,
        name,
        count,
        x.new_empty(0),
        lambda _: _nearest(x, q, dtype if back else torch.float32),
        {LIBRARY: ours},
        (BITSANDBYTES, peer),
        returned=torch.clone if back else dequantize,
        in_graphs=back,
    )


def _layer(
    x: Tensor, w: Tensor, format: str, count: int, expected: Expectation, **options: Any
) -> Contest:
    q = quantize(w, format).prepare()
    sets, dense = [copy.deepcopy(q) for _ in range(count)], [w.clone() for _ in range(count)]
    ours: dict[str, Run] = {LIBRARY: lambda index, _: linear(x, sets[index], **options)}
    peer: tuple[str, Run] = "cuBLAS", lambda index, _: functional.linear(x, dense[index])
    shape, name = (len(x), *w.shape), dtypes.of(x.dtype).name
    return Contest(
        format, shape, name, count, x[:0], lambda _: expected, ours, peer, {}, torch.clone
    )


def nf4_layer(generator: Generator, shape: Shape) -> Contest:
    """Against float16 weights on cuBLAS, with bitsandbytes' own NF4 beside it."""
    m, n, k = shape
    x, w, count = random(generator, m, k), random(generator, n, k), sets_for(generator, n * k // 2)
    theirs = _their_sets(w, "nf4", count)

    def rival(index: int, _: Tensor) -> Any:
        codes, state = theirs()[index]
        return upstream().matmul_4bit(x, codes.T, state)

    contest = _layer(x, w, "nf4", count, w4a16.expect(x, dequantize(quantize(w, "nf4"))))
    return replace(contest, others={BITSANDBYTES: rival})


def int8_layer(generator: Generator, shape: Shape) -> Contest:
    """LLM.int8, from floats to floats, against float16 weights on cuBLAS."""
    m, n, k = shape
    x, w = random(generator, m, k).clamp_(-5, 5), random(generator, n, k)
    x[:, :: -(-k // OUTLIERS)] = 5 * THRESHOLD
    usual = x.where(x < THRESHOLD, 0)
    rounded = dequantize(quantize(usual, "int8")) + (x - usual)
    exact = rounded.double() @ dequantize(quantize(w, "int8")).double().T
    expected = Expectation(exact, exact.abs() * 2.0**-11 + 1e-5 * exact.std())
    return _layer(x, w, "int8", sets_for(generator, n * k), expected, outlier_threshold=THRESHOLD)
