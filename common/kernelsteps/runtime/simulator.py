"""The simulator as a backend: an H100's limits, memory on the host, and errors in our terms."""

import contextlib
import ctypes
import functools
import gc
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING

from kernelsteps.runtime import gpu, nvrtc
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.context import setting
from kernelsteps.runtime.errors import KernelError, TooSlowError
from kernelsteps.runtime.gpu import Dim3
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.views import View
from kernelsteps.sim.exec.memory import Memory, Region, region_of
from kernelsteps.sim.exec.tensor_map import TensorMap
from kernelsteps.sim.faults import Fault, TooSlow, quoted
from kernelsteps.sim.report import Report
from kernelsteps.sim.settings import Settings

if TYPE_CHECKING:
    from kernelsteps.sim.checks.dependent import Footprint
    from kernelsteps.sim.exec.lanes import LaunchShape
    from kernelsteps.sim.exec.program import Program
    from kernelsteps.sim.timing.sampling import Sample

CARD = Card("the simulator", 90, 132, 227 * 1024, 50 << 20)
REGISTERS = 65536  # of one SM, and so of one block
LOCAL_BYTES = 512 << 10  # of one thread
QUIET_SECONDS = 3.0  # a launch shows its progress after this long

_recordings: ContextVar[tuple[list[Report], ...]] = ContextVar("kernelsteps_reports", default=())
_samples: ContextVar[list["Sample"]] = ContextVar("kernelsteps_samples")
_quiet_seconds: ContextVar[float] = ContextVar("kernelsteps_quiet")
_card = ContextVar("kernelsteps_card", default=CARD)
# As on a GPU, __device__ variables keep their values for as long as the process runs.
# Dry runs have their own.
_variables: dict[tuple[str, bool], dict[int, Region]] = {}
_scratch: ContextVar[dict[Region, Region]] = ContextVar("kernelsteps_scratch_variables")


# A caller's array: its address, its size, and a sample of its bytes, since addresses are reused.
_Home = tuple[int, int, bytes]
_SAMPLE_BYTES = 1024


class _LastCall(threading.local):
    def __init__(self) -> None:
        self.running: dict[_Home, list[Footprint]] = {}


_last = _LastCall()


def card() -> Card:
    """The one that it dispatches as."""
    return _card.get()


def compiler() -> nvrtc.Nvrtc:
    """Any release will do."""
    return nvrtc.find((13, 12))


@contextlib.contextmanager
def recording() -> Iterator[list[Report]]:
    """Gives a list that gains the report of each simulated launch."""
    reports: list[Report] = []
    with setting(_recordings, (*_recordings.get(), reports)):
        yield reports


@contextlib.contextmanager
def sampling() -> Iterator[list["Sample"]]:
    """Gives a list that gains what each timed run has found."""
    samples: list[Sample] = []
    with setting(_samples, samples):
        yield samples


def scratch_variables() -> contextlib.AbstractContextManager[None]:
    """In a `with` block, launches work on copies of the __device__ variables."""
    return setting(_scratch, {})


def _use_scratch_variables(program: "Program", memory: Memory) -> None:
    if (copies := _scratch.get(None)) is not None:
        for number, region in program.variables.regions.items():
            if region.writable and region not in copies:
                copies[region] = replace(region, data=region.data.copy())
            memory.regions[number] = copies.get(region, region)


