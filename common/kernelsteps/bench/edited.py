"""Tell whether a course kernel is still the code whose times are stored."""

import functools
import hashlib
import json
from pathlib import Path

from kernelsteps.runtime import sources
from kernelsteps.runtime.errors import SetupError
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.sim.printable import printable

FORMAT = 1
# In a clone the reader edits the bundled files themselves, so those cannot serve as the originals.
RECORD = sources.BUNDLED / "common/results/sources/digests.json"


def digest(text: str) -> str:
    """Of a source as `sources.read_text` gives it, which hides line endings and a BOM."""
    return hashlib.sha256(printable(text).encode()).hexdigest()[:16]


@functools.cache
def _measured() -> dict[str, str]:
    """The digest of each file that was measured, by its path from the top of the course."""
    return dict(json.loads(RECORD.read_bytes())["files"])


def is_edited(kernel: Kernel) -> bool:
    """Whether its file, or a header that it includes, differs from the code that was measured."""
    own = {(Path(path).name, digest(text)) for path, text in kernel.sources.items()}
    return not own <= {(Path(file).name, known) for file, known in _measured().items()}


def any_file() -> bool:
    """Whether any of the files that were measured has been edited. Nothing is compiled."""
    try:
        return any(
            digest(sources.read_text(sources.locate(file))) != known
            for file, known in _measured().items()
        )
    except (OSError, SetupError):  # one is gone
        return True
