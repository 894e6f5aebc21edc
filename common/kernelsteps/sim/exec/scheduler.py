"""Decide which of a batch's threads run next.

All threads that are at one block run it together. Those that are furthest back go first, so the two
sides of a branch meet again where the code does. Threads that must wait are set aside, and are
looked at again when nobody else can run.
"""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelsteps.sim.checks import stalls, unset
from kernelsteps.sim.checks.divergence import is_syncthreads
from kernelsteps.sim.checks.loops import Loops
from kernelsteps.sim.exec import calls
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.lanes import Lanes
from kernelsteps.sim.exec.registers import BLANK
from kernelsteps.sim.exec.step import Block, Step
from kernelsteps.sim.faults import Unsupported

_STEPS_PER_TICK = 2000
_STEPS_PER_SLICE = 5000  # of a batch that may be waiting, before others get a turn


class Place(NamedTuple):
    """Where threads are. The deepest call sorts first, and then the earliest block."""

    height: int  # the depth of calls, negated
    number: int
    block: Block

    def moved(self, block: Block | None, calls: int = 0) -> "Place":
        """At another block, that many calls deeper."""
        assert block is not None
        return Place(self.height - calls, block.number, block)


class StopReason(enum.Enum):
    """Why a batch has stopped running."""

    FINISHED = "every thread has ended"
    STUCK = "nothing will change unless another batch writes something"
    BUSY = "it goes on, but keeps looking at memory, and may be waiting for another batch"


class Scheduler:
    """Runs one batch. `tick` is called now and then, and may raise."""

    def __init__(self, batch: Batch, tick: Callable[[Batch], None]) -> None:
        self.batch, self._tick, self._next_tick = batch, tick, _STEPS_PER_TICK
        start = batch.launch.program.entry.blocks[0]
        self._ready = {Place(0, start.number, start): batch.lanes}
        self.blocked: dict[Place, Lanes] = {}  # at a gate
        self.polling: dict[Place, Lanes] = {}  # in a loop that waits for another thread
        self.polls: dict[Place, Step] = {}  # what each of those loops looks with
        self._calling: dict[Place, Lanes] = {}  # by the place of the call
        self._loops = Loops()
        self._retried_at = -1  # the batch's events, when the gates were last tried
        self._progress = (-1, -1)  # its events and the loops' changes, at the last round of polling
        self._idle_rounds = 0  # for which those have stood still

    def run(self) -> StopReason:
        """Unless the batch has finished, this can be called again."""
        batch = self.batch
        self._idle_rounds, looks, pause = 0, batch.looks, batch.steps + _STEPS_PER_SLICE
        try:
            while self._ready or self._wake():
                if batch.steps > pause and batch.looks != looks:
                    return StopReason.BUSY
                if self._ready:
                    place = min(self._ready)
                    self._advance(place, self._ready.pop(place))
        except Unsupported as error:
            raise error.at(batch.step.where) from None
        if self.blocked or self.polling:
            return StopReason.STUCK
        batch.finish()
        return StopReason.FINISHED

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
        if batch.unset:
            for number in batch.unset.keys() - place.block.live - batch.keep:
                del batch.unset[number]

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
        for other, waiting in self.blocked.items():
            if batch.launch.check and is_syncthreads(barrier := other.block.steps[0]):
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
        if step.waits_for != "mbarrier":
            batch.clocks.meet(concerned)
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
        registers, keep, lanes, tracer = batch.registers, batch.keep, batch.lanes, batch.tracer
        twins = batch.unset  # nearly always empty
        for step in steps:
            batch.step = step
            if twins:
                self._execute_with_twins(step)
                continue
            if step.run is None:
                continue
            if step.guard is None:
                step.run(batch)
                if tracer:
                    tracer.ran()
            elif chosen := lanes.only(step.guard(batch)):
                with batch.narrowed(chosen):
                    step.run(batch)
                    if tracer:
                        tracer.ran()
            for number in step.dying:
                if number not in keep:
                    registers[number] = BLANK

    def _execute_with_twins(self, step: Step) -> None:
        """The same, while some register holds a value that nothing has set."""
        batch = self.batch
        unset.check_guard(batch, step)
        if step.run and (
            chosen := batch.lanes.only(step.guard(batch)) if step.guard else batch.lanes
        ):
            with batch.narrowed(chosen):
                unset.run(batch, step)
                if batch.tracer:
                    batch.tracer.ran()
        for number in step.dying:
            if number not in batch.keep:
                batch.unset.pop(number, None)
                if step.run:
                    batch.registers[number] = BLANK

    def _leave(self, place: Place) -> None:
        """Count the block that has just run, and send its threads on."""
        batch, block, lanes = self.batch, place.block, self.batch.lanes
        (batch.journal or batch.launch.tally).visit(block, lanes)
        batch.steps += len(block.steps)
        if batch.steps >= self._next_tick:
            self._next_tick = batch.steps + _STEPS_PER_TICK
            self._tick(batch)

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
        batch, target, group = self.batch, place.moved(block), self._ready
        if target <= place and self._loops.go_round(batch, target, block):
            group, self.polls[target] = self.polling, batch.last_look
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

        # Let the loops that poll look again. If that has not helped, let try_wait give up too.
        before, self._progress = self._progress, (batch.events, self._loops.changes)
        self._idle_rounds = self._idle_rounds + 1 if before == self._progress else 0
        if self._idle_rounds > 1:
            return False
        self._ready, self.polling = self.polling, {}
        waits = [place for place in self.blocked if place.block.steps[0].waits_for == "mbarrier"]
        if waits and (before[0] == batch.events or not self._ready):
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
