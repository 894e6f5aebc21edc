"""A full card is told from other failures, and gets one clear error."""

import weakref

import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench.suites import attention, gemm
from kernelsteps.course import lesson
from kernelsteps.measure import runner, timer
from kernelsteps.measure.case import UNRECORDED, Baseline, BenchmarkCase, Candidate
from kernelsteps.measure.room import NoRoomError, needs_room
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32
from tests.bench.pretence import pretend_gpu

FULL = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    MemoryError(),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ks.KernelError("gemm_mma could not be launched: CUDA_ERROR_OUT_OF_MEMORY"),
]


def fail(error):
    raise error


@pytest.mark.thorough
@pytest.mark.parametrize("error", FULL, ids=repr)
def test_each_librarys_error_becomes_ours(error):
    with pytest.raises(ks.SetupError, match=r"too little free memory.*close them"):
        needs_room(fail)(error)


def test_another_error_stays_as_it_is():
    with pytest.raises(ks.KernelError, match="illegal memory access"):
        needs_room(fail)(ks.KernelError("an illegal memory access was encountered"))


def test_the_error_does_not_hold_the_arrays():
    arrays = []

    def measure():
        array = torch.empty(4)
        arrays.append(weakref.ref(array))
        raise torch.OutOfMemoryError

    with pytest.raises(NoRoomError) as caught:
        needs_room(measure)()
    assert (arrays[0](), caught.value.__context__) == (None, None)


@pytest.mark.thorough
def test_a_full_card_makes_no_rung_wrong_and_no_peer_unavailable(monkeypatch):
    def trial():
        try:
            raise torch.OutOfMemoryError
        except RuntimeError:
            raise ValueError("attention_naive stores all scores") from None

    def timed(call):
        return needs_room(runner.timed)(BenchmarkCase(UNRECORDED, [call]))[call.name]

    pretend_gpu(monkeypatch)
    with ks.use_backend("sim"):
        with pytest.raises(NoRoomError):
            timed(Candidate("attention_naive", pytest.fail, trial))
        with pytest.raises(NoRoomError):
            timed(Baseline("cuBLAS", lambda _: fail(FULL[0])))
        refusing = Baseline("cuDNN", lambda _: fail(RuntimeError("No available kernel\nmore")))
        assert timed(refusing).status == "unavailable"


@pytest.mark.thorough
def test_a_lessons_race_and_a_benchmark_on_a_full_card(monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(lesson, "_simulated", lambda: False)
    monkeypatch.setattr(timer, "buffer_sets", lambda *_: fail(FULL[0]))

    def launch(a, b, c):
        ks.gemm(a, b, c, kernel="gemm_naive")

    with ks.use_backend("sim"):
        for kernel in ("gemm_naive", "attention_naive"):
            shape = (8,) * 3 if kernel == "gemm_naive" else (1,) * 6
            with pytest.raises(NoRoomError):
                lesson.race(kernel, shape=shape)
        with pytest.raises(NoRoomError):
            ks.benchmark(launch, shape=(8, 8, 8), rungs=[], check_shapes=[(1, 1, 1)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        gemm.GemmProblem((8192, 8192, 8192), FLOAT32, "NN"),
        attention.AttentionProblem((16, 16, 16, 1024, 1024, 128), FLOAT16),
        attention.Training((1, 16, 16, 16384, 16384, 128), FLOAT16, "causal"),
    ],
    ids=lambda problem: problem.ladder,
)
def test_the_largest_races_leave_room_for_the_context_in_3_gib(problem):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert problem.race().entries[0].seconds
    assert torch.cuda.max_memory_allocated() - before < 2.2 * 2**30
