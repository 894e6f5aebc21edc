"""The small shapes at which `ks.benchmark` checks a kernel, within the limits that it is told."""

import math
from collections.abc import Mapping, Sequence

from kernelsteps.measure import hard_cases
from kernelsteps.measure.hard_cases import Shape
from kernelsteps.measure.problem import Problem
from kernelsteps.quant.ggml import Q4_0

_TILE = 128
_FEW_TOKENS = 37  # a kernel for a small batch is tried on no more
_LARGEST_MULTIPLE = 1024  # beyond which the shapes are no longer small


def axes(problem: Problem) -> dict[str, int]:
    """Those that a kernel may tile, with their places in a shape. Its loop runs along the last."""
    return {"queries": 3, "keys": 4} if problem.ladder == "attention" else {"M": 0, "N": 1, "K": 2}


def depth(problem: Problem, shape: Shape) -> int:
    """The length of a kernel's loop at this shape: K, or the keys."""
    return shape[max(axes(problem).values())]


def checked_multiples(problem: Problem, given: object) -> dict[str, int]:
    """The argument `multiples`, which the problem's own shape must meet."""
    known = axes(problem)
    if not isinstance(given, Mapping):
        example = {list(known)[-1]: 8}
        raise TypeError(f"benchmark: multiples is {given!r}, but must be a dict such as {example}")
    for name, multiple in given.items():
        if name not in known:
            raise ValueError(
                f"benchmark: multiples names {name!r}, but the axes of {problem.ladder} are "
                f"{hard_cases.listed(list(known))}"
            )
        if type(multiple) is not int or not 1 <= multiple <= _LARGEST_MULTIPLE:
            raise ValueError(
                f"benchmark: multiples gives {name} {multiple!r}, but must give it a whole number "
                f"from 1 to {_LARGEST_MULTIPLE}"
            )
        if (size := problem.shape[known[name]]) % multiple:
            raise ValueError(
                f"benchmark: shape has {name} = {size}, but multiples says that {name} must be a "
                f"multiple of {multiple}"
            )
    return dict(given)


def _tiles(problem: Problem) -> dict[str, int]:
    """The multiples that `ragged=False` stands for. A tile of 256 may be used where it fits."""
    if problem.ladder == "attention":
        return {"queries": _TILE if problem.shape[3] > 1 else 1, "keys": _TILE}
    m, n, k = (_TILE if size % (2 * _TILE) else 2 * _TILE for size in problem.shape)
    if problem.is_layer:
        return {"M": min(problem.shape[0], _TILE), "N": _TILE, "K": k}
    return {"M": m, "N": n, "K": _TILE}


def _in_tiles(problem: Problem, multiples: Mapping[str, int]) -> list[Shape]:
    """One, two and three tiles along each axis."""
    tiles = [math.lcm(tile, multiples.get(name, 1)) for name, tile in _tiles(problem).items()]
    if problem.ladder == "attention":
        q, k = tiles
        return [(2, 2, q, k), (1, 1, 2 * q, 2 * k), (1, 1, q, 3 * k)]
    m, n, k = tiles
    if problem.is_layer:
        return [(m, 2 * n, k), (m, n, 3 * k), (m, n, 4 * k)]
    return [(m, 2 * n, k), (2 * m, n, 2 * k), (m, n, 3 * k)]


def _ragged(problem: Problem, multiples: Mapping[str, int]) -> list[Shape]:
    steps = [multiples.get(name, 1) for name in axes(problem)]
    if problem.ladder == "attention":
        if problem.shape[3] == problem.shape[4]:
            steps = [math.lcm(*steps)] * 2
        return hard_cases.fitted(hard_cases.ATTENTION, [1, 1, *steps])
    if not problem.is_layer:
        return hard_cases.fitted(hard_cases.PRODUCTS, steps)
    most = max(problem.shape[0], _FEW_TOKENS)
    shapes = [(min(m, most), n, k) for m, n, k in hard_cases.LAYERS]
    return hard_cases.fitted(shapes, [*steps[:2], math.lcm(steps[2], Q4_0.block_size)])


def _like(problem: Problem, sizes: Shape) -> Shape:
    """A whole shape, which keeps what a kernel may fairly be written for."""
    if problem.ladder == "attention":
        _, heads, kv_heads, queries, keys, dim = problem.shape
        batch, own, q, k = sizes
        q = k if queries == keys else q if queries > 1 else 1
        if problem.layout == "causal" and queries < keys:  # so that each query still sees a key
            k *= -(-q // k)
        return batch, own * heads // kv_heads, own, q, k, dim
    return (1, *sizes[1:]) if problem.is_layer and problem.shape[0] == 1 else sizes


def small_shapes(problem: Problem, ragged: bool, multiples: Mapping[str, int]) -> list[Shape]:
    """For the simulator. Unless they are `ragged`, tiles of up to 128 divide them.

    They keep what a kernel may fairly be written for: a single token or query, the head size, the
    heads that share a key, as many queries as keys, and a causal mask that leaves no row empty.
    """
    found = _ragged(problem, multiples) if ragged else _in_tiles(problem, multiples)
    return list(dict.fromkeys(_like(problem, sizes) for sizes in found))


def shared_multiples(problem: Problem, shapes: Sequence[Shape]) -> dict[str, int]:
    """For each axis, the largest number that divides it in all these shapes."""
    places = axes(problem).items()
    return {name: math.gcd(*(shape[place] for shape in shapes)) for name, place in places}


def whole_tiles(problem: Problem, shape: Shape) -> Shape:
    """This small shape, rounded up to those that `ragged=False` allows."""
    sizes = list(shape)
    for name, tile in _tiles(problem).items():
        place = axes(problem)[name]
        sizes[place] = -(-sizes[place] // tile) * tile
    return tuple(sizes)


def at_full_depth(problem: Problem, shape: Shape) -> Shape | None:
    """This small shape with the problem's own K, or keys. None if the queries would grow too."""
    if problem.ladder == "attention" and problem.shape[3] == problem.shape[4]:
        return None
    place = max(axes(problem).values())
    return (*shape[:place], problem.shape[place], *shape[place + 1 :])


def at_full_width(problem: Problem, shape: Shape) -> list[Shape]:
    """This small shape with the real sizes of some of the result's axes, and last of them all."""
    real = problem.shape
    if problem.ladder == "attention":
        keys_follow = real[3] == real[4] or problem.layout == "causal"
        groups = [{0, 1, 2}, {3, 4} if keys_follow else {3}]
    else:
        groups = [{0}, {1}]
    found = (
        tuple(real[place] if place in group else size for place, size in enumerate(shape))
        for group in (*groups, groups[0] | groups[1])
    )
    return list(dict.fromkeys(found))
