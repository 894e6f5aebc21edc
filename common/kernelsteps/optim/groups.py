"""A parameter group as it is saved: its format number, and a guard against other optimizers.

torch's optimizers load any dict that has the right number of parameters. They would take codes for
moments, and round float32 squares to float16 zeros. Whatever makes their loader itself refuse also
breaks torch's distributed savers. But each of them computes with `weight_decay` before it changes a
parameter, so a guarded group has that number inside a tuple, and their first step raises.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from kernelsteps.optim.options import SHARED_DEFAULTS, Options, foreign
from kernelsteps.primitives.scalars import is_whole

# The format number is in each group, since some of torch's savers keep nothing else.
PLAIN, GUARDED = 1, 2
_UNKNOWN_TO_TORCH = ("state_bits", "percentile_clipping", "max_unorm", "skip_zeros")


def require_format(me: str, saved: Mapping[str, Any]) -> None:
    """Refuse a saved group that another library wrote, or a later version."""
    if not is_whole(version := saved.get("format")) or version < PLAIN:
        raise ValueError(
            f"{me}: the saved state has no format number, so ks.optim did not write it"
        )
    if version > GUARDED:
        raise ValueError(
            f"{me}: the saved state has format {version}, and this version reads up to {GUARDED}: "
            "upgrade kernelsteps"
        )


def needs_guard(group: Options) -> bool:
    """Whether torch's optimizer of the same name would go on wrongly from this group's state."""
    if any(group.get(name) != SHARED_DEFAULTS[name] for name in _UNKNOWN_TO_TORCH):
        return True
    has_squares = "eps" in group  # which is added to their root
    return has_squares and any(parameter.dtype == torch.float16 for parameter in group["params"])


def guarded(group: Options) -> dict[str, Any]:
    """A copy of the group, with which only ks.optim can step."""
    return {**group, "weight_decay": (group["weight_decay"],), "format": GUARDED}


def opened(me: str, saved: Options, names: Collection[str]) -> dict[str, Any]:
    """A saved group without its guard, and without options that had no effect on its optimizer."""
    require_format(me, saved)
    unused = foreign(saved, names)
    group = {name: value for name, value in saved.items() if name not in unused}
    match group.get("weight_decay"):
        case [decay]:
            group["weight_decay"] = decay
    return group | {"format": PLAIN}
