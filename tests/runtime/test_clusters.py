"""How many clusters a card holds, against a count over its groups of SMs."""

import dataclasses
import itertools

import pytest

from kernelsteps.runtime.clusters import clusters_at_once
from tests.support import H100


@pytest.mark.parametrize("size", range(1, 9))
def test_another_card_holds_so_many_however_its_sms_are_grouped(size):
    card = dataclasses.replace(H100, multiprocessors=114)
    layouts = itertools.combinations_with_replacement(range(0, 19, 2), 8)
    fewest = min(sum(sms // size for sms in one) for one in layouts if sum(one) == 114)
    assert 0.75 * fewest <= clusters_at_once(size, card) <= fewest


def test_clusters_of_four_leave_twelve_of_an_h100s_sms_over():
    assert [size * clusters_at_once(size, H100) for size in (1, 2, 4)] == [132, 132, 120]
