"""All the ladders in one plot, each rung as a multiple of its peer's speed."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from kernelsteps.bench.report.picture import PEER_LINE, Picture, chart
from kernelsteps.bench.report.plots import colour
from kernelsteps.bench.report.tables import shape_name
from kernelsteps.measure.results import Race, Results
from kernelsteps.ops.ladders import RACED

# For each ladder and type, the first race of its rungs is shown.
_TITLES = {
    ("gemm", "float32"): "float32 products",
    ("gemm", "float16"): "float16 products",
    ("gemm", "int8"): "int8 products",
    ("w4a16", "float16"): "4-bit weights",
    ("w4a8", "float16"): "4-bit weights, 8-bit activations",
    ("attention", "float32"): "float32 attention",
    ("attention", "float16"): "float16 attention",
}


def _races(results: Results) -> Iterator[tuple[str, Race]]:
    for key, title in _TITLES.items():
        races = (r for r in results.races if r.kind == "rungs" and (r.ladder, r.dtype) == key)
        if race := next((race for race in races if _ratios(race)), None):
            yield title, race


def _ratios(race: Race) -> dict[str, float]:
    names = {rung.name for rung in RACED}
    return {e.kernel: ratio for e in race.entries if e.kernel in names and (ratio := race.ratio(e))}


def _panel(axes: Axes, title: str, race: Race) -> None:
    ratios, stages = _ratios(race), {rung.name: rung.stage[4] for rung in RACED}
    rows = range(len(ratios))
    axes.axvline(1, **PEER_LINE)
    axes.plot(list(ratios.values()), rows, color="#bbbbbb", linewidth=1, zorder=1)
    axes.scatter(list(ratios.values()), rows, 55, list(map(colour, ratios)), zorder=3)
    for row, ratio in enumerate(ratios.values()):
        label = f"{ratio:.2f}" if ratio >= 0.095 else f"{ratio:.3f}"
        axes.text(1.01, row, label, transform=axes.get_yaxis_transform(), va="center", fontsize=9)
    axes.set_yticks(rows, [f"{name} ({stages[name]})" for name in ratios], fontsize=9)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.set_title(f"{title}, {shape_name(race.shape)}", loc="left", fontsize=10, weight="bold")
    axes.set_title(f"against {race.peer.kernel}", loc="right", fontsize=9)
    axes.grid(axis="x", alpha=0.3)


def plot(results: Results) -> Picture:
    """On a logarithmic axis, so that equal gains are equal steps."""
    if not (shown := dict(_races(results))):
        raise ValueError(f"the results from {results.machine.card} have no timed race of rungs")
    heights = [len(_ratios(race)) + 0.2 for race in shown.values()]
    height = 1 + 0.19 * sum(heights) + 0.35 * len(shown)
    figure, panels = chart(9.5, height, nrows=len(shown), sharex=True, height_ratios=heights)
    for axes, (title, race) in zip(panels, shown.items(), strict=True):
        _panel(axes, title, race)
    axes.set(xscale="log", xlabel="speed, as a multiple of the peer's (the dashed line)")
    axes.xaxis.set_major_formatter("{x:g}")
    figure.suptitle(f"The ladders on {results.machine.card}. After each rung stands its step")
    return Picture(figure)
