"""A kernel's own requests to memory, line by line."""

import re
from collections.abc import Callable

import numpy as np

from kernelsteps.bench.report.picture import Picture
from kernelsteps.course.readers_kernels import AnyKernel
from kernelsteps.course.requests import WarpRequest, draw_banks, draw_sectors
from kernelsteps.course.traced.reports import Line, is_at, label, not_found, own_line, report_of
from kernelsteps.runtime.errors import message_alone
from kernelsteps.sim.report import Report
from kernelsteps.sim.trace import MemoryRequest

MOST_PANELS = 6
_Cost = Callable[[WarpRequest], float]


def _name(request: MemoryRequest) -> str:
    """Such as x, for "argument 0 (`x`)"."""
    return " and ".join(re.findall("`(.*?)`", request.array)) or request.array


def _costliest(
    report: Report, requests: list[MemoryRequest], warp: int, cost: _Cost
) -> WarpRequest:
    """Of one line's instructions, the one that costs this warp most. An idle warp passes it on."""
    candidates = []
    for request in requests:
        active = np.flatnonzero((request.offsets >= 0).any(1)).tolist()
        chosen, line = warp if warp in active else active[0], own_line(report, request.where)
        verb = "writes" if request.writes else "reads"
        title = f"{label(report, line)}, warp {chosen} {verb} {_name(request)}"
        offsets = request.offsets[chosen]
        candidates.append(
            WarpRequest(title, offsets, request.width, request.pairs_merge, line.text)
        )
    return max(candidates, key=cost)


def _chosen(
    caller: str, given: AnyKernel, lines: tuple[Line, ...], warp: int, space: str, cost: _Cost
) -> list[WarpRequest]:
    report = report_of(caller, given)
    requests = [request for request in report.trace.requests if request.space == space]
    groups: dict[tuple[int, bool, str], list[MemoryRequest]] = {}
    for wanted in lines or [None]:
        found = [one for one in requests if wanted is None or is_at(report, one.where, wanted)]
        if not found:
            what, places = f"request to {space} memory", [one.where for one in requests]
            raise ValueError(not_found(caller, report, what, wanted or 0, places))
        for one in found:
            key = own_line(report, one.where).number, one.writes, one.array
            groups.setdefault(key, []).append(one)
    if warp not in range(warps := len(requests[0].offsets)):
        raise ValueError(f"{caller}: warp is {warp!r}, but the block has warps 0 to {warps - 1}")
    panels = [_costliest(report, groups[key], warp, cost) for key in sorted(groups)]
    worst = sorted(panels, key=cost, reverse=True)[:MOST_PANELS]
    return [panel for panel in panels if panel in worst]


@message_alone
def sectors(kernel: AnyKernel, *lines: Line, warp: int = 0) -> Picture:
    """A warp's lanes over the sectors of global memory, for these lines or the costliest six.

    A line is given by its number or by a piece of its text. Each instruction is taken the first
    time that the first block runs it.
    """
    return draw_sectors(
        _chosen("sectors", kernel, lines, warp, "global", lambda one: len(one.sectors()))
    )


@message_alone
def banks(kernel: AnyKernel, *lines: Line, warp: int = 0) -> Picture:
    """A warp's lanes over the 32 banks of shared memory, with lines as for `sectors`."""

    def conflicts(request: WarpRequest) -> int:
        return len(request.passes()) - request.fewest_passes()

    return draw_banks(_chosen("banks", kernel, lines, warp, "shared", conflicts))
