"""The network of the recipe `convnet`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_GRID = 4


class SmallCNN(nn.Module):
    """Stages of convolution, pooling and batch normalization, then a linear layer that gives logits.

    It takes images of any size: the last stage's output is averaged onto a grid of 4 by 4.

    Args:
        channels: The images' channels.
        outputs: The number of classes.
        widths: The channels of each stage, which halves the image's sides.
        dropout: The probability of dropping an input of the linear layer.

    Example:
        >>> SmallCNN(channels=3, outputs=10)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self, channels: int, outputs: int, widths: Sequence[int] = (32, 64, 64), dropout: float = 0.1
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in widths:
            convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
        # On a CPU, convolution and pooling are several times as fast with the channels last.
        self.features = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels * _GRID**2, outputs))

    def forward(self, images: Tensor) -> Tensor:
        """Return logits (batch, outputs) for images (batch, channels, height, width)."""
        features = self.features(images)
        if features.shape[-2:] != (_GRID, _GRID):
            features = nn.functional.adaptive_avg_pool2d(features, _GRID)
        return self.head(features)

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments and inputs for `tn-lightning plugins check`."""
        return {"arguments": {"channels": 3, "outputs": 5}, "inputs": (torch.rand(4, 3, 20, 20),)}
