"""`ks.benchmark`: check a reader's own kernel, and race it beside a ladder and its peer."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kernelsteps.bench import examining, race_estimates, work
from kernelsteps.bench.check_shapes import checked_multiples, shared_multiples, small_shapes
from kernelsteps.bench.problem_arrays import ARGUMENTS
from kernelsteps.bench.readers_kernel import ReadersKernel
from kernelsteps.bench.report import plots
from kernelsteps.bench.report.standings import Standings
from kernelsteps.bench.run import within_reach
from kernelsteps.bench.suites import problems
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.results import Entry
from kernelsteps.measure.room import needs_room
from kernelsteps.ops.attention import ladder as attention_ladder
from kernelsteps.ops.ladders import LADDERS
from kernelsteps.primitives.rung import find
from kernelsteps.runtime import backends, dtypes
from kernelsteps.runtime.errors import message_alone
from kernelsteps.runtime.raw import RawKernel
from kernelsteps.sim.report import Counters


class Benchmark(Standings):
    """A reader's kernel that was right, beside the rungs. A notebook shows it as a table."""

    @property
    def yours(self) -> Entry:
        """The reader's entry."""
        return self.race.entries[-1]


@message_alone
def benchmark(
    launch: Callable[..., object],
    operation: str = "gemm",
    *,
    shape: Sequence[int] | None = None,
    dtype: object = None,
    rungs: Sequence[str] | None = None,
    ragged: bool = True,
    check_shapes: Sequence[Sequence[int]] | None = None,
    trans_b: bool = False,
    causal: bool = False,
    multiples: Mapping[str, int] | None = None,
) -> Benchmark:
    """Check your own kernel, and time it beside a ladder's `rungs` and their peer.

    `launch` starts a RawKernel on contiguous torch tensors, of which the last is the result:

    - "gemm": `launch(A, B, C)`, of (M, K), (K, N) and (M, N). With `trans_b`, B is (N, K).
    - "attention": `launch(Q, K, V, O)`, of (batch, heads, length, head size), perhaps `causal`.
    - "w4a16": `launch(x, W, y)`: x is (M, K), W the bytes of N rows of Q4_0, and y is (M, N).
    - "w4a8": the same, but x is the bytes of M rows of Q8_1, and y is float32.

    It runs in the simulator first, on small shapes and on hard values, and is then compared at the
    real `shape`. The small shapes are ragged, but for the limits in `multiples`, such as
    `{"K": 8}`. With `ragged=False` they are whole tiles of 128, and `check_shapes` replaces them. A
    mistake that the simulator can name raises KernelError, and a wrong result AssertionError.
    Without a GPU it counts the kernels and estimates their times, beside any stored ones.

    >>> import kernelsteps as ks
    >>> mine = ks.RawKernel('''extern "C" __global__ void mine(
    ...     const float* A, const float* B, float* C, int N, int K) {
    ...   int row = blockIdx.y, col = blockIdx.x * 32 + threadIdx.x;
    ...   if (col >= N) return;
    ...   float sum = 0;
    ...   for (int k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + col];
    ...   C[row * N + col] = sum;
    ... }''', "mine")
    >>> def launch(A, B, C):
    ...     (M, K), N = A.shape, C.shape[1]
    ...     mine(((N + 31) // 32, M), (32,), (A, B, C, N, K))
    >>> ks.benchmark(launch, shape=(64, 64, 64), rungs=["gemm_naive"]).yours.kernel
    'mine (yours)'
    """
    if not isinstance(operation, str) or operation not in ARGUMENTS:
        raise ValueError(
            f"benchmark: operation is {operation!r}, but must be one of {', '.join(ARGUMENTS)}"
        )
    _require_function(launch, ARGUMENTS[operation])
    _require_flags(operation, ragged=ragged, trans_b=trans_b, causal=causal)
    problem = _problem(operation, dtype, shape)
    problem = replace(problem, layout="causal") if causal else problem
    names = _rungs(problem, rungs)
    work.require_room("benchmark", problem, names)
    own = replace(problem, layout="NT" if trans_b else "NN") if operation == "gemm" else problem
    mine = ReadersKernel(launch, own)

    limits = {} if multiples is None else checked_multiples(own, multiples)
    if check_shapes is None:
        small = small_shapes(own, ragged, limits)
        limits = limits if ragged else shared_multiples(own, small)
    elif limits:
        raise ValueError("benchmark: multiples and check_shapes both choose shapes: leave one out")
    elif isinstance(check_shapes, Sequence) and check_shapes:
        small = [_check_shape(own, one) for one in check_shapes]
    else:
        raise ValueError(f"benchmark: check_shapes is {check_shapes!r}, but must list some shapes")
    examining.at_small_shapes(mine, small, limits if ragged and check_shapes is None else None)
    dry_run = mine.dry_run()
    reports = [report for _, report in dry_run]
    name = " + ".join(dict.fromkeys(report.kernel for report in reports)) + plots.YOURS
    covered = examining.covered(mine, small, limits)

    estimated = None
    if backends.backend() == "sim":
        compared = examining.at_real_shape(
            mine, dry_run, small[0] if check_shapes is None else None
        )
        counts = dict(Counters(report.counters for report in reports))
        entries = [_counted(problem, rung) for rung in names]
        entries.append(Entry(kernel=name, status="ok", counts=counts))
        race, card = problem.counted(entries), backends.card().name
        estimates = race_estimates.of_rungs(problem, names).entries
        yours = race_estimates.of_function(name, mine.prepared())
        estimated = race_estimates.race(problem, [*estimates, yours])
        notes = [f"{covered}, {compared}.", "A large grid's counts are scaled up from two blocks."]
    else:
        card = measuring_card().name
        # It is judged before the race takes any memory, and its errors reach the reader whole.
        verdict = needs_room(examining.require_right)(mine, own.shape)
        race = problem.race(names, lambda sets: [mine.candidate(name, sets, verdict)])
        notes = [f"{covered}, and at this size on the GPU."]
    if own.layout != problem.layout:
        notes.append(
            f"Its layout is {own.layout}, and the others have their own, {problem.layout}."
        )
    return Benchmark(race, card, tuple(notes), estimated)


