"""Cut a function into blocks, and work out which registers are needed where."""

from collections.abc import Sequence

from kernelsteps.sim.exec.step import Block, DecodedFunction, Step


def cut(code: DecodedFunction, decoded: Sequence[Sequence[Step]]) -> None:
    """Give `code` its blocks. `decoded` has each instruction's steps."""
    labels = {target for steps in decoded if steps[0].jump for target in steps[0].jump.targets}
    at_label: dict[int, Block] = {}
    blocks = code.blocks
    for index, steps in enumerate(decoded):
        for step in steps:
            labelled = index in labels and step is steps[0]
            previous = blocks[-1].steps[-1] if blocks else None
            if not previous or labelled or step.gate or previous.jump or previous.collective:
                blocks.append(Block(code))
            if labelled:
                at_label[index] = blocks[-1]
            blocks[-1].steps.append(step)

    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        last = block.steps[-1]
        if last.jump:
            block.targets = tuple(at_label[target] for target in last.jump.targets)
        if not last.jump or last.guard or last.jump.kind == "call":
            block.onward = following


def _needed_after(block: Block) -> set[int]:
    return set().union(*(successor.live for successor in block.successors))


def find_live_registers(code: DecodedFunction) -> None:
    """Set each block's `live`, and each step's `dying` and `result_used`."""
    effects = {}
    for block in code.blocks:
        needed: set[int] = set()
        replaced: set[int] = set()
        for step in block.steps:
            needed.update(number for number in step.reads if number not in replaced)
            replaced.update(() if step.guard else step.writes)
        effects[block] = needed, replaced

    changed = True
    while changed:
        changed = False
        for block in reversed(code.blocks):
            needed, replaced = effects[block]
            live = frozenset(needed | (_needed_after(block) - replaced))
            changed |= live != block.live
            block.live = live

    for block in code.blocks:
        needed = _needed_after(block)
        for step in reversed(block.steps):
            step.result_used = not needed.isdisjoint(step.writes)
            step.dying = tuple({*step.reads, *step.writes} - needed)
            needed.difference_update(() if step.guard else step.writes)
            needed.update(step.reads)
