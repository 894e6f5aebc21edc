"""Likely attempts at step 7's exercises."""

import re

import pytest

from kernelsteps.runtime import disassembler
from kernelsteps.runtime.errors import SetupError
from tests.course.exercises.attempts import attempt

OVERRUN, WRONG, SLOW = "access out of bounds", "wrong output", "too slow"
FENCE = "missing fence"
EARLY, RACE, DEADLOCK = "asynchronous data used before its wait", "data race", "deadlock"
WAIT, REQUEST = "cp_async_wait<kStages - 2>();", "request(step + kStages - 1);"
ARRIVE = "if (lane_index() == 0) empty[ring.slot].arrive();"
RELEASE = f"__syncwarp();\n      {ARRIVE}"
WEIGH = "weigh(before, step - 1);"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("gram_overlap", "row < rows", "true", OVERRUN),
        ("gram_overlap", WAIT, "cp_async_wait<1>();", EARLY),
        ("gram_overlap", "__syncthreads();", "", RACE),
        ("gram_overlap", REQUEST, f"{REQUEST} cp_async_wait<0>();", SLOW),
        ("gram_overlap", "kStages = 2", "kStages = 4", ""),
        ("gram_overlap", REQUEST, f"if ((step + 1) * kRows < rows) {REQUEST}", ""),
        ("ring_tail", " && col < N", "", OVERRUN),
        ("ring_tail", WAIT, "cp_async_wait<0>();", SLOW),
        ("ring_tail", "if (step < steps) {", "{", SLOW),
        ("tma_transpose", "full.wait(0);", "__syncthreads();", EARLY),
        ("tma_transpose", "full.wait(0);", "full.wait(1);", EARLY),
        ("tma_transpose", "full.init(1)", "full.init(kThreads)", DEADLOCK),
        ("tma_transpose", "sizeof(box)", "2 * sizeof(box)", DEADLOCK),
        ("tma_transpose", "0, top, left", "0, left, top", WRONG),
        ("tma_transpose", "__syncthreads();", "", RACE),
        ("stage_release", "lane_index() == 0) empty", "threadIdx.x == 0) empty", DEADLOCK),
        ("tma_transpose", "publish_mbarriers();", "// publish_mbarriers();", FENCE),
        (
            "tma_transpose",
            "full.init(1);\n    publish_mbarriers();",
            "publish_mbarriers(); full.init(1);",
            FENCE,
        ),
        ("stage_release", RELEASE, ARRIVE, RACE),
        ("stage_release", RELEASE, f"{ARRIVE}\n__syncwarp();", RACE),
        (
            "stage_release",
            RELEASE,
            "if (lane_index() == 31) {\nempty[ring.slot].arrive();\n}",
            RACE,
        ),
        ("stage_release", "__syncwarp();", 'asm volatile("bar.sync 1, 64;" ::: "memory");', ""),
        ("wgmma_decode", "wgmma_begin();", "", FENCE),
        ("wgmma_decode", "if (row >= rows) return 0;", "", OVERRUN),
        (
            "wgmma_decode",
            "(row + 8, k), decode(row, k + 8)",
            "(row, k + 8), decode(row + 8, k)",
            WRONG,
        ),
        ("wgmma_decode", "wgmma_finish(sums);", "", EARLY),
        ("wgmma_decode", "wgmma_commit();", "", EARLY),
        ("exp_overlap", WEIGH, "weigh(scores, step - 1);", EARLY),
        ("exp_overlap", WEIGH, "weigh(before, step);", WRONG),
        ("exp_overlap", WEIGH, f"wgmma_finish(scores); {WEIGH}", SLOW),
        ("exp_overlap", "weigh(scores, steps - 1);", "", WRONG),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason


def test_without_a_disassembler_the_other_goals_decide(monkeypatch):
    def refuse(_):
        raise SetupError("no disassembler")

    monkeypatch.setattr(disassembler, "with_encodings", refuse)
    outcome = attempt("gram_overlap")
    assert (outcome.state, "not judged. no disassembler" in outcome.evidence) == ("passed", True)


def test_a_ring_passes_with_a_margin():
    speedup, goal = re.search(
        r"came: (\S+), and the goal is (\S+)", attempt("gram_overlap").evidence
    ).groups()
    assert float(speedup) > 1.15 * float(goal)


def test_a_copy_that_nobody_uses_is_in_flight_and_saves_no_time():
    spare = "__shared__ float spare[256]; cp_async(&spare[threadIdx.x], X, false);"
    outcome = attempt("gram_overlap", (REQUEST, f"{REQUEST} cp_async_wait<0>(); {spare}"))
    assert (outcome.reason, "no copy in flight: 0," in outcome.evidence) == (SLOW, True)


def test_a_ring_may_request_first_and_meet_twice():
    old = f"{WAIT}\n    __syncthreads();\n    {REQUEST}"
    new = f"__syncthreads(); {REQUEST} cp_async_wait<1>(); __syncthreads();"
    assert attempt("gram_overlap", (old, new)).state == "passed"


def test_the_last_step_may_wait_for_everything():
    skip = "cp_async_commit();", "if (step < steps) cp_async_commit();"
    drain = WAIT, f"if (step == steps - 1) cp_async_wait<0>(); else {WAIT}"
    assert attempt("ring_tail", skip, drain).state == "passed"


def test_every_consumer_may_arrive():
    changes = ("init(kConsumerWarps)", "init(kRows)"), (RELEASE, "empty[ring.slot].arrive();")
    assert attempt("stage_release", *changes).state == "passed"


def test_two_sets_of_scores_may_take_turns():
    old = f"""memcpy(before, scores, sizeof(Scores));
    start(scores, step);
    {WEIGH}
    wgmma_finish(scores);"""
    new = """start(other, step); weigh(scores, step - 1); wgmma_finish(other);
    if (++step == steps) { memcpy(scores, other, sizeof(Scores)); break; }
    start(scores, step); weigh(other, step - 1); wgmma_finish(scores);"""
    assert attempt("exp_overlap", (old, new), (", before;", ", other = {};")).state == "passed"


@pytest.mark.parametrize(("body", "reason"), [(RELEASE, ""), (ARRIVE, RACE)])
def test_a_release_may_be_a_lambda(body, reason):
    define = "float sum = 0;", f"const auto release = [&] {{\n{body}\n}};\nfloat sum = 0;"
    assert attempt("stage_release", (RELEASE, "release();"), define).reason == reason
