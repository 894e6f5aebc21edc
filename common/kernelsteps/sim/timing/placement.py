"""How a launch's blocks lie on a card."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """The blocks are dealt out evenly, and the launch ends when the SM with the most does."""

    grid_blocks: int
    multiprocessors: int
    room: int  # the blocks that one SM can hold
    storage_bytes: int  # one SM's L1 cache and shared memory together
    shared_bytes: int  # of a block
    local_bytes: int  # likewise
    warm: bool  # whether the inputs are in L2 already, as far as they fit

    @property
    def blocks(self) -> int:
        """Those of the busiest SM."""
        return math.ceil(self.grid_blocks / self.multiprocessors)

    @property
    def resident(self) -> int:
        """Those that it has at a time."""
        return min(self.room, self.blocks)

    @property
    def wave(self) -> int:
        """Those that the card has at a time."""
        return min(self.grid_blocks, self.resident * self.multiprocessors)

    @property
    def sharers(self) -> float:
        """How many SMs are at work on average, and share L2 and DRAM."""
        return self.grid_blocks / self.blocks

    @property
    def l1_bytes(self) -> float:
        """What shared memory leaves for the cache."""
        return max(self.storage_bytes - self.resident * self.shared_bytes, self.storage_bytes / 16)
