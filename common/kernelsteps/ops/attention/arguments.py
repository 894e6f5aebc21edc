"""The arguments of ks.flash_attention: their checks, and the problem that they describe."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelsteps.ops.attention.heads import MASKS, MAX_HEAD_DIM, Attention, Sequences
from kernelsteps.primitives.copy import converted
from kernelsteps.primitives.floats import FLOAT_TYPES, require_type
from kernelsteps.primitives.scalars import number
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.arrays import Array, describe, require_together
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import FLOAT32, INT32, INT64
from kernelsteps.runtime.views import View

NAME = "flash_attention"
MAX_LENGTH = 2**30 - 2**12  # kernels add a query's number to a number of keys, in an int
_LEAST_SCALE = 1e-30  # stands in for 0, which would make a NaN of a hidden score


@dataclass(frozen=True)
class AttentionArguments:
    """Checked, but not yet on a device."""

    q: Array
    k: Array
    v: Array
    kv_lengths: Array | None
    starts: tuple[Array, Array] | None  # of the queries and of the keys, if sequences are packed
    mask: int
    scale: float

    @property
    def arrays(self) -> list[Array]:
        """All that kernels read."""
        return [self.q, self.k, self.v, *filter(None, [self.kv_lengths, *(self.starts or ())])]

    @property
    def lse_shape(self) -> tuple[int, ...]:
        """One for each query, with the heads before the queries."""
        return self.q.view.shape[1::-1] if self.starts else self.q.view.shape[:-1]

    @property
    def scores(self) -> int:
        """How many there are at most."""
        return math.prod(self.lse_shape) * self.as_heads(self.k.view).shape[2]

    def as_heads(self, view: View) -> View:
        """An array that is shaped like Q or K, as (batch, heads, rows, head size)."""
        if self.starts:
            (rows, heads, dim), (row, head, element) = view.shape, view.strides
            return View(view.pointer, (1, heads, rows, dim), (0, head, row, element), view.dtype)
        return view.broadcast((1, 1, *view.shape)[-4:])

    def problem(self, call: Call, o: Array, lse: Array | None) -> Attention:
        """On the call's device."""
        q, k, v, out = (self.as_heads(call.view(array)) for array in (self.q, self.k, self.v, o))
        lengths, q_starts, k_starts = (
            converted(call, call.view(array), INT32) if array else None
            for array in (self.kv_lengths, *(self.starts or (None, None)))
        )
        batches = q_starts.size - 1 if q_starts else q.shape[0]
        queries = Sequences(batches, q.shape[2], q_starts)
        keys = Sequences(batches, k.shape[2], k_starts, lengths)
        logs = call.view(lse) if lse else None
        return Attention(q, k, v, out, logs, queries, keys, self.mask, self.scale)


def checked(
    Q: Any,
    K: Any,
    V: Any,
    *,
    head_dim: int | None,
    softmax_scale: float | None,
    causal: bool | str,
    kv_lengths: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
) -> AttentionArguments:
    """Raises ValueError or TypeError for anything that no kernel may be given."""
    q, k, v = (describe(NAME, name, array) for name, array in zip("QKV", (Q, K, V), strict=True))
    require_together(NAME, q, k, v)
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise ValueError(f"{NAME}: packed sequences need both cu_seqlens_q and cu_seqlens_k")
    packed = cu_seqlens_q is not None
    _require_types(q, k, v)
    _require_shapes(q, k, v, packed)
    dim = _head_size(q, head_dim)

    starts, batches = None, q.view.shape[0] if len(q.view.shape) == 4 else 1
    if packed:
        starts = _starts("cu_seqlens_q", cu_seqlens_q, q), _starts("cu_seqlens_k", cu_seqlens_k, k)
        if starts[0].view.shape != starts[1].view.shape:
            raise ValueError(
                f"{NAME}: cu_seqlens_q is {starts[0].view.shape} and cu_seqlens_k is "
                f"{starts[1].view.shape}, but they must describe the same sequences"
            )
        batches = starts[0].view.size - 1
    lengths = None if kv_lengths is None else _lengths(kv_lengths, k, batches, starts and starts[1])
    return AttentionArguments(q, k, v, lengths, starts, _mask(causal), _scale(softmax_scale, dim))


