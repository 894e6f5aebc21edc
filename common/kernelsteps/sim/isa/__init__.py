"""The instructions, a family to a module. Each registers its own with the decoder."""

import importlib
import pkgutil


def load() -> None:
    """Import every family of instructions, so that each registers its own."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
