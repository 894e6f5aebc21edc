"""ld and st, in every address space."""

from typing import cast

from kernelsteps.sim.arrays import CELLS, join, split
from kernelsteps.sim.checks.races import ATOMIC, STRONG, VOLATILE
from kernelsteps.sim.exec import access
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.ptx.operands import Address, Operand
from kernelsteps.sim.ptx.types import Type

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
_CACHE_OPERATORS = {"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak"}
_PREFETCH_SIZES = {"L2::64B", "L2::128B", "L2::256B"}
_PRIORITIES = ("normal", "unchanged", "first", "last")
_EVICTIONS = {f"L{level}::evict_{when}" for level in "12" for when in _PRIORITIES}
_CACHE_HINTS = _CACHE_OPERATORS | _PREFETCH_SIZES | _EVICTIONS | {"L1::no_allocate"}


def space_of(decoder: OpcodeDecoder, address: Operand) -> str:
    """Consume the address space, and name it as `access` does."""
    space = decoder.take(
        *SHARED_SPACES, "global", "local", "const", "param", "param::entry", "param::func"
    )
    space = space.partition("::")[0] or "generic"
    if space == "param" and isinstance(address, Address):
        symbols = decoder.symbols
        if decoder.find(address.base) in symbols.in_frame or not symbols.function.is_kernel:
            return "local"
    return space


def drop_cache_hints(decoder: OpcodeDecoder) -> None:
    """There are no caches here. A policy is the last operand."""
    decoder.ignore(_CACHE_HINTS)
    if decoder.take("L2::cache_hint"):
        decoder.operands = decoder.operands[:-1]


def vector_length(decoder: OpcodeDecoder) -> int:
    """Consume .v2, .v4 or .v8. Without one it is 1."""
    return int((decoder.take("v2", "v4", "v8") or "v1")[1:])


def is_wide(decoder: OpcodeDecoder) -> bool:
    """Consume the scope, and say whether it reaches beyond a cluster, as it does unless told."""
    return decoder.take("cta", "cluster", "gpu", "gl", "sys") not in ("cta", "cluster")


def _register(decoder: OpcodeDecoder, operand: Operand) -> tuple[int, int]:
    """The number and the size of the register that an operand names, or else -1 and 0."""
    variable = decoder.register(operand)
    return (decoder.symbols.register(variable), variable.size) if variable else (-1, 0)


def _form(decoder: OpcodeDecoder) -> tuple[Type, int, str]:
    """The type, the bytes that move, and the ordering that is asked for."""
    drop_cache_hints(decoder)
    ordering = decoder.take("volatile", "relaxed", "acquire", "release")
    count, kind = vector_length(decoder), decoder.type()
    if count * kind.size not in CELLS:
        raise decoder.refusal("the width of")
    return kind, count * kind.size, ordering


@instruction("memory", "ld ldu")
def _load(decoder: OpcodeDecoder) -> Action:
    uncached = not {"cg", "cv"}.isdisjoint(decoder.modifiers)
    is_wide(decoder)
    kind, width, ordering = _form(decoder)
    target, source = decoder.expect(2)
    space, address = space_of(decoder, source), decoder.address(source)
    step, flags = decoder.step, {"": 0, "volatile": VOLATILE}.get(ordering, ATOMIC)
    step.awaits = flags == ATOMIC
    writers = [decoder.write(one, kind) for one in decoder.vector(target)]
    step.loaded = [_register(decoder, one) for one in decoder.vector(target)]
    if space == "param" and not step.addresses:
        step.parameter = address(cast(Batch, None)).item()  # a constant, which needs no batch

    def run(batch: Batch) -> None:
        cells = access.load(batch, space, address(batch), width, flags)
        if len(writers) == 1:
            writers[0](batch, cells)
        else:
            parts = split(cells, kind.storage).transpose(2, 0, 1).copy()
            for write, part in zip(writers, parts, strict=True):
                write(batch, part)
        if uncached:
            batch.look()

    return run


@instruction("memory", "st")
def _store(decoder: OpcodeDecoder) -> Action:
    wide, (kind, width, ordering) = is_wide(decoder), _form(decoder)
    target, source = decoder.expect(2)
    space, address = space_of(decoder, target), decoder.address(target)
    flags = {"": 0, "volatile": STRONG}.get(ordering, ATOMIC)
    readers = [decoder.read(one, kind) for one in decoder.vector(source)]
    decoder.step.stored = [_register(decoder, one)[0] for one in decoder.vector(source)]
    decoder.step.writes_global = space in ("global", "generic")

    def run(batch: Batch) -> None:
        if ordering == "release":
            access.publish(batch, wide)
        values = join([read(batch) for read in readers], CELLS[width])
        access.store(batch, space, address(batch), values, flags)

    return run


@instruction("memory", "prefetch prefetchu applypriority createpolicy")
def _hint(decoder: OpcodeDecoder) -> None:
    """Whatever their modifiers, these only advise the caches."""
    decoder.modifiers = []
