"""Views agree with NumPy about which memory they cover."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.views import collapse, stacks

BASE = np.arange(3 * 4 * 5 * 6, dtype=np.int32).reshape(3, 4, 5, 6)
many = settings(max_examples=200)


@st.composite
def arrays(draw):
    part = BASE[tuple(draw(st.just(slice(None)) | st.slices(n)) for n in BASE.shape)]
    return part.transpose(draw(st.just(range(4)) | st.permutations(range(4))))


def view(array):
    return describe("test", "x", array).view


def values(view):
    return view.as_numpy().view(np.int32)


@many
@given(arrays(), arrays())
def test_overlap_means_a_shared_element(a, b):
    assert view(a).overlaps(view(b)) == bool(np.intersect1d(a, b).size)
    assert not view(a).overlaps_itself()


@many
@given(arrays().filter(np.size))
def test_span_and_collapse(a):
    assert view(a).span == (
        BASE.ctypes.data + 4 * int(a.min()),
        BASE.ctypes.data + 4 * int(a.max() + 1),
    )
    assert view(a).is_contiguous == a.flags.c_contiguous
    assert values(collapse(view(a))[0]).ravel().tolist() == a.ravel().tolist()


@many
@given(arrays().filter(np.size))
def test_stacks_pair_every_matrix_with_its_own(a):
    copy = np.full(a.shape, -1, np.int32)
    for source, target in stacks(view(a), view(copy)):
        values(target)[...] = values(source)
    assert np.array_equal(copy, a)


def test_evenly_spaced_batches_are_one_stack():
    assert [stack.shape for (stack,) in stacks(view(BASE))] == [(12, 5, 6)]
