"""Optimizers and schedulers, which wait for what the engine gives them."""

import functools
from collections import abc
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .errors import ConfigError, blame
from .signatures import Signature, Slot
from .tree import as_list


def config_signature(target: Callable[..., object], kind: str | None) -> Signature:
    """Return the arguments of a plugin that a config gives, which are not those that the engine does."""
    takes = Signature.of(target, kind)
    if kind in ("optimizers", "schedulers"):
        is_named = kind == "schedulers" and "optimizer" in takes.own  # ChainedScheduler has it second.
        takes.own.pop("optimizer" if is_named else next(iter(takes.own), ""), None)
    if kind == "optimizers":
        takes.passed_on["params"] = Slot()
    if kind == "schedulers" and "total_steps" in takes.missing({}):
        takes.own["total_steps"] = Slot(int | None, default=None)
    return takes


def factory(bound: functools.partial[Any], kind: str | None, key: str) -> Callable[..., Any] | None:
    """Return what an engine takes as its `optimizer` or `scheduler`, or None for any other kind."""
    if kind == "optimizers":
        return functools.partial(_optimizer, key, bound)
    if kind != "schedulers":
        return None
    steps = config_signature(bound.func, kind).own.get("total_steps")
    wants_length = steps is not None and bound.keywords.get("total_steps", steps.default) is None
    return functools.partial(_scheduler_for_run if wants_length else _scheduler, key, bound)


def _optimizer(key: str, bound: functools.partial[Optimizer], parameters: Iterable[Tensor]) -> Optimizer:
    options = dict(bound.keywords)
    if parts := as_list(options.pop("params", None)):
        if not all(isinstance(part, nn.Module | Tensor) for part in parts):
            raise ConfigError(f"{key}.params: give layers or parameters, as in ${{model.network.encoder}}.")
        chosen = {
            each for part in parts for each in ([part] if isinstance(part, Tensor) else part.parameters())
        }
        parameters = [each for each in parameters if each in chosen]
    with blame(key):
        return bound.func(parameters, *bound.args, **options)


def _scheduler(key: str, bound: functools.partial[LRScheduler], optimizer: Optimizer) -> LRScheduler:
    takes, options = Signature.of(bound.func), dict(bound.keywords)
    for name, slot in (takes.passed_on | takes.own).items():
        # The schedulers inside this one, as in SequentialLR, are made on the same optimizer.
        if slot.kind == "schedulers" and abc.Callable not in slot.origins and (inner := options.get(name)):
            options[name] = (
                [each(optimizer) for each in inner] if isinstance(inner, list) else inner(optimizer)
            )
    with blame(key):
        if "optimizer" in list(takes.own)[1:]:
            return bound.func(optimizer=optimizer, **options)
        return bound.func(optimizer, *bound.args, **options)


def _scheduler_for_run(
    key: str, bound: functools.partial[LRScheduler], optimizer: Optimizer, total_steps: int | None = None
) -> LRScheduler:
    if total_steps is None and not bound.keywords.get("epochs"):
        raise ConfigError(
            f"{key}.total_steps: missing; only an engine's own scheduler is told the run's length."
        )
    return _scheduler(key, functools.partial(bound, total_steps=total_steps), optimizer)
