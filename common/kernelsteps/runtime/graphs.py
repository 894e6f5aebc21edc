"""Keep the memory that a CUDA graph's launches use for as long as the graph lives.

A graph holds bare addresses. If their memory went back to a pool when the call ended, as it usually
does, a replay would write into whichever array has it by then.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kernelsteps.runtime import cards
from kernelsteps.runtime.cards import unwrap


@dataclass
class _Capture:
    """What one graph keeps alive."""

    kept: list[object] = field(default_factory=list)
    torch_has_pool: bool | None = None  # not known before torch has allocated for it


_captures: dict[int, _Capture] = {}  # by the driver's number for the capture


def is_capturing(stream: int) -> bool:
    """Whether work on this stream goes into a graph. That of the default stream never does."""
    if not stream:
        return False
    status = ctypes.c_int()
    cards.driver_library().cuStreamIsCapturing(stream, ctypes.byref(status))
    return status.value == 1  # CU_STREAM_CAPTURE_STATUS_ACTIVE


def keep(stream: int, owner: Any) -> None:
    """If the stream is being captured, hold this owner of memory until its graph is gone."""
    if not is_capturing(stream):
        return
    error, _, number, graph, *_ = cards.driver().cuStreamGetCaptureInfo(stream)
    unwrap((error,))
    if (key := int(number)) not in _captures:
        _captures[key] = _Capture()
        _when_destroyed(graph, lambda: _captures.pop(key))
    capture = _captures[key]
    if not getattr(owner, "is_cuda", False):
        capture.kept.append(owner)
    elif owner.numel():
        if capture.torch_has_pool is None:
            capture.torch_has_pool = _is_in_graph_pool(owner)
        if not capture.torch_has_pool:
            capture.kept.append(owner.untyped_storage())


def _is_in_graph_pool(tensor: Any) -> bool:
    """A graph that torch itself captures has memory of its own, which it can safely use again."""
    cuda, address = sys.modules["torch"].cuda, tensor.data_ptr()
    if cuda.get_allocator_backend() != "native":
        return bool(cuda.get_allocator_backend() == "cudaMallocAsync")  # which the graph records
    return any(
        0 <= address - segment["address"] < segment["total_size"]
        for segment in cuda.memory_snapshot()
        if any(segment["segment_pool_id"])
    )


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _when_destroyed(graph: Any, action: Callable[[], object]) -> None:
    """Call `action` once the graph, its executable copies and their launches have all ended.

    The driver says so from a thread that must not wait for Python's lock. So it only posts a
    semaphore, for which a thread of ours waits.
    """
    api, libc = cards.driver(), _libc()
    semaphore = (ctypes.c_uint64 * 4)()  # a sem_t
    libc.sem_init(semaphore, 0, 0)

    def wait() -> None:
        while libc.sem_wait(semaphore):  # a signal interrupted it
            pass
        action()

    post = api.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
    flags = api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    token = unwrap(api.cuUserObjectCreate(ctypes.addressof(semaphore), post, 1, flags))
    threading.Thread(target=wait, name="kernelsteps graph", daemon=True).start()
    move = api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    unwrap(api.cuGraphRetainUserObject(graph, token, 1, move))
