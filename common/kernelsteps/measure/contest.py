"""A race of any calls that write a result: check each, then time those that are right."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelsteps.measure import checker, timer
from kernelsteps.measure.checker import Expectation, Verdict, without_tf32
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.results import Entry, Race
from kernelsteps.measure.trials import entered, judged, unavailable

Run = Callable[[int, Tensor], object]  # on this set of inputs, into this result


@dataclass(frozen=True)
class Contest:
    """One problem of a study. The first of `ours` is what the library does by itself."""

    label: str
    shape: tuple[int, ...]  # of the product that it amounts to, or else of its matrix
    dtype: str
    sets: int
    result: Tensor  # its shape, type and strides are those of the results
    expect: Callable[[str], Expectation]  # for each of ours
    ours: Mapping[str, Run]
    peer: tuple[str, Run]
    others: Mapping[str, Run] = field(default_factory=dict)  # further rivals that are not ours
    # If ours leave `result` alone: the values to check, from what one has returned.
    returned: Callable[[Any], Tensor] | None = None
    in_graphs: bool = True  # or else they are timed as they are, on their first set

    def _trial(self, name: str) -> Verdict:
        result = self.result.copy_(checker.poisoned((), self.result.dtype, self.result.device))
        own = self.ours[name](0, result)
        return judged(name, self.expect(name), self.returned(own) if self.returned else result)

    def entries(self) -> list[Entry]:
        """Ours, checked on either backend."""
        return [entered("", name, functools.partial(self._trial, name)) for name in self.ours]

    def race(self, study: str) -> Race:
        """Check ours, and time those that are right beside the others. This needs a GPU."""
        count = min(self.sets, timer.buffer_sets(self.result.nbytes, measuring_card().l2_bytes))
        results = [torch.empty_like(self.result) for _ in range(count)]
        entries, runs = self.entries(), {**self.ours, **self.others, self.peer[0]: self.peer[1]}

        def rival(name: str, index: int) -> object:
            return runs[name](index, results[index % count])

        with without_tf32():
            for name in (*self.others, self.peer[0]):
                try:
                    rival(name, 0)
                    entries.append(Entry(kernel=name, status="ok"))
                except RuntimeError as error:  # fp8, for one, needs a recent card
                    entries.append(unavailable(name, error))
            names = [entry.kernel for entry in entries if entry.status == "ok"]
            if self.in_graphs:
                timings = timer.race(
                    {one: functools.partial(rival, one) for one in names}, self.sets
                )
            else:
                timings = timer.race_directly(
                    {one: functools.partial(rival, one, 0) for one in names}
                )
        *timed, peer = (e.model_copy(update={"seconds": timings.get(e.kernel)}) for e in entries)
        return Race(
            ladder=study,
            kind="dispatch",
            dtype=self.dtype,
            layout=self.label,
            shape=self.shape,
            peer=peer,
            entries=tuple(timed),
        )
