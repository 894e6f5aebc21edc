"""Kernels of two warps that each make one request to memory. As a program, it launches them all."""

import functools
from dataclasses import dataclass

import numpy as np

import kernelsteps as ks

LANE = np.arange(32)
_REGISTERS = {
    1: "u8 %0",
    2: "u16 %0",
    4: "u32 %0",
    8: "v2.u32 {%0, %1}",
    16: "v4.u32 {%0, %1, %2, %3}",
}
_CODE = """
extern "C" __global__ void request(char* memory, Offsets offsets) {
  __shared__ __align__(128) char tile[8192];
  const int offset = offsets.of[threadIdx.x % 32];
  const unsigned long long address =
      IN_SHARED ? __cvta_generic_to_shared(tile) : __cvta_generic_to_global(memory);
  unsigned a = offset, b = 1, c = 2, d = 3;
  if (offset >= 0)
    asm volatile(INSTRUCTION : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
                 : "l"(address + offset) : "memory");
  if (a + b + c + d == 0x12345678) __nanosleep(1);
}"""


@functools.cache
def _kernel(instruction):
    defines = (
        f'#define INSTRUCTION "{instruction}"\n#define IN_SHARED {int("shared" in instruction)}\n'
    )
    return ks.RawKernel(f"{defines}struct Offsets {{ int of[32]; }};{_CODE}", "request")


@dataclass(frozen=True)
class Pattern:
    name: str
    counted: str  # how its counters' names start
    instruction: str
    offsets: np.ndarray  # each lane's, in bytes; a lane with a negative one stays out

    def launch(self, how=ks.RawKernel.__call__):
        arguments = np.zeros(8192, np.uint8), self.offsets.astype(np.int32).tobytes()
        return how(_kernel(self.instruction), (1,), (64,), arguments)


_SHAPES = {
    "consecutive": LANE,
    "shifted by one": LANE + 1,
    "all alike": 0 * LANE,
    "in pairs": LANE // 2,
    "in two halves": LANE // 16 * 8,
    "eight, repeated": LANE % 8,
    "stride 2": 2 * LANE,
    "stride 3": 3 * LANE,
    "stride 16": 16 * LANE,
    "scattered": LANE**3 % 97,
    "every third lane": np.where(LANE % 3 == 0, 4 * LANE, -1),
}
_ROWS = {
    "128 bytes apart": 128 * LANE,
    "padded": 144 * LANE,
    "swizzled": 128 * LANE + LANE % 8 * 16,
    "64 bytes apart": 64 * LANE,
}


def _plain():
    for space, widths in (("global", (1, 4, 16)), ("shared", (2, 4, 8, 16))):
        for width in widths:
            kind, registers = _REGISTERS[width].split(" ", 1)
            forms = {
                "load": f"ld.volatile.{space}.{kind} {registers}, [%4];",
                "store": f"st.volatile.{space}.{kind} [%4], {registers};",
            }
            for access, instruction in forms.items():
                for shape, index in _SHAPES.items():
                    if access == "load" or shape in (
                        "consecutive",
                        "in pairs",
                        "stride 2",
                        "scattered",
                    ):
                        name = f"{space} {access} of {width} bytes, {shape}"
                        yield Pattern(name, f"{space}_{access}", instruction, index * width)


def _matrices():
    for count, registers in (("x1", "%0"), ("x2.trans", "%0, %1"), ("x4", "%0, %1, %2, %3")):
        instruction = f"ldmatrix.sync.aligned.m8n8.{count}.shared.b16 {{{registers}}}, [%4];"
        for shape, offsets in _ROWS.items():
            yield Pattern(f"ldmatrix.{count}, {shape}", "shared_load", instruction, offsets)


PATTERNS = [*_plain(), *_matrices()]

if __name__ == "__main__":
    for pattern in PATTERNS:
        pattern.launch()
