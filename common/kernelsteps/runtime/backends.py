"""Choose where kernels run: on the GPU, or in the simulator."""

import contextlib
import functools
import numbers
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from kernelsteps.runtime import cards, gpu, simulator
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.context import setting
from kernelsteps.runtime.errors import SetupError
from kernelsteps.runtime.nvrtc import Nvrtc
from kernelsteps.sim.settings import Settings

NAMES = ("gpu", "sim")

_chosen: ContextVar[dict[str, Any] | None] = ContextVar("kernelsteps_backend", default=None)


@functools.cache
def why_no_gpu() -> str | None:
    """What keeps kernels from running on a GPU here, with the cure."""
    try:
        gpu.compiler(gpu.current_device())
    except SetupError as error:
        return str(error)
    return None


@functools.cache
def _default() -> str:
    if not (reason := why_no_gpu()):
        return "gpu"
    if cards.has_gpu():  # its owner would not expect the simulator
        warnings.warn(f"kernels run in the simulator, because {reason}", stacklevel=1)
    return "sim"


def chosen() -> str | None:
    """The backend that a `use_backend` block has asked for, if one is open."""
    choices = _chosen.get()
    return choices["name"] if choices else None


def backend() -> str:
    """Where kernels run: "gpu", or "sim" for the simulator.

    `use_backend` decides, or else KERNELSTEPS_BACKEND, or else whether there is a GPU that works.
    """
    name = chosen() or os.environ.get("KERNELSTEPS_BACKEND") or _default()
    if name not in NAMES:
        raise SetupError(f"KERNELSTEPS_BACKEND is {name!r}, but must be gpu or sim, or not be set")
    if name == "gpu" and (reason := why_no_gpu()):
        raise SetupError(reason)
    return name


@contextlib.contextmanager
def use_backend(
    name: str,
    *,
    check: bool | None = None,
    max_steps: int | None = None,
    max_seconds: float | None = None,
) -> Iterator[None]:
    """Run the kernels that this thread launches in a `with` block on "gpu", or in "sim".

    The other arguments are the simulator's. `check=False` stops its search for races, unwritten
    memory, early uses and divergent barriers. A loop counts as endless after `max_steps`
    instructions, and a launch that would take over `max_seconds` is refused.

    >>> import kernelsteps as ks
    >>> with ks.use_backend("sim"):
    ...     ks.backend()
    'sim'
    """
    if name not in NAMES:
        raise ValueError(f"use_backend: name is {name!r}, but must be 'gpu' or 'sim'")
    if not isinstance(check, bool | None):
        raise TypeError(f"check is {check!r}, but must be True or False")
    limits = {"max_steps": max_steps, "max_seconds": max_seconds}
    for label, limit in limits.items():
        if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
            raise ValueError(f"{label} is {limit!r}, but must be a number above 0")
    given = {key: value for key, value in {"check": check, **limits}.items() if value is not None}
    with setting(_chosen, {**(_chosen.get() or {}), **given, "name": name}):
        backend()
        yield


@contextlib.contextmanager
def dry_run(inner: bool = False) -> Iterator[None]:
    """Try launches out in the simulator, for their diagnoses and counts, and change nothing.

    No array is written and nothing is printed. Of a large grid only the first and the last cluster
    run, and the counts are scaled up from those. With `inner`, two inside the grid run instead.
    """
    choices = {**(_chosen.get() or {}), "name": "sim", "dry_run": True, "inner": inner}
    with setting(_chosen, choices):
        yield


@contextlib.contextmanager
def timed_run() -> Iterator[None]:
    """A dry run that looks for no mistake, but notes what a few blocks do, for an estimate."""
    choices = {"name": "sim", "dry_run": True, "check": False, "timed": True}
    with setting(_chosen, {**(_chosen.get() or {}), **choices}):
        yield


def settings() -> Settings:
    """The simulator's, from `use_backend` or else from the environment."""
    values: dict[str, Any] = {}
    for key in ("max_steps", "max_seconds"):
        if text := os.environ.get(variable := f"KERNELSTEPS_{key.upper()}"):
            with contextlib.suppress(ValueError):
                values[key] = float(text)
            if not values.get(key, 0) > 0:
                raise SetupError(f"{variable} is {text!r}, but must be a number above 0")
    values |= _chosen.get() or {}
    values.pop("name", None)
    return Settings(**values)


def card() -> Card:
    """The one that dispatch goes by."""
    return simulator.card() if backend() == "sim" else cards.card(gpu.current_device())


def compiler() -> Nvrtc:
    """The one whose code the backend runs."""
    return simulator.compiler() if backend() == "sim" else gpu.compiler(gpu.current_device())
