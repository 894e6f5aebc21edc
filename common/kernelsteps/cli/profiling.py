"""The commands that say what limits a rung."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelsteps.cli.measuring import dtype_named, sizes_in
from kernelsteps.cli.terminal import BadInput, say
from kernelsteps.runtime import backends, sources

_Dtype = Annotated[str | None, typer.Option(help="float32, float16, bfloat16 or int8.")]
_Shape = Annotated[str | None, typer.Option(help="One size, MxNxK, or attention's six sizes.")]


def _problem(rung: str, dtype: str | None, shape: str | None) -> dict[str, Any]:
    """The two options as keywords."""
    element = None if dtype is None else dtype_named(dtype)
    sizes = None if shape is None else sizes_in(shape)
    if sizes == ():
        raise BadInput(
            f"--shape is {shape!r}, but must be one size, three as MxNxK, or attention's six"
        )
    if sizes and len(sizes) == 1 and not rung.startswith("attention"):
        sizes *= 3
    return {"dtype": element, "shape": sizes}


def _print(make: Callable[[], object]) -> None:
    """What the function finds, with the reader's own copy of the course."""
    sources.use_nearest(Path.cwd())

    import torch

    try:
        say(repr(make()))
    except (TypeError, ValueError) as error:
        raise BadInput(str(error)) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise BadInput("there is too little free memory: choose a smaller --shape") from None


def profile(
    rung: Annotated[str, typer.Argument(metavar="RUNG", help="Such as gemm_naive.")],
    dtype: _Dtype = None,
    shape: _Shape = None,
    nsight: Annotated[bool, typer.Option(help="Ask Nsight Compute too, if it is there.")] = True,
) -> None:
    """Say what limits a rung, and what to try next. Without a GPU, estimate that for an H100."""
    problem = _problem(rung, dtype, shape)

    from kernelsteps.profiling import api

    _print(lambda: api.profile(rung, **problem, nsight=nsight))


def estimate(
    rungs: Annotated[
        list[str], typer.Argument(metavar="RUNG...", help="Such as gemm_mma. Several are compared.")
    ],
    dtype: _Dtype = None,
    shape: _Shape = None,
    card: Annotated[
        str | None, typer.Option(help="A probed card's name or file; the H100 by default.")
    ] = None,
    warm: Annotated[bool, typer.Option(help="Start with the inputs in L2.")] = False,
) -> None:
    """Estimate how long a rung would take on a card, and say why. It needs no GPU."""
    problem = _problem(rungs[0], dtype, shape)

    from kernelsteps.bench.suites import problems
    from kernelsteps.profiling import comparison, estimating

    def make() -> object:
        with backends.dry_run():  # rungs that are compared must have one problem
            shared = problems.for_rungs("estimate", rungs, **problem, counted=False)
        options: dict[str, Any] = {"dtype": shared.dtype, "shape": shared.shape}
        found = [estimating.estimate(rung, **options, card=card, warm=warm) for rung in rungs]
        return comparison.compare(*found) if len(found) > 1 else found[0]

    _print(make)
