"""A module's __device__ and __constant__ variables, and the addresses of its functions."""

import re

import numpy as np

from kernelsteps.sim.exec.memory import FIRST_VARIABLE, FUNCTIONS, REGION_BITS, Region
from kernelsteps.sim.faults import Unsupported
from kernelsteps.sim.ptx import operands
from kernelsteps.sim.ptx.parser import Module, Variable, plain_name

# `name`, `generic(name)+4`, or one byte of such an address, as in `0xFF00(generic(name))`.
_POINTER = re.compile(r"(?:(0[xX]\w+)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\s*\+\s*(\d+))?\)?")


class Variables:
    """Each becomes a region when code first names it. `regions` outlives a launch, as on a GPU."""

    def __init__(self, module: Module, regions: dict[int, Region]) -> None:
        self._module, self.regions = module, regions
        declared = [*module.scope.names.values()]
        declared += [one for function in module.functions.values() for one in function.variables]
        self._numbers = {one: FIRST_VARIABLE + index for index, one in enumerate(declared)}
        self._filled: set[Variable] = set()
        self.functions: dict[int, str] = {}  # those that have been named, by address

    def function(self, name: str) -> int:
        """A function's address."""
        if name not in self._module.functions:
            raise Unsupported(f"the operand `{name}`")
        address = (FUNCTIONS << REGION_BITS) + 16 * list(self._module.functions).index(name)
        self.functions[address] = name
        return address

    def address(self, variable: Variable) -> int:
        """A variable's address, in every space in which it has one."""
        number = self._numbers[variable]
        if variable not in self._filled:
            self._filled.add(variable)
            content = self._initial(variable)
            size = max(variable.size, len(content))
            data = np.zeros(-(-size // 16) * 16, np.uint8)
            data[: len(content)] = np.frombuffer(content, np.uint8)
            name = f"`{plain_name(variable.name)}`"
            region = Region(name, data, 0, size, writable=variable.space == "global")
            self.regions.setdefault(number, region)
        return number << REGION_BITS

    def _initial(self, variable: Variable) -> bytes:
        size = int(variable.type[1:]) // 8
        items = filter(None, map(str.strip, re.split("[{},]", variable.initializer)))
        return b"".join((self._bits(item) % 256**size).to_bytes(size, "little") for item in items)

    def _bits(self, item: str) -> int:
        if pointer := _POINTER.fullmatch(item):
            named = self._module.scope.find(pointer[2])
            base = self.address(named) if isinstance(named, Variable) else self.function(pointer[2])
            address, mask = base + int(pointer[3] or 0), int(pointer[1] or "-1", 0)
            return (address & mask) // (mask & -mask)
        match operands.parse(item):
            case (int(value),):
                return value
            case (np.floating() as value,):
                return int.from_bytes(value.tobytes(), "little")
        raise Unsupported(f"the initializer `{item}`")
