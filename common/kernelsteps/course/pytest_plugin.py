"""Under `pytest --nbval`, skip a lesson that this machine cannot run, and say why."""

import json

import pytest


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A lesson lists the rungs that it needs in its metadata."""
    for path in {item.path for item in items if item.path.suffix == ".ipynb"}:
        from kernelsteps.course.lesson import missing_for  # only now, since it imports torch

        metadata = json.loads(path.read_bytes())["metadata"]
        if reason := missing_for(metadata.get("kernelsteps", {}).get("needs", [])):
            for item in items:
                if item.path == path:
                    item.add_marker(pytest.mark.skip(reason=reason))
