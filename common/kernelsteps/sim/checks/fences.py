"""wgmma.fence, which must stand between other instructions' use of a register and wgmma's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelsteps.sim.exec.lanes import compact
from kernelsteps.sim.exec.queues import InFlight

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch


class WgmmaFences:
    """A fence counts for all of the group that follows it.

    Nothing stricter would be fair, since the compiler moves a register's last write below a fence
    unless the source ties the two together.
    """

    def __init__(self, batch: "Batch") -> None:
        self._batch = batch
        self._open = np.zeros((1, 1), bool)  # the threads whose present group has had a fence
        self._ever = self._open  # those that have had one at all
        self._fenced: list[Any] = []  # what the registers held at the last fence

    def fence(self) -> None:
        """The active threads execute one."""
        mask, self._fenced = self._batch.lanes.mask, self._batch.registers.copy()
        self._open, self._ever = compact(self._open | mask), compact(self._ever | mask)

    def end_group(self) -> None:
        """The active threads commit their group."""
        self._open = compact(self._open & ~self._batch.lanes.mask)

    def require(self, operands: Sequence[int]) -> None:
        """The active threads start a wgmma on these registers."""
        batch = self._batch
        if not (unfenced := batch.lanes.only(~self._open)):
            return
        # Sums that only wgmma has touched need no further fence, and nor does what the last saw.
        # A write replaces a register's array, and `_fenced` keeps the old ones from being reused.
        known = set(map(id, self._fenced))
        contents = (batch.registers[number] for number in operands)
        untouched = all(isinstance(one, InFlight) or id(one) in known for one in contents)
        if untouched and not (unfenced := unfenced.only(~self._ever)):
            return
        raise batch.fault(
            "missing fence",
            unfenced.first(),
            "starts a wgmma",
            "Execute wgmma.fence before the first wgmma, and again whenever other instructions "
            "have used its sums or its fragment of A.",
            "but no wgmma.fence orders that after the other uses of its registers.",
        )
