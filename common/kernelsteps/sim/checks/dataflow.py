"""What a function's values are used for, as far as its text tells, without regard to order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from kernelsteps.sim.exec.step import Block, DecodedFunction, Step


def _steps(code: DecodedFunction) -> Iterator[Step]:
    return (step for block in code.blocks for step in block.steps)


def _closure(start: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    found, pending = set(), list(start)
    while pending:
        if (number := pending.pop()) not in found:
            found.add(number)
            pending += edges.get(number, ())
    return found


def written_parameters(codes: Iterable[DecodedFunction]) -> set[int] | None:
    """The addresses of the kernel's 8-byte parameters from which a store's address may come.

    None if it may come from anywhere, as from a table of pointers.
    """
    found: set[int] = set()
    for code in codes:
        sources: dict[int, list[int]] = defaultdict(list)
        for step in _steps(code):
            for number in step.writes if step.kind != "memory" else ():
                sources[number] += step.reads
        stores = (step for step in _steps(code) if step.writes_global)
        feeding = _closure((number for step in stores for number in step.addresses), sources)
        for step in _steps(code):
            wide = step.kind == "memory" and step.instruction.opcode.endswith("64")
            if wide and not feeding.isdisjoint(step.writes):
                if step.parameter is None:
                    return None
                found.update(step.parameter + 8 * index for index in range(len(step.writes)))
    return found


def _innermost_loop(code: DecodedFunction, place: int) -> list[Block]:
    """The blocks from a backward branch's target to that branch, around the block at `place`."""
    loops = [
        code.blocks[code.blocks.index(target) : end + 1]
        for end, block in enumerate(code.blocks[place:], place)
        for target in block.targets
        if target in code.blocks[: place + 1]
    ]
    return min(loops, key=len, default=[])


def mark_flags(code: DecodedFunction) -> None:
    """Find the volatile loads that read a flag. Any other one reads data, and needs a barrier.

    A flag's value decides when a loop ends, or it decides a branch and is never stored. This also
    finds the atomics whose result may decide a branch, as a ticket's does.
    """
    loads = [
        (place, step)
        for place, block in enumerate(code.blocks)
        for step in block.steps
        if step.instruction.opcode.startswith(("ld.volatile", "atom"))
    ]
    if not loads:
        return
    users: dict[int, list[int]] = defaultdict(list)
    stored: set[int] = set()
    handed_on: set[int] = set()  # to where the text no longer tells what becomes of them
    returned: set[int] = set()
    for step in _steps(code):
        opcode, data = step.instruction.opcode, set(step.reads) - set(step.addresses)
        if step.kind != "memory":
            for number in step.reads:
                users[number] += step.writes
        elif opcode.startswith("st.param"):
            returned |= data
        elif not opcode.startswith("ld"):
            stored |= data
            handed_on |= set() if ".global" in opcode else data

    polling_lines = set()
    for place, load in loads:
        derived, loop = _closure(load.writes, users), _innermost_loop(code, place)
        jumps = (block for block in code.blocks if block.steps[-1].jump)
        deciding = [block for block in jumps if not derived.isdisjoint(block.steps[-1].reads)]
        if load.instruction.opcode.startswith("atom"):
            load.decides = bool(deciding or derived & (handed_on | returned))
        elif any(block in loop and not set(block.successors) <= set(loop) for block in deciding):
            polling_lines.add(load.where)
        elif (deciding or derived & returned) and derived.isdisjoint(stored):
            load.tolerant, load.awaits = True, bool(derived & returned)
    for _, load in loads:  # by its line, since the compiler may copy a loop's first turn
        if load.where in polling_lines:
            load.tolerant = load.awaits = True


def excuse_first_guesses(entry: DecodedFunction, others: Iterable[DecodedFunction]) -> None:
    """If atomicCAS was not inlined, any load may be the one from which its loop starts."""
    codes = [*others]
    if any(".cas." in step.instruction.opcode for code in codes for step in _steps(code)):
        for step in (step for code in (entry, *codes) for step in _steps(code)):
            step.tolerant |= step.instruction.opcode.startswith("ld")
