"""What all the optimizers share: the step, and saving and loading."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernelsteps.ops.optimizer_launch import Numbers, StepOptions
from kernelsteps.optim import groups, options, state, stepping
from kernelsteps.optim.options import SHARED_DEFAULTS, Options, Shared
from kernelsteps.optim.state import Moment, State
from kernelsteps.optim.stepping import ParameterStep
from kernelsteps.primitives.scalars import flag
from kernelsteps.runtime import dtypes


class UpdateRule(NamedTuple):
    """A struct of update_rules.cuh, and its states in order."""

    name: str
    moments: tuple[Moment, ...]


@dataclass(frozen=True)
class _Sealed:
    """Hides a state from torch's loader, which would cast its tensors to the parameter's type."""

    content: State


def _name(group_index: int, group: Options, index: int) -> str:
    if index < len(group.get("param_names", ())):
        return f"parameter {group['param_names'][index]}"
    return f"parameter {index} of group {group_index}"


class Optimizer(torch.optim.Optimizer, abc.ABC):
    """A subclass names its rule, and works out the rule's numbers for each step."""

    _decoupled = False  # whether weight decay shrinks the parameter, whatever the options say

    def __init__(self, params: ParamsT, own: Options, shared: Shared) -> None:
        if unknown := shared.keys() - Shared.__annotations__.keys():
            raise TypeError(f"{self._me}: there is no argument {options.listed(unknown)}")
        defaults = {**own, **SHARED_DEFAULTS, **shared}
        self._paged = flag(self._me, "paged", defaults.pop("paged", False))
        self._names = (*own, *SHARED_DEFAULTS)
        self._checked(defaults)
        super().__init__(params, defaults | {"format": groups.PLAIN})

    @abc.abstractmethod
    def _rule(self, options: Options) -> UpdateRule:
        """It raises ValueError for options that make no sense together."""

    @abc.abstractmethod
    def _numbers(self, options: Options, step: int) -> Numbers:
        """The rule's own, for this step. The first is 1."""

    @property
    def _me(self) -> str:
        return type(self).__name__

    def _checked(self, group: Options) -> tuple[Options, UpdateRule]:
        plain = options.checked(self._me, group, self._names)
        return plain, self._rule(plain)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's, and it checks the group's options."""
        if isinstance(param_group, dict):
            self._checked(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. All are checked before any is changed."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step()
        return loss

    @torch._disable_dynamo  # type: ignore[attr-defined]
    @torch.no_grad()
    def _step(self) -> None:
        by_device: dict[torch.device, list[ParameterStep]] = {}
        for job in self._jobs():
            by_device.setdefault(job.parameter.device, []).append(job)
        for device in by_device:
            stepping.require_no_capture(self._me, device)
        for jobs in by_device.values():
            stepping.run(self._me, jobs)
            for job in jobs:
                job.state["step"] = job.step.number
                self.state[job.parameter] = job.state

    def _jobs(self) -> Iterator[ParameterStep]:
        """It changes nothing: a new state joins the optimizer only after its first step."""
        seen: set[int] = set()
        for group_index, group in enumerate(self.param_groups):
            plain, rule = self._checked(group)
            limits = plain["percentile_clipping"], plain["max_unorm"]
            numbers: dict[int, bytes] = {}  # for each step. As a rule all are at the same one
            for index, parameter in enumerate(group["params"]):
                if (gradient := parameter.grad) is None:
                    continue
                name = _name(group_index, group, index)
                if id(parameter) in seen:
                    raise ValueError(f"{self._me}: {name} is listed twice: remove the repeat")
                seen.add(id(parameter))
                gradient = stepping.checked_gradient(self._me, name, parameter, gradient)
                layout = state.layout_of(parameter, rule.moments, plain)
                own = self._state_of(name, parameter, layout)
                if (number := int(own["step"]) + 1) not in numbers:
                    numbers[number] = self._all_numbers(plain, number).packed()
                dtype = dtypes.of(parameter.dtype)
                step = StepOptions(
                    rule.name, layout.format, dtype, numbers[number], number, *limits
                )
                yield ParameterStep(parameter, gradient, own, layout, step)

    def _all_numbers(self, options: Options, step: int) -> Numbers:
        decay = options["weight_decay"]
        decoupled = self._decoupled or options.get("decoupled_weight_decay")
        return self._numbers(options, step)._replace(
            sign=-1 if options["maximize"] else 1,
            decay=0 if decoupled else decay,
            shrink=1 - options["lr"] * decay if decoupled else 1,
            skip_zeros=options["skip_zeros"],
        )

    def _state_of(self, name: str, parameter: Tensor, layout: state.StateLayout) -> State:
        device = parameter.device
        own: State | None = self.state.get(parameter)
        if not own:
            return state.fresh(layout, device, self._paged)
        if reason := state.fault(own, layout):
            raise ValueError(
                f"{self._me}: the state of {name} {reason}. Undo the change of options, or start "
                "afresh with `optimizer.state.clear()`"
            )
        if all(own[key].device == device and stepping.is_direct(own[key]) for key in layout.forms):
            return own
        own = state.in_memory(self._me, f"the state of {name}", own)
        return state.copied(own, device, self._paged)  # as when the model has moved

    def state_dict(self) -> dict[str, Any]:
        """As torch's. If torch's optimizers would go on wrongly from it, their step raises."""
        with self.register_state_dict_post_hook(lambda _, saved: self._guarded(saved), True):
            return super().state_dict()

    def _guarded(self, saved: dict[str, Any]) -> dict[str, Any]:
        """All groups or none, so that another optimizer fails before it has stepped any."""
        if not any(groups.needs_guard(one) for one in self.param_groups):
            return saved
        return saved | {"param_groups": [groups.guarded(one) for one in saved["param_groups"]]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the options and a copy of the state, in the types in which they were saved."""
        if not isinstance(state_dict, dict):
            kind = type(state_dict).__name__
            raise TypeError(f"{self._me}: the saved state is of type {kind}, but must be a dict")
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._sealed(saved)):
            super().load_state_dict(state_dict)

    def _sealed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Check all of a state_dict, and copy its states to their parameters' devices."""
        try:
            states, given = dict(saved["state"]), saved["param_groups"]
            keys = [
                [key for key in group["params"] if isinstance(key, int | str)] for group in given
            ]
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"{self._me}: the saved state lacks its state, its param_groups or their params"
            ) from None
        opened = [groups.opened(self._me, group, self._names) for group in given]
        sizes = [len(set(own)) for own in keys], [len(one["params"]) for one in self.param_groups]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"{self._me}: the saved groups have {sizes[0]} parameters, but the optimizer's "
                f"have {sizes[1]}"
            )
        sealed = {}
        for group_index, (group, own) in enumerate(zip(opened, self.param_groups, strict=True)):
            plain, rule = self._checked(group)
            for index, (key, parameter) in enumerate(
                zip(keys[group_index], own["params"], strict=True)
            ):
                if (found := states.pop(key, {})) == {}:  # it has not had a gradient yet
                    continue
                layout = state.layout_of(parameter, rule.moments, plain)
                name = f"the saved state of {_name(group_index, own, index)}"
                if not (reason := state.fault(found, layout)):
                    found = state.in_memory(self._me, name, found)
                    reason = state.impossible(found, rule.moments)
                if reason:
                    raise ValueError(f"{self._me}: {name} {reason}")
                sealed[key] = _Sealed(state.copied(found, parameter.device, self._paged))
        if states:
            raise ValueError(f"{self._me}: no saved group lists the saved states {list(states)}")
        return saved | {"state": sealed, "param_groups": opened}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_paged": self._paged, "_names": self._names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" in state:  # from a pickle, and not from load_state_dict
            groups.require_format(self._me, state["defaults"])
            for group in state["param_groups"]:  # in place, since a scheduler may hold the group
                for name in options.foreign(group, state["_names"]):
                    del group[name]
        super().__setstate__(state)
        for parameter, own in self.state.items():
            self.state[parameter] = self._settled(parameter, own)

    def _settled(self, parameter: Tensor, own: State | _Sealed) -> State:
        if isinstance(own, _Sealed):
            return own.content
        # A copy of managed memory is ordinary memory.
        return state.copied(own, parameter.device, paged=True) if self._paged else own
