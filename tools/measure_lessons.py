"""Store the measurements that lessons show without a GPU, and that `kernelsteps run` does not make.

Usage: python tools/measure_lessons.py, on the card whose results `course/stored.py` names
"""

from kernelsteps.bench import run, stored
from kernelsteps.bench.suites import ablation, gemm, small
from kernelsteps.bench.suites.gemm import GemmProblem
from kernelsteps.measure import timer
from kernelsteps.ops.ladders import rungs
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32


def main() -> None:
    """A test fails if a lesson has a race that is missing here."""
    hopper = "gemm_warp_specialized", "gemm_persistent", "gemm_cluster"
    races = (
        gemm.race(GemmProblem((4096, 4096, 4096), FLOAT16, "NT"), ["gemm_cp_async"], (2, 3, 4)),
        gemm.race(GemmProblem((512, 512, 512), FLOAT32, "NN"), ["gemm_warp_tiles"]),
        gemm.race(
            GemmProblem((1024, 1024, 1024), FLOAT32, "NN"),
            ["gemm_warp_tiles", "gemm_fp32_pipelined"],
        ),
        *(
            gemm.race(GemmProblem(shape, FLOAT16, "NT"), hopper)
            for shape in ((4096, 4096, 512), (1024, 1024, 1024), (4096, 4096, 4096 + 8))
        ),
        *(ablation.race(GemmProblem((size,) * 3, FLOAT16, "NT")) for size in (4096, 1024)),
    )
    rates = {"bandwidths": timer.bandwidths(), "operators": small.softmax_rates(rungs("softmax"))}
    results = run.measure([]).model_copy(update={"races": races, **rates})
    if results.failures:
        raise SystemExit(f"{results.failures[0][1].kernel} is wrong")
    stored.LESSONS.mkdir(exist_ok=True)
    results.save(stored.LESSONS / stored.FILE)


if __name__ == "__main__":
    main()
