"""Outcomes of definitions, for the terminal, for a program and for a lesson."""

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernelsteps.bench.report.markdown import fenced
from kernelsteps.definitions.definition import Definition
from kernelsteps.definitions.faults import DefinitionError

if TYPE_CHECKING:
    from kernelsteps.bench.report.tables import Table
    from kernelsteps.definitions.verifying import Outcome

FORMAT = 1  # of what --json prints


def table(outcomes: Sequence["Outcome"], card: str) -> "Table":
    """A row for each. The notes say what was covered and which rule matched, or what went wrong."""
    from kernelsteps.bench.report.tables import Table

    timed, rows, notes = any(one.seconds for one in outcomes), [], []
    for one in outcomes:
        sizes = " ".join(f"{name}={size}" for name, size in one.axes.items())
        error = "" if one.absolute_error is None else f"{one.absolute_error:.2g}"
        times = [f"{t * 1e6:,.1f}" if t else "" for t in (one.seconds, one.reference_seconds)]
        row = [one.definition, sizes, one.kernel, one.status, error, *(times if timed else ())]
        rows.append(row)
        if one.passed and one.covered:
            notes.append(f"{one.definition} was checked on {one.covered}")
        if one.rule:
            notes.append(f"{one.definition} matches the rule: {one.rule}")
        elif one.detail:
            several = sum(other.definition == one.definition for other in outcomes) > 1
            who = ", ".join(filter(None, (one.definition, one.kernel, sizes * several)))
            notes.append(f"{who} {'is ' * (one.status == 'skipped')}{one.status}: {one.detail}")
    header = ["Definition", "Axes", "Kernel", "Result", "Error", *["µs", "Reference's µs"] * timed]
    return Table(f"Checked on {card}", header, rows, list(dict.fromkeys(notes)))


def as_json(
    valid: Sequence[str],
    errors: Sequence[DefinitionError],
    warnings: Sequence[DefinitionError],
    outcomes: Sequence[tuple[str, "Outcome"]],
    card: str | None,
) -> str:
    """Strict JSON, in which an error that is not finite is a word."""

    def faults(found: Sequence[DefinitionError]) -> list[dict[str, str]]:
        return [{"file": one.file, **fault._asdict()} for one in found for fault in one.faults]

    results = [{"file": file, **dataclasses.asdict(outcome)} for file, outcome in outcomes]
    content = {"format": FORMAT, "card": card, "valid": valid, "results": results}
    content |= {"faults": faults(errors), "warnings": faults(warnings)}
    return json.dumps(json.loads(json.dumps(content), parse_constant=str), indent=2)


def shown(definition: Definition, file: str) -> str:
    """As Markdown: the JSON with a line for each axis and tensor, and the reference apart."""

    def lines(value: Any, room: int, indent: str) -> str:
        flat = json.dumps(value, ensure_ascii=False)
        if len(flat) <= room or not isinstance(value, dict):
            return flat
        inner = indent + "  "
        parts = (
            f"{inner}{json.dumps(key)}: {lines(part, 94 - len(inner + key), inner)}"
            for key, part in value.items()
        )
        return "{\n" + ",\n".join(parts) + f"\n{indent}}}"

    content = definition.to_dict() | {"reference": "…"}
    text = fenced(f"`{file}`", "json", lines(content, 0, "").splitlines())
    source = (definition.reference or "").splitlines()
    return f"{text}\n\n{fenced('Its `reference`:', 'python', source)}"
