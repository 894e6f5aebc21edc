"""Decoded code: steps, blocks of steps, and functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.faults import Where
from kernelsteps.sim.ptx.parser import Instruction

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

# Each works on the batch's active threads.
Action = Callable[["Batch"], None]
Reader = Callable[["Batch"], Array]
Writer = Callable[["Batch", Array], None]
Gate = Callable[["Batch"], Array | None]  # who may go on; None for everybody

Kind = Literal[
    "integer", "float", "convert", "move", "memory", "warp", "tensor", "barrier", "control"
]
Slot = tuple[int, int]  # a parameter's offset in its frame, and its size


@dataclass(frozen=True)
class Collective:
    """What the members of a warp do together, though each may be at a line of its own."""

    members: Reader
    inputs: Sequence[Reader]
    compute: Callable[..., Sequence[Array]]  # takes the batch, the members and the inputs
    outputs: Sequence[Writer]


@dataclass(frozen=True)
class Jump:
    """Where threads go from here, other than onwards."""

    kind: Literal["branch", "call", "return", "exit"]
    targets: tuple[int, ...] = ()  # of a branch, as indices of instructions
    choice: Reader | None = None  # the index of a target, or the address of a function
    arguments: tuple[Slot, ...] = ()
    results: tuple[Slot, ...] = ()


@dataclass(eq=False, slots=True)
class Step:
    """One instruction, or one half of a barrier."""

    instruction: Instruction
    where: Where
    kind: Kind | None = None  # under which it is counted; a barrier's second half has none
    run: Action | None = None
    guard: Reader | None = None
    gate: Gate | None = None
    waits_for: Literal["", "warp", "barrier", "mbarrier"] = ""
    collective: Collective | None = None
    jump: Jump | None = None
    flops: int = 0  # of one thread
    newest: int = 0  # of a wait: the groups that it leaves in flight, or -1 for `wait_all`
    # Registers, by number.
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)  # those of `reads` that stand in brackets
    stored: Sequence[int] = ()  # of an `st`, each element's register, or -1 for a constant
    loaded: Sequence[tuple[int, int]] = ()  # of an `ld`, each one's register and size, or 0 for `_`
    dying: tuple[int, ...] = ()  # those that are needed no longer after this step
    result_used: bool = True
    # For a selection: each register that it may take, and the predicate and value that take it.
    chooses: dict[int, tuple[int, bool]] | None = None
    writes_global: bool = False  # whether it may
    parameter: int | None = None  # the address, if it loads one of the kernel's parameters
    in_pieces: bool = False  # a store that is one of several, as a struct's copy is
    narrow: bool = False  # an atomic whose scope ends with its block or its cluster
    decides: bool = False  # an atomic whose result may decide a branch
    tolerant: bool = False  # a load that does not mind a race with atomics
    awaits: bool = False  # one with which a loop may wait for a flag
    deferred: bool = False  # a load that counts for races only where its value is used
    speculative: bool = False  # a load whose value the kernel may never have asked for


@dataclass(eq=False, slots=True)
class Block:
    """Steps that run one after another. Only the first has a gate, and only the last jumps."""

    code: "DecodedFunction"
    steps: list[Step] = field(default_factory=list)
    number: int = 0  # in the order of the program's text
    onward: "Block | None" = None
    targets: tuple["Block", ...] = ()
    live: frozenset[int] = frozenset()  # the registers whose values are needed on reaching it

    @property
    def successors(self) -> list["Block"]:
        """Where its threads can be next, in the same function."""
        return [*self.targets, *filter(None, [self.onward])]


@dataclass(eq=False)
class DecodedFunction:
    """A kernel or a device function, as blocks of steps."""

    blocks: list[Block] = field(default_factory=list)
    registers: int = 0
    unset: dict[int, int] = field(default_factory=dict)  # sizes of those read before any write
    local_bytes: int = 0
    parameters: tuple[Slot, ...] = ()
    results: tuple[Slot, ...] = ()
