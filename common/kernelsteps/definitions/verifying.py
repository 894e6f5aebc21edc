"""ks.verify: hold the library's kernels, or a solution, against a definition."""

import functools
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from kernelsteps.definitions import code, comparing, sizes, tolerances, variants
from kernelsteps.definitions.case import FORMS, DefinitionCase
from kernelsteps.definitions.code import Failure, UserFunction
from kernelsteps.definitions.definition import Definition
from kernelsteps.definitions.faults import DefinitionError
from kernelsteps.definitions.forms import ONLY_RULE, Rule
from kernelsteps.measure import timer
from kernelsteps.measure.checker import without_tf32
from kernelsteps.ops.gemm import other_kernels
from kernelsteps.ops.ladders import LADDERS
from kernelsteps.primitives.rung import Rung, find
from kernelsteps.runtime import backends, dtypes
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.errors import message_alone

ALL = "all"


@dataclass(frozen=True)
class Outcome:
    """How one kernel did on one definition, at one set of sizes."""

    definition: str
    axes: Mapping[str, int]  # the var ones: the first that were tried, or those at which it failed
    kernel: str  # the rung that ran, or the solution
    status: Literal["passed", "failed", "skipped"]
    rule: str = ""  # which of several meanings matched
    detail: str = ""  # why it failed, or was skipped
    cause: str = ""  # of a failure, in flashinfer-bench's words
    absolute_error: float | None = None
    relative_error: float | None = None
    seconds: float | None = None  # on a GPU
    reference_seconds: float | None = None
    covered: str = ""  # the shapes and the kinds of values on which it passed

    @property
    def passed(self) -> bool:
        """Whether it ran, and was right."""
        return self.status == "passed"


def _rungs(ladder: str) -> Sequence[Rung]:
    return other_kernels.FORCEABLE if ladder == "gemm" else LADDERS[ladder]


def require_kernel(kernel: str | None) -> None:
    """Raises ValueError unless it is "all", or a rung of some operator that has definitions."""
    if kernel not in (None, ALL):
        find("verify", kernel, {rung: None for form in FORMS for rung in _rungs(form.ladder)})


@message_alone
def verify(
    definition: Definition | str | os.PathLike[str],
    *,
    axes: Mapping[str, int] | None = None,
    kernel: str | None = None,
    solution: str | Callable[..., Any] | None = None,
) -> list[Outcome]:
    """Draw inputs, run the reference and the matching operator, and compare. It runs their code.

    It tries several shapes and kinds of values, which an outcome's `covered` lists.
    `axes` fixes some of the sizes. `kernel` is a rung, or "all" for an outcome for each. Or else
    `solution` is a function of the inputs, or "file.py::run", and stands in for the operator. A
    definition that cannot be used raises DefinitionError.

    >>> import kernelsteps as ks
    >>> x = {"shape": [5, 7], "dtype": "float32"}
    >>> fields = {"name": "mine", "op_type": "gelu", "inputs": {"x": x}, "outputs": {"y": x}}
    >>> definition = ks.Definition.from_dict({**fields, "axes": {}})
    >>> ks.verify(definition)[0].status, ks.verify(definition, solution=abs)[0].status
    ('passed', 'failed')
    """
    if kernel is not None and solution is not None:
        raise ValueError("verify: kernel and solution both say what to run: leave one out")
    require_kernel(kernel)
    for name, size in (axes := axes or {}).items():
        if not (isinstance(size, numbers.Integral) and 0 <= int(size) <= sizes.MOST_SIZE):
            raise ValueError(f"verify: the axis {name} is {size!r}, but must be a whole size")
    if not (solution is None or callable(solution) or isinstance(solution, str)):
        raise TypeError(f"verify: solution is {solution!r}, but must be a function, or its file")
    file = "" if isinstance(definition, Definition) else os.fspath(definition)
    if isinstance(definition, Definition):
        loaded = Definition.from_dict(definition.to_dict())
    else:
        loaded = Definition.load(definition)
    own = None if solution is None else code.solution(solution)
    try:
        return list(
            outcomes(DefinitionCase(loaded, {k: int(v) for k, v in axes.items()}), kernel, own)
        )
    except DefinitionError as error:
        raise DefinitionError(error.faults, file) from None


def outcomes(
    case: DefinitionCase, kernel: str | None, solution: UserFunction | None
) -> Iterator[Outcome]:
    """Raises DefinitionError if the reference fails."""
    free = {name: case.sizes[name] for name in case.free}
    skipped = Outcome(case.definition.name, free, solution.name if solution else "", "skipped")
    if any(slot.element.name == "float4_e2m1" for slot in (*case.inputs, *case.outputs)):
        yield replace(skipped, detail="there is no operator for float4_e2m1, and none is drawn")
    elif solution:
        rules = case.rules_for_a_solution()
        yield _judge(case, skipped, rules, functools.partial(_solution, solution))
    elif not case.match:
        if case.definition.reference and case.family:  # it may be the definition that is wrong
            case.expected(ONLY_RULE)
        yield replace(skipped, detail=case.lack() or "")
    else:
        rules, rungs = list(case.rules()), _rungs(case.match.form.ladder)
        if kernel not in (None, ALL, *(rung.name for rung in rungs)):
            yield replace(skipped, detail=f"{kernel} is no rung of {case.match.form.ladder}")
            return
        for name in _able(case, rungs) if kernel == ALL else [kernel]:
            attempt = functools.partial(_operator, name)
            yield (outcome := _judge(case, replace(skipped, kernel=name or ""), rules, attempt))
            rules.sort(key=lambda rule: rule.name != outcome.rule)


