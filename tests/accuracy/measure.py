"""Time every launch on the GPU: `python -m tests.accuracy.measure FILE`.

The launches run in a worker process. After a fault or a hang the GPU refuses all work from that
process, so a new one takes over.
"""

import argparse
import datetime
import json
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelsteps.measure import machine, timer
from kernelsteps.runtime import backends, gpu
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.files import write_atomically
from tests.accuracy.launches import LAUNCHES
from tests.accuracy.trial import Trial, fingerprint

FORMAT = 1
COLD_BYTES = 1 << 20  # smaller inputs would take too many sets, so they stay in L2
WARM_SETS = 4
PATIENCE = 60  # seconds for one launch, with the worker's start and the compiler's time
Record = dict[str, Any]


def sets_for(trial: Trial) -> int:
    """How many sets of arrays take turns."""
    return timer.buffer_sets(trial.bytes_read) if trial.bytes_read >= COLD_BYTES else WARM_SETS


def timed(trial: Trial) -> Record:
    """The seconds of one call, and what was timed."""
    runs = [trial.prepare() for _ in range(sets_for(trial))]
    with watching(skip=True) as launches:
        runs[0]()
    results = {}

    def run(index: int) -> None:
        results[index] = runs[index]()  # if a new result were let go, the next would get its memory

    timing = timer.in_graphs({trial.name: run}, len(runs))[trial.name]
    return {
        "median": float(timing.median),
        "low": float(timing.low),
        "high": float(timing.high),
        "sets": len(runs),
        "cold": trial.bytes_read >= COLD_BYTES,
        "kernels": [launch.kernel.title for launch in launches],
        "fingerprint": fingerprint(launches),
    }


def _failure(error: BaseException) -> Record:
    return {"error": f"{type(error).__name__}: {error}"}


def _can_still_time() -> bool:
    try:
        x = torch.zeros(1 << 24, device="cuda")
        timer.in_graphs({"add": lambda _: x.add_(1)})
    except Exception:
        return False
    return True


def _attempt(index: int) -> tuple[Record, bool]:
    """In the worker: a launch's record, and whether the worker can go on."""
    try:
        return timed(LAUNCHES[index]), True
    except Exception as error:
        record = _failure(error)
    return record, _can_still_time()


def _records(trials: Sequence[Trial]) -> Iterator[tuple[Trial, Record]]:
    waiting = list(trials)
    while waiting:
        with multiprocessing.get_context("spawn").Pool(1) as worker:
            usable = True
            while waiting and usable:
                trial = waiting.pop(0)
                try:
                    record, usable = worker.apply_async(_attempt, [LAUNCHES.index(trial)]).get(
                        PATIENCE
                    )
                except multiprocessing.TimeoutError:
                    record, usable = {"error": f"no answer in {PATIENCE} s"}, False
                yield trial, record


def measure(file: Path, trials: Sequence[Trial]) -> int:
    """Write the file anew after each launch. Gives the number of failures."""
    records: dict[str, Record] = {}
    content = {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "machine": machine.describe().model_dump(),
        "launches": records,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    for trial, record in _records(trials):
        records[trial.name] = record
        write_atomically(file, json.dumps(content, indent=1).encode() + b"\n")
        outcome = record.get("error") or f"{1e6 * record['median']:.1f} us"
        print(f"{time.monotonic() - start:5.1f} s  {trial.name}: {outcome}", flush=True)
    return sum("error" in record for record in records.values())


def compile_only(trials: Sequence[Trial]) -> int:
    """Fill the kernel cache, and on a GPU load each kernel. Gives the number of failures."""
    failures = 0
    for trial in trials:
        try:
            launches = trial.launches()
            if backends.backend() == "gpu":
                with gpu.on_device(device := gpu.current_device()):
                    for launch in launches:
                        gpu.loaded(launch.kernel, device)
        except Exception as error:
            failures += 1
            print(f"{trial.name}: {_failure(error)['error']}", flush=True)
    return failures


def _share(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if count < 1:
        raise ValueError(text)
    return slice(index % count, None, count)


def main() -> int:
    """The exit status is 1 if any launch has failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="the JSON file to write")
    parser.add_argument(
        "--compile-only", type=_share, metavar="I/N", help="compile every Nth launch, from the Ith"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="launches with this in the name")
    options = parser.parse_args()
    trials = [trial for trial in LAUNCHES if options.only in trial.name]
    if options.compile_only:
        trials = trials[options.compile_only]
        failures = compile_only(trials)
    elif not options.file:
        parser.error("give a file, or --compile-only")
    elif backends.backend() == "sim":
        parser.error(f"timing needs a GPU: {backends.why_no_gpu() or 'the backend is sim'}")
    else:
        failures = measure(options.file, trials)
    print(f"{len(trials)} launches, of which {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
