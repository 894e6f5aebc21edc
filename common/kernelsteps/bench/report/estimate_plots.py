"""Plots of estimates beside the stored measurements. An estimate is hatched or hollow."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelsteps.bench.estimating import USUAL_ERROR
from kernelsteps.bench.report import estimates, plots
from kernelsteps.bench.report.estimates import Row
from kernelsteps.bench.report.picture import PEER_LINE, SIDE_LEGEND, Picture, chart
from kernelsteps.bench.report.tables import shape_name, unit
from kernelsteps.measure.results import EstimatedRace, Race

_HATCH, _BAR = "/////", 0.4  # two bars share a row


def _caption(figure: Figure, races: Sequence[EstimatedRace]) -> None:
    """The cautions, under the plot. The figure grows to make room."""
    notes = (textwrap.shorten(note, 400) for note in estimates.cautions(races))
    lines = [line for note in notes for line in textwrap.wrap(note, 135)]
    height, added = figure.get_figheight(), 0.14 * len(lines) + 0.1
    figure.set_figheight(height + added)
    share = added / (height + added)
    figure.set_layout_engine("constrained", rect=(0, share, 1, 1 - share))
    figure.text(
        0.01,
        0.05 / (height + added),
        "\n".join(lines),
        fontsize=8,
        color="#555555",
        parse_math=False,
    )


def _label(axes: Axes, x: float, y: float, text: str) -> None:
    paper = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # hides the peer's line
    axes.annotate(text, (x, y), (5, 0), textcoords="offset points", va="center", size=8, bbox=paper)


def _figures(work: float, seconds: float, first: float | None) -> str:
    """A rate, and the speedup over the first row."""
    rate = work / seconds
    return f"{rate:,.{2 if rate < 1 else 1 if rate < 100 else 0}f}" + (
        f"  ({first / seconds:,.2f}×)" if first else ""
    )


def _bars(axes: Axes, race: EstimatedRace, times: Race | None, rows: Sequence[Row]) -> None:
    work = (race.flops or 2 * math.prod(race.shape)) / 1e12
    for y, row in enumerate(rows):
        shade, apart = plots.colour(row.name), _BAR / 2 * bool(row.estimated and row.measured)
        if row.estimated:
            rate = work / row.estimated
            axes.barh(y - apart, rate, _BAR, color="white", edgecolor=shade, hatch=_HATCH)
            axes.errorbar(rate, y - apart, xerr=USUAL_ERROR * rate, color="k", lw=0.8, capsize=2)
            text = f"≈ {_figures(work, row.estimated, rows[0].estimated)}"
            _label(axes, rate * (1 + USUAL_ERROR), y - apart, text)
        if row.measured:
            axes.barh(y + apart, work / row.measured, _BAR, color=shade)
            text = _figures(work, row.measured, rows[0].measured)
            _label(axes, work / row.measured, y + apart, text)
        if not (row.estimated or row.measured):
            _label(axes, 0, y, row.status)
    if times and (peer := times.rate(times.peer)):
        axes.axvline(peer, zorder=2, **PEER_LINE)
        label, above = f"{times.peer.kernel}: {peer:,.3g}", axes.get_xaxis_transform()
        axes.text(peer, 0.99, f" {label}", transform=above, va="top", fontsize=8)
    axes.set(xlim=(0, 1.17 * axes.get_xlim()[1]), ylim=(len(rows) - 0.4, -0.95), xlabel=unit(race))
    axes.set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
    title = f"{race.dtype}, {shape_name(race.shape)}, {race.layout}"
    axes.set_title(title, loc="left", fontsize=11, weight="bold")


def ladder(races: Sequence[EstimatedRace]) -> Picture:
    """One panel for each race. A rung has its estimate's bar, and under that its stored time's."""
    times = [estimates.measured(race) for race in races]
    rows = [list(estimates.rows(*pair)) for pair in zip(races, times, strict=True)]
    heights = [len(own) + 0.55 for own in rows]
    height = 0.8 + 0.38 * sum(heights) + 0.8 * len(races)
    figure, panels = chart(9, height, nrows=len(races), height_ratios=heights)
    for panel in zip(panels, races, times, rows, strict=True):
        _bars(*panel)
    keys = [Patch(facecolor="white", edgecolor="grey", hatch=_HATCH, label="estimated")]
    keys += [Patch(color="grey", label="measured (stored run)")] * any(times)
    title = f"Speed on {races[0].card}, and the speedup over the first row"
    style = {"ncols": 2, "frameon": False, "fontsize": 9, "title_fontsize": 12}
    figure.legend(handles=keys, title=title, loc="outside upper center", **style)
    _caption(figure, races)
    return Picture(figure)


def by_tokens(races: Sequence[EstimatedRace]) -> Picture:
    """The stored speedups against the number of tokens, and the estimates over the same peer."""
    timed = [(race, times) for race in races if (times := estimates.measured(race))]
    curves: dict[str, list[tuple[int, float]]] = {}
    for race, times in timed:
        for row in estimates.rows(race, times):
            if row.estimated and (peer := times.peer.seconds):
                curves.setdefault(row.name, []).append((race.shape[0], peer.median / row.estimated))
    picture = plots.by_tokens([times for _, times in timed], f"{races[0].card} (stored run)")
    figure, [axes] = picture.figure, picture.figure.axes
    for name, points in curves.items():
        # These ladders are red, as an edited kernel's bar is.
        shade = "tab:blue" if name.endswith(plots.EDITED) else plots.colour(name)
        style: dict[str, Any] = {"color": shade, "linewidth": 1, "ms": 7, "fillstyle": "none"}
        line = f"{plots.marker(name)}--"
        axes.plot(*zip(*points, strict=True), line, label=f"{name}, estimated", **style)
        axes.set_ylim(0, max(axes.get_ylim()[1], *(1.1 * ratio for _, ratio in points)))
    figure.legends.clear()
    figure.legend(**SIDE_LEGEND)
    _caption(figure, races)
    return picture
