"""Skip the tests and the docstrings' examples that launch kernels where none can run."""

import pytest

import kernelsteps as ks


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The reason given is the one that a reader would get."""
    try:
        ks.backend()
    except ks.SetupError as error:
        for item in items:
            if item.get_closest_marker("gpu") or isinstance(item, pytest.DoctestItem):
                item.add_marker(pytest.mark.skip(reason=str(error)))
