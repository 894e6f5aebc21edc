"""The small kernels between a decoder's products. `model` calls them, with arrays that it made.

Every array is contiguous and has a row for each token. `length` is one int32 on the device: the
number of tokens so far.
"""

from typing import Any

from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.ggml import FORMATS
from kernelsteps.quant.tensor import QuantizedTensor
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import FLOAT32, DType

LADDER = EMBED, RESIDUAL_NORM, ROPE_CACHE, SWIGLU, SAMPLE = tuple(
    Rung(f"step7_pipeline/6_a_whole_model/{file}", idea, dependent=dependent)
    for file, idea, dependent in (
        ("4_embed.cu", "a row of a table, and a count on the device", False),
        ("1_residual_norm.cu", "the residual's sum in float32, and RMSNorm", True),
        ("2_rope_cache.cu", "RoPE on the way into the cache", True),
        ("3_swiglu.cu", "the activation and its product", True),
        ("5_sample.cu", "the largest logit, with noise", True),
    )
)
WIDTH = 8  # rows of a sublayer must be whole vectors, which hold at most so many elements


def embed(table: Any, tokens: Any, length: Any) -> Any:
    """The tokens' rows of the table, in float32. Adds their number to `length`."""
    in_blocks, (vocab, hidden) = isinstance(table, QuantizedTensor), table.shape
    rows = describe(EMBED.name, "table", table.data if in_blocks else table)
    ids, count = describe(EMBED.name, "tokens", tokens), describe(EMBED.name, "length", length)
    with calling(EMBED.name, [rows, ids, count], [count]) as call:
        if in_blocks:
            kernel = call.kernel(EMBED, *FORMATS[table.format].options("TABLE"), ELEMENT=FLOAT32)
        else:
            kernel = call.kernel(EMBED, TABLE=rows.view.dtype, ELEMENT=FLOAT32)
        x = call.new((len(tokens), hidden), FLOAT32)
        grid = kernel.blocks(hidden), len(tokens)
        kernel.launch(grid, *map(call.view, (rows, ids, x, count)), vocab, hidden)
    return x.owner


def residual_norm(x: Any, sublayer: Any, weight: Any, eps: float, dtype: DType) -> Any:
    """Add `sublayer`, unless it is None, to `x` in place. Gives the RMSNorm of the sum."""
    me, (tokens, hidden) = RESIDUAL_NORM.name, x.shape
    total, weights = describe(me, "x", x), describe(me, "weight", weight)
    added = [] if sublayer is None else [describe(me, "sublayer", sublayer)]
    with calling(me, [total, weights, *added], [total]) as call:
        kernel = call.kernel(RESIDUAL_NORM, ELEMENT=dtype, HIDDEN=hidden)
        y, more = call.new(x.shape, dtype), call.view(added[0]) if added else None
        kernel.launch(tokens, call.view(total), more, call.view(weights), call.view(y), eps)
    return y.owner


def rope_cache(qkv: Any, K: Any, V: Any, length: Any, frequencies: Any) -> None:
    """Turn the queries in place, and write the turned keys and the values into the cache."""
    given = {"qkv": qkv, "K": K, "V": V, "length": length, "frequencies": frequencies}
    arrays = [describe(ROPE_CACHE.name, name, array) for name, array in given.items()]
    (tokens, width), (kv_heads, capacity, dim) = qkv.shape, K.shape
    with calling(ROPE_CACHE.name, arrays, arrays[:3]) as call:
        kernel = call.kernel(ROPE_CACHE, ELEMENT=arrays[0].view.dtype)
        grid, heads = (kernel.blocks(width // 2), tokens), width // dim - 2 * kv_heads
        kernel.launch(grid, *map(call.view, arrays), heads, kv_heads, capacity, dim)


def swiglu(gate_up: Any) -> Any:
    """SiLU of each row's first half, times its second half."""
    both = describe(SWIGLU.name, "gate_up", gate_up)
    tokens, n, dtype = len(gate_up), gate_up.shape[1] // 2, both.view.dtype
    with calling(SWIGLU.name, [both]) as call:
        kernel = call.kernel(SWIGLU, ELEMENT=dtype)
        y, vectors = call.new((tokens, n), dtype), -(-n * dtype.size // 16)
        kernel.launch((kernel.blocks(vectors), tokens), call.view(both), call.view(y), n)
    return y.owner


def sample(logits: Any, token: Any, length: Any, temperature: float, seed: int) -> None:
    """Draw from one row of logits into `token`, an int32. It is -1 if any of them is not finite."""
    given = {"logits": logits, "token": token, "length": length}
    arrays = [describe(SAMPLE.name, name, array) for name, array in given.items()]
    with calling(SAMPLE.name, arrays, arrays[1:2]) as call:
        kernel = call.kernel(SAMPLE, ELEMENT=arrays[0].view.dtype)
        kernel.launch(1, *map(call.view, arrays), logits.shape[-1], temperature, seed)
