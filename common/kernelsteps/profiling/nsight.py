"""The hardware's own counters, from Nsight Compute, if it is installed and may read them."""

import contextlib
import csv
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelsteps.profiling import replay

TIMEOUT_SECONDS = 120.0

_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op"
_STALLED = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
METRICS = {
    "SMs busy, %": f"sm__throughput.{_OF_PEAK}",
    "Tensor cores busy, %": f"sm__pipe_tensor_cycles_active.{_OF_PEAK}",
    "Global memory busy, %": f"dram__throughput.{_OF_PEAK}",
    "L2 busy, %": f"lts__throughput.{_OF_PEAK}",
    "L1 and shared memory busy, %": f"l1tex__throughput.{_OF_PEAK}",
    "Achieved occupancy, %": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "L1 hits, %": "l1tex__t_sector_hit_rate.pct",
    "L2 hits, %": "lts__t_sector_hit_rate.pct",
    "Bytes read from global memory": "dram__bytes_read.sum",
    "Bytes written to global memory": "dram__bytes_write.sum",
    "Bank conflicts of loads": f"{_CONFLICTS}_ld.sum",
    "Bank conflicts of stores": f"{_CONFLICTS}_st.sum",
    **{
        f"Warps waiting for {what}": _STALLED.format(why)
        for what, why in (
            ("global memory", "long_scoreboard"),
            ("room to ask global memory", "lg_throttle"),
            ("shared memory", "short_scoreboard"),
            ("room to ask shared memory", "mio_throttle"),
            ("a barrier", "barrier"),
            ("an arithmetic unit", "math_pipe_throttle"),
        )
    },
}
MISSING = (
    "Nsight Compute is not here: with its `ncu` on the PATH, a profile also has the hardware's "
    "counters. It comes with the CUDA toolkit."
)
NOT_PERMITTED = (
    "Nsight Compute is installed, but may not read this card's counters (ERR_NVGPUCTRPERM). That "
    "is usual on a rented card. The machine's owner can allow it, with the driver's option "
    "NVreg_RestrictProfilingToAdminUsers=0. Nothing else in this profile needs them."
)


@dataclass(frozen=True)
class Reading:
    """Values by the names in METRICS, or else why there are none."""

    values: Mapping[str, float] = field(default_factory=dict)
    why_missing: str = ""


def _output(command: list[str]) -> str | None:
    """All that it prints, or None if it takes too long."""
    path = os.pathsep.join(filter(None, sys.path))
    environment = os.environ | {"PYTHONPATH": path, "KERNELSTEPS_BACKEND": "gpu", "LC_ALL": "C"}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        start_new_session=True,
    ) as child:
        try:
            return child.communicate(timeout=TIMEOUT_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            return None
        finally:
            if child.returncode is None:  # the Python that it has started must end too
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


def _parsed(output: str) -> Reading:
    """The table has a row of names, a row of units and a row for the kernel, among other lines."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    start = next((i for i, line in enumerate(lines) if line.startswith('"ID"')), len(lines))
    rows = list(csv.DictReader(line for line in lines[start:] if line.startswith('"')))
    values = {}
    for label, metric in METRICS.items():
        with contextlib.suppress(ValueError):  # a card that lacks one gives "n/a"
            values[label] = float(((rows and rows[-1].get(metric)) or "").replace(",", ""))
    if values:
        return Reading(values)
    if "ERR_NVGPUCTRPERM" in output:
        return Reading(why_missing=NOT_PERMITTED)
    complaints = [line for line in lines if "error" in line.lower()] or lines[-1:] or ["nothing"]
    said = complaints[0].removeprefix("==ERROR==").strip()
    return Reading(
        why_missing=f"Nsight Compute is installed, but gave no counters. It said: {said}"
    )


def read(kernel: str, job: replay.ReplayJob) -> Reading:
    """Run the job in a child process, and count its first launch of this kernel."""
    if not (ncu := shutil.which("ncu")):
        return Reading(why_missing=MISSING)
    options = [
        "--csv",
        "--page=raw",
        "--print-units=base",
        "--clock-control=none",  # or it would change the card's clocks, for everybody
        *(["--kernel-name-base=mangled"] if kernel.startswith("_Z") else []),
        f"--kernel-name={kernel}",
        "--launch-count=1",
        f"--metrics={','.join(METRICS.values())}",
    ]
    with tempfile.TemporaryDirectory(prefix="kernelsteps-") as folder:
        file = Path(folder, "job.pickle")
        file.write_bytes(pickle.dumps(job))
        try:
            output = _output([ncu, *options, sys.executable, "-m", replay.__name__, str(file)])
        except OSError as error:
            return Reading(why_missing=f"Nsight Compute is installed, but does not start: {error}")
    if output is None:
        return Reading(
            why_missing=f"Nsight Compute was stopped after {TIMEOUT_SECONDS:g} s, without "
            "counters. It runs a kernel many times over, so try a smaller problem."
        )
    return _parsed(output)
