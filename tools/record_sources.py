"""Record the sources that the stored times belong to, so that a reader's edit can be told.

Usage: python tools/record_sources.py [--check]
tools/publish_results.py does this. Run it by hand only after a change that cannot alter a time,
such as one to a comment.
"""

import json
import sys

from kernelsteps.bench import edited
from kernelsteps.ops.ladders import LADDERS
from kernelsteps.runtime import sources


def current() -> dict[str, str]:
    """The digest of each rung, header and library kernel, by its path from the top."""
    top = sources.BUNDLED
    paths = {top / rung.file for ladder in LADDERS.values() for rung in ladder}
    paths |= {*top.glob("common/include/*/*.cuh"), *top.glob("common/kernels/*.cu")}
    return {
        path.relative_to(top).as_posix(): edited.digest(sources.read_text(path))
        for path in sorted(paths)
        if not path.name.startswith("probe_")
    }


def record() -> None:
    """Declare that the files, as they are now, are those that were measured."""
    edited.RECORD.parent.mkdir(exist_ok=True)
    text = json.dumps({"format": edited.FORMAT, "files": current()}, indent=1)
    edited.RECORD.write_text(text + "\n", encoding="utf-8")


def changed() -> list[str]:
    """The files that are new, gone or different since they were recorded."""
    recorded = json.loads(edited.RECORD.read_bytes())["files"]
    return sorted({file for file, _ in recorded.items() ^ current().items()})


if __name__ == "__main__":
    if not sys.argv[1:]:
        record()
    elif sys.argv[1:] != ["--check"]:
        sys.exit(__doc__)
    elif files := changed():
        sys.exit(
            f"The stored times are not those of {', '.join(files)}. Publish a new run, or if no "
            "time can have changed, run tools/record_sources.py"
        )
