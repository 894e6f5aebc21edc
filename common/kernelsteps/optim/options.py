"""Check a parameter group's options. A scheduler may change them, so every step does this."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypedDict

import torch

from kernelsteps.ops.optimizer_launch import HISTORY
from kernelsteps.primitives.scalars import flag, is_whole, number, whole
from kernelsteps.runtime.dtypes import FLOAT32

Options = Mapping[str, Any]
_LARGEST = torch.finfo(torch.float32).max


class Shared(TypedDict, total=False):
    """The keyword arguments that every optimizer takes."""

    state_bits: int
    block_wise: bool
    percentile_clipping: int
    max_unorm: float
    skip_zeros: bool
    paged: bool
    maximize: bool
    # torch's. The first two choose among its implementations, and mean nothing here.
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


SHARED_DEFAULTS = {
    "state_bits": 32,
    "block_wise": True,
    "percentile_clipping": HISTORY,
    "max_unorm": 0.0,
    "skip_zeros": False,
    "maximize": False,
}
_UNSUPPORTED = ("amsgrad", "centered", "capturable", "differentiable")
# A group may carry anything, such as a name or a scheduler's notes. These are not such things: they
# are options of one of our rules, of torch's or of bitsandbytes'.
_OPTIONS = frozenset(
    {
        *("betas", "eps", "decoupled_weight_decay", "alpha", "t_alpha", "t_beta3"),
        *("momentum", "dampening", "nesterov", "lr_decay", "initial_accumulator_value"),
        *("rho", "momentum_decay", "lambd", "t0", "etas", "step_sizes", "beta2_decay"),
        *("optim_bits", "is_paged", "min_8bit_size", "bias_correction", "adam_w_mode"),
    }
)
_OUR_NAMES = {"optim_bits": "state_bits", "is_paged": "paged"}


def _size(me: str, name: str, value: object) -> float:
    if isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1:
        value = value.item()
    size = number(me, name, value, FLOAT32)
    if not 0 <= size <= _LARGEST:
        raise ValueError(f"{me}: {name} is {size}, but must be finite and not negative")
    return size


def _betas(me: str, name: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{me}: {name} is {value!r}, but must be a tuple of numbers")
    betas = tuple(_size(me, f"{name}[{index}]", beta) for index, beta in enumerate(value))
    if any(beta >= 1 for beta in betas):
        raise ValueError(f"{me}: {name} is {value}, but each must be less than 1")
    return betas


def _bits(me: str, name: str, value: object) -> int:
    if not is_whole(value) or value not in (8, 32):
        raise ValueError(f"{me}: {name} is {value!r}, but must be 32 or 8")
    return value


def _steps(me: str, name: str, value: object) -> int | None:
    return None if value is None else whole(me, name, value, 1, 2**63 - 1)


# Every other option is a size.
_READERS: dict[str, Callable[[str, str, object], object]] = {
    "betas": _betas,
    "state_bits": _bits,
    "percentile_clipping": functools.partial(whole, least=1, most=HISTORY),
    "t_alpha": _steps,
    "t_beta3": _steps,
    **dict.fromkeys(("block_wise", "skip_zeros", "maximize", "nesterov"), flag),
    "decoupled_weight_decay": flag,
}


def foreign(group: Options, names: Collection[str]) -> list[str]:
    """The group's keys that are options of other optimizers, and not among these names."""
    return sorted(_OPTIONS.intersection(group).difference(names))


def listed(unknown: Collection[str]) -> str:
    """Names that are refused, for a message, each with our name for that option if we have one."""
    return ", ".join(
        f"{name} (here it is {_OUR_NAMES[name]})" if name in _OUR_NAMES else name
        for name in sorted(unknown)
    )


def checked(me: str, group: Options, names: Collection[str]) -> Options:
    """The group's options of these names, as plain Python values."""
    for name in _UNSUPPORTED:
        if group.get(name):
            raise ValueError(f"{me}: {name} is not supported: use torch.optim for that")
    if "paged" in group:
        raise ValueError(f"{me}: a group has `paged`, but that is for the whole optimizer")
    if unknown := foreign(group, names):
        raise TypeError(f"{me}: there is no argument {listed(unknown)}, but a group has that")
    if missing := [name for name in names if name not in group]:
        raise ValueError(f"{me}: a parameter group lacks {', '.join(missing)}")
    return {
        name: _READERS.get(name, _size)(me, name, group[name])
        for name in names
        if name not in _UNSUPPORTED
    }
