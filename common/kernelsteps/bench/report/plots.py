"""Plots of measurements. A rung has one colour across the course, and its stage sets the hue."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelsteps.bench.ceilings import Ceilings, Roof
from kernelsteps.bench.report.picture import PEER_LINE, SIDE_LEGEND, Picture, chart
from kernelsteps.bench.report.tables import costs, shape_name, unit
from kernelsteps.bench.suites.w4a8 import QUANTIZING
from kernelsteps.bench.suites.w4a16 import READING, TORCH_INT4
from kernelsteps.measure.results import Race
from kernelsteps.ops.ladders import LADDERS, RACED
from kernelsteps.sim.timing.counting import LINE_BYTES

YOURS = " (yours)"  # ends the name of a reader's own kernel
EDITED, ORIGINAL = ", edited", ", original"  # end the names of a rung's two versions
HUES = {
    "step1_fp32_gemm": "Oranges",
    "step2_tiled": "Greens",
    "step3_tensor_core": "Blues",
    "step4_quant_w4a16": "hot_r",
    "step5_w4a8_compensation": "RdPu",
    "step6_flash_attention": "YlGnBu",
    "step7_pipeline": "Purples",
}
TYPE_COLOURS = {
    "float32": "#d95f02",
    "float16": "#1f78b4",
    "bfloat16": "#1b9e77",
    "int8": "#7570b3",
}
_LAYER_STYLES = {
    "Q4_0": ("W4A16: Q4_0", "#e6550d"),
    "Q4_0 x Q8_1": ("W4A8: Q4_0 × Q8_1", "#c51b8a"),
    "w8a8": ("w8a8, scaled at the end", "#31a354"),
    "w4a8": ("w4a8, scaled at the end", "#1f78b4"),
    "w8a16": ("w8a16, scaled at the end", "#8c6d31"),
    "w4a16": ("w4a16, scaled at the end", "#7570b3"),
}
_LAYOUT_MARKERS = {"NN": "o", "NT": "s", "TN": "^", "TT": "D"}


def colour(kernel: str) -> tuple[float, float, float, float]:
    """The colour of a rung, or of one of its variants, such as "gemm_cp_async, 2 stages"."""
    if kernel.endswith((YOURS, EDITED)):
        return 0.86, 0.08, 0.24, 1.0
    name = kernel.partition(",")[0]
    ladders = "gemm", "w4a16", "w4a8", "attention"
    for ladder, (stage, hue) in itertools.product(ladders, HUES.items()):
        names = [rung.name for rung in LADDERS[ladder] if rung.stage == stage]
        if name in names:
            return matplotlib.colormaps[hue](0.4 + 0.5 * (names.index(name) + 0.5) / len(names))
    return 0.5, 0.5, 0.5, 1.0


def _name_rows(axes: Axes, race: Race) -> None:
    """The entries from the top down, under the race's type and shape."""
    names = [entry.kernel for entry in race.entries]
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    title = f"{race.dtype}, {shape_name(race.shape)}, {race.layout}"
    axes.set_title(title, loc="left", fontsize=11, weight="bold")


def _bars(axes: Axes, race: Race) -> None:
    peer = race.rate(race.peer)
    rates = [race.rate(entry) for entry in race.entries]
    right = max([peer or 0, *filter(None, rates)]) or 1
    for row, (entry, rate) in enumerate(zip(race.entries, rates, strict=True)):
        label: str = entry.status
        if rate:
            axes.barh(row, rate, color=colour(entry.kernel), height=0.72)
            label = f"{rate:,.1f}" if rate < 100 else f"{rate:,.0f}"
            label += f"  ({rate / peer:.0%})" if peer else ""
        paper = {"facecolor": "white", "linewidth": 0, "pad": 1}  # hides the peer's line
        axes.text((rate or 0) + 0.008 * right, row, label, va="center", fontsize=9, bbox=paper)
    if peer:
        axes.axvline(peer, zorder=2, **PEER_LINE)
        label, above = f"{race.peer.kernel}: {peer:,.0f}", axes.get_xaxis_transform()
        axes.text(peer, 1.01, label, transform=above, ha="center", va="bottom", fontsize=9)
    axes.set(xlim=(0, 1.22 * right), xlabel=unit(race))
    _name_rows(axes, race)


def ladder(races: Sequence[Race], card: str) -> Picture:
    """One panel for each race, one bar for each rung, and the peer as a line."""
    heights = [len(race.entries) + 0.4 for race in races]
    height = 0.8 + 0.26 * sum(heights) + 0.8 * len(races)
    figure, panels = chart(9, height, nrows=len(races), height_ratios=heights)
    for axes, race in zip(panels, races, strict=True):
        _bars(axes, race)
    what = "Attention kernels" if races[0].ladder == "attention" else "Matrix products"
    figure.suptitle(f"{what} on {card}, and their share of the peer's speed")
    shown = {entry.kernel.partition(",")[0] for race in races for entry in race.entries}
    stages = dict.fromkeys(rung.stage for rung in RACED if rung.name in shown)
    keys = [Patch(color=matplotlib.colormaps[HUES[stage]](0.65), label=stage) for stage in stages]
    if len(keys) > 1:
        figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return Picture(figure)


