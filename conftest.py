"""Skip the tests, examples and lessons that this machine cannot run, and say why."""

import json

import pytest

import kernelsteps as ks
from kernelsteps.course import missing_for


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A lesson lists the rungs that it needs in its metadata."""
    try:
        ks.backend()
        no_backend = None
    except ks.SetupError as error:
        no_backend = str(error)

    for item in items:
        reason = None
        if item.path.suffix == ".ipynb":
            metadata = json.loads(item.path.read_bytes())["metadata"]
            reason = missing_for(metadata.get("kernelsteps", {}).get("needs", []))
        elif item.get_closest_marker("gpu") or isinstance(item, pytest.DoctestItem):
            reason = no_backend
        if reason:
            item.add_marker(pytest.mark.skip(reason=reason))
