"""The one source of hard sizes and values."""

import subprocess
import sys

import numpy as np
import pytest

from kernelsteps.measure import hard_cases
from kernelsteps.measure.hard_cases import Values

TABLES = hard_cases.PRODUCTS, hard_cases.LAYERS, hard_cases.ATTENTION, hard_cases.ROWS


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("tile", [8, 16, 32, 64, 128])
def test_every_loop_has_an_odd_and_an_even_number_of_tiles(table, tile):
    tile = max(tile, 32) if table is hard_cases.LAYERS else tile
    counts = {-(-shape[-1] // tile) for shape in table}
    assert {count % 2 for count in counts if count > 1} == {0, 1}


@pytest.mark.parametrize("multiple", [4, 8, 24, 128])
def test_a_limit_changes_its_own_axis_alone(multiple):
    shapes = hard_cases.fitted(hard_cases.PRODUCTS, (1, 1, multiple))
    assert {shape[:2] for shape in shapes} == {shape[:2] for shape in hard_cases.PRODUCTS}
    assert all(shape[2] % multiple == 0 for shape in shapes)
    assert {1, 2, 3} <= {shape[2] // multiple for shape in shapes}


def test_zeros_come_in_whole_blocks_and_a_whole_row():
    x = hard_cases.for_array(Values.ZERO_BLOCKS, (3, 96)).applied(np.ones((3, 96)))
    assert x.reshape(3, 3, 32).mean(-1).tolist() == [[0, 1, 1], [0, 0, 0], [1, 0, 1]]


def test_exercises_get_them_without_torch():
    code = "import sys, kernelsteps.course.exercises; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
