"""Probes and access patterns that run on either backend, and what an H100 gave for them.

`python -m tests.sim.hardware`, on a Hopper card with Nsight Compute, records h100.json afresh.
"""

import csv
import functools
import hashlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import kernelsteps as ks
from kernelsteps.runtime import backends
from tests.sim import patterns

FOLDER = Path(__file__).parent
RECORDING = FOLDER / "h100.json"
PROBES = sorted(path.stem for path in (FOLDER / "probes").glob("*.cu"))
THREADS = 1024
METRICS = {
    "global_load_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "global_load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "global_store_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "global_store_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "shared_load_requests": "smsp__inst_executed_op_shared_ld.sum"
    " + smsp__inst_executed_op_ldsm.sum",
    "shared_load_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "shared_load_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
    "shared_store_requests": "smsp__inst_executed_op_shared_st.sum",
    "shared_store_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
    "shared_store_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum",
}


def _noise(name):
    """From a hash, so that no release of NumPy changes it."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(24 * THREADS), "u8").reshape(3, -1)


def _with_edges(values, edges):
    """The first threads get every pair of the edge cases."""
    pairs = np.array(list(itertools.product(edges, edges)), values.dtype).T
    values[:2, : pairs.shape[1]] = pairs
    values[2, : pairs.shape[1] : 2] = np.resize(
        np.array(edges[1:], values.dtype), pairs.shape[1] // 2
    )
    return values


def _floats(dtype):
    """Some are any bits at all; most are near 1, and many have few digits, which makes ties."""
    info, noise = np.finfo(dtype), _noise(info_name := np.dtype(dtype).name)
    digits = (_noise(info_name + "digits") % 3).astype(int).choose([4, 12, info.nmant + 1])
    whole = (noise.view("i8") >> 63 - digits).astype(float)
    values = np.ldexp(whole, (noise % 40).astype(int) - 20 - digits).astype(dtype)
    values[:, -200:] = noise[:, -200:].astype(f"u{values.itemsize}").view(dtype)
    ends = [info.max, -info.max, info.tiny, info.smallest_subnormal, -3 * info.smallest_subnormal]
    return _with_edges(
        values, [0.0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan, 2.0**31, 65520, 464, *ends]
    )


@functools.cache
def inputs():
    edges = [0, 1, 2, 31, 32, 127, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
    integers = _with_edges(_noise("integers").copy(), [*edges, 2**64 - 2])
    return integers, _floats(np.float32), _floats(np.float64)


def run_probe(name, backend):
    """For each line that records something, by its text: every thread's value."""
    code = (FOLDER / "probes" / f"{name}.cu").read_text()
    lines = ["", *code.splitlines()]
    out, zeros = np.zeros((len(lines), THREADS), np.uint64), np.zeros(4 * THREADS, np.uint32)
    kernel = ks.RawKernel(code, "probe", (f"-I{FOLDER / 'probes'}", "--device-int128"))
    with ks.use_backend(backend):
        kernel((4,), (256,), (*inputs(), zeros, out))
    return {line.strip(): values for line, values in zip(lines, out, strict=True) if "PUT(" in line}


def digests(results):
    return {line: hashlib.sha256(values).hexdigest()[:12] for line, values in results.items()}


def nsight_counts():
    """Nsight Compute's counters for each access pattern."""
    metrics = ",".join(METRICS.values()).replace(" + ", ",")
    options = [
        "--csv",
        "--page=raw",
        "--print-units=base",
        "--cache-control=none",
        "--clock-control=none",
    ]
    command = ["ncu", *options, f"--metrics={metrics}", sys.executable, "-m", patterns.__name__]
    done = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, text=True)
    _units, *rows = csv.DictReader(line for line in done.stdout.splitlines() if line[:1] == '"')

    def count(row, name):
        return sum(int(row[metric].replace(",", "")) for metric in METRICS[name].split(" + "))

    return {
        pattern.name: {
            name: count(row, name) for name in METRICS if name.startswith(pattern.counted)
        }
        for pattern, row in zip(patterns.PATTERNS, rows, strict=True)
    }


def recording():
    return json.loads(RECORDING.read_text())


if __name__ == "__main__":
    content = {
        "card": backends.card().name,
        "compiler": f"NVRTC {backends.compiler().version}",
        "probes": {name: digests(run_probe(name, "gpu")) for name in PROBES},
        "patterns": nsight_counts(),
    }
    RECORDING.write_text(json.dumps(content, indent=1) + "\n")
