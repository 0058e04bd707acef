"""Replaying a network from a CUDA graph, for as long as its chunks and its settings stay the same."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..._internal import rng
from ..._internal.tree import map_tensors, replace_tensors, tensors
from ..stateful.lanes import Nest
from .recording import Recording

_CURE = "leave out cuda_graph=True"


class Replay:
    """Stands in for a network in training. A call that is unlike the recorded one goes to the network.

    A call is recorded once it has come several times in a row. That number doubles with each recording, so
    that settings which keep changing cost little. The narrow chunks at an epoch's end never displace a wide
    one.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._recording: Recording | None = None
        self._recorded: object = None
        self._result: Nest = None
        self._held: list[object] = []
        self._latest: object = None
        self._repeats, self._patience, self._size = 0, 2, 0

    def __call__(self, input: Nest, state: Nest, **options: Tensor) -> tuple[Nest, Nest]:
        """Return what the network would, with the state detached where it is replayed."""
        arguments = (input, state, options)
        given, modules = tensors(arguments), list(self.network.modules())
        if not (given[0].is_cuda and torch.is_grad_enabled()) or any(map(_runs_python, modules)):
            return self.network(input, state, **options)
        parameters = dict(self.network.named_parameters())
        kind = (
            map_tensors(_form, arguments),
            list(map(_form, parameters.values())),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            list(map(_mark, _attributes(modules))),
        )
        self._repeats, self._latest = self._repeats + 1 if kind == self._latest else 1, kind
        size = given[0].shape[:2].numel()
        if kind != self._recorded and self._repeats >= self._patience and size >= self._size:
            self.release()
            with _vetted(self.network, given[0].device):
                self._record(arguments, parameters)
            self._recorded, self._size, self._patience = kind, size, 2 * self._patience
            self._held = _attributes(modules)  # So that no other tensor comes to have the id of one of these.
        if self._recording is None or kind != self._recorded:
            return self.network(input, state, **options)
        return replace_tensors(self._result, self._recording(*given, *parameters.values()))

    def release(self) -> None:
        """Free the recording, and the memory that it holds."""
        self._recording = self._recorded = self._result = None

    def _record(self, arguments: tuple[Nest, ...], parameters: dict[str, nn.Parameter]) -> None:
        device = tensors(arguments)[0].device
        input, state, options = copies = map_tensors(
            lambda each: each.detach().to(device, copy=True).requires_grad_(each.requires_grad), arguments
        )
        # Autograd ties a parameter to the stream that it was first used on, so the graph has its own.
        own: dict[str, Tensor] = {
            name: nn.Parameter(each.detach().clone(), each.requires_grad) for name, each in parameters.items()
        }
        dtype, mixed = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")

        def run() -> list[Tensor]:
            with torch.autocast("cuda", dtype, mixed, cache_enabled=False):
                output, after = torch.func.functional_call(self.network, own, (input, state), options)
            self._result = map_tensors(Tensor.detach, (output, after))
            return [*tensors(output), *tensors(self._result[1])]

        with torch.cuda.device(device), torch.autocast("cuda", enabled=False):
            self._recording = Recording(run, [*tensors(copies), *own.values()])


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, bool]:
    return tensor.shape, tensor.dtype, tensor.requires_grad


def _runs_python(module: nn.Module) -> bool:
    """Return whether a module has hooks or meets other processes, neither of which a replay would do."""
    return isinstance(module, nn.SyncBatchNorm) or bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def _attributes(modules: list[nn.Module]) -> list[object]:
    return [
        value
        for module in modules
        for name, value in (*vars(module).items(), *module._buffers.items())
        if isinstance(value, (int, float, str, list, Tensor)) and name != "last_backend"
    ]


def _mark(value: object) -> object:
    """Return what tells that an attribute, such as `training` or a dropout's `p`, has changed."""
    if isinstance(value, Tensor):
        return id(value), value.data_ptr(), value.is_cuda or value._version
    return len(value) if isinstance(value, list) else value


@contextmanager
def _vetted(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Refuse a network that does what a replay would not repeat, and undo the effects of recording it."""
    modules = list(network.modules())
    attributes, buffers = _attributes(modules), [(each, each.clone()) for each in network.buffers()]
    marks, generators = list(map(_mark, attributes)), rng.capture(device)
    try:
        yield
    except Exception as error:
        error.add_note(
            "Raised while recording the network as a CUDA graph, where `reset` is on the GPU and no value "
            f"can be read by the host. Change the network, or {_CURE}."
        )
        raise
    if marks != list(map(_mark, _attributes(modules))):
        raise ValueError(
            f"The network sets its own attributes, which a CUDA graph would not repeat; {_CURE}."
        )
    if rng.drawn_on_the_host(generators):
        raise ValueError(
            "The network draws random numbers on the CPU, and a CUDA graph would repeat one draw. Draw them "
            f"on the GPU, or {_CURE}."
        )
    if any(map(_drops_out_in_cudnn, modules)):
        raise ValueError(
            "Dropout between cuDNN's recurrent layers is not safe in a CUDA graph, since seeding frees its "
            f"state. Use tnl.LSTM with backend='fused', or nn.Dropout between single layers, or {_CURE}."
        )
    rng.restore(generators, device)
    for buffer, before in buffers:
        buffer.data.copy_(before)


def _drops_out_in_cudnn(module: nn.Module) -> bool:
    if not isinstance(module, nn.RNNBase) or getattr(module, "last_backend", "torch") != "torch":
        return False
    return module.training and module.dropout > 0 and module.num_layers > 1
