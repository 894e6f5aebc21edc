"""Decide which of a batch's threads run next.

All threads that are at one block run it together. Those that are furthest back go first, so the two
sides of a branch meet again where the code does. Threads that must wait are set aside, and are
looked at again when nobody else can run.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kernelsteps.sim import calls, stalls
from kernelsteps.sim.batch import Batch
from kernelsteps.sim.divergence import is_syncthreads
from kernelsteps.sim.faults import Unsupported
from kernelsteps.sim.lanes import Lanes
from kernelsteps.sim.registers import BLANK
from kernelsteps.sim.step import Block, Step
from kernelsteps.sim.types import UNSIGNED

_STEPS_PER_TICK = 2000
_PATIENCE = 256  # rounds of fruitless polling, before other batches get a turn


class Place(NamedTuple):
    """Where threads are. The deepest call sorts first, and then the earliest block."""

    height: int  # the depth of calls, negated
    number: int
    block: Block

    def moved(self, block: Block | None, calls: int = 0) -> "Place":
        """At another block, that many calls deeper."""
        assert block is not None
        return Place(self.height - calls, block.number, block)


class _Turn(NamedTuple):
    """How things stood when a loop last went round."""

    lanes: Lanes
    events: int
    looks: int
    registers: list[Any]


class Scheduler:
    """Runs one batch. `tick` is called now and then, and may raise."""

    def __init__(self, batch: Batch, tick: Callable[[], None]) -> None:
        self.batch, self._tick, self._next_tick = batch, tick, _STEPS_PER_TICK
        start = batch.launch.program.entry.blocks[0]
        self._ready = {Place(0, start.number, start): batch.lanes}
        self.blocked: dict[Place, Lanes] = {}  # at a gate
        self.polling: dict[Place, Lanes] = {}  # in a loop that waits for another thread
        self.polls: dict[Place, Step] = {}  # what each of those loops looks with
        self._calling: dict[Place, Lanes] = {}  # by the place of the call
        self._turns: dict[Place, _Turn] = {}
        self._retried_at = self._polled_at = -1  # the batch's events at that time
        self._quiet_rounds, self.restless = 0, False

    def run(self) -> bool:
        """True once every thread has ended. False if the rest wait for something from outside."""
        batch = self.batch
        self._quiet_rounds, self.restless = 0, True
        try:
            while self._ready or self._wake():
                if self._ready:
                    place = min(self._ready)
                    self._advance(place, self._ready.pop(place))
        except Unsupported as error:
            raise error.at(batch.step.where) from None
        if self.blocked or self.polling:
            return False
        batch.finish()
        return True

    def _send(self, group: dict[Place, Lanes], place: Place, lanes: Lanes | None) -> None:
        if lanes:
            group[place] = lanes | group.get(place)

    def enter(self, place: Place, lanes: Lanes) -> None:
        """Make these threads the active ones."""
        batch, code = self.batch, place.block.code
        batch.lanes, batch.step = lanes, place.block.steps[0]
        batch.use_frame(code, -place.height)
        batch.keep = frozenset().union(
            *(block.live for block in self._others(place.height) if block.code is code)
        )

    def _others(self, height: int) -> Iterator[Block]:
        for group in (self._ready, self.blocked, self.polling):
            yield from (place.block for place in group if place.height == height)
        for place in self._calling:
            if place.height == height and place.block.onward:
                yield place.block.onward

    def _advance(self, place: Place, lanes: Lanes) -> None:
        batch, block = self.batch, place.block
        self.enter(place, lanes | self.blocked.pop(place, None))
        if block.steps[0].gate and not self._through_gate(place):
            return
        for other, waiting in self.blocked.items() if batch.launch.check else ():
            if is_syncthreads(barrier := other.block.steps[0]):
                divergence = batch.launch.program.divergence
                divergence.check_others(batch, block.steps[-1], barrier, waiting)
        self._execute(block.steps)
        self._leave(place)

    def _through_gate(self, place: Place) -> bool:
        """Set aside those that must wait. False if that is all of them."""
        batch, lanes, step = self.batch, self.batch.lanes, place.block.steps[0]
        assert step.gate
        concerned = lanes.only(step.guard(batch)) if step.guard else lanes
        if not concerned:
            return True
        with batch.narrowed(concerned):
            passing = step.gate(batch)
        if passing is None or not (held := concerned.only(~passing)):
            return True
        self.blocked[place] = held
        if rest := lanes.only(~held.mask):
            self.enter(place, rest)
        return rest is not None

    def _execute(self, steps: list[Step]) -> None:
        batch = self.batch
        registers, keep, lanes = batch.registers, batch.keep, batch.lanes
        for step in steps:
            batch.step = step
            if step.run is None:
                continue
            if step.guard is None:
                step.run(batch)
            elif chosen := lanes.only(step.guard(batch)):
                with batch.narrowed(chosen):
                    step.run(batch)
            for number in step.dying:
                if number not in keep:
                    registers[number] = BLANK

    def _leave(self, place: Place) -> None:
        """Count the block that has just run, and send its threads on."""
        batch, block, lanes = self.batch, place.block, self.batch.lanes
        batch.launch.tally.visit(block, lanes)
        batch.steps += len(block.steps)
        if batch.steps >= self._next_tick:
            self._next_tick = batch.steps + _STEPS_PER_TICK
            self._tick()

        step = block.steps[-1]
        taken = None if not step.jump else lanes.only(step.guard(batch)) if step.guard else lanes
        if taken is not lanes:
            staying = lanes.only(~taken.mask) if taken else lanes
            self._send(self._ready, place.moved(block.onward), staying)
        if taken:
            batch.lanes = taken
            self._jump(place, step)

    def _jump(self, place: Place, step: Step) -> None:
        batch, jump = self.batch, step.jump
        assert jump
        if jump.kind == "exit":
            batch.exit()
        elif jump.kind == "return":
            for site in [site for site in self._calling if site.height == place.height + 1]:
                if back := batch.lanes.only(self._calling[site].mask):
                    self._send(self._calling, site, self._calling.pop(site).only(~back.mask))
                    calls.pass_results(batch, site.block, back)
                    self._send(self._ready, site.moved(site.block.onward), back)
        elif jump.choice is None:
            self._branch(place, place.block.targets[0])
        elif jump.kind == "branch":
            for index in batch.each_value(jump.choice(batch)):
                self._branch(place, place.block.targets[index])
        else:
            for address in batch.each_value(jump.choice(batch)):
                code = calls.pass_arguments(batch, jump, address)
                self._send(self._calling, place, batch.lanes)
                self._send(self._ready, place.moved(code.blocks[0], calls=1), batch.lanes)

    def _branch(self, place: Place, block: Block) -> None:
        """Threads that go round a loop just as they did before may be waiting for the others."""
        batch, target, group = self.batch, place.moved(block), self._ready
        if target <= place:
            registers = [batch.registers[number] for number in block.live]
            turn = _Turn(batch.lanes, batch.events, batch.looks, registers)
            last, self._turns[target] = self._turns.get(target), turn
            poll = batch.last_look if last and last.looks != turn.looks else None
            again = last is not None and last.lanes.count == turn.lanes.count
            unchanged = last is not None and again and _alike(last, turn)
            if batch.steps > batch.launch.max_steps or (unchanged and not poll):
                raise stalls.endless_loop(batch, certain=unchanged)
            self.restless |= not unchanged
            if poll and again:
                group, self.polls[target] = self.polling, poll
        self._send(group, target, batch.lanes)

    def _wake(self) -> bool:
        """Nobody can run. Try the least drastic remedy that may help; False if there is none."""
        batch = self.batch
        batch.timed_out = False
        if self.blocked and batch.events != self._retried_at:
            self._retried_at = batch.events
            self._ready, self.blocked = self.blocked, {}
            return True
        if batch.mbarriers.land() or self._join_warps():
            return True

        self._quiet_rounds = self._quiet_rounds + 1 if batch.events == self._polled_at else 0
        self._polled_at = batch.events
        if self._quiet_rounds > (_PATIENCE if self.restless else 2):
            return False
        self.restless, self._ready, self.polling = False, self.polling, {}
        waits = [place for place in self.blocked if place.block.steps[0].waits_for == "mbarrier"]
        if waits and (self._quiet_rounds or not self._ready):
            batch.timed_out = True
            for place in waits:
                self._send(self._ready, place, self.blocked.pop(place))
        return bool(self._ready)

    def _join_warps(self) -> bool:
        """Run a warp-wide instruction whose members wait at different lines."""
        finished = stalls.join_warps(self)
        for place, lanes in finished:
            self._send(self.blocked, place, self.blocked.pop(place).only(~lanes.mask))
            self.enter(place, lanes)
            self._leave(place)
            self.batch.events += 1
        return bool(finished)


def _alike(last: _Turn, turn: _Turn) -> bool:
    """Whether nothing at all has changed for these threads."""
    mask = turn.lanes.mask
    if last.events != turn.events:
        return False
    for old, new in zip(last.registers, turn.registers, strict=True):
        if old is not new:
            if not isinstance(old, np.ndarray) or not isinstance(new, np.ndarray):
                return False
            bits = UNSIGNED[new.itemsize]
            if ((old.view(bits) != new.view(bits)) & mask).any():
                return False
    return bool((last.lanes.mask == mask).all())
