"""Launch gemm_any_shape: turn a plan into the kernel's arguments."""

from kernelsteps.ops.gemm import stream_k
from kernelsteps.ops.gemm.ladder import BOX_A, BOX_B, BOX_C
from kernelsteps.ops.gemm.plans import Plan
from kernelsteps.runtime.call import BoundKernel, Call
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

_OPERAND = Struct(
    "OperandStream", {"map edge_map": "TensorMap", "extent receivers read_once": "int32"}
)
PLAN = Struct(
    "GemmPlan",
    {
        "a b": _OPERAND,
        "c": "TensorMap",
        "stream": stream_k.STREAM_K,
        "tiles_m tiles_n parts swapped one_piece": "int32",
    },
)

Operand = tuple[View, bool]  # as it is stored, and whether K is contiguous


def launch(
    call: Call,
    kernel: BoundKernel,
    plan: Plan,
    operands: tuple[Operand, Operand],
    c: View,
    last: tuple[bytes, bytes],
) -> None:
    """`last` are the kernel's arguments after the plan: C as a Matrix, and the epilogue."""
    schedule, sharing = plan.schedule, plan.sharing
    a, b = operands[::-1] if schedule.swapped else operands
    a_is_larger = _extent(a) > _extent(b)  # only the larger one would push anything out of L2
    a_once, b_once = a_is_larger and plan.tiles_n == 1, not a_is_larger and plan.tiles_m == 1
    streams = (
        _stream(call, a, kernel[BOX_A], schedule.cluster_n, a_once),
        _stream(call, b, kernel[BOX_B], schedule.cluster_m, b_once),
    )
    if schedule.parts > 1:  # they meet in shared memory
        stream = stream_k.STREAM_K.pack(*sharing[:4], 0, 0)
    else:
        stream = stream_k.argument(call, sharing, schedule.cluster * schedule.m, schedule.n)
    choices = plan.tiles_m, plan.tiles_n, schedule.parts, schedule.swapped, int(plan.one_piece)
    packed = PLAN.pack(*streams, call.tensor_map(c, kernel[BOX_C]), stream, *choices)
    grid = schedule.cluster, sharing.workers // schedule.parts
    kernel.launch(grid, packed, *last, cluster=schedule.cluster)


def _extent(operand: Operand) -> int:
    stack, along_k = operand
    return stack.shape[1 if along_k else 2]


def _stream(call: Call, operand: Operand, box_rows: int, receivers: int, read_once: bool) -> bytes:
    (stack, along_k), extent = operand, _extent(operand)
    rows = box_rows // receivers
    edge_rows = extent % rows if along_k else 0
    maps = call.tensor_map(stack, rows), call.tensor_map(stack, edge_rows) if edge_rows else b""
    is_repeated = stack.shape[0] > 1 and stack.strides[0] == 0
    return _OPERAND.pack(*maps, extent, receivers, read_once and not is_repeated)
