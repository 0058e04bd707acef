"""Making checkpoints the same whether or not a network, or a part of it, is wrapped by `torch.compile`."""

from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")
_WRAPPED = "_orig_mod"


def uncompiled(network: T) -> T:
    """Return the module that `torch.compile` has wrapped, or else the network itself."""
    return getattr(network, _WRAPPED, network)


def plain_name(name: str) -> str:
    """Return a parameter's or a module's name as it would be without compiling."""
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def hide_wrappers(module: nn.Module) -> None:
    """Have a module's `state_dict` write plain names, and `load_state_dict` read them."""
    module.register_state_dict_post_hook(_unwrap)
    module.register_load_state_dict_pre_hook(_wrap)


def _unwrap(module: nn.Module, weights: dict[str, Any], prefix: str, *_: object) -> None:
    for name in [name for name in weights if name.startswith(prefix)]:
        weights[prefix + plain_name(name.removeprefix(prefix))] = weights.pop(name)


def _wrap(module: nn.Module, weights: dict[str, Any], prefix: str, *_: object) -> None:
    _unwrap(module, weights, prefix)
    for path, _ in module.named_modules(prefix=prefix.rstrip("."), remove_duplicate=False):
        if path.endswith(f".{_WRAPPED}"):
            wrapper = path.removesuffix(_WRAPPED)
            for name in [name for name in weights if name.startswith(wrapper)]:
                weights[f"{path}.{name.removeprefix(wrapper)}"] = weights.pop(name)
