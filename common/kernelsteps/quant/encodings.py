"""Every quantized format by name, and the options that each takes."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from kernelsteps.primitives import scalars
from kernelsteps.quant.blockwise import BLOCK_SIZES, BOOKS, NESTED, OWN_BOOKS, Blockwise
from kernelsteps.quant.code_books import CodeBook
from kernelsteps.quant.encoding import Encoding
from kernelsteps.quant.ggml import FORMATS
from kernelsteps.quant.row_int8 import ROW_INT8
from kernelsteps.runtime.arrays import kind_of

ENCODINGS: dict[str, Encoding] = {
    **FORMATS,
    **{name: Blockwise(name, book, 64 if book.bits == 4 else 4096) for name, book in BOOKS.items()},
    ROW_INT8.name: ROW_INT8,
}


@functools.lru_cache(maxsize=256)
def from_key(key: str) -> Encoding:
    """The one that has this `key`."""
    return ENCODINGS.get(key) or Blockwise.from_key(key)


def chosen(
    operator: str,
    name: object,
    block_size: object = None,
    nested: object = False,
    code: Any = None,
    scaled: object = True,
) -> Encoding:
    """The format with this name, in either case, and with these options of `quantize`."""
    if isinstance(name, str) and name.lower() in OWN_BOOKS:
        if code is None:
            raise ValueError(
                f"{operator}: {name} has a code book of its own, which is no part of its data or "
                "its scales: pass that as code"
            )
        name = OWN_BOOKS[name.lower()]
    if not isinstance(name, str) or name.lower() not in ENCODINGS:
        raise ValueError(
            f"{operator}: format is {name!r}, but must be one of {', '.join(ENCODINGS)}"
        )
    form = ENCODINGS[name.lower()]
    nested, scaled = (
        scalars.flag(operator, *option) for option in (("nested", nested), ("scaled", scaled))
    )
    if not isinstance(form, Blockwise):
        if nested or code is not None or not scaled:
            option = "nested" if nested else "code" if scaled else "scaled"
            raise ValueError(f"{operator}: {option} is for {', '.join(BOOKS)}, not for {form.name}")
        own = form.block_size
        if block_size is not None and not (scalars.is_whole(block_size) and block_size == own):
            raise ValueError(
                f"{operator}: block_size is {block_size!r}, but {form.name}'s is {own or 'a row'}"
            )
        return form

    if not scaled and (nested or block_size is not None):
        option = "nested" if nested else "block_size"
        raise ValueError(f"{operator}: with scaled=False there are no blocks: leave {option} out")
    size = (
        checked_block_size(operator, "block_size", block_size) if block_size is not None else None
    )
    return replace(
        form,
        book=form.book if code is None else own_book(operator, "code", code, form.book.bits),
        block_size=(size or form.block_size) if scaled else None,
        inner=NESTED if nested else None,
    )


def checked_block_size(operator: str, name: str, size: object) -> int:
    """Of a blockwise format."""
    if not scalars.is_whole(size) or size not in BLOCK_SIZES:
        raise ValueError(
            f"{operator}: {name} is {size!r}, but must be a power of two from {BLOCK_SIZES[0]} to "
            f"{BLOCK_SIZES[-1]}"
        )
    return int(size)


def own_book(operator: str, name: str, given: Any, bits: int) -> CodeBook:
    """A code book from any array or sequence of numbers."""
    try:
        with np.errstate(over="ignore"):
            values = np.array(given.tolist() if kind_of(given) else given, np.float32)
    except (TypeError, ValueError):
        raise TypeError(f"{operator}: {name} must be an array or a sequence of numbers") from None
    if values.shape != (1 << bits,):
        raise ValueError(
            f"{operator}: {name} is {values.shape}, but codes of {bits} bits need {1 << bits} "
            "values. nf4 and fp4 take 16, and dynamic8 takes 256"
        )
    if not np.isfinite(values).all():
        raise ValueError(f"{operator}: {name} has a NaN, or a value that is infinite in float32")
    return CodeBook.of(values)
