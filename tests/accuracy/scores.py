"""Hold the model's estimates against the times that were measured."""

import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelsteps.bench import estimating, probed_cards
from kernelsteps.runtime import backends
from tests.accuracy.trial import Trial, fingerprint

FILES = sorted(Path(__file__).parent.glob("*.json"))  # one for each card
CLEAR = 1.2  # two times that differ by this factor must be put in order


class Pair(NamedTuple):
    """A launch's seconds."""

    trial: Trial
    measured: float
    estimated: float

    @property
    def error(self) -> float:
        return abs(self.estimated / self.measured - 1)


def pairs(file: Path, trials: Iterable[Trial]) -> Iterator[Pair]:
    """Of those whose code is still what was timed."""
    stored = json.loads(file.read_bytes())
    probed = probed_cards.load(probed_cards.BUNDLED / file.name)
    for trial in trials:
        record = stored["launches"].get(trial.name, {})
        with backends.dry_run():
            if record.get("fingerprint") != fingerprint(trial.launches()):
                continue
            run = trial.prepare()
        launches = estimating.of_call(run, probed, warm=not record["cold"])
        yield Pair(trial, record["median"], sum(one.seconds for one in launches))


@dataclass(frozen=True)
class Scores:
    """How well some launches were estimated."""

    pairs: Sequence[Pair]

    @property
    def median_error(self) -> float:
        return statistics.median(pair.error for pair in self.pairs)

    @property
    def near(self) -> list[bool]:
        """For each launch, whether its estimate is within the wide error."""
        return [pair.error <= estimating.WIDE_ERROR for pair in self.pairs]

    @property
    def ordered(self) -> list[bool]:
        """For each two variants of one job that clearly differ, whether their order is right."""
        by_time = sorted(self.pairs, key=lambda pair: pair.measured)
        return [
            fast.estimated < slow.estimated
            for fast, slow in itertools.combinations(by_time, 2)
            if fast.trial.job == slow.trial.job and slow.measured >= CLEAR * fast.measured
        ]
