"""Run a benchmark case: check its candidates, and time those that are right beside the rest."""

import functools
import re
from collections.abc import Callable

from kernelsteps.measure import checker, timer
from kernelsteps.measure.case import Baseline, BenchmarkCase, Candidate, Comparison
from kernelsteps.measure.checker import Expectation, Verdict, without_tf32
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.results import Entry, Kind, Race
from kernelsteps.measure.room import empty_pools, is_full
from kernelsteps.measure.trials import judged
from kernelsteps.runtime.errors import CardLimitError, CompileError, KernelError

_Reference = Callable[[Callable[[], Expectation]], Expectation]


def _verdict(candidate: Candidate, reference: _Reference) -> Verdict:
    if isinstance(how := candidate.check, Comparison):
        expected, output = reference(how.expect), how.output
        if output is not None:
            output.copy_(checker.poisoned((), output.dtype, output.device))
        returned = candidate.run(0)
        result = how.decode(returned if output is None else output)
        verdict = judged(candidate.name, expected, result)
    else:
        verdict = how()
    if verdict.passed and candidate.edges and not (edges := candidate.edges()).passed:
        return edges
    return verdict


def _checked(candidate: Candidate, reference: _Reference, strict: bool) -> Entry:
    entry = functools.partial(Entry, kernel=candidate.name, counts=candidate.counts)
    try:
        verdict = _verdict(candidate, reference)
    except (CardLimitError, CompileError, ValueError, TypeError) as error:
        if strict or is_full(error):  # attention's rungs report a full card as a ValueError
            raise
        if not isinstance(error, CardLimitError):  # a reader's edit broke it
            return entry(status="wrong", note=str(error))
        reason = re.sub(r"^\w+: ", "", str(error)).partition(". Leave")[0]
        return entry(status="unavailable", note=reason)
    if verdict.passed:
        return entry(status="ok", error=verdict.worst)
    if strict:
        raise KernelError(f"{candidate.name} is wrong: {verdict.detail}")
    return entry(status="wrong", note=verdict.detail)


def _tried(baseline: Baseline, strict: bool) -> Entry:
    entry = functools.partial(Entry, kernel=baseline.name, counts=baseline.counts)
    try:
        baseline.run(0)
    except RuntimeError as error:  # fp8 needs a recent card, and _int_mm takes only some shapes
        if strict or is_full(error):
            raise
        return entry(status="unavailable", note=str(error).strip().partition("\n")[0])
    return entry(status="ok", note=baseline.note)


def check(case: BenchmarkCase) -> list[Entry]:
    """The candidates' entries, without times, on either backend. No reference outlives this."""
    reference = functools.lru_cache(maxsize=1)(lambda expect: expect())
    candidates = (call for call in case.calls if isinstance(call, Candidate))
    return [_checked(candidate, reference, case.strict) for candidate in candidates]


def timed(case: BenchmarkCase) -> dict[str, Entry]:
    """Check the case, and time all of its calls that can run and are right. This needs a GPU."""
    measuring_card()
    entries = check(case)
    empty_pools()  # cuDNN, for one, loads its kernels into memory that torch does not hold
    time = {"graphs": timer.in_graphs, "direct": timer.directly, "host": timer.on_host}[case.timing]
    with without_tf32():
        entries += [_tried(call, case.strict) for call in case.calls if isinstance(call, Baseline)]
        found = {entry.kernel: entry for entry in entries}
        runs = {call.name: call.run for call in case.calls if found[call.name].status == "ok"}
        timings = time(runs, case.sets) if runs else {}
    return {
        call.name: found[call.name].model_copy(update={"seconds": timings.get(call.name)})
        for call in case.calls
    }


def race(case: BenchmarkCase, ladder: str, kind: Kind = "dispatch") -> Race:
    """What `timed` gives, in the form in which results are kept."""
    entries = timed(case)
    medians = {name: time.median for name in case.peers if (time := entries[name].seconds)}
    able = sorted(medians, key=medians.__getitem__) if case.fastest_peer else list(medians)
    peer = entries.pop((able or case.peers)[0])
    fields = dict(case.parameters)
    return Race(**fields, ladder=ladder, kind=kind, peer=peer, entries=tuple(entries.values()))