def dispatching_as(other: Card) -> contextlib.AbstractContextManager[None]:
    """In a `with` block, choose and compile kernels as for another card."""
    return setting(_card, other)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Show no launch's progress, which would overwrite a line of the caller's."""
    with setting(_quiet_seconds, math.inf):
        yield


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """For work that keeps the many objects it makes. Looking for garbage would double its time."""
    enabled = gc.isenabled()
    if enabled:  # or else another thread may be about to enable it
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.lru_cache(maxsize=128)
def _program(kernel: Kernel, dry_run: bool, timed: bool = False) -> "Program":
    """A timed run strips its program down, so it has one of its own."""
    from kernelsteps.sim.exec.program import Program  # only now: a GPU's user never needs it

    variables = _variables.get((kernel.ptx, dry_run), {})
    with without_collector():
        program = Program(kernel.ptx, kernel.name, kernel.sources, variables, kernel.title)
    if any(region.writable for region in variables.values()):
        _variables[kernel.ptx, dry_run] = variables
    return program


def too_slow(what: str, seconds: float, settings: Settings, smaller: str) -> TooSlowError:
    """The refusal of work that would take at least that long."""
    return TooSlowError(
        f"{what} would take the simulator over {seconds:,.0f} s, and it allows "
        f"{settings.max_seconds:g} s. Try {smaller}, or raise the limit: pass `max_seconds` to "
        "`use_backend` or `simulate`, or set KERNELSTEPS_MAX_SECONDS"
    )


class _Progress:
    """One line, rewritten once a second, and wiped at the end."""

    def __init__(self, name: str) -> None:
        self._name, self._due, self._width = name, _quiet_seconds.get(QUIET_SECONDS), 0

    def show(self, seconds: float, share: float, steps: int) -> None:
        if seconds >= self._due:
            state = f"{share:.0%} of its blocks done, the next at step {steps:,}"
            line = f"Simulating {self._name}: {state} (Ctrl-C stops it)".ljust(self._width)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
            self._due, self._width = seconds + 1, len(line)

    def close(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)


class Simulator:
    """The device of one call. It works on copies, so a launch that fails changes no array."""

    capturing = False

    def __init__(self, settings: Settings, stream: int | None) -> None:
        self._settings, self._stream, self._memory = settings, stream, Memory()
        self.card, self.compiler = _card.get(), compiler()
        self._homes: dict[int, _Home] = {}  # by region

    def allocate(self, size: int, name: str, item: int = 1, offset: int = 0) -> int:
        """Poisoned bytes. A message about an access beyond them uses the name and the item size."""
        return self._memory.allocate(size, name, item, offset)

    def _copy(self, destination: int, source: int, size: int) -> None:
        if self._stream is None:
            ctypes.memmove(destination, source, size)
        else:  # some of the caller's arrays are on a GPU
            gpu.copy_and_wait(destination, source, size, self._stream)

    def send(self, pointer: int, source: int, size: int) -> None:
        """Copy the caller's bytes here."""
        self._copy(self._memory.bytes_from(pointer).ctypes.data, source, size)
        home = self._homes[region_of(pointer)] = self._home(source, pointer)
        if footprints := _last.running.get(home):
            self._memory.running[region_of(pointer)] = footprints

    def _home(self, address: int, pointer: int) -> _Home:
        content = self._memory.bytes_from(pointer)
        return address, len(content), content[:: len(content) // _SAMPLE_BYTES + 1].tobytes()

    def _leave_footprints(self) -> None:
        """For the next call's dependent launch, under the caller's addresses."""
        if not self._settings.dry_run:
            running = self._memory.running
            _last.running = {home: running[n] for n, home in self._homes.items() if n in running}

    def post(self, pointer: int, content: bytes) -> None:
        """Copy a few bytes into simulated memory."""
        self._memory.bytes_from(pointer)[: len(content)] = memoryview(content)

    def fetch(self, destination: int, pointer: int, size: int) -> None:
        """Copy bytes from simulated memory to the caller, unless this is a dry run."""
        if not self._settings.dry_run:
            self._copy(destination, self._memory.bytes_from(pointer).ctypes.data, size)
            self._homes[region_of(pointer)] = self._home(destination, pointer)
            self._leave_footprints()

    def tensor_map(self, stack: View, box: tuple[int, ...], swizzle: int) -> bytes:
        """Describe a stack of row-major matrices to TMA."""
        item = stack.dtype.size
        strides = tuple(step * item for step in stack.strides[::-1])
        return TensorMap(
            stack.pointer, item, swizzle, stack.shape[::-1], strides, box[::-1]
        ).encoded()

    def launch(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[bytes],
        shared_bytes: int,
        dependent: bool,
        cluster: int,
    ) -> None:
        """Run a kernel to its end."""
        from kernelsteps.sim import launch
        from kernelsteps.sim.exec.lanes import LaunchShape
        from kernelsteps.sim.timing import sampling

        settings = self._settings
        try:
            program = _program(kernel, settings.dry_run, settings.timed)
            x, y, z = (*program.attributes.get("reqnctapercluster", (cluster,)), 1, 1)[:3]
            geometry = LaunchShape(grid, block, (x, y, z))
            _require_launchable(kernel, program, geometry)
            started = launch.prepared(
                program, self._memory, geometry, arguments, shared_bytes, settings, dependent
            )
            _use_scratch_variables(program, self._memory)
            if settings.timed:
                _samples.get().append(sampling.run(started, settings, dependent))
                return
            with contextlib.closing(_Progress(kernel.title)) as progress:
                report = launch.run(started, settings, progress.show)
        except Fault as fault:
            error = KernelError(f"{kernel.title}, in the simulator: {fault}")
            error.diagnosis = fault.diagnosis
            raise error from None
        except TooSlow as slow:
            smaller = f"about {slow.blocks:,} blocks" if slow.blocks else "a much smaller size"
            what = f"{kernel.title}: a grid of {math.prod(grid):,} blocks"
            refusal = too_slow(what, slow.seconds, self._settings, smaller)
            hint = f". No block had finished, so a loop may be endless:{quoted(slow.where)}"
            raise TooSlowError(f"{refusal}{'' if slow.blocks else hint}") from None
        self._leave_footprints()
        for reports in _recordings.get():
            reports.append(report)


def _require_launchable(kernel: Kernel, program: "Program", geometry: "LaunchShape") -> None:
    """Refuse what the driver would."""
    grid, block, cluster = geometry.grid, geometry.block, geometry.cluster
    threads, registers = math.prod(block), kernel.resources.registers
    bound = math.prod(program.attributes.get("maxntid", block))
    required = (*program.attributes.get("reqntid", block), 1, 1)[:3]
    if block != required:
        reason = f"its block is {block}, but its PTX requires {required}"
    elif threads > bound:
        reason = f"a block has {threads} threads, and its __launch_bounds__ allow {bound}"
    elif -(-threads // 32) * 32 * -(-registers // 8) * 8 > REGISTERS:
        reason = (
            f"{threads} threads with {registers} registers each need more than an SM's "
            f"{REGISTERS}. Use smaller blocks, or __launch_bounds__"
        )
    elif (local := kernel.resources.local_bytes) > LOCAL_BYTES:
        reason = f"a thread's local arrays take {local:,} bytes, and it may have {LOCAL_BYTES:,}"
    elif any(size % part for size, part in zip(grid, cluster, strict=True)):
        reason = f"the grid is {grid}, which is not a whole number of its clusters of {cluster}"
    else:
        return
    raise KernelError(f"{kernel.title} could not be launched: {reason}")
