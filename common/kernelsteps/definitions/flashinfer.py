"""Write what flashinfer-bench reads: definitions, workloads and traces."""

import datetime
import math
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from kernelsteps.definitions import jsonfile, shipped
from kernelsteps.definitions.case import DefinitionCase
from kernelsteps.definitions.definition import Definition
from kernelsteps.definitions.faults import DefinitionError, FileFault
from kernelsteps.definitions.slots import Slot
from kernelsteps.definitions.verifying import Outcome
from kernelsteps.measure.results import Machine
from kernelsteps.runtime.files import write_together

# Appended to a reference. Its `run` then takes and gives int8 in place of uint8 or `bytes`.
_ADAPTER = """


def run(*inputs, _inner=run):
    import numpy
    import torch

    def given(x, kind):
        if kind == "bytes":
            return x.cpu().numpy().view(f"V{{x.shape[-1]}}")[..., 0].astype(object)
        return x.view(torch.uint8) if kind else x

    def taken(x, kind):
        if kind and not isinstance(x, torch.Tensor):
            x = numpy.array(x, object)
            data = bytearray(b"".join(x.flat))
            x = torch.frombuffer(data, dtype=torch.uint8).reshape(*x.shape, -1)
        if kind > 1 and x.shape[-1] != kind:
            x = x.unflatten(-1, (-1, kind))
        return (x.view(torch.int8) if kind else x).to(inputs[0].device)

    results = _inner(*map(given, inputs, {inputs!r}))
    several = isinstance(results, tuple) or len({outputs!r}) > 1
    results = tuple(map(taken, results if several else [results], {outputs!r}))
    return results if len(results) > 1 else results[0]
"""


def _unsigned(slot: Slot) -> int:
    """The bytes of an element, if code has it as uint8. Or else 0."""
    in_bytes = slot.bytes_type == "uint8" if slot.element.is_block else slot.element.name == "uint8"
    return slot.element.size * (in_bytes and slot.entries is not None)


def _reference(case: DefinitionCase) -> str:
    source = case.definition.reference or _borrowed_reference(case)
    inputs = ["bytes" if slot.element.is_struct else _unsigned(slot) for slot in case.inputs]
    outputs = list(map(_unsigned, case.outputs))
    if not any([*inputs, *outputs]):
        return source
    return source.rstrip() + _ADAPTER.format(inputs=inputs, outputs=outputs)


def _borrowed_reference(case: DefinitionCase) -> str:
    """That of one of the course's definitions with the same tensors."""

    def kinds(one: DefinitionCase) -> list[Any]:
        slots = (*one.inputs, *one.outputs)
        return [one.match and one.match.form, *((s.element, len(s.entries or ())) for s in slots)]

    for other in map(Definition.load, shipped.paths()):
        if other.op_type == case.definition.op_type and kinds(DefinitionCase(other, {})) == kinds(
            case
        ):
            return str(other.reference)
    raise DefinitionError(
        [FileFault("reference", "is missing, and flashinfer-bench needs it: add one")]
    )


def converted(case: DefinitionCase) -> tuple[dict[str, Any], dict[str, int]]:
    """The definition in flashinfer-bench's terms, and the case's sizes for its var axes."""
    content, sizes = case.definition.to_dict(), dict(case.sizes)
    axes, constraints, made = content["axes"], content.get("constraints", []), dict[str, str]()

    def axis(text: str, size: int, varies: bool, stem: str = "") -> str:
        if text in case.definition.axes:
            return text
        if text not in made:
            name = stem or re.sub(r"\W+", "_", re.sub("/+", " per ", text)).strip("_")
            name = name if name.isidentifier() else f"size_{name}"
            while name in axes or name in content["inputs"] or name in content["outputs"]:
                name += "_"
            axes[name] = {"type": "var"} if varies else {"type": "const", "value": size}
            constraints.extend([f"{name} == ({text.strip()})"] * varies)
            made[text], sizes[name] = name, size
        return made[text]

    for side, slots in (("inputs", case.inputs), ("outputs", case.outputs)):
        for slot in slots:
            tensor, element = content[side][slot.name], slot.element
            if element.is_block or element.name == "uint8":
                tensor["dtype"] = "int8"
            if slot.entries is None:
                continue
            tensor["shape"] = [
                axis(entry.text, int(entry(sizes)), not entry.names.isdisjoint(case.free))
                for entry in slot.entries
            ]
            if element.is_block:
                stem = f"{element.name}_bytes"
                tensor["shape"].append(axis(f"sizeof({element.name})", element.size, False, stem))
    content |= {"reference": _reference(case)} | (
        {"constraints": constraints} if constraints else {}
    )
    return content, {name: sizes[name] for name in axes if axes[name]["type"] == "var"}


