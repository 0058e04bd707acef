"""The contract of a recipe."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Recipe:
    """A packaged config with the code that it names. Register a subclass in `tn_lightning.recipes`.

    `tn-lightning run NAME --help` shows the subclass's docstring and its config.

    Attributes:
        config: The YAML file, relative to the module that sets this attribute. Ship it as package data.

    Example:
        >>> class Digits(Recipe):
        ...     config = "digits.yaml"
        ...
        ...     def plan(self, trainer, data):
        ...         return {"log_every_n_steps": max(len(data.train_dataloader()) // 10, 1)}
        >>> Digits().plan({}, tnl.DataModule(tnl.TensorDataset(torch.zeros(400, 2)), batch_size=4))
        {'log_every_n_steps': 10}
    """

    config: str | Path

    @classmethod
    def config_path(cls) -> Path:
        """Return the config's file."""
        for owner in cls.__mro__:
            if "config" in vars(owner):
                path = Path(owner.config)  # type: ignore[attr-defined]
                return path if path.is_absolute() else Path(inspect.getfile(owner)).parent / path
        raise TypeError(f'The recipe {cls.__name__} has no config; set `config = "NAME.yaml"` in its class.')

    def plan(self, trainer: Mapping[str, Any], data: Any) -> dict[str, Any]:
        """Choose Trainer arguments that depend on the data, such as how often to validate.

        Args:
            trainer: The Trainer's arguments that the config and the user have given. These always win.
            data: The built data module.

        Returns:
            Further arguments, as plain values. They are saved with the run's config.
        """
        return {}

    def report(self, engine: Any, data: Any) -> str:
        """Return text to print after the test. Only rank 0 calls this.

        Args:
            engine: The trained engine, of the class that the config names.
            data: The data module, likewise.
        """
        return ""

    def write_predictions(self, predictions: Any, data: Any, folder: Path) -> Path:
        """Write what `tn-lightning predict` has found. Only rank 0 calls this.

        Args:
            predictions: What `Trainer.predict` has returned.
            data: The data module.
            folder: The command's new folder.

        Returns:
            The file to name to the user, by default `predictions.pt`.
        """
        import torch

        torch.save(predictions, file := folder / "predictions.pt")
        return file
