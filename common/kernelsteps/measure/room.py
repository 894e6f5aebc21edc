"""Tell a full card from other failures, and say so in one clear error."""

import functools
import gc
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from kernelsteps.runtime import backends, gpu
from kernelsteps.runtime.errors import SetupError

# The driver, cuBLAS and cuDNN allocate for themselves, and their errors differ only in their words.
_WORDS = re.compile("out of memory|OUT_OF_MEMORY|ALLOC_FAILED|ALLOCATION_FAILED")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class NoRoomError(SetupError, torch.OutOfMemoryError):
    """A measurement does not fit in what is free of the card's memory."""


def is_full(error: BaseException | None) -> bool:
    """Whether this error, or one that it was raised in place of, says that memory ran out."""
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    in_words = isinstance(error, RuntimeError) and bool(_WORDS.search(str(error).split("\n")[0]))
    return in_words or is_full(error.__context__)


def empty_pools() -> None:
    """Give the driver what torch and CuPy keep for reuse. Neither can take the other's."""
    if torch.cuda.is_initialized() and backends.backend() == "gpu":
        torch.cuda.empty_cache()
        gpu.cupy().get_default_memory_pool().free_all_blocks()


def needs_room(measure: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a function raise NoRoomError on a full card, once its own memory is free again."""

    @functools.wraps(measure)
    def checked(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        try:
            empty_pools()
            return measure(*args, **options)
        except Exception as error:
            if not is_full(error):
                raise
        # Out here the first error is gone. A notebook would keep its traceback, arrays and all.
        gc.collect()
        empty_pools()
        raise NoRoomError(
            "the card has too little free memory for this measurement. If other notebooks or "
            "programs are using it, close them; or else choose a smaller shape"
        )

    return checked