def _count_bars(axes: Axes, race: Race, cost: str) -> None:
    values = [costs(entry.counts)[cost] if entry.counts else 0 for entry in race.entries]
    labels = [f"{costs(e.counts)[cost]:,}" if e.counts else e.status for e in race.entries]
    colours = [colour(entry.kernel) for entry in race.entries]
    bars = axes.barh(range(len(values)), values, 0.72, color=colours)
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set(xlim=(0, 1.45 * max(*values, 1)), ylim=(len(values) - 0.4, -0.6))
    axes.set(xticks=[], yticks=[], xlabel=cost.lower())


def counts(races: Sequence[Race]) -> Picture:
    """For each race a row of panels, with a bar for each rung."""
    heights = [len(race.entries) + 0.4 for race in races]
    height = 0.7 + 0.26 * sum(heights) + 0.7 * len(races)
    shown = "Instructions", "Sectors read", "Shared wavefronts"
    figure, panels = chart(10.5, height, nrows=len(races), ncols=len(shown), height_ratios=heights)
    for axes, (race, cost) in zip(panels, itertools.product(races, shown), strict=True):
        _count_bars(axes, race, cost)
        if cost == shown[0]:
            _name_rows(axes, race)
    figure.suptitle("What each rung does, counted on PTX in the simulator. These are not times")
    return Picture(figure)


def ratio_axis(axes: Axes, label: str) -> None:
    """Make the vertical axis logarithmic, with round ratios around those that have been plotted."""
    axes.set(ylabel=label, yscale="log")
    low, high = axes.get_ylim()
    marks = (0.1, 0.2, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4, 6, 10)
    axes.set_yticks([mark for mark in marks if 0.9 * low < mark < 1.1 * high])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def dispatch(races: Sequence[Race], card: str) -> Picture:
    """The library's own choice against the peer, shape by shape."""
    shapes = sorted({race.shape for race in races}, key=lambda shape: (len(set(shape)) > 1, shape))
    figure, [axes] = chart(9, 4.8)
    for offset, (dtype, shade) in enumerate(TYPE_COLOURS.items()):
        for layout, symbol in _LAYOUT_MARKERS.items():
            points = [
                (shapes.index(race.shape) + 0.17 * (offset - 1.5), ratio)
                for race in races
                if (race.dtype, race.layout) == (dtype, layout)
                and (ratio := race.ratio(race.entries[0]))
            ]
            if points:
                x, y = zip(*points, strict=True)
                label = f"{dtype} {layout}"
                axes.plot(x, y, symbol, color=shade, markersize=4.5, fillstyle="none", label=label)
    axes.axhline(1, label="the peer", **PEER_LINE)
    axes.set_xticks(range(len(shapes)), map(shape_name, shapes), rotation=35, ha="right")
    axes.set_xlabel("M×N×K")
    ratio_axis(axes, "speed, as a multiple of the peer's")
    axes.set_title(f"ks.matmul against cuBLAS (int8: torch._int_mm), on {card}")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(**SIDE_LEGEND)
    return Picture(figure)


_Curve = tuple[str, str, Any]  # its label, line style and colour


def _speedups(
    curves: Mapping[_Curve, Sequence[tuple[int, float]]], peer: str, title: str
) -> Picture:
    figure, [axes] = chart(9, 4.6)
    for (label, style, shade), points in curves.items():
        axes.plot(*zip(*points, strict=True), style, color=shade, label=label, ms=5)
    axes.axhline(1, label=peer, **PEER_LINE)
    top = 1.25 * max([1, *(points[0][1] for points in curves.values())])
    axes.set(xscale="log", ylim=(0, top), xlabel="tokens (rows of x)", title=title)
    axes.set_ylabel(f"speed, as a multiple of {peer}")
    ticks = sorted({tokens for points in curves.values() for tokens, _ in points})
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(**SIDE_LEGEND)
    return Picture(figure)


def marker(kernel: str) -> str:
    """The rungs of a stage have like colours, so each also has its own marker."""
    name, names = kernel.partition(",")[0], [rung.name for rung in RACED]
    return "o^Dv"[names.index(name) % 4] if name in names else "o"


