"""The recipe `char-lstm`."""

import math
from collections.abc import Mapping
from typing import Any

from ..recipe import Recipe

_MOST_STEPS, _LEAST_STEPS, _MOST_EPOCHS = 1500, 60, 12
_VALIDATIONS, _MOST_STEPS_BETWEEN_VALIDATIONS = 6, 500


class CharLSTM(Recipe):
    """Train an LSTM to predict the next character, byte or word of a text, by truncated BPTT.

    With no --data.path it reads the help topics that come with Python. Afterwards,
    `tn-lightning generate CHECKPOINT --prompt TEXT` writes more.
    """

    config = "config.yaml"

    def plan(self, trainer: Mapping[str, Any], data: Any) -> dict[str, Any]:
        """Stop before a short text is learnt by heart, and validate by steps, however long an epoch is."""
        accumulated = max(trainer.get("accumulate_grad_batches", 1), 1)
        devices = trainer.get("devices", 1)
        processes = (max(devices, 1) if isinstance(devices, int) else 1) * max(trainer.get("num_nodes", 1), 1)
        epoch = math.ceil(len(data.train_dataloader()) / accumulated / processes)
        limits = [trainer.get("max_steps", -1), (trainer.get("max_epochs") or -1) * epoch]
        steps = min((limit for limit in limits if limit > 0), default=None)
        planned: dict[str, Any] = {}
        if steps is None:
            steps = planned["max_steps"] = min(max(_MOST_EPOCHS * epoch, _LEAST_STEPS), _MOST_STEPS)
        between = min(max(steps // _VALIDATIONS, 1), _MOST_STEPS_BETWEEN_VALIDATIONS)
        planned["log_every_n_steps"] = min(between, 25)
        if "check_val_every_n_epoch" not in trainer and type(trainer.get("val_check_interval", 1)) is int:
            planned |= {"val_check_interval": between * accumulated, "check_val_every_n_epoch": None}
        return planned

    def report(self, engine: Any, data: Any) -> str:
        """Name the LSTM backend that training has used, and add a sample."""
        if not hasattr(data, "sample_text"):
            return ""
        from .network import training_backend

        with engine.trainer.precision_plugin.forward_context():
            backend = training_backend(engine.network, data.chunk, data.lanes)
        return f"LSTM backend: {backend}\n" * bool(backend) + f"Sample:\n{data.sample_text(engine.network)}"
