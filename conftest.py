"""What changes for the tests where kernels run in the simulator."""

import gc

import pytest

import kernelsteps as ks


def pytest_report_header() -> str:
    """Say where the kernels run."""
    return f"kernelsteps backend: {ks.backend()}"


def pytest_configure() -> None:
    """At Python's usual pace, looking for garbage takes a tenth of the simulated tests' time."""
    if ks.backend() == "sim":  # a GPU's memory must be given back promptly
        gc.set_threshold(50_000)


def pytest_collection_finish() -> None:
    """What has been imported and collected is never garbage, so the collector may skip it."""
    gc.freeze()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Skip the few tests that need a GPU."""
    if ks.backend() != "sim":
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="this is about a real GPU"))
