"""The forms of attention: batches of heads, and sequences that are packed end to end."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.definitions.drawing import offsets
from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.forms import Form, Given, Rule
from kernelsteps.definitions.slots import Slot
from kernelsteps.measure import attention_reference
from kernelsteps.ops.attention.api import flash_attention

_MASKS = {"no mask": False, "causal": True, "causal from the top left": "top_left"}
_WANTED = {"...0": 2, "...1": 1, "H": 4, "G": 2, "L": 37, "S": 67, "D": 64, "N": 4}


def _rules(slots: Sequence[Slot], _: Sequence[float]) -> Sequence[Rule]:
    has_lse = len(slots[-1].entries or ()) < len(slots[0].entries or ())
    bases = {", lse to base 2": 2.0, ", lse to base e": math.e} if has_lse else {"": math.e}
    pairs = itertools.product(_MASKS.items(), bases.items())
    return [Rule(a + b, {"causal": mask, "base": base}) for (a, mask), (b, base) in pairs]


def _scale(given: Given) -> float:
    last = given.values[-1]
    return float(given.values[0].shape[-1] ** -0.5 if isinstance(last, Tensor) else last)


def _outputs(given: Given, o: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    return (o, lse / math.log(given.options["base"])) if given.outputs[1:] else (o,)


def _ours(given: Given, packed: bool) -> Callable[[], Any]:
    options = {"softmax_scale": _scale(given), "causal": given.options["causal"]}
    if packed:
        options |= {"cu_seqlens_q": given.values[3].int(), "cu_seqlens_k": given.values[4].int()}

    def call() -> Any:
        o, lse = flash_attention(*given.values[:3], return_lse=True, kernel=given.kernel, **options)
        return _outputs(given, o, lse.T if packed else lse)

    return call


def _attend(given: Given, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    scaled = q.double() * (_scale(given) * q.shape[-1] ** 0.5)
    o, lse = attention_reference.reference(scaled[None], k[None], v[None], given.options["causal"])
    return o[0], lse[0]


def _exact(given: Given) -> Any:
    return _outputs(given, *_attend(given, *given.values[:3]))


def _exact_packed(given: Given) -> Any:
    q, k, v = (x.transpose(0, 1) for x in given.values[:3])
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in given.values[3:5])
    parts = [_attend(given, q[:, i], k[:, j], v[:, j]) for i, j in zip(*spans, strict=True)]
    o, lse = (torch.cat(part, 1).transpose(0, 1) for part in zip(*parts, strict=True))
    return _outputs(given, o, lse)


def _with_scale(values: list[Any], sizes: Sizes) -> None:
    """Not the usual one, so that a kernel that ignores it is found out."""
    if not isinstance(values[-1], Tensor):
        values[-1] = 1.25 / math.sqrt(sizes["D"] or 1)


def _with_offsets(values: list[Any], sizes: Sizes) -> None:
    _with_scale(values, sizes)
    for index, total in ((3, sizes["L"]), (4, sizes["S"])):
        values[index] = offsets(sizes["N"], total).to(values[index])


def _form(text: str, needs: Sequence[str], packed: bool = False) -> Form:
    return Form(
        op_types=("attention", "gqa_ragged") if packed else ("attention",),
        text=text,
        ladder="attention",
        prepare=functools.partial(_ours, packed=packed),
        exact=_exact_packed if packed else _exact,
        rules=_rules,
        wanted=_WANTED,
        needs=[*needs, "L <= S"],
        shape_inputs=_with_offsets if packed else _with_scale,
    )


FORMS = (
    _form(
        "float[... H L D] float[... G S D] float[... G S D] float? "
        "-> float[... H L D] float32[... H L]?",
        ["H % G == 0"],
    ),
    _form("float[L D] float[S D] float[S D] float? -> float[L D] float32[L]?", []),
    _form(
        "float[L H D] float[S G D] float[S G D] int[N] int[N] float? -> float[L H D] float32[L H]?",
        ["H % G == 0", "N >= 2"],
        packed=True,
    ),
)
