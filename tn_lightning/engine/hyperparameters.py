"""A run's hyperparameters, read off its module, optimizer, data and Trainer."""

from lightning.pytorch import Trainer
from torch import nn

from .._internal.compiled import uncompiled

# TensorBoard shows the first five columns, so a setting at the value given here is left out.
_OF_TRAINER = {
    "max_epochs": -1,
    "max_steps": -1,
    "accumulate_grad_batches": 1,
    "gradient_clip_val": 0,
    "precision": "32-true",
    "world_size": 1,
}
_OF_DATA = ("batch_size", "lanes", "chunk")


def hyperparameters(trainer: Trainer, network: nn.Module) -> dict[str, bool | int | float | str]:
    """Return the settings that tell runs apart, with all that the user has put into `hparams`."""
    module, optimizer, data = (
        trainer.lightning_module,
        trainer.optimizers[0],
        getattr(trainer, "datamodule", None),
    )
    seed = getattr(data, "seed", None)
    found = {
        "network": type(uncompiled(network)).__name__,
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "optimizer": type(optimizer).__name__,
        "lr": optimizer.param_groups[0].get("max_lr", optimizer.defaults.get("lr")),
        **{name: optimizer.defaults.get(name) or None for name in ("momentum", "weight_decay")},
        **{name: getattr(data, name, None) for name in _OF_DATA},
        **{name: value for name, usual in _OF_TRAINER.items() if (value := getattr(trainer, name)) != usual},
        "seed": None if seed is None else str(seed),  # TensorBoard would round a long number.
    }
    named = {name.rpartition(".")[2] for name in module.hparams}  # A config's are dotted, as "data.lanes".
    found = {name: value for name, value in found.items() if name not in named} | dict(module.hparams)
    return {
        name: value if isinstance(value, bool | int | float | str) else str(value)
        for name, value in found.items()
        if value is not None
    }