def _able(case: DefinitionCase, rungs: Sequence[Rung]) -> Sequence[str | None]:
    """Those that take the first input's type, or else the library's own choice."""
    element = case.inputs[0].element
    dtype = None if element.is_block else dtypes.of(getattr(torch, element.name))
    return [rung.name for rung in rungs if not (dtype and rung.refuses_type(dtype))] or [None]


_Attempt = tuple[Sequence[torch.Tensor], Callable[[], Any], str]  # results, the call, the kernel
_Run = Callable[[DefinitionCase, Rule], _Attempt]


def _finish(case: DefinitionCase) -> None:
    if case.device == "cuda":  # so that a fault is put down to this kernel
        torch.cuda.synchronize()


def _operator(kernel: str | None, case: DefinitionCase, rule: Rule) -> _Attempt:
    assert case.match
    form, given = case.match.form, case.given(rule, kernel)
    with code.guarded(""):
        try:
            call = form.prepare(given)
            with watching() as launches:
                returned = call()
        except (TypeError, ValueError) as error:  # such as a type that this rung lacks
            raise Failure("", str(error)) from None
        _finish(case)
    names = {rung.name for rung in _rungs(form.ladder)}
    started = [one.kernel.name for one in launches]
    ran = next((name for name in started if name in names), started[-1] if started else form.ladder)
    try:
        return code.results(returned, case.outputs, case.sizes), call, kernel or ran
    except Failure as error:
        raise Failure("", f"the operator {error}") from None


def _solution(solution: UserFunction, case: DefinitionCase, rule: Rule) -> _Attempt:
    call, changed = solution.bind(case.given(rule).values, case.inputs, case.outputs, case.sizes)
    with code.guarded(solution.file):
        results = [x.clone() for x in code.results(call(), case.outputs, case.sizes)]
        _finish(case)
    if names := changed():
        raise Failure("RUNTIME_ERROR", f"changes its input {names[0]}")
    return results, call, solution.name


class _Trial(NamedTuple):
    """One run at one case."""

    outcome: Outcome
    wrong: int = 0  # elements
    call: Callable[[], Any] | None = None  # None if it gave no results


def _try(case: DefinitionCase, outcome: Outcome, rule: Rule, attempt: _Run) -> _Trial:
    outcome = replace(outcome, axes={name: case.sizes[name] for name in case.free})
    try:
        results, call, kernel = attempt(case, rule)
    except Failure as error:
        if not error.status:
            return _Trial(replace(outcome, detail=str(error)))
        case.expected(rule)  # a fault of the definition comes first
        detail = f"line {error.line}: {error}" if error.line else str(error)
        return _Trial(replace(outcome, status="failed", detail=detail, cause=error.status))
    expected, bounds = case.expected(rule).results, tolerances.bounds(case, rule)
    verdict, absolute, relative = comparing.compare(results, expected, case.outputs, bounds)
    found = replace(outcome, kernel=kernel, absolute_error=absolute, relative_error=relative)
    if verdict.passed:
        return _Trial(replace(found, status="passed"), 0, call)
    failed = replace(found, status="failed", cause="INCORRECT_NUMERICAL", detail=verdict.detail)
    return _Trial(failed, verdict.wrong, call)


def _try_all(
    case: DefinitionCase, outcome: Outcome, rule: Rule, attempt: _Run
) -> tuple[_Trial, int]:
    """The first trial that fails, or else the case's own; and the number that passed."""
    if not (first := _try(case, outcome, rule, attempt)).outcome.passed:
        return first, 0
    passed = [(case.sizes, case.values)]
    for variant in variants.of(case, rule):
        trial = _try(variant, outcome, rule, attempt)
        if trial.outcome.status == "failed":
            detail = variants.described(variant, case) + trial.outcome.detail
            return trial._replace(outcome=replace(trial.outcome, detail=detail)), len(passed)
        if trial.outcome.passed:  # or else this rung takes no such shape
            passed.append((variant.sizes, variant.values))
    covered = variants.covered(passed, case.free)
    return first._replace(outcome=replace(first.outcome, covered=covered)), len(passed)


def _judge(case: DefinitionCase, outcome: Outcome, rules: Sequence[Rule], attempt: _Run) -> Outcome:
    """The first rule that matches in every trial, or else the one that comes closest."""
    misses = []
    for rule in rules:
        (found, wrong, call), passed = _try_all(case, outcome, rule, attempt)
        if not call:
            return found
        if found.passed:
            found = replace(found, rule=rule.name if len(rules) > 1 else "")
            simulated = backends.backend() == "sim"
            return found if simulated else _timed(found, call, case.expected(rule).again)
        tried = f" (under the closest of {len(rules)} rules: {rule.name})" * (len(rules) > 1)
        misses.append(((-passed, wrong), replace(found, detail=found.detail + tried)))
    return min(misses, key=lambda miss: miss[0])[1]


def _timed(outcome: Outcome, call: Callable[[], Any], again: Callable[[], Any] | None) -> Outcome:
    runs: dict[str, timer.Run] = {"kernel": lambda _: call()}
    if again:
        runs["reference"] = lambda _: again()
    try:
        with code.guarded(""), torch.no_grad(), without_tf32():
            timings = timer.singly(runs)
    except Failure as error:
        return replace(
            outcome, status="failed", detail=f"called again, it {error}", cause=error.status
        )
    theirs = timings["reference"].median if again else None
    return replace(outcome, seconds=timings["kernel"].median, reference_seconds=theirs)
