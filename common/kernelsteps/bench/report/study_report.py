"""A study's results as a table and as a plot."""

from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure

from kernelsteps.bench.report.picture import Picture
from kernelsteps.bench.report.tables import Table, entry_notes, mean, shape_name
from kernelsteps.bench.studies import STUDIES, Study
from kernelsteps.measure.results import Race, Results


@dataclass(frozen=True, repr=False)
class StudyReport:
    """One study's results. A notebook shows them as a table."""

    results: Results

    @property
    def _study(self) -> Study:
        return STUDIES[self.results.races[0].ladder]

    def _ratios(self) -> dict[str, list[float | None]]:
        """For each entry, its speed against the peer's in each race."""
        races = self.results.races
        found = [{entry.kernel: race.ratio(entry) for entry in race.entries} for race in races]
        return {name: [own.get(name) for own in found] for one in found for name in one}

    def table(self) -> Table:
        """The problems down, and the entries across."""
        if self._study.table:
            return self._study.table(self.results)
        races, ratios, rows = self.results.races, self._ratios(), []
        for index, race in enumerate(races):
            time = race.peer.seconds
            cells = (_cell(race, name, own[index]) for name, own in ratios.items())
            rows.append(
                [_label(race), f"{time.median * 1e6:,.1f}" if time else race.peer.status, *cells]
            )
        if len(races) > 2:
            rows.append(["Geometric mean", "", *map(mean, ratios.values())])
        title = (
            f"{self._study.title}, on {self.results.machine.card}: speed as a multiple of that of "
            f"{races[0].peer.kernel}"
        )
        notes = entry_notes(entry for race in races for entry in (*race.entries, race.peer))
        return Table(title, ["Problem", "Peer's µs", *ratios], rows, list(dict.fromkeys(notes)))

    def plot(self) -> Picture:
        """As bars, with the peer as a line."""
        if self._study.plot:
            return self._study.plot(self.results)
        races, ratios = self.results.races, self._ratios()
        height, colours = 0.8 / len(ratios), matplotlib.colormaps["tab10"]
        figure = Figure((9, 1.4 + len(races) * (0.1 + 0.17 * len(ratios))), layout="constrained")
        axes = figure.subplots()
        present = [[name for name, own in ratios.items() if own[row]] for row in range(len(races))]
        for index, (name, own) in enumerate(ratios.items()):
            bars = {
                row + (names.index(name) - (len(names) - 1) / 2) * height: own[row] or 0
                for row, names in enumerate(present)
                if name in names
            }
            drawn = axes.barh(
                list(bars), list(bars.values()), height, color=colours(index), label=name
            )
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8, bbox=backing)
        axes.axvline(1, color="black", linestyle="--", linewidth=1, zorder=1.5)
        axes.set_yticks(range(len(races)), list(map(_label, races)), fontsize=9)
        axes.set_ylim(len(races) - 0.5, -0.5)
        axes.margins(x=0.08)
        axes.set_xlabel(f"speed, as a multiple of that of {races[0].peer.kernel} (the dashed line)")
        axes.spines[["top", "right"]].set_visible(False)
        if len(ratios) > 1:
            figure.legend(loc="outside right center", frameon=False, fontsize=9)
        figure.suptitle(f"{self._study.title}, on {self.results.machine.card}", fontsize=11)
        return Picture(figure)

    def _repr_markdown_(self) -> str:
        return self.table().markdown()

    def __repr__(self) -> str:
        return repr(self.table())


def _label(race: Race) -> str:
    return f"{race.label}, {race.sizes or shape_name(race.shape)}"


def _cell(race: Race, name: str, ratio: float | None) -> str:
    if ratio:
        return f"{ratio:.2f}"
    for entry in race.entries:
        if entry.kernel == name:  # with a time, only the peer is missing
            return f"{entry.seconds.median * 1e6:,.1f} µs" if entry.seconds else entry.status
    return ""
