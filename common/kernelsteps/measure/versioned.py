"""Read a JSON file of measurements that has a format number."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernelsteps.sim.printable import printable

_Model = TypeVar("_Model", bound=BaseModel)


def load(path: Path, model: type[_Model], newest: int, kind: str, subject: str = "") -> _Model:
    """Raises OSError, or a ValueError that names the file and what is wrong with it.

    Messages call it `kind`. A file without the field `subject` is of another kind, whatever its
    format.
    """
    name = printable(str(path))
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{name} is not {kind}: it has no format number")
    if subject and subject not in content:
        raise ValueError(f"{name} is not {kind}: it names no {subject}")
    if version > newest:
        raise ValueError(
            f"{name} has format {version}, and this version reads up to {newest}: "
            "upgrade kernelsteps"
        )
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"{name} is damaged at {printable(place)}: {first['msg']}") from None
