"""Accesses that would look like mistakes, and are not the kernel's."""

from collections import Counter, defaultdict

from kernelsteps.sim.checks.races import Touch
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.step import Block, DecodedFunction, Step

_Selection = tuple[Step, int, bool]  # the step, its predicate, and the value that takes the load


def _suppress_first_guesses(steps: list[Step]) -> None:
    """A loop around atomicCAS starts from a plain load, and does not mind a stale value."""
    copies: dict[int, list[int]] = defaultdict(list)
    for step in steps:
        if step.instruction.opcode.startswith("mov"):
            for number in step.writes:
                copies[number] += step.reads
    swaps = [step for step in steps if ".cas." in step.instruction.opcode]
    guesses = {number for step in swaps for number in step.reads}
    while new := {source for number in guesses for source in copies[number]} - guesses:
        guesses |= new
    for step in steps:
        step.tolerant = step.instruction.opcode.startswith("ld") and not guesses.isdisjoint(
            step.writes
        )


def _follow(steps: list[Step], tainted: dict[int, bool], selections: list[_Selection]) -> bool:
    """Track a value through steps. False if it is used without having passed a selection.

    `tainted` has the registers that depend on it, each with whether it has passed one.
    """
    for step in steps:
        sources = [number for number in dict.fromkeys(step.reads) if number in tainted]
        passed = all(tainted[number] for number in sources)
        if len(sources) == 1 and step.chooses and sources[0] in step.chooses:
            selections.append((step, *step.chooses[sources[0]]))
            passed = True
        if not passed and step.kind not in ("integer", "float", "convert", "move"):
            return False
        for number in step.writes:
            tainted.pop(number, None)
        tainted |= dict.fromkeys(step.writes if sources else (), passed)
    return True


def _selections(block: Block, index: int) -> list[_Selection] | None:
    """None unless a load's value is used only through selections.

    They are listed if they all come before the next fork or wait, where a check is still valid.
    """
    selections: list[_Selection] = []
    pending = [(block, index + 1, dict.fromkeys(block.steps[index].writes, False))]
    seen, straight = set(), True
    while pending:
        block, start, tainted = pending.pop()
        if not _follow(block.steps[start:], tainted, selections):
            return None
        for following in block.successors:
            unselected = frozenset(n for n in following.live & tainted.keys() if not tainted[n])
            if unselected and (following, unselected) not in seen:
                seen.add((following, unselected))
                pending.append((following, 0, dict(tainted)))
                straight &= len(block.successors) == 1 and not following.steps[0].gate
    return (selections if straight else []) if selections else None


def _narrow(load: Step, selection: Step, predicate: int, when: bool, last: bool) -> None:
    run = selection.run
    assert run

    def checked(batch: Batch) -> None:
        if postponed := batch.postponed.pop(load, None):
            lanes, offsets, width = postponed
            users = lanes.only(batch.lanes.mask & (batch.registers[predicate].view(bool) == when))
            if users and not last:
                batch.postponed[load] = users, offsets, width
            elif users and batch.shared.races:
                batch.step = load
                batch.shared.races.read(Touch.of(users, offsets, width), followed=True)
                batch.step = selection
        run(batch)

    selection.run = checked


def _postpone_speculation(block: Block) -> None:
    """The compiler turns `lane == 0 ? total : 0` into a load by every thread, and a selection.

    It may do so where the address is a constant. Such a load is checked at the selection instead,
    for the threads that take its value. That of a __device__ variable is not checked.
    """
    for index, step in enumerate(block.steps):
        opcode = step.instruction.opcode
        fixed = opcode.startswith(("ld.shared", "ld.global")) and not step.reads
        if fixed and not step.tolerant and (selections := _selections(block, index)) is not None:
            step.speculative = True
            for one in selections if "shared" in opcode else ():
                _narrow(step, *one, last=one is selections[-1])


def _before_use(load: Step, user: Step) -> None:
    run = user.run

    def checked(batch: Batch) -> None:
        if load in batch.deferred and batch.launch.races:
            batch.launch.races.use(batch, load)
        if run:
            run(batch)

    user.run = checked


def _defer_to_uses(code: DecodedFunction) -> None:
    """A kernel may load from a clamped index, and use the value only if the index was in range.

    So a load from global memory whose value a branch may drop is checked where that is used.
    """
    users: dict[int, list[Step]] = defaultdict(list)
    for block in code.blocks:
        for step in block.steps:
            for number in step.reads:
                users[number].append(step)
    for block in code.blocks:
        own = set(block.steps)
        for load in block.steps:
            if (
                load.instruction.opcode.startswith("ld.global")
                and ".nc" not in load.instruction.opcode
            ):
                found = {user for number in load.writes for user in users[number]}
                if (
                    found
                    and found.isdisjoint(own)
                    and _may_be_dropped(block, set(load.writes), found)
                ):
                    load.deferred = True
                    for user in found:
                        _before_use(load, user)


def _may_be_dropped(start: Block, numbers: set[int], users: set[Step]) -> bool:
    """Whether some path from the end of this block passes none of these registers' users."""
    pending, seen = start.successors, set()
    while pending:
        if (block := pending.pop()) not in seen and users.isdisjoint(block.steps):
            if numbers.isdisjoint(block.live):
                return True
            seen.add(block)
            pending += block.successors
    return False


def _mark_pieces(block: Block) -> None:
    """The compiler may copy a struct's padding with a store of its own."""
    stores = [(step, (step.where, *step.addresses)) for step in block.steps if step.stored]
    counts = Counter(place for _, place in stores)
    for step, place in stores:
        step.in_pieces = counts[place] > 1


def find(code: DecodedFunction) -> None:
    """Mark them in a function."""
    _suppress_first_guesses([step for block in code.blocks for step in block.steps])
    _defer_to_uses(code)
    for block in code.blocks:
        _postpone_speculation(block)
        _mark_pieces(block)
