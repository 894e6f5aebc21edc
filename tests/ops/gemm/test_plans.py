"""The plans that the cost formula picks for gemm_any_shape."""

import dataclasses
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelsteps.bench.suites import gemm_draw
from kernelsteps.ops.gemm import any_shape, plans
from kernelsteps.ops.gemm.plans import Operands
from kernelsteps.ops.gemm.tilings import TilingProblem
from tests.support import H100

OPERANDS = [
    Operands(*layouts, *epilogue)
    for layouts in itertools.product((True, False), repeat=2)
    for epilogue in ((True, False), (False, False), (False, True))
]
SIZES = st.integers(0, 22).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


def best(m, n, k, card=H100):
    return plans.best(TilingProblem(1, m, n, 2 * k, True), Operands(), card)


def blocks(plan):
    return plan.sharing.workers * plan.schedule.cluster_m * plan.schedule.cluster_n


@given(SIZES, SIZES, SIZES, st.integers(1, 9), st.sampled_from(OPERANDS), st.integers(8, 144))
def test_any_plan_covers_the_product_in_one_wave_of_blocks(m, n, k, batches, operands, sms):
    card = dataclasses.replace(H100, multiprocessors=sms)
    plan = plans.best(TilingProblem(batches, m, n, 2 * k, True), operands, card)
    schedule, (steps, whole, shared, sharers, workers) = plan.schedule, plan.sharing
    rows, cols = (n, m) if schedule.swapped else (m, n)
    assert (
        0 <= plan.tiles_m * schedule.cluster_m * schedule.m - rows < schedule.cluster_m * schedule.m
    )
    assert (
        0 <= plan.tiles_n * schedule.cluster_n * schedule.n - cols < schedule.cluster_n * schedule.n
    )
    assert whole + shared == batches * plan.tiles_m * plan.tiles_n
    assert blocks(plan) <= sms
    assert workers <= max(whole, sharers)  # a block without a piece would wait for ever
    assert not shared or shared < sharers <= min(workers, shared * steps)
    assert shared * steps * sharers < 2**32
    assert operands.transposable or not schedule.swapped or schedule.parts > 1
    assert not (operands.scaled and schedule.swapped)


@pytest.mark.thorough
def test_a_thousand_random_shapes_need_at_most_40_variants():
    tiles = {best(*shape).schedule[:3] for shape in itertools.islice(gemm_draw.shapes(1), 1000)}
    assert len(tiles) < 40  # gemm_cluster's largest tile is one more


@given(st.integers(1, 2**31), st.integers(0, 2**31 - 1))
def test_a_reciprocal_divides_exactly(value, n):
    _, reciprocal, shift = any_shape.divisor(value)
    assert reciprocal < 2**32
    for one in (n, max(n - n % value - 1, 0), 2**31 - 1):
        assert one * reciprocal >> shift == one // value


def test_few_tiles_with_a_long_k_are_divided_in_a_cluster():
    assert best(24, 768, 7872).schedule.parts >= 4


def test_rows_just_past_a_tiles_edge_waste_little():
    for m in (129, 139, 258, 520):
        plan = best(m, 12288, 8192)
        schedule = plan.schedule
        covered = (
            plan.tiles_m
            * schedule.cluster_m
            * schedule.m
            * plan.tiles_n
            * schedule.cluster_n
            * schedule.n
        )
        assert covered < 1.3 * m * 12288, m


def test_a_ragged_wave_is_shared_only_if_k_is_long():
    schedule, work = plans.Schedule(128, 256, last_wave=plans.EVENLY), (1, 128 * 10, 256 * 15)

    def gain(k):
        problem = TilingProblem(*work, 2 * k, True)
        whole, shared = (
            plans.microseconds(plans.planned(one, problem, H100), problem, H100)
            for one in (schedule._replace(last_wave=plans.WHOLE), schedule)
        )
        return whole - shared

    assert gain(16384) > 0 > gain(448)


def test_faster_memory_shortens_only_what_waits_for_it():
    def speedup(m):
        work = TilingProblem(1, m, 8192, 16384, True)
        slow, fast = (
            plans.costs(work, Operands(), dataclasses.replace(H100, bandwidth=rate)).min()
            for rate in (3e12, 4.5e12)
        )
        return slow / fast

    assert speedup(16) > 1.3
    assert speedup(8192) == pytest.approx(1, abs=0.01)
