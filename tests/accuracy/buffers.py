"""Descriptions of the ordinary kernels' arrays, which hold the same values on both backends."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from kernelsteps.runtime import backends

_PERIOD = 65521  # of floats that steer nothing. A prime, so that no two rows are alike
LINE = 32  # the int32 values in a cache line


@dataclass(frozen=True)
class Buffer:
    """An array of `count` elements: `values`, repeated as often as it takes, or else zeros."""

    count: int
    dtype: str
    values: Callable[[], np.ndarray] | None = None

    @property
    def bytes_read(self) -> int:
        """An array of zeros is a result, and counts as not read."""
        return self.count * np.dtype(self.dtype).itemsize if self.values else 0

    def make(self) -> torch.Tensor:
        """A fresh one, on the GPU or for the simulator."""
        device = "cpu" if backends.backend() == "sim" else "cuda"
        dtype = getattr(torch, self.dtype)
        if not self.values:
            return torch.zeros(self.count, dtype=dtype, device=device)
        values = torch.from_numpy(self.values()[: self.count]).to(dtype).to(device)
        return values.repeat(-(-self.count // len(values)))[: self.count]


def _noise(count: int, seed: int = 0) -> np.ndarray:
    """Values in [0, 1), from raw bits, which no release of NumPy changes."""
    return (np.random.PCG64(seed).random_raw(count) >> 11) / 2.0**53


def _int32(count: int, values: Callable[[], np.ndarray]) -> Buffer:
    return Buffer(count, "int32", functools.cache(lambda: values().astype(np.int32)))


@functools.cache
def _fractions() -> np.ndarray:
    return _noise(_PERIOD)


@functools.cache
def _order(count: int) -> np.ndarray:
    return np.argsort(_noise(count)).astype(np.int32)


def zeros(count: int, dtype: str = "float32") -> Buffer:
    """Room for a result."""
    return Buffer(count, dtype)


def floats(count: int, dtype: str = "float32") -> Buffer:
    """Values from 0 to 1."""
    return Buffer(count, dtype, _fractions)


def pixels(count: int) -> Buffer:
    """Bytes of any value."""
    return Buffer(count, "uint8", lambda: 256 * _fractions())


def integers(count: int, below: int, skew: int = 1, seed: int = 0) -> Buffer:
    """Random values from 0 on. With a `skew` above 1, small ones are more frequent."""
    return _int32(count, lambda: below * _noise(count, seed) ** skew)


def ascending(count: int) -> Buffer:
    """0, 1, 2 and so on."""
    return _int32(count, lambda: np.arange(count))


def shuffled(count: int) -> Buffer:
    """Each number below `count` once."""
    return Buffer(count, "int32", lambda: _order(count))


def cycle(nodes: int, spacing: int, walkers: int) -> tuple[Buffer, Buffer]:
    """A random cycle of indices that lie `spacing` apart, and starts spread evenly along it."""

    def table() -> np.ndarray:
        places, following = _order(nodes) * spacing, np.zeros(nodes * spacing, np.int32)
        following[places] = np.roll(places, -1)
        return following

    starts = _int32(walkers, lambda: _order(nodes)[:: nodes // walkers] * spacing)
    return _int32(nodes * spacing, table), starts


def sparse_rows(rows: int, mean: int, skew: int) -> tuple[Buffer, Buffer, Buffer]:
    """A square matrix in CSR: its rows' starts, its columns and its values.

    With a `skew` of 0 the rows are equally long. With more, a few are much longer than the rest.
    """

    def starts() -> np.ndarray:
        ends = np.cumsum(_noise(rows, seed=1) ** skew)
        return np.concatenate([[0], np.round(ends / ends[-1] * rows * mean)])

    return _int32(rows + 1, starts), integers(rows * mean, rows), floats(rows * mean)
