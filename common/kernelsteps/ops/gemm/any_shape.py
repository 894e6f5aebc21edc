"""Launch gemm_any_shape: turn a plan into the kernel's arguments."""

from kernelsteps.ops.gemm import stream_k
from kernelsteps.ops.gemm.ladder import BOX_A, BOX_B, BOX_C
from kernelsteps.ops.gemm.plans import Plan
from kernelsteps.runtime.call import BoundKernel, Call
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

_OPERAND = Struct("OperandStream", {"extent receivers read_once": "int32"})
_DIVISOR = Struct("Divisor", {"value reciprocal shift": "uint32"})
_ORDER = Struct(
    "PlannedOrder", {"in_matrix in_band last_height": _DIVISOR, "whole_bands turned": "int32"}
)
PLAN = Struct(
    "GemmPlan",
    {
        "a b": _OPERAND,
        "parts swapped one_piece": "int32",
        "order": _ORDER,
        "stream": stream_k.STREAM_K,
    },
)
_OPERAND_MAPS = Struct("OperandMaps", {"usual edge": "TensorMap"})
MAPS = Struct("GemmMaps", {"a b": _OPERAND_MAPS, "c": "TensorMap"})
BAND = "PlannedOrder::kBand"

Operand = tuple[View, bool]  # as it is stored, and whether K is contiguous


def launch(
    call: Call,
    kernel: BoundKernel,
    plan: Plan,
    operands: tuple[Operand, Operand],
    c: View,
    between: tuple[bytes, bytes],
) -> None:
    """`between` is what lies between the plan and the maps: C's Matrix, and the epilogue."""
    schedule, sharing = plan.schedule, plan.sharing
    a, b = operands[::-1] if schedule.swapped else operands
    a_is_larger = _extent(a) > _extent(b)  # only the larger one would push anything out of L2
    a_once, b_once = a_is_larger and plan.tiles_n == 1, not a_is_larger and plan.tiles_m == 1
    a_stream, a_maps = _stream(call, a, kernel[BOX_A], schedule.cluster_n, a_once)
    b_stream, b_maps = _stream(call, b, kernel[BOX_B], schedule.cluster_m, b_once)
    if schedule.parts > 1:  # they meet in shared memory
        stream = stream_k.STREAM_K.pack(*sharing[:4], 0, 0)
    else:
        stream = stream_k.argument(call, sharing, schedule.cluster * schedule.m, schedule.n)
    choices = schedule.parts, schedule.swapped, int(plan.one_piece), _order(plan, kernel[BAND])
    packed = PLAN.pack(a_stream, b_stream, *choices, stream)
    maps = MAPS.pack(a_maps, b_maps, call.tensor_map(c, kernel[BOX_C]))
    grid = schedule.cluster, sharing.workers // schedule.parts
    kernel.launch(grid, packed, *between, maps, cluster=schedule.cluster)


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of divisor.cuh's struct."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


def _order(plan: Plan, band: int) -> bytes:
    schedule = plan.schedule
    turned = schedule.m * schedule.cluster_m > schedule.n * schedule.cluster_n
    down, across = (plan.tiles_n, plan.tiles_m) if turned else (plan.tiles_m, plan.tiles_n)
    values = down * across, band * across, max(down % band, 1)
    return _ORDER.pack(*(_DIVISOR.pack(*divisor(v)) for v in values), down // band, turned)


def _extent(operand: Operand) -> int:
    stack, along_k = operand
    return stack.shape[1 if along_k else 2]


def _stream(
    call: Call, operand: Operand, box_rows: int, receivers: int, read_once: bool
) -> tuple[bytes, bytes]:
    """Its OperandStream and its OperandMaps."""
    (stack, along_k), extent = operand, _extent(operand)
    rows = box_rows // receivers
    edge_rows = extent % rows if along_k else 0
    maps = call.tensor_map(stack, rows), call.tensor_map(stack, edge_rows) if edge_rows else b""
    is_repeated = stack.shape[0] > 1 and stack.strides[0] == 0
    return _OPERAND.pack(extent, receivers, read_once and not is_repeated), _OPERAND_MAPS.pack(
        *maps
    )