def by_tokens(races: Sequence[Race], card: str) -> Picture:
    """Each rival's speedup over the peer, against the number of tokens, on one layer."""
    curves: dict[_Curve, list[tuple[int, float]]] = {}
    for race in races:
        for entry in race.entries:
            if ratio := race.ratio(entry):
                styles = {READING: ":", TORCH_INT4: "s-"}
                style = styles.get(entry.kernel, f"{marker(entry.kernel)}-")
                curve = entry.kernel, style, colour(entry.kernel)
                curves.setdefault(curve, []).append((race.shape[0], ratio))
    activations = " and Q8_1 activations" * (races[0].ladder == "w4a8")
    title = f"Q4_0 weights of {shape_name(races[0].shape[1:])}{activations}, on {card}"
    return _speedups(curves, f"{races[0].dtype} {races[0].peer.kernel}", title)


def by_layout(races: Sequence[Race], card: str) -> Picture:
    """The same for the library's own choices, with a curve for each way to store the operands."""
    curves: dict[_Curve, list[tuple[int, float]]] = {}
    for race in races:
        label, shade = _LAYER_STYLES[race.layout]
        for index, entry in enumerate(race.entries):
            if (ratio := race.ratio(entry)) and (index == 0 or entry.kernel == QUANTIZING):
                curve = (f"… {QUANTIZING}", "x:", shade) if index else (label, "o-", shade)
                curves.setdefault(curve, []).append((race.shape[0], ratio))
    title = f"Weights of {shape_name(races[0].shape[1:])}, on {card}"
    return _speedups(curves, "float16 cuBLAS", title)


def roofline(race: Race, intensities: dict[str, float], bandwidth: float, card: str) -> Picture:
    """Rungs under the limits set by memory (`bandwidth`, bytes a second) and by the peer's rate."""
    peak = race.rate(race.peer) or max(race.rate(entry) or 0 for entry in race.entries)
    ridge = peak * 1e12 / bandwidth
    left, right = min(*intensities.values(), ridge) / 4, max(*intensities.values(), ridge) * 8
    figure = Figure((8, 4.4), layout="constrained")
    axes = figure.subplots()
    label = f"memory: {bandwidth / 1e12:.2f} TB/s, copying"
    axes.loglog([left, ridge], [left * bandwidth / 1e12, peak], "k-", label=label)
    label = f"arithmetic: {peak:.0f} {unit(race)}, {race.peer.kernel}"
    axes.loglog([ridge, right], [peak, peak], "k--", label=label)
    for entry in race.entries:
        name = entry.kernel.removesuffix(ORIGINAL)
        if name in intensities and (rate := race.rate(entry)):
            point = intensities[name], rate
            shape, shade = marker(entry.kernel), colour(entry.kernel)
            axes.plot(*point, shape, color=shade, markersize=8, label=entry.kernel)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set(xlabel="FLOP per byte fetched", ylabel=unit(race), title=f"The roofline of {card}")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    return Picture(figure)


def placed(
    kernel: str,
    intensities: tuple[float, float],
    rate: float | None,
    roof: Roof,
    ceilings: Ceilings,
    rate_unit: str,
) -> Picture:
    """One kernel on the roofline, at its own FLOP per byte and at its problem's best.

    Without a `rate` there is no point to draw, but only the line on which it lies.
    """
    (own, best), peak, slope = intensities, roof.flops / 1e12, ceilings.bandwidth / 1e12
    l2, l1 = ceilings.l2_bandwidth / 1e12, ceilings.l1_lines * LINE_BYTES / 1e12
    left, right = min(own, best, peak / l1) / 4, max(own, best, peak / slope) * 4
    figure, [axes] = chart(9, 4.2)
    shade = colour(kernel)
    for speed, style, label in (
        (slope, "k-", f"memory: {slope:.2f} TB/s, copying"),
        (l2, "k-.", f"L2: {l2:.1f} TB/s, reading"),
        (l1, "k:", f"L1: {l1:.0f} TB/s, at most"),
    ):
        axes.loglog([left, peak / speed], [left * speed, peak], style, label=label)
    label = f"arithmetic: {peak:,.0f} {rate_unit},\n{roof.kernel}"
    axes.loglog([peak / l1, right], [peak, peak], "k--", label=label)
    if rate:
        axes.plot(own, rate, "o", color=shade, markersize=10, label=kernel)
    else:
        axes.axvline(own, color=shade, linewidth=2, label=f"{kernel}:\non this line, not timed")
    ideal = "the limit, if it moved\neach array once"
    axes.plot(best, min(peak, best * slope), "*", color="goldenrod", markersize=12, label=ideal)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.set(xlabel="FLOP per byte asked for", ylabel=rate_unit, xlim=(left, right))
    axes.set_ylim(min(axes.get_ylim()[0], peak / 100), 2 * max(peak, rate or 0))
    axes.set_title(f"The roofline of {ceilings.card.name}")
    axes.grid(alpha=0.3)
    figure.legend(**SIDE_LEGEND)
    return Picture(figure)
