"""How many clusters of blocks a Hopper card can run at the same time.

A card's SMs come in groups (GPCs) of unequal sizes, and a cluster's blocks must all be in one
group. So clusters of more than two blocks leave some SMs over.
"""

from kernelsteps.runtime.cards import Card

# For each size of cluster, what the driver reports for the H100 SXM and the H200.
_CLUSTERS_ON_132_SMS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
_MOST_GROUPS = 8  # on any Hopper card


def clusters_at_once(size: int, card: Card) -> int:
    """For clusters of `size` blocks, from 1 to 8, of which each has an SM to itself.

    The groups of other cards are not known, so they get the count for the worst case.
    """
    if card.multiprocessors == _CLUSTERS_ON_132_SMS[1]:
        return _CLUSTERS_ON_132_SMS[size]
    left_over = _MOST_GROUPS * (size - 2 + size % 2)  # a group's SMs come in pairs
    return max((card.multiprocessors - left_over) // size, 1)
