"""ks.auto_tune_gemm: check and time candidates, and keep the fastest."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from kernelsteps.measure import checker, runner, timer
from kernelsteps.measure.case import (
    UNRECORDED,
    Baseline,
    BenchmarkCase,
    Candidate,
    Comparison,
    rotating,
)
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.results import Entry, Parameters
from kernelsteps.measure.trials import seeded
from kernelsteps.ops import enums
from kernelsteps.ops.enums import Architecture, DataType, Layout
from kernelsteps.ops.gemm import blocked, tuned
from kernelsteps.ops.gemm import request as gemm_request
from kernelsteps.ops.gemm.call import compute
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.dispatch import USUAL
from kernelsteps.ops.gemm.ladder import usual_result
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.gemm.request import GemmRequest
from kernelsteps.primitives.scalars import flag, whole
from kernelsteps.runtime import backends, devices, dtypes
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FLOAT16
from kernelsteps.runtime.errors import KernelError
from kernelsteps.runtime.views import MAX_EXTENT, View
from kernelsteps.tune import candidates

_ME = "auto_tune_gemm"
_NOISE = 0.01  # a candidate must win by more than this share, or the earlier one stays
_FINALISTS = 4


def auto_tune_gemm(
    m: int,
    n: int,
    k: int,
    *,
    dtype: object = DataType.F16,
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    arch: Architecture | None = None,
    device_id: int | None = None,
    progress: bool = True,
    again: bool = False,
) -> GemmConfig:
    """The fastest GemmConfig for an m x k matrix times a k x n one, on this card.

    Each candidate is checked against float64 before it is timed. The choice is stored, and from
    then on the GEMM functions use it for that shape, type and layouts, in any process. A second
    call gives it at once, unless `again`. Without a GPU this gives the library's own choice, says
    so, and stores nothing.

    >>> import kernelsteps as ks
    >>> config = ks.auto_tune_gemm(64, 64, 64, progress=False)  # doctest: +SKIP
    """
    m, n, k = (whole(_ME, x, size, 1, MAX_EXTENT) for x, size in zip("mnk", (m, n, k), strict=True))
    element = dtypes.parse(_ME, dtype)
    layouts = gemm_request.checked_layouts(_ME, (layout_a, layout_b, layout_c))
    # Blocks are turned into row-major matrices before the product, and back after it.
    layouts = [one if one is Layout.COLUMN_MAJOR else None for one in layouts]
    a = blocked.imagined("A", (m, k), element, layouts[0])
    b = blocked.imagined("B", (k, n), element, layouts[1])
    c = blocked.imagined(
        "C", (m, n), usual_result(gemm_request.element_type(_ME, a, b)), layouts[2]
    )
    product = Product(a.array.view, b.array.view.transposed(), c.array.view)
    cap, device = enums.architecture(_ME, arch), devices.chosen(_ME, device_id)
    progress, again = flag(_ME, "progress", progress), flag(_ME, "again", again)

    if backends.backend() == "sim":
        print(
            f"{_ME}: timing needs a GPU, so this is the library's own heuristic choice, untimed.",
            file=sys.stderr,
        )
        return candidates.heuristic(product, enums.capped(backends.card(), cap))
    measuring_card()  # which explains a torch that cannot use the GPU
    with torch.cuda.device(device):
        card = enums.capped(backends.card(), cap)
        if not again and (known := tuned.recall(card, product)):
            return known
        best = Bench.of(product, cap, progress).search(product, card)
    tuned.remember(card, product, best)
    return best


def case(generator: torch.Generator, shape: tuple[int, int, int]) -> BenchmarkCase:
    """The library's own choice and a tuned one, against cuBLAS. Nothing is remembered."""
    m, n, k = shape
    a, b, c = (View.contiguous(0, size, FLOAT16) for size in ((m, k), (n, k), (m, n)))
    product = Product(a, b, c)
    bench = Bench.of(product, None, progress=False)
    configs = {"untuned": USUAL, "tuned": bench.search(product, backends.card())}
    out = rotating(bench.c, len(bench.sets))
    ours = [bench.candidate(name, config, out) for name, config in configs.items()]
    peer = Baseline("cuBLAS", lambda index: torch.mm(*bench.sets[index], out=out(index)))
    parameters = Parameters(dtype="float16", shape=shape, layout="NT", label="float16 NT")
    return BenchmarkCase(parameters, [*ours, peer], [peer.name], len(bench.sets))


