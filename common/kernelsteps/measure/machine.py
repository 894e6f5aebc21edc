"""Say where a measurement is made: the card, the software and the version of the sources."""

import json
import platform
import subprocess
from importlib import metadata

import torch

from kernelsteps.measure.results import Machine
from kernelsteps.runtime import backends, cards, gpu, sources
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.errors import SetupError


def measuring_card() -> Card:
    """The current card, once torch is known to see it too: the references and peers are torch's."""
    if backends.backend() == "sim":
        raise SetupError("timing needs a GPU: the simulator counts what a kernel does, not seconds")
    if not torch.cuda.is_available():
        raise SetupError(
            f"torch {torch.__version__} cannot use this GPU, and checks and timings need it: "
            f"{_torch_cure()} (see docs/installation.md)"
        )
    return cards.card(gpu.current_device())


def _torch_cure() -> str:
    """How to get a torch that can use this card and driver."""
    if cards.cuda_majors(cards.card(0).sm, cards.driver_cuda_version()[0])[0] == 13:
        return 'run `pip uninstall torch`, then `pip install "torch>=2.11"`'
    if platform.machine() == "aarch64":
        return (
            "on aarch64, pip's default builds have CUDA only from torch 2.11, which needs driver "
            "580. Run `pip uninstall torch`, then install PyTorch's own build for CUDA 12 with the "
            "line from https://pytorch.org/get-started/locally"
        )
    return 'run `pip uninstall torch`, then `pip install "torch<2.11"` for a CUDA 12 build'


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def describe() -> Machine:
    """This machine, for the record."""
    if backends.backend() == "sim":
        software = {"NVRTC": backends.compiler().version, "NumPy": metadata.version("numpy")}
        card = backends.card()
        return Machine(card=card.name, sm=card.sm, driver="", software=software)
    card = measuring_card()
    versions = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    cuda = ".".join(map(str, cards.driver_cuda_version()))
    software = {
        "NVRTC": gpu.compiler(gpu.current_device()).version,
        "CuPy": gpu.cupy().__version__,
        "torch": str(torch.__version__),
    }
    for wheel in ("nvidia-cublas", "nvidia-cublas-cu12"):
        for installed in metadata.distributions(name=wheel):
            if installed.version.split(".")[0] == str(torch.version.cuda).split(".")[0]:
                software["cuBLAS"] = installed.version
    driver = versions.split()[0] if versions else f"for CUDA {cuda}"
    return Machine(card=card.name, sm=card.sm, driver=driver, software=software)


def commit() -> str | None:
    """The commit of the kernels in use, from their checkout or pip's record of a git install."""
    root = sources.roots()[0]
    git = "git", "-C", str(root)
    if (root / ".git").exists() and (head := _output(*git, "rev-parse", "HEAD")):
        edited = _output(*git, "status", "--porcelain", "--", "*.cu", "*.cuh", "*.py")
        return head + ("+edits" if edited else "")
    if root == sources.BUNDLED:
        for installed in metadata.distributions(name="kernelsteps"):
            origin = json.loads(installed.read_text("direct_url.json") or "{}")
            return origin.get("vcs_info", {}).get("commit_id")  # type: ignore[no-any-return]
    return None
