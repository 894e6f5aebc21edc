"""The seven stages in one table: each one's fastest rung, against the one before and its peer.

The stages do different work, so a rung is only compared with a kernel that was timed on the same
shape. That is the best rung of an earlier stage, or else the stage's own first rung.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelsteps.bench.report import estimates
from kernelsteps.bench.report.plots import YOURS
from kernelsteps.bench.report.tables import Table, shape_name
from kernelsteps.measure.results import EstimatedRace, Race, Results
from kernelsteps.ops.ladders import RACED, STAGES

_STEPS = {rung.name: STAGES.index(rung.stage) + 1 for rung in RACED}
# A reader's project is compared with the rungs of the step that sets it.
PROJECT_STEPS = {
    "my_tiled_gemm": 2,
    "my_mma_gemm": 3,
    "my_q4_0_gemv": 4,
    "my_flash_attention": 6,
    "my_hopper_gemm": 7,
}
_HALVES = "float16", "bfloat16"


@dataclass(frozen=True)
class Work:
    """A problem that rungs are timed on."""

    ladder: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        """Such as "float16 GEMM" or "W4A16, 1 token"."""
        if self.ladder in ("w4a16", "w4a8"):
            tokens = self.shape[0]
            return f"{self.ladder.upper()}, {tokens} token{'s' * (tokens != 1)}"
        return f"{self.dtype} {'GEMM' if self.ladder == 'gemm' else self.ladder}"


@dataclass(frozen=True)
class _Subject:
    """What a stage is judged on. Of its types, the first that the run has is shown."""

    step: int
    ladder: str
    dtypes: tuple[str, ...]
    tokens: int | None = None  # the number to show, of a layer that was timed on many


_SUBJECTS = (
    _Subject(1, "gemm", ("float32",)),
    _Subject(2, "gemm", ("float32",)),
    _Subject(3, "gemm", (*_HALVES, "int8")),
    _Subject(4, "w4a16", _HALVES, tokens=1),
    _Subject(5, "w4a8", _HALVES, tokens=1),
    _Subject(6, "attention", ("float32",)),
    _Subject(6, "attention", _HALVES),
    _Subject(7, "gemm", ("float32",)),
    _Subject(7, "gemm", (*_HALVES, "int8")),
    _Subject(7, "w4a16", _HALVES, tokens=256),
    _Subject(7, "attention", _HALVES),
)


@dataclass(frozen=True)
class Timed:
    """One kernel on one problem, with its time in seconds as measured and as estimated."""

    kernel: str
    work: Work
    measured: float | None
    estimated: float | None
    edited: bool  # then the estimate is of the reader's version, and the time of the original

    @property
    def step(self) -> int | None:
        """The number of its stage, or None for a reader's own kernel."""
        return _STEPS.get(self.kernel)


@dataclass(frozen=True)
class Row:
    """A stage's fastest rung, or a reader's kernel, and what it is compared with."""

    best: Timed
    before: Timed | None
    peer: str
    peer_seconds: float | None

    @property
    def label(self) -> str:
        """The step and its work."""
        return f"{self.best.step or 'Yours'}: {self.best.work.name}"

    @property
    def before_name(self) -> str:
        """The earlier step, with a star if it does other work, or else the step's first rung."""
        if not self.before:
            return ""
        if self.before.step == self.best.step:
            return "first rung"
        return f"step {self.before.step}" + "*" * (self.before.work != self.best.work)

    @property
    def edited(self) -> list[str]:
        """The names of those of its two kernels whose estimates are of the reader's version."""
        return [one.kernel for one in (self.before, self.best) if one and one.edited]

    @property
    def gain(self) -> float | None:
        """The measured speed as a multiple of that of the one before."""
        return _ratio(self.before.measured, self.best.measured) if self.before else None

    @property
    def estimated_gain(self) -> float | None:
        """The estimated speed as a multiple of the estimate of the one before."""
        return _ratio(self.before.estimated, self.best.estimated) if self.before else None

    @property
    def of_peer(self) -> float | None:
        """The measured speed as a multiple of the peer's."""
        return _ratio(self.peer_seconds, self.best.measured)


