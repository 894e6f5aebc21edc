"""What changes for the tests where kernels run in the simulator."""

import pytest

import kernelsteps as ks


def pytest_report_header() -> str:
    """Say where the kernels run."""
    return f"kernelsteps backend: {ks.backend()}"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Skip the few tests that need a GPU."""
    if ks.backend() != "sim":
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="this is about a real GPU"))
