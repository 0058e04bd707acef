"""Torchnet's ten events, and the two ways to listen to them."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, overload

from lightning.pytorch import Callback

from .._internal.signatures import signature as signature_of
from .state import STAGES, State

EVENTS = (
    "on_start",
    "on_start_epoch",
    "on_sample",
    "on_forward",
    "on_forward_criterion",
    "on_backward_criterion",
    "on_backward",
    "on_update",
    "on_end_epoch",
    "on_end",
)
_TRAINING_ONLY = ("on_start_epoch", "on_backward_criterion", "on_backward", "on_update", "on_end_epoch")

Listener = Callable[[Any], object]


class Hook:
    """A registered function. Calling the hook calls the function."""

    def __init__(self, event: "Event", function: Listener, every: int, stage: str | None) -> None:
        self.event = event
        self.function = function
        self.every = every
        self.stage = stage

    @property
    def name(self) -> str:
        """The event's name and the function's, which are the same in every run of a program."""
        return (
            f"{self.event.name} hook {getattr(self.function, '__qualname__', type(self.function).__name__)}"
        )

    def __call__(self, state: State) -> object:
        return self.function(state)

    def remove(self) -> None:
        """Stop listening; a hook may remove itself while it runs."""
        self.event.hooks = tuple(hook for hook in self.event.hooks if hook is not self)


class Event:
    """One event's hooks. Call it to register a function, or use it as a decorator."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.hooks: tuple[Hook, ...] = ()
        self.stopper: Hook | None = None

    @overload
    def __call__(self, function: Listener, *, every: int = 1, stage: str | None = None) -> Hook: ...
    @overload
    def __call__(self, *, every: int = 1, stage: str | None = None) -> Callable[[Listener], Hook]: ...
    def __call__(self, function: Listener | None = None, *, every: int = 1, stage: str | None = None) -> Any:
        """Register `function(state)`, after those already registered.

        Args:
            function: The hook. Without it, a decorator is returned.
            every: Fire on every n-th batch, update or epoch only.
            stage: Fire in this stage only: "train", "val", "test" or "predict".

        Returns:
            The hook, whose `remove()` ends it.
        """
        if function is None:
            return lambda function: self(function, every=every, stage=stage)
        stages = ("train",) if self.name in _TRAINING_ONLY else STAGES
        if stage is not None and stage not in stages:
            raise ValueError(f"{self.name} never fires in stage {stage!r}; use one of {', '.join(stages)}.")
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"{self.name}: every is {every!r}; give a whole number of 1 or more.")
        if every > 1 and self.name in ("on_start", "on_end"):
            raise ValueError(f"{self.name} fires once in a Trainer call; leave out `every`.")
        _check_signature(self.name, function, arguments=1)
        hook = Hook(self, function.function if isinstance(function, Hook) else function, every, stage)
        self.hooks += (hook,)
        return hook

    def fire(self, state: State, number: int = 1) -> None:
        """Call the hooks that are due at the `number`-th occurrence, counted from 1."""
        for hook in self.hooks:
            if number % hook.every == 0 and hook.stage in (None, state.stage):
                stopping = state.trainer.should_stop
                try:
                    hook.function(state)
                except StopIteration as error:  # Lightning would take it for the end of the data.
                    raise RuntimeError(
                        f"An {self.name} hook raised StopIteration; to end the run, call state.stop()."
                    ) from error
                if state.trainer.should_stop and not stopping:
                    self.stopper = hook

    def listens(self, stage: str) -> bool:
        """Return whether any hook may fire in a stage."""
        return any(hook.stage in (None, stage) for hook in self.hooks)


class Hooks:
    """An engine's events, as in `engine.hooks.on_forward(function, every=10)`."""

    on_start: Event
    on_start_epoch: Event
    on_sample: Event
    on_forward: Event
    on_forward_criterion: Event
    on_backward_criterion: Event
    on_backward: Event
    on_update: Event
    on_end_epoch: Event
    on_end: Event

    def __init__(self) -> None:
        vars(self).update({name: Event(name) for name in EVENTS})

    def __iter__(self) -> Iterator[Event]:
        return iter(vars(self).values())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_unknown(name))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        if name not in EVENTS:
            raise AttributeError(_unknown(name))
        raise AttributeError(f"Hooks are registered, not assigned: call engine.hooks.{name}(function).")

    def follow(self, callbacks: list[Callback]) -> None:
        """Register the methods of these HookCallbacks, in place of those of an earlier Trainer call."""
        for event in self:
            event.hooks = tuple(hook for hook in event.hooks if not isinstance(hook, _CallbackHook))
            for callback in callbacks:
                if isinstance(callback, HookCallback) and hasattr(callback, event.name):
                    event.hooks += (_CallbackHook(event, getattr(callback, event.name), 1, None),)


class _CallbackHook(Hook):
    pass


class HookCallback(Callback):
    """Hooks as a Lightning callback: define any of the events as `def on_update(self, state)`.

    It goes into `Trainer(callbacks=[...])`, and may use Lightning's own callback methods too, such as
    `state_dict` to be saved with checkpoints.

    Example:
        >>> class Clamp(tnl.HookCallback):
        ...     def on_update(self, state):
        ...         state.network.weight.data.clamp_(-1, 1)
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in vars(cls).items():
            if not inspect.isfunction(member):
                continue
            if name in EVENTS:
                _check_signature(f"{cls.__name__}.{name}", member, arguments=2)
            elif name.startswith("on") and not name[2:3].islower() and not hasattr(Callback, name):
                raise TypeError(f"{cls.__name__}: {_unknown(name)}")


def _unknown(name: str) -> str:
    return f"There is no event {name!r}; the events are {', '.join(EVENTS)}."


def _check_signature(name: str, function: Any, arguments: int) -> None:
    if not callable(function):
        raise TypeError(f"{name} needs a function of the state, not {function!r}.")
    try:
        signature = signature_of(function)
    except ValueError:  # Some built-ins have none.
        return
    try:
        signature.bind(*[None] * arguments)
    except TypeError:
        right = "(self, state)" if arguments == 2 else "(state)"
        raise TypeError(f"A hook for {name} must take {right}, but this one takes {signature}.") from None
