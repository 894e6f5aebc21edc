"""Registers and memory as NumPy arrays. Apart from `types`, whose ml_dtypes is slow to import."""

from typing import Any

import numpy as np

# A register across a batch has a row for each cluster and a column for each of its threads. An axis
# along which nothing varies has length 1, so a loop's counter costs one element.
Array = np.ndarray[Any, Any]

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# What one access moves. The complex type stands for any 16 bytes.
CELLS: dict[int, np.dtype[Any]] = UNSIGNED | {16: np.dtype("c16")}


def split(whole: Array, part: np.dtype[Any]) -> Array:
    """Each item as its parts, along a new last axis."""
    return whole[..., None].view(part)


def join(parts: "list[Array]", whole: np.dtype[Any]) -> Array:
    """Items made of these parts, the lowest first."""
    if len(parts) == 1:
        return parts[0].view(whole)
    joined = np.empty((*np.broadcast_shapes(*(part.shape for part in parts)), 1), whole)
    slots = joined.view(parts[0].dtype)
    for index, part in enumerate(parts):
        slots[..., index] = part
    return joined[..., 0]