def _require_function(launch: object, arrays: Sequence[str]) -> None:
    wanted = f"must be a function of ({', '.join(arrays)}) that launches your kernel on them"
    if isinstance(launch, RawKernel) or not callable(launch):
        raise TypeError(f"benchmark: launch is of type {type(launch).__name__}, but {wanted}")
    try:
        signature = inspect.signature(launch)
    except ValueError:  # a built-in does not say
        return
    try:
        signature.bind(*arrays)
    except TypeError:
        raise TypeError(f"benchmark: launch takes {signature}, but {wanted}") from None


def _require_flags(operation: str, **flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"benchmark: {name} is {value!r}, but must be True or False")
    for name, owner in (("trans_b", "gemm"), ("causal", "attention")):
        if flags[name] and operation != owner:
            raise ValueError(f"benchmark: {name} is for {owner}, and operation is {operation!r}")


def _problem(operation: str, dtype: object, shape: object, argument: str = "") -> Problem:
    """Without a type, that of the ladder's first rung."""
    ladder, caller = LADDERS[operation], f"benchmark: in {argument}" if argument else "benchmark"
    element = problems.usual_type(ladder[0]) if dtype is None else dtypes.parse(caller, dtype)
    if not (first := next((rung for rung in ladder if element in rung.types), None)):
        types = list(dict.fromkeys(one for rung in ladder for one in rung.types))
        types = [one for one in types if one not in dtypes.FP8]
        raise TypeError(
            f"{caller}: dtype is {element}, but {operation} takes {dtypes.listed(types)}"
        )
    return problems.for_rungs(caller, [first.name], element, shape, counted=False)


def _check_shape(own: Problem, given: object) -> tuple[int, ...]:
    problem = _problem(own.ladder, own.dtype, () if given is None else given, "check_shapes")
    work.require_room("benchmark: in check_shapes", problem)
    return problem.shape


def _rungs(problem: Problem, given: object) -> tuple[str, ...]:
    """Unless told, all that take the type and are meant for such a shape."""
    ladder = LADDERS[problem.ladder]
    if given is None:
        suited = [rung for rung in ladder if problem.dtype in rung.types]
        if problem.ladder == "attention" and problem.dtype != dtypes.FLOAT32:
            decoding = problem.shape[3] <= attention_ladder.DECODE_QUERIES
            few = attention_ladder.MMA, attention_ladder.DECODE
            many = [r for r in attention_ladder.LADDER if not (r.stores_scores or r is few[1])]
            suited = [*(few if decoding else many)]
        return within_reach((rung.name for rung in suited), problem.shape[0])
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise TypeError(f"benchmark: rungs is {given!r}, but must be a list of rungs' names")
    for rung in (find("benchmark", name, ladder) for name in given):
        if reason := rung.refuses_type(problem.dtype):
            raise TypeError(f"benchmark: {reason}")
    return tuple(dict.fromkeys(given))


def _counted(problem: Problem, rung: str) -> Entry:
    return Entry(kernel=rung, status="ok", counts=dict(work.of_rung(problem, rung).counters))
