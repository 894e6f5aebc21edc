"""The small kernels between a decoder's products. `model` calls them, with arrays that it made.

Every array is contiguous and has a row for each token. `length` is one int32 on the device: the
number of tokens so far.
"""

from typing import Any

from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.ggml import FORMATS
from kernelsteps.quant.tensor import QuantizedTensor
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.kernel import Kernel

LADDER = EMBED, RESIDUAL_NORM, ROPE_CACHE, SWIGLU, SAMPLE = tuple(
    Rung(file=f"step7_pipeline/{file}", idea=idea, types=FLOAT_TYPES)
    for file, idea in {
        "6_a_whole_model/4_embed.cu": "a row of a table, and a count on the device",
        "6_a_whole_model/1_residual_norm.cu": "the residual's sum in float32, and RMSNorm",
        "6_a_whole_model/2_rope_cache.cu": "RoPE on the way into the cache",
        "6_a_whole_model/3_swiglu.cu": "the activation and its product",
        "6_a_whole_model/5_sample.cu": "the largest logit, with noise",
    }.items()
)
WIDTH = 8  # rows of a sublayer must be whole vectors, which hold at most so many elements


def _kernel(call: Call, rung: Rung, element: DType, *options: str) -> tuple[Kernel, int]:
    options = f"-DELEMENT={element.c_name}", *options
    kernel = call.kernel(rung.file, rung.name, options, ("kThreads",))
    return kernel, kernel.constants["kThreads"]


def embed(table: Any, tokens: Any, length: Any) -> Any:
    """The tokens' rows of the table, in float32. Adds their number to `length`."""
    in_blocks, (vocab, hidden) = isinstance(table, QuantizedTensor), table.shape
    rows = describe(EMBED.name, "table", table.data if in_blocks else table)
    ids, count = describe(EMBED.name, "tokens", tokens), describe(EMBED.name, "length", length)
    item = (
        FORMATS[table.format].options("TABLE")
        if in_blocks
        else [f"-DTABLE={rows.view.dtype.c_name}"]
    )
    with calling(EMBED.name, [rows, ids, count], [count]) as call:
        kernel, threads = _kernel(call, EMBED, FLOAT32, *item)
        x = call.new((len(tokens), hidden), FLOAT32)
        arguments = *map(call.view, (rows, ids, x, count)), vocab, hidden
        call.launch(kernel, (-(-hidden // threads), len(tokens)), (threads,), arguments)
    return x.owner


def residual_norm(x: Any, sublayer: Any, weight: Any, eps: float, dtype: DType) -> Any:
    """Add `sublayer`, unless it is None, to `x` in place. Gives the RMSNorm of the sum."""
    me, (tokens, hidden) = RESIDUAL_NORM.name, x.shape
    total, weights = describe(me, "x", x), describe(me, "weight", weight)
    added = [] if sublayer is None else [describe(me, "sublayer", sublayer)]
    with calling(me, [total, weights, *added], [total]) as call:
        kernel, threads = _kernel(call, RESIDUAL_NORM, dtype, f"-DHIDDEN={hidden}")
        y, more = call.new(x.shape, dtype), call.view(added[0]) if added else None
        arguments = call.view(total), more, call.view(weights), call.view(y), eps
        call.launch(kernel, (tokens,), (threads,), arguments, dependent=call.card.sm >= 90)
    return y.owner


def rope_cache(qkv: Any, K: Any, V: Any, length: Any, frequencies: Any) -> None:
    """Turn the queries in place, and write the turned keys and the values into the cache."""
    given = {"qkv": qkv, "K": K, "V": V, "length": length, "frequencies": frequencies}
    arrays = [describe(ROPE_CACHE.name, name, array) for name, array in given.items()]
    (tokens, width), (kv_heads, capacity, dim) = qkv.shape, K.shape
    with calling(ROPE_CACHE.name, arrays, arrays[:3]) as call:
        kernel, threads = _kernel(call, ROPE_CACHE, arrays[0].view.dtype)
        grid = -(-width // (2 * threads)), tokens
        arguments = *map(call.view, arrays), width // dim - 2 * kv_heads, kv_heads, capacity, dim
        call.launch(kernel, grid, (threads,), arguments, dependent=call.card.sm >= 90)


def swiglu(gate_up: Any) -> Any:
    """SiLU of each row's first half, times its second half."""
    both = describe(SWIGLU.name, "gate_up", gate_up)
    tokens, n, dtype = len(gate_up), gate_up.shape[1] // 2, both.view.dtype
    with calling(SWIGLU.name, [both]) as call:
        kernel, threads = _kernel(call, SWIGLU, dtype)
        y = call.new((tokens, n), dtype)
        grid, arguments = (-(-n * dtype.size // (16 * threads)), tokens), (both, y)
        values = *map(call.view, arguments), n
        call.launch(kernel, grid, (threads,), values, dependent=call.card.sm >= 90)
    return y.owner


def sample(logits: Any, token: Any, length: Any, temperature: float, seed: int) -> None:
    """Draw from one row of logits into `token`, an int32. It is -1 if any of them is not finite."""
    given = {"logits": logits, "token": token, "length": length}
    arrays = [describe(SAMPLE.name, name, array) for name, array in given.items()]
    with calling(SAMPLE.name, arrays, arrays[1:2]) as call:
        kernel, threads = _kernel(call, SAMPLE, arrays[0].view.dtype)
        arguments = *map(call.view, arrays), logits.shape[-1], temperature, seed
        call.launch(kernel, (1,), (threads,), arguments, dependent=call.card.sm >= 90)
