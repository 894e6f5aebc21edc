"""The library's attention against its peers, as tables."""

from collections.abc import Callable, Sequence

from kernelsteps.bench.report.tables import Table, mean
from kernelsteps.bench.suites.attention import CUDNN, FLASH_2
from kernelsteps.measure.results import Race, Results


def _against(race: Race, baseline: str | None) -> float | None:
    """Our speed as a multiple of that baseline's, or with None of the peer's."""
    ours = race.entries[0].seconds
    theirs = next(
        (e.seconds for e in (race.peer, *race.entries) if baseline in (None, e.kernel)), None
    )
    return theirs.median / ours.median if ours and theirs else None


def _mean(races: Sequence[Race], baseline: str | None) -> str:
    return mean([_against(race, baseline) for race in races])


def _table(
    title: str,
    corner: str,
    races: Sequence[Race],
    row_of: Callable[[Race], str],
    baselines: Sequence[str],
) -> Table:
    """Numbers of keys across. The last rows are means, against the peer and then each baseline."""
    lengths = sorted({race.shape[4] for race in races})

    def row(name: str, group: Sequence[Race], baseline: str | None) -> list[str]:
        cells = (_mean([race for race in group if race.shape[4] == n], baseline) for n in lengths)
        return [name, *cells, _mean(group, baseline)]

    names = dict.fromkeys(map(row_of, races))
    rows = [row(name, [race for race in races if row_of(race) == name], None) for name in names]
    raced = {entry.kernel for race in races for entry in (race.peer, *race.entries)}
    rows.append(row("Geometric mean", races, None))
    rows += [
        row(f"… against {baseline}", races, baseline) for baseline in baselines if baseline in raced
    ]
    notes = (
        f"{e.kernel} is {e.status}: {e.note}" for r in races for e in (r.peer, *r.entries) if e.note
    )
    return Table(title, [corner, *map(str, lengths), "Mean"], rows, list(dict.fromkeys(notes)))


def library(results: Results) -> list[Table]:
    """The forward pass, both passes, and decoding."""

    def by_head(race: Race) -> str:
        return f"{race.dtype}, {race.shape[5]}, {race.layout}"

    def by_batch(race: Race) -> str:
        return f"{race.dtype}, batch {race.shape[0]}"

    chosen = [race for race in results.races if race.kind == "dispatch"]
    forward = [race for race in chosen if race.ladder == "attention"]
    both = [race for race in chosen if race.ladder == "attention_backward"]
    heads, decoding = "Type, head size and mask, by length", "Type and batch, by keys"
    found = []
    for what, corner, races, row_of, baselines in (
        ("Attention", heads, [r for r in forward if r.shape[3] > 1], by_head, [FLASH_2]),
        ("Attention's two passes", heads, both, by_head, [CUDNN]),
        (
            "One query",
            decoding,
            [r for r in forward if r.shape[3] == 1],
            by_batch,
            [CUDNN, FLASH_2],
        ),
    ):
        if races:
            several_peers = len(races[0].entries) > 1
            faster = row_of is by_batch and several_peers
            peer = "the faster peer" if faster else races[0].peer.kernel
            title = f"{what} as a multiple of {peer}'s speed, on {results.machine.card}"
            found.append(_table(title, corner, races, row_of, baselines))
    return found
