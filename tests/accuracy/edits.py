"""Changes that a reader might make to a rung, each in its own copy of the course."""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelsteps.ops.ladders import RACED
from kernelsteps.primitives.rung import find
from kernelsteps.runtime import cache, sources
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.files import write_atomically


@dataclass(frozen=True)
class Edit:
    """`old` becomes `new`, in a rung's own file or in a header."""

    kernel: str
    variant: str
    old: str
    new: str
    header: str = ""

    @functools.cached_property
    def _root(self) -> Path:
        """The same folder in every process, since a kernel's path is part of its cache key."""
        own = find("edit", self.kernel, RACED).file
        file = f"{sources.INCLUDE_DIR}/{self.header}" if self.header else own
        text = sources.read_text(sources.BUNDLED / file)
        if self.old not in text:
            raise ValueError(f"{file} no longer has {self.old!r}")
        edited = text.replace(self.old, self.new).encode()
        base = cache.folder() or Path(tempfile.mkdtemp())
        root = base / "edits" / hashlib.sha256(file.encode() + edited).hexdigest()[:16]
        marker = (sources.BUNDLED / sources.MARKER).read_bytes()
        for path, content in ((root / file, edited), (root / sources.MARKER, marker)):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
        return root

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """In a `with` block the rung is the edited one, and no call is recorded or replayed."""
        before = sources.roots()[0]
        sources.use_nearest(self._root, quiet=True)
        try:
            with watching():
                yield
        finally:
            sources.use_nearest(before, quiet=True)


def _no_overlap(kernel: str, request: str) -> Edit:
    return Edit(kernel, "no overlap", request, f"{request} cp_async_wait<0>();")


def _spills(kernel: str, bounds: str, blocks: int) -> Edit:
    old, new = (f"__launch_bounds__({given})" for given in (bounds, f"kThreads, {blocks}"))
    return Edit(kernel, f"spills for {blocks} blocks", old, new)


_XOR, _SWIZZLE = "chunk ^ (row % 8)", "base/swizzle.cuh"
_REQUEST = "request(step + kStages - 1);"
_TILE, _WARP_TILE = "kTileM = 128, kTileN = 128", "kWarpM = 64, kWarpN = 64"

FLOAT32_GEMM = (
    Edit("gemm_shared_tiles", "tile 16", "kTile = 32", "kTile = 16"),
    Edit(
        "gemm_register_tiles",
        "4x4 a thread",
        "kThreadM = 8, kThreadN = 8",
        "kThreadM = 4, kThreadN = 4",
    ),
    _spills("gemm_register_tiles", "kThreads", 4),
    _spills("gemm_warp_tiles", "kThreads, 2", 3),
    Edit("gemm_vector_loads", "no padding", "kPad = 4", "kPad = 0"),
)
FLOAT16_GEMM = (
    Edit("gemm_swizzled", "warp tile 32x32", _WARP_TILE, "kWarpM = 32, kWarpN = 32"),
    _spills("gemm_swizzled", "kThreads, 2", 4),
    Edit("gemm_cp_async", "no swizzle", _XOR, "chunk", _SWIZZLE),
    _no_overlap("gemm_cp_async", _REQUEST),
    _spills("gemm_cp_async", "kThreads", 4),
    Edit("gemm_cp_async", "tile 64x64", _TILE, "kTileM = 64, kTileN = 64"),
    Edit("gemm_cp_async", "tile 256x128", _TILE, "kTileM = 256, kTileN = 128"),
    Edit("gemm_wgmma", "no overlap", "#define STAGES 4", "#define STAGES 1"),
    Edit("gemm_wgmma", "tile 128x64", "kTileN = 256", "kTileN = 64"),
    Edit("gemm_warp_specialized", "tile 64x256", "kTileM = 128", "kTileM = 64"),
)
ATTENTION = (
    Edit("attention_mma", "16 keys a step", "kDim > 128 ? 32 : 64", "16"),
    _spills("attention_mma", "kThreads, 2", 5),
    _no_overlap("attention_cp_async", _REQUEST),
    Edit("attention_cp_async", "no swizzle", _XOR, "chunk", _SWIZZLE),
)