def _file_name(text: str) -> str:
    """A name from a definition never leads out of its folder."""
    return re.sub(r"[^\w.+-]|^\.", "_", text)[:80]


def _uuid(name: str, axes: dict[str, int]) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr((name, axes))))


def files(case: DefinitionCase) -> dict[Path, bytes]:
    """A dataset's files for one definition, with one workload, by their path from its top.

    Blocks and indices are stored, since random bytes would not be valid ones.
    """
    (content, axes), definition = converted(case), case.definition
    name, kind, key = (
        _file_name(definition.name),
        _file_name(definition.op_type),
        _uuid(definition.name, axes),
    )
    blob = Path("blob/workloads", kind, name, f"{name}_{key}.safetensors")
    inputs, stored = dict[str, Any](), dict[str, Tensor]()
    for slot, value in zip(case.inputs, case.given(case.rules()[0]).values, strict=True):
        if not isinstance(value, Tensor):
            inputs[slot.name] = {"type": "scalar", "value": value}
        elif value.is_floating_point():
            inputs[slot.name] = {"type": "random"}
        else:
            as_bytes = slot.element.is_block or slot.element.name == "uint8"
            stored[slot.name] = (value.char() if as_bytes else value).cpu().contiguous()
            place = {"path": f"./{blob.as_posix()}", "tensor_key": slot.name}
            inputs[slot.name] = {"type": "safetensors", **place}
    line = {
        "definition": definition.name,
        "workload": {"uuid": key, "axes": axes, "inputs": inputs},
    }
    return {
        Path("definitions", kind, f"{name}.json"): jsonfile.encoded(content),
        Path("workloads", kind, f"{name}.jsonl"): jsonfile.encoded(line, indent=None),
        **({blob: safetensors.torch.save(stored)} if stored else {}),
    }


def export(case: DefinitionCase, folder: Path) -> Sequence[Path]:
    """Write all of `files` there, or none. Raises DefinitionError if one would be lost."""
    contents = {folder / path: content for path, content in files(case).items()}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            message = f"{path} exists and differs: move it away, or choose another --out"
            raise DefinitionError([FileFault("", message)])
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
    write_together(contents)
    return list(contents)


def json_number(value: float | None) -> float | str | None:
    """As flashinfer-bench writes one that is not finite."""
    if value is None or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity"


def trace(case: DefinitionCase, outcome: Outcome, machine: Machine) -> dict[str, Any]:
    """For an outcome that passed or failed."""
    if case.line:
        workload = case.line.workload.model_dump(exclude_unset=True)
        if (axes := {**workload["axes"], **outcome.axes}) != workload["axes"]:  # as by --axis
            workload |= {"uuid": _uuid(workload["uuid"], axes), "axes": axes}
    else:
        axes, values = dict(outcome.axes), case.given(case.rules()[0]).values
        inputs = {
            slot.name: {"type": "random"}
            if slot.entries is not None
            else {"type": "scalar", "value": x}
            for slot, x in zip(case.inputs, values, strict=True)
        }
        workload = {"uuid": _uuid(outcome.definition, axes), "axes": axes, "inputs": inputs}
    untimed = "Not timed: it ran in the simulator." * (outcome.passed and not outcome.seconds)
    evaluation: dict[str, Any] = {
        "status": outcome.cause or "PASSED",
        "environment": {"hardware": machine.card, "libs": machine.software},
        "timestamp": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "log": "\n".join(filter(None, (outcome.rule, outcome.detail, untimed))),
    }
    if outcome.cause in ("", "INCORRECT_NUMERICAL"):
        evaluation["correctness"] = {
            "max_relative_error": json_number(outcome.relative_error),
            "max_absolute_error": json_number(outcome.absolute_error),
        }
    if outcome.passed:  # which requires these, and has 0 for what was not measured
        own, theirs = outcome.seconds or 0, outcome.reference_seconds or 0
        evaluation["performance"] = {
            "latency_ms": 1e3 * own,
            "reference_latency_ms": 1e3 * theirs,
            "speedup_factor": theirs / own if own else 0,
        }
    fields = {"definition": outcome.definition, "workload": {"inputs": {}, **workload}}
    return fields | {"solution": outcome.kernel, "evaluation": evaluation}
