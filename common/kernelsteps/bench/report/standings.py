"""One race as a notebook shows it."""

from dataclasses import dataclass, replace

from kernelsteps.bench.report import plots, tables
from kernelsteps.bench.report.picture import Picture
from kernelsteps.measure.results import Race


@dataclass(frozen=True, repr=False)
class Standings:
    """The outcome of a race. A notebook shows it as a table."""

    race: Race  # with times, or with the simulator's counts
    card: str
    notes: tuple[str, ...] = ()

    def _table(self) -> tables.Table:
        counted = self.race.kind == "counts"
        table = tables.counted(self.race) if counted else tables.rungs(self.race, self.card)
        return replace(table, notes=[*table.notes, *self.notes])

    def plot(self) -> Picture:
        """Bars of speed with the peer as a line, or bars of the simulator's counts."""
        if self.race.kind == "counts":
            return plots.counts([self.race])
        return plots.ladder([self.race], self.card)

    def _repr_markdown_(self) -> str:
        return self._table().markdown()

    def __repr__(self) -> str:
        return repr(self._table())