def _random(generator: torch.Generator, view: View) -> Tensor:
    """A matrix that lies as the view does."""
    own, device = getattr(torch, view.dtype.library_name), generator.device
    stored = view.shape if view.is_contiguous else view.shape[::-1]
    if own.is_floating_point:
        values = torch.randn(stored, generator=generator, device=device)
    else:
        values = torch.randint(-8 * own.is_signed, 8, stored, generator=generator, device=device)
    return values.to(own) if view.is_contiguous else values.to(own).T


@dataclass(frozen=True)
class Bench:
    """Arrays on which configs are tried."""

    sets: Sequence[tuple[Tensor, Tensor]]
    c: Tensor
    expected: checker.Expectation
    arch: Architecture | None
    progress: bool

    @classmethod
    def of(cls, product: Product, arch: Architecture | None, progress: bool) -> "Bench":
        """With enough sets of inputs that none is still in L2 when its turn comes."""
        a, b, c = product.a, product.b.transposed(), product.c
        count = min(timer.buffer_sets((a.size + b.size) * a.dtype.size), 64)
        generator = seeded()  # so that the caller's own random numbers stay as they would be
        sets = [(_random(generator, a), _random(generator, b)) for _ in range(count)]
        result = _random(generator, c)
        return cls(sets, result, checker.expect(*sets[0], result.dtype), arch, progress)

    def run(self, config: GemmConfig, index: int, c: Tensor) -> Any:
        """On one set of inputs."""
        return compute(GemmRequest(_ME, arch=self.arch, config=config), self.sets[index], c, None)

    def search(self, product: Product, card: Card) -> GemmConfig:
        """In two rounds, since all the combinations would be hundreds."""
        usual = candidates.heuristic(product, card)
        best = self.fastest([usual, *candidates.tiles_and_splits(product, card)], "tiles")
        return self.fastest([best, *candidates.refinements(best)], "stages and order")

    def candidate(self, name: str, config: GemmConfig, out: Callable[[int], Tensor]) -> Candidate:
        """It writes into `out(index)`."""
        comparison = Comparison(lambda: self.expected, out(0))
        return Candidate(name, lambda index: self.run(config, index, out(index)), comparison)

    def _race(self, configs: Iterable[GemmConfig]) -> dict[GemmConfig, Entry]:
        named = {repr(config): config for config in configs}
        calls = [self.candidate(name, config, lambda _: self.c) for name, config in named.items()]
        entries = runner.timed(BenchmarkCase(UNRECORDED, calls, sets=len(self.sets)))
        return {named[name]: entry for name, entry in entries.items()}

    def fastest(self, configs: Sequence[GemmConfig], what: str) -> GemmConfig:
        """Each is checked and timed alone, and then the best few race the first, interleaved."""
        entries: dict[GemmConfig, Entry] = {}
        bar = {"console": Console(stderr=True), "transient": True, "disable": not self.progress}
        for config in track(dict.fromkeys(configs), f"Tuning {what}", **bar):  # type: ignore[arg-type]
            entries |= self._race([config])
        if not (seconds := _medians(entries)):
            why = entries[configs[0]].note
            raise KernelError(f"{_ME}: no candidate gave the right result. The first: {why}")
        first = next(iter(seconds))
        finalists = sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]
        final = _medians(self._race([first, *finalists]))
        best = min(final, key=final.__getitem__)
        return best if final[best] < (1 - _NOISE) * final.get(first, math.inf) else first


def _medians(entries: dict[GemmConfig, Entry]) -> dict[GemmConfig, float]:
    return {config: entry.seconds.median for config, entry in entries.items() if entry.seconds}