def _ratio(slower: float | None, faster: float | None) -> float | None:
    return slower / faster if slower and faster else None


def _work(race: Race | EstimatedRace) -> Work:
    return Work(race.ladder, race.dtype, race.shape)


def _timed_on(work: Work, race: Race | None, estimated: EstimatedRace | None) -> list[Timed]:
    """The rungs and the reader's kernels that have a time of either kind, in the race's order."""
    times = {e.kernel: e.seconds.median for e in (race.entries if race else ()) if e.seconds}
    guesses = {e.kernel: e for e in (estimated.entries if estimated else ()) if e.seconds}
    found = []
    for name in dict.fromkeys([*times, *guesses]):
        if name in _STEPS or name.endswith(YOURS):
            guess = guesses.get(name)
            seconds, edited = (guess.seconds, guess.edited) if guess else (None, False)
            found.append(Timed(name, work, times.get(name), seconds, edited))
    return found


def _fastest(kernels: Sequence[Timed]) -> Timed:
    """By the measured times, or by the estimates if none of them was measured."""
    if measured := [one for one in kernels if one.measured]:
        return min(measured, key=lambda one: one.measured or 0)
    return min(kernels, key=lambda one: one.estimated or 0)


def _before(best: Timed, step: int, by_work: Mapping[Work, list[Timed]]) -> Timed | None:
    """The best rung of the latest earlier stage on the same work, or else the stage's first rung.

    Steps 3 and 5 compute the same product as the step before them, from numbers of other types.
    """
    work = best.work
    rungs = [one for one in by_work[work] if one.step]
    if latest := max((one.step for one in rungs if one.step and one.step < step), default=None):
        return _fastest([one for one in rungs if one.step == latest])
    earlier = {3: Work("gemm", "float32", work.shape), 5: Work("w4a16", work.dtype, work.shape)}
    others = by_work.get(earlier[step], []) if step in earlier else []
    if others := [one for one in others if one.step == step - 1]:
        return _fastest(others)
    return rungs[0] if rungs and rungs[0] != best else None


def _works(
    subject: _Subject, by_work: Mapping[Work, list[Timed]], timed: Mapping[Work, Race]
) -> list[Work]:
    """The problems to show for a subject. Shapes that the user gave come before stored ones."""
    works = [
        work
        for work, kernels in by_work.items()
        if work.ladder == subject.ladder
        and any(one.step == subject.step for one in kernels)
        and not (work.ladder == "attention" and work.shape[3] == 1)  # decoding
    ]
    dtype = next((t for t in subject.dtypes if any(work.dtype == t for work in works)), None)
    works = [work for work in works if work.dtype == dtype]
    works = [work for work in works if work not in timed] or works
    return [work for work in works if work.shape[0] == subject.tokens] or works


def rows(times: Results, estimated: Sequence[EstimatedRace] = ()) -> list[Row]:
    """One for each stage and subject that the run has, each followed by the reader's project."""
    timed = {_work(race): race for race in times.races if race.kind == "rungs"}
    guessed = {_work(race): race for race in estimated}
    by_work = {w: _timed_on(w, timed.get(w), guessed.get(w)) for w in [*timed, *guessed]}

    def row(best: Timed, before: Timed | None) -> Row:
        peer = timed[best.work].peer if best.work in timed else None
        seconds = peer.seconds.median if peer and peer.seconds else None
        return Row(best, before, peer.kernel if peer else "", seconds)

    shown = []
    for subject in _SUBJECTS:
        for work in _works(subject, by_work, timed):
            best = _fastest([one for one in by_work[work] if one.step == subject.step])
            shown.append(row(best, _before(best, subject.step, by_work)))
            for one in by_work[work]:
                if PROJECT_STEPS.get(one.kernel.removesuffix(YOURS)) == subject.step:
                    shown.append(row(one, best))
    return shown


