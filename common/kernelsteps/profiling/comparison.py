"""`ks.compare`: estimates side by side, in one table and one plot."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from IPython.display import Markdown, display
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from kernelsteps.bench.estimating import USUAL_ERROR
from kernelsteps.bench.report.markdown import escaped
from kernelsteps.bench.report.picture import Picture, chart
from kernelsteps.bench.report.tables import Table
from kernelsteps.profiling.estimate_report import Estimate, accuracy
from kernelsteps.profiling.timeline import COLOURS, UNIT_COLOUR
from kernelsteps.profiling.wording import WAITS, microseconds, paragraph, state
from kernelsteps.runtime.errors import message_alone
from kernelsteps.sim.printable import printable

_NOTABLE_UNIT, _NOTABLE_WAIT = 0.2, 0.03  # shares below which a row is left out


def _notable(columns: Sequence[Mapping[str, float]], least: float) -> list[str]:
    """The names whose share reaches `least` in some column, from the largest."""
    most = {name: max(own.get(name, 0) for own in columns) for one in columns for name in one}
    ranked = sorted(most, key=lambda name: -most[name])
    return [name for name in ranked if most[name] >= least] or ranked[:1]


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """A notebook shows it with its plot, and `print` gives it in words."""

    estimates: Mapping[str, Estimate]  # the first is the baseline

    @property
    def speedups(self) -> dict[str, float]:
        """The first one's estimated time over each one's."""
        first = next(iter(self.estimates.values()))
        return {name: first.seconds / one.seconds for name, one in self.estimates.items()}

    @property
    def too_close(self) -> list[tuple[str, str]]:
        """The pairs whose difference is too small for the model to tell."""
        speedups = self.speedups
        return [
            (a, b)
            for a, b in itertools.combinations(speedups, 2)
            if max(speedups[a] / speedups[b], speedups[b] / speedups[a]) < 1 + USUAL_ERROR
        ]

    @property
    def verdict(self) -> str:
        """A sentence on each against the first, and on any others that are too close."""
        (first, _), *others = self.speedups.items()
        close = self.too_close
        sentences = [
            f"{name} is an estimated {speedup:.2f} times as fast as {first}."
            if speedup > 1
            else f"{name} takes an estimated {1 / speedup:.2f} times as long as {first}."
            for name, speedup in others
            if (first, name) not in close
        ]
        sentences += [
            f"The difference between {a} and {b} is too small for the model to tell."
            for a, b in close
        ]
        return " ".join(sentences)

    @property
    def _cards(self) -> list[str]:
        return list(dict.fromkeys(one.card for one in self.estimates.values()))

    @property
    def _title(self) -> str:
        return f"Estimates for {' and '.join(self._cards)}"

    def _rows(self) -> Iterator[Sequence[str]]:
        every = list(self.estimates.values())
        if len(self._cards) > 1:
            yield "Card", *(one.card for one in every)
        yield "Estimated time", *(microseconds(one.seconds) for one in every)
        yield "Speedup", *(f"{speedup:.2f}×" for speedup in self.speedups.values())
        yield "Limit", *(one.bottleneck.name for one in every)
        for unit in _notable([one.units for one in every], _NOTABLE_UNIT):
            yield f"Busy: {unit}", *(f"{one.units.get(unit, 0):.0%}" for one in every)
        for wait in _notable([one.waits for one in every], _NOTABLE_WAIT):
            yield f"Warps {state(wait)}", *(f"{one.waits.get(wait, 0):.0%}" for one in every)

    def table(self) -> Table:
        """The times, the units and the waits, with a column for each estimate."""
        return Table(self._title, ["Figure", *self.estimates], list(self._rows()))

    def _caveats(self) -> str:
        doubts = (
            f"{name}: {doubt}"
            for name, one in self.estimates.items()
            for doubt in (*one.doubts, *one.notes)
        )
        return " ".join([accuracy(self._cards), *doubts])

    def _draw_times(self, axes: Axes) -> None:
        longest = max(one.seconds for one in self.estimates.values()) * 1e6
        for row, (name, one) in enumerate(self.estimates.items()):
            time, left = one.seconds * 1e6, 0.0
            for wait, colour in COLOURS.items():
                width = time * one.waits.get(WAITS[wait], 0)
                axes.barh(row, width, 0.6, left, color=colour)
                left += width
            axes.errorbar(time, row, xerr=one.error * time, color="black", capsize=3, linewidth=1)
            label = f"{microseconds(one.seconds)}, {self.speedups[name]:.2f}×"
            axes.text(time * (1 + one.error) + 0.02 * longest, row, label, va="center", fontsize=9)
        names = [printable(name) for name in self.estimates]
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set(xlim=(0, 1.6 * longest), ylim=(len(names) - 0.5, -0.5))
        axes.set_xlabel("estimated µs, with the usual error, divided as the warps' time is")
        axes.set_title(self._title, loc="left", fontsize=11, parse_math=False)

    def _draw_unit(self, axes: Axes, unit: str) -> None:
        shares = [one.units.get(unit, 0) for one in self.estimates.values()]
        axes.barh(range(len(shares)), 1, 0.6, color="#f2f2f2")
        axes.barh(range(len(shares)), shares, 0.6, color=UNIT_COLOUR)
        axes.set_xticks([0, 1], ["0", "100%"], fontsize=8)
        axes.set(xlim=(0, 1), xlabel="busy")
        axes.set_title(unit.replace(" and ", " and\n").replace("'s ", "'s\n"), fontsize=9)

    def plot(self) -> Picture:
        """Each one's time, coloured by what its warps do, and beside it the busiest units."""
        every = list(self.estimates.values())
        units = _notable([one.units for one in every], _NOTABLE_UNIT)[:3]
        widths = [5, *[1] * len(units)]
        figure, (times, *panels) = chart(
            10, 1.7 + 0.45 * len(every), ncols=len(widths), width_ratios=widths, sharey=True
        )
        self._draw_times(times)
        for axes, unit in zip(panels, units, strict=True):
            self._draw_unit(axes, unit)
        seen = _notable([one.waits for one in every], 0.01)
        keys = [
            Patch(color=c, label=state(WAITS[w])) for w, c in COLOURS.items() if WAITS[w] in seen
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
        return Picture(figure)

    def markdown(self) -> str:
        """All but the picture."""
        verdict = f"**{escaped(self.verdict)}**"
        return "\n\n".join([self.table().markdown(), verdict, escaped(self._caveats())])

    def _ipython_display_(self) -> None:
        display(Markdown(self.markdown()))
        display(self.plot())

    def __repr__(self) -> str:
        return "\n\n".join([repr(self.table()), *map(paragraph, (self.verdict, self._caveats()))])


def _names(estimates: Sequence[Estimate]) -> list[str]:
    """Their kernels' names, or their whole titles, or those with numbers: the first that differ."""
    titles = [one.title for one in estimates]
    short = [title if "<" in title else title.partition(",")[0] for title in titles]
    for names in (short, titles):
        if len(set(names)) == len(names):
            return names
    return [f"{name} ({number})" for number, name in enumerate(short, 1)]


@message_alone
def compare(*estimates: Estimate, **named: Estimate) -> Comparison:
    """Two or more results of `ks.estimate`, against the first. A keyword gives one its name.

    >>> import kernelsteps as ks
    >>> naive, tiled = (
    ...     ks.estimate(rung, shape=(512, 512, 512)) for rung in ("gemm_naive", "gemm_shared_tiles")
    ... )
    >>> ks.compare(before=naive, after=tiled).speedups["after"] > 2
    True
    """
    given = [*estimates, *named.values()]
    for one in given:
        if not isinstance(one, Estimate):
            raise TypeError(
                f"compare: it takes what ks.estimate gives, but one is of type {type(one).__name__}"
            )
    if len(given) < 2:
        raise TypeError(f"compare: it takes two estimates or more, and got {len(given)}")
    by_name = dict(zip([*_names(estimates), *named], given, strict=True))
    if len(by_name) < len(given):
        raise ValueError("compare: two of the estimates have one name. Give each a keyword")
    return Comparison(by_name)
