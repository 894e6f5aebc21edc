"""Judge an answer by its estimated time, against that of the exercise's file as it comes."""

from collections.abc import Callable

from kernelsteps.bench import estimating, probed_cards
from kernelsteps.runtime.errors import NoEstimateError, SetupError, TooSlowError


def _seconds(run: Callable[[], object]) -> float:
    """With the inputs in L2, and without the launch, which would hide a short kernel's gain."""
    [launch] = estimating.of_call(run, probed_cards.of_the_course(), warm=True)
    return launch.seconds * (1 - launch.overhead)


def standing(
    answer: Callable[[], object], original: Callable[[], object], least: float
) -> tuple[bool, str]:
    """Whether the answer's launch is at least so many times as fast, and the words for that.

    Both are compiled here and estimated for the course's own card, so the ratio hardly depends on
    the reader's machine. Without a disassembler, the exercise's other goals decide.
    """
    name = "estimated speedup over the file as it came"
    try:
        speedup = round(_seconds(original) / _seconds(answer), 2)
    except SetupError as error:
        return True, f"{name}: not judged. {error}"
    except (NoEstimateError, TooSlowError) as error:
        return False, f"{name}: unknown, since {error}"
    return speedup >= least, (
        f"{name}: {speedup:.2f}, and the goal is {least:g} or more. That is for an H100, and "
        f"estimates are usually within {estimating.USUAL_ERROR:.0%}"
    )