def _require_types(q: Array, k: Array, v: Array) -> None:
    for other in (k, v):
        if other.view.dtype != q.view.dtype:
            raise TypeError(
                f"{NAME}: Q is {q.view.dtype} and {other.name} is {other.view.dtype}, but they "
                "must have one type: convert one of them"
            )
    if q.view.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{NAME}: Q, K and V are {q.view.dtype}, but must be {dtypes.listed(list(FLOAT_TYPES))}"
        )


def _require_shapes(q: Array, k: Array, v: Array, packed: bool) -> None:
    of_q, of_k = q.view.shape, k.view.shape
    if len(of_q) not in ((3,) if packed else (2, 3, 4)):
        axes = "(tokens, heads, head_dim)" if packed else "([batch,] [heads,] length, head_dim)"
        raise ValueError(f"{NAME}: Q is {of_q}, but must be {axes}")
    if v.view.shape != of_k:
        raise ValueError(f"{NAME}: K is {of_k} and V is {v.view.shape}, but they must be alike")
    both = f"{NAME}: Q is {of_q} and K is {of_k}"
    if len(of_k) != len(of_q) or of_k[:-3] != of_q[:-3] or of_k[-1] != of_q[-1]:
        raise ValueError(f"{both}, but they may differ only in their heads and their lengths")
    heads, length = (1, 0) if packed else (-3, -2)
    if len(of_q) > 2 and (of_q[heads] % of_k[heads] if of_k[heads] else of_q[heads]):
        raise ValueError(
            f"{both}, but K's {of_k[heads]} heads must divide Q's {of_q[heads]} evenly"
        )
    if max(of_q[length], of_k[length]) > MAX_LENGTH:
        raise ValueError(f"{both}, but a length is at most {MAX_LENGTH}")


def _head_size(q: Array, head_dim: object) -> int:
    dim = q.view.shape[-1]
    if head_dim is not None and (not isinstance(head_dim, numbers.Integral) or head_dim != dim):
        raise ValueError(
            f"{NAME}: head_dim is {head_dim!r}, but Q is {q.view.shape}, so it is {dim}"
        )
    if not 1 <= dim <= MAX_HEAD_DIM:
        raise ValueError(f"{NAME}: the head size is {dim}, but must be from 1 to {MAX_HEAD_DIM}")
    return dim


def _mask(causal: object) -> int:
    if isinstance(causal, bool | np.bool_ | str) and causal in MASKS:
        return MASKS[causal]
    raise ValueError(f"{NAME}: causal is {causal!r}, but must be False, True or 'top_left'")


def _scale(given: object, dim: int) -> float:
    scale = dim**-0.5 if given is None else number(NAME, "softmax_scale", given, FLOAT32)
    if not 0 <= scale <= 1e30:
        raise ValueError(f"{NAME}: softmax_scale is {given}, but must be from 0 to 1e30")
    return max(scale, _LEAST_SCALE)


def _integers(name: str, given: Any, beside: Array) -> tuple[Array, np.ndarray[Any, Any] | None]:
    """A vector of them, and its values if they can be read without waiting for a GPU."""
    array = describe(NAME, name, given)
    require_together(NAME, beside, array)
    require_type(NAME, name, array.view.dtype, [INT32, INT64])
    if len(array.view.shape) != 1:
        raise ValueError(f"{NAME}: {name} is {array.view.shape}, but must have one axis")
    return array, np.array(array.owner.tolist(), np.int64) if array.device is None else None


def _starts(name: str, given: Any, tokens: Array) -> Array:
    (array, values), total = _integers(name, given, tokens), tokens.view.shape[0]
    if array.view.size < (2 if total else 1) or (
        values is not None
        and (values[0] != 0 or values[-1] != total or (np.diff(values) < 0).any())
    ):
        raise ValueError(
            f"{NAME}: {name} must start at 0, never fall, and end at {tokens.name}'s {total} tokens"
        )
    return array


def _lengths(given: Any, k: Array, batches: int, starts: Array | None) -> Array:
    array, values = _integers("kv_lengths", given, k)
    if array.view.shape != (batches,):
        raise ValueError(
            f"{NAME}: kv_lengths is {array.view.shape}, but must be {(batches,)}: one a sequence"
        )
    if values is not None:
        room = np.diff(starts.owner.tolist()) if starts else np.full(batches, k.view.shape[-2])
        for index in np.flatnonzero((values < 0) | (values > room))[:1]:
            raise ValueError(
                f"{NAME}: kv_lengths[{index}] is {values[index]}, but must be from 0 to the "
                f"{room[index]} keys that K has for it"
            )
    return array
