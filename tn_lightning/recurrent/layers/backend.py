"""The contract of the backends that compute `LSTM`, `GRU` and `scan`."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torch import Tensor

from .calls import Call, LSTMCall

_Call = TypeVar("_Call", bound=Call)


class Backend(ABC, Generic[_Call]):
    """A way to compute layers. Register a subclass in the entry-point group `tn_lightning.lstm_backends`.

    One instance, made without arguments, serves every layer in the process, from any thread.
    `tn_lightning.testing.check_backend` tests it against this contract. `LSTMBackend` is the same class.

    Attributes:
        name: The name that a layer's `last_backend` reports; the same as the entry point's.
        calls: The kinds of call that it knows, of `LSTMCall`, `GRUCall` and `ScanCall`. It meets no other.
        priority: `backend="auto"` takes the highest that supports the call. "torch" has 0 and supports
            every call, so a backend that is not faster should stay below 0.
        takes_device_reset: Whether it follows a call's `device_reset`, without reading it on the host.
        takes_cpu_autocast: Whether it lowers the products itself under autocast on a CPU. It is then asked
            first about the call in the weights' dtype, with autocast on, and returns that dtype.

    Example:
        >>> from tn_lightning.recurrent.layers import Backend, ScanCall
        >>> class Loop(Backend):
        ...     name, calls = "loop", (ScanCall,)
        ...
        ...     def unsupported(self, call):
        ...         return None if call.reset is None else "it cannot reset"
        ...
        ...     def run(self, call):
        ...         h = call.h
        ...         return torch.stack([h := a * h + b for a, b in zip(call.a, call.b)])
        >>> tnl.scan(torch.ones(3, 1), torch.ones(3, 1), backend=Loop()).flatten()
        tensor([1., 2., 3.])
    """

    name: str
    calls: tuple[type[Call], ...] = (LSTMCall,)
    priority: int = -1
    takes_device_reset: bool = False
    takes_cpu_autocast: bool = False

    def unsupported(self, call: _Call) -> str | None:
        """Return why this backend cannot run the call, such as "it needs float32", or None if it can."""
        return None

    def is_slower(self, call: _Call) -> bool:
        """Return whether "auto" should pass this backend over for a call that it supports."""
        return False

    @abstractmethod
    def run(self, call: _Call) -> tuple[Tensor, ...] | Tensor:
        """Compute a call, differentiably in all of its floating-point tensors.

        Args:
            call: A call that this backend supports.

        Returns:
            The result that the call's class describes: `(output, h, c)`, `(output, h)` or all of a scan.
        """
