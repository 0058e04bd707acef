"""The kinds of plugin, and the contract of each."""

import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any

from ._internal.signatures import signature


@dataclass(frozen=True)
class Kind:
    """One entry-point group. A plugin is a class, or a function that returns an instance.

    Attributes:
        name: The group's name, after `tn_lightning.`.
        base: The import path of the class that instances belong to, if there is one.
        methods: What instances have where they share no class, one of which is enough.
        class_only: Whether a function will not do.
    """

    name: str
    base: str | None = None
    methods: tuple[str, ...] = ()
    class_only: bool = False

    @property
    def wanted(self) -> str:
        """The contract, in words."""
        return (
            f"a {self.base.replace(':', '.')}" if self.base else f"an object with {' or '.join(self.methods)}"
        )

    def admits(self, cls: type) -> bool:
        """Tell whether instances of a class meet the contract."""
        if self.base:
            return issubclass(cls, pkgutil.resolve_name(self.base))
        return any(method in vars(parent) for parent in cls.__mro__ for method in self.methods)

    def fault(self, plugin: object) -> str | None:
        """Say how a plugin breaks the contract, as far as that shows without calling it."""
        if inspect.isclass(plugin):
            if not self.admits(plugin):
                return f"its class {plugin.__qualname__} does not make {self.wanted}"
            if inspect.isabstract(plugin):
                return f"its class lacks {', '.join(sorted(vars(plugin)['__abstractmethods__']))}"
        elif self.class_only or not inspect.isroutine(getattr(plugin, "func", plugin)):
            shapes = "a class" if self.class_only else "a class or a function"
            return f"it is a {type(plugin).__name__} object; name {shapes} that makes {self.wanted}"
        else:
            result = signature(plugin).return_annotation if inspect.isfunction(plugin) else None
            if (
                inspect.isclass(result)
                and result not in (Any, inspect.Signature.empty)
                and not self.admits(result)
            ):
                return f"it returns a {result.__qualname__}, not {self.wanted}"
        return None


KINDS = {
    kind.name: kind
    for kind in (
        Kind("datasets", methods=("__getitem__", "__iter__")),
        Kind("transforms", methods=("__call__",)),
        Kind("meters", "torchmetrics:Metric"),
        Kind("engines", "lightning.pytorch:LightningModule"),
        Kind("hooks", "lightning.pytorch:Callback"),
        Kind("datamodules", "lightning.pytorch:LightningDataModule"),
        Kind("networks", "torch.nn:Module"),
        Kind("criteria", methods=("__call__",)),
        Kind("optimizers", "torch.optim:Optimizer"),
        Kind("schedulers", "torch.optim.lr_scheduler:LRScheduler"),
        Kind("log_views", "tn_lightning.log.view:LogView"),
        Kind("lstm_backends", "tn_lightning.recurrent.lstm:LSTMBackend", class_only=True),
        Kind("recipes", "tn_lightning.recipes:Recipe", class_only=True),
    )
}
