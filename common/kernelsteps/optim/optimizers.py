"""The seven optimizers: their arguments, and the numbers that their rules need."""

import math
from typing import TYPE_CHECKING

from torch.optim.optimizer import ParamsT

from kernelsteps.ops.optimizer_launch import Numbers
from kernelsteps.optim.base import Optimizer, UpdateRule
from kernelsteps.optim.options import Options, Shared
from kernelsteps.optim.state import Moment

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MEAN, _SQUARES = Moment("exp_avg"), Moment("exp_avg_sq", squares=True)
_MOMENTUM = Moment("momentum_buffer")


def _require_betas(me: str, options: Options, count: int) -> None:
    if len(options["betas"]) != count:
        raise ValueError(f"{me}: betas is {options['betas']}, but must be {count} numbers")


def _require_shares(me: str, options: Options, *names: str) -> None:
    for name in names:
        if options[name] > 1:
            raise ValueError(f"{me}: {name} is {options[name]}, but must be from 0 to 1")


def _averages(options: Options, betas: tuple[float, ...], step: int) -> Numbers:
    """Adam's. After t steps, the weights in an average that began at 0 add up to 1 - beta^t."""
    return Numbers(
        rate=options["lr"],
        keep=betas,
        take=tuple(1 - beta for beta in betas),
        unbias_mean=1 / (1 - betas[0] ** step),
        unbias_root=1 / math.sqrt(1 - betas[1] ** step),
        eps=options["eps"],
    )


class Adam(Optimizer):
    """torch.optim.Adam: the gradients' average, over the root of their squares' average.

    Weight decay joins the gradient. Parameters are float32, float16 or bfloat16.

    >>> import torch, kernelsteps as ks
    >>> p = torch.zeros(4096, requires_grad=True)
    >>> optimizer = ks.optim.Adam([p], lr=0.5, state_bits=8)
    >>> p.sum().backward()
    >>> optimizer.step()
    >>> round(p[0].item(), 5), optimizer.state[p]["exp_avg"].dtype
    (-0.5, torch.uint8)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **shared: "Unpack[Shared]",
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        more = {"amsgrad": amsgrad, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, own | more, shared)

    def _rule(self, options: Options) -> UpdateRule:
        _require_betas(self._me, options, 2)
        return UpdateRule("Adam", (_MEAN, _SQUARES))

    def _numbers(self, options: Options, step: int) -> Numbers:
        return _averages(options, options["betas"], step)


class AdamW(Adam):
    """torch.optim.AdamW: Adam, after the parameter is multiplied by 1 - lr * weight_decay."""

    _decoupled = True  # even after it has loaded Adam's options

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **shared: "Unpack[Shared]",
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **shared
        )


class AdEMAMix(Optimizer):
    """AdamW, with `alpha` times a second and far slower average added to the first.

    `t_alpha` and `t_beta3` are the steps over which alpha and the third beta rise to their values.
    """

    _decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **shared: "Unpack[Shared]",
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        more = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(params, own | more, shared)

    def _rule(self, options: Options) -> UpdateRule:
        _require_betas(self._me, options, 3)
        return UpdateRule("AdEMAMix", (_MEAN, _SQUARES, Moment("exp_avg_slow")))

    def _numbers(self, options: Options, step: int) -> Numbers:
        fast, second, slow = options["betas"]
        if step < (options["t_beta3"] or 0) and fast < slow:
            # The average's half-life, which goes as 1 / ln(beta), grows evenly from the fast one's.
            share, first = step / options["t_beta3"], 1 / math.log(fast) if fast else 0
            slow = math.exp(1 / ((1 - share) * first + share / math.log(slow)))
        alpha = options["alpha"] * min(step / (options["t_alpha"] or 1), 1)
        return _averages(options, (fast, second, slow), step)._replace(extra=alpha)


class Lion(Optimizer):
    """The sign of a mix of the gradient and its average. Weight decay is as AdamW's.

    The first beta is the average's share in that mix, and the second its share in the next average.
    """

    _decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **shared: "Unpack[Shared]",
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, shared)

    def _rule(self, options: Options) -> UpdateRule:
        _require_betas(self._me, options, 2)
        return UpdateRule("Lion", (_MEAN,))

    def _numbers(self, options: Options, step: int) -> Numbers:
        mix, beta = options["betas"]
        return Numbers(options["lr"], keep=(beta,), take=(1 - beta,), extra=mix)


class SGD(Optimizer):
    """torch.optim.SGD: the gradient, or with `momentum` a fading sum of the gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **shared: "Unpack[Shared]",
    ) -> None:
        own = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, own | {"weight_decay": weight_decay, "nesterov": nesterov}, shared)

    def _rule(self, options: Options) -> UpdateRule:
        _require_shares(self._me, options, "momentum", "dampening")
        if options["nesterov"] and (options["dampening"] or not options["momentum"]):
            raise ValueError(f"{self._me}: nesterov needs a momentum above 0, and no dampening")
        if options["momentum"]:
            return UpdateRule("Momentum", (_MOMENTUM,))
        return UpdateRule("Descent", ())

    def _numbers(self, options: Options, step: int) -> Numbers:
        momentum, take = options["momentum"], 1 if step == 1 else 1 - options["dampening"]
        return Numbers(options["lr"], (momentum,), (take,), extra=momentum * options["nesterov"])


class RMSprop(Optimizer):
    """torch.optim.RMSprop: the gradient, over the root of its squares' average."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **shared: "Unpack[Shared]",
    ) -> None:
        own = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own | {"momentum": momentum, "centered": centered}, shared)

    def _rule(self, options: Options) -> UpdateRule:
        _require_shares(self._me, options, "alpha", "momentum")
        squares = Moment("square_avg", squares=True)
        if options["momentum"]:
            return UpdateRule("RmsPropMomentum", (squares, _MOMENTUM))
        return UpdateRule("RmsProp", (squares,))

    def _numbers(self, options: Options, step: int) -> Numbers:
        keep, take = (options["alpha"], options["momentum"]), (1 - options["alpha"], 1)
        return Numbers(options["lr"], keep, take, eps=options["eps"])


class Adagrad(Optimizer):
    """torch.optim.Adagrad: the gradient, over the root of its squares' sum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **shared: "Unpack[Shared]",
    ) -> None:
        own = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        own["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, own, shared)

    def _rule(self, options: Options) -> UpdateRule:
        start = options["initial_accumulator_value"]
        return UpdateRule("RmsProp", (Moment("sum", squares=True, start=start),))

    def _numbers(self, options: Options, step: int) -> Numbers:
        rate = options["lr"] / (1 + (step - 1) * options["lr_decay"])
        return Numbers(rate, keep=(1,), take=(1,), eps=options["eps"])