def multiple(ratio: float | None) -> str:
    """A measured ratio with two or three digits, or nothing if there is none."""
    return f"{ratio:.{3 if ratio < 0.095 else 2 if ratio < 9.995 else 1}f}" if ratio else ""


def _estimated_cells(row: Row) -> list[str]:
    seconds, gain = row.best.estimated, row.estimated_gain
    return [
        estimates.rounded(seconds * 1e6) + "†" * row.best.edited if seconds else "",
        estimates.rounded(gain) + "†" * bool(row.edited) if gain else "",
    ]


def _measured_cells(row: Row) -> list[str]:
    seconds = row.best.measured
    return [f"{seconds * 1e6:,.1f}" if seconds else "", multiple(row.gain), multiple(row.of_peer)]


def _notes(shown: Sequence[Row]) -> Iterator[str]:
    """What each row was timed on, and where a comparison is not of like with like."""
    problems: dict[str, list[str]] = {}
    for row in shown:
        work = row.best.work
        quantized = work.ladder in ("w4a16", "w4a8")
        sizes = f"{shape_name(work.shape[1:])} weights" if quantized else shape_name(work.shape)
        peer = f", against {row.peer}{' on 16-bit weights' * quantized}" if row.peer else ""
        name = work.name if work.ladder == "attention" else work.ladder.upper()
        problems.setdefault(f"{sizes}{peer}.", []).append(name)
    for problem, names in problems.items():
        yield f"{' and '.join(dict.fromkeys(names))}: {problem}"
    firsts = [row.before for row in shown if row.before and row.before.step == row.best.step]
    if names := list(dict.fromkeys(first.kernel for first in firsts)):
        yield (
            "A step is compared with its own first rung if no earlier step was timed on the same "
            f"work: {', '.join(names)}."
        )
    for row in shown:
        if row.before and row.before.work != row.best.work:
            other = "float32" if row.before.work.ladder == "gemm" else "16-bit activations"
            yield f"* Step {row.before.step} has the same shape, but computes with {other}."
    unestimated = [row.best.work for row in shown if not row.best.estimated]
    if len(unestimated) < len(shown) and any(
        work.ladder == "w4a16" and work.shape[0] > 1 for work in unestimated
    ):
        yield "W4A16 is estimated for one token only, unless you give --shape."
    if names := list(dict.fromkeys(name for row in shown for name in row.edited)):
        yield f"† This estimate includes your edits to {', '.join(names)}."


def table(shown: Sequence[Row], card: str, estimated_for: str = "") -> Table:
    """`card` names where the times were measured. Estimates get columns of their own."""
    has_estimates = any(row.best.estimated for row in shown)
    has_times = any(row.best.measured for row in shown)
    kind = "Measured " * has_estimates
    header = ["Step", "Fastest rung", "Before"]
    header += ["Estimated µs", "Estimated × before"] * has_estimates
    header += [f"{kind}µs", f"{kind}× before", f"{kind}× peer"] * has_times
    # A step has several rows with one label if the user gave several shapes.
    problems = [label for label, _ in {(row.label, row.best.work) for row in shown}]
    cells = [
        [
            row.label + f", {shape_name(row.best.work.shape)}" * (problems.count(row.label) > 1),
            row.best.kernel.removesuffix(YOURS),
            row.before_name,
            *_estimated_cells(row) * has_estimates,
            *_measured_cells(row) * has_times,
        ]
        for row in shown
    ]
    sources = [f"estimated for {estimated_for}"] * has_estimates
    sources += [f"measured on {card}"] * has_times
    notes = [*dict.fromkeys(_notes(shown)), *[estimates.ERROR] * has_estimates]
    return Table(f"Each step's fastest rung, {', and '.join(sources)}", header, cells, notes)
