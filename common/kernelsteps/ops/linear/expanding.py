"""When it is faster to expand the weights to 16 bits for a dense GEMM than to decode them in one.

A kernel that decodes in its loop loses a share of the whole product's time, since it decodes each
weight again for every tile of tokens. Expanding costs the same for any number of tokens.
"""

from kernelsteps.ops.linear.layer import Shape
from kernelsteps.runtime.cards import Card

# From the stored results of an H100.
_FLOPS_AN_SM = 5.8e12  # of a dense 16-bit GEMM
_COPYING = 0.9  # the share of the memory's peak bandwidth that a copy reaches
_LAUNCH_SECONDS = 2e-6


def pays(shape: Shape, bits: float, efficiency: float, card: Card) -> bool:
    """On Hopper, for weights of so many bits whose own kernel has this share of a GEMM's speed."""
    m, n, k = shape
    dense = 2 * m * n * k / (_FLOPS_AN_SM * card.multiprocessors)
    expanding = n * k * (bits / 8 + 2) / (_COPYING * card.bandwidth) + _LAUNCH_SECONDS
    return expanding + dense < dense / efficiency
