"""Random changes to a whole batch of images, on kornia, with separate draws for each image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from kornia import enhance
from kornia.geometry.transform import get_affine_matrix2d, warp_affine
from torch import Tensor

# On a CPU, a batch is changed in pieces of this many values, whose intermediate results stay in the cache.
_PIECE = 1 << 19


class _Augmentation:
    """A function of images (batch, channels, height, width) or of one image, from torch's generator."""

    def __call__(self, images: Tensor) -> Tensor:
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim in (3, 4)):
            given = f"{images.dtype} {tuple(images.shape)}" if isinstance(images, Tensor) else type(images)
            raise TypeError(
                f"{type(self).__name__} takes floats (batch, channels, height, width), but got {given}; "
                'apply it with key="input", after scaling to 0 to 1.'
            )
        if not images.numel():
            return images
        batch = images.reshape(-1, *images.shape[-3:])
        step = max(_PIECE // batch[0].numel(), 1) if batch.is_cpu else len(batch)
        dtype = torch.promote_types(batch.dtype, torch.float32)  # Half precision cannot address every pixel.
        with torch.autocast(batch.device.type, enabled=False):
            draws = self._draw(batch).to(batch.device, dtype)
            result = torch.empty_like(batch)
            for start in range(0, len(batch), step):
                piece = slice(start, start + step)
                result[piece] = self._change(batch[piece].to(dtype), draws[piece])
        return result.reshape(images.shape)

    def _draw(self, images: Tensor) -> Tensor:
        """Return one row of random settings for each image."""
        raise NotImplementedError

    def _change(self, images: Tensor, draws: Tensor) -> Tensor:
        raise NotImplementedError

    def _within(self, name: str, value: float, most: float) -> float:
        if not 0 <= value <= most:
            raise ValueError(f"{type(self).__name__}: `{name}` is {value}; give 0 to {most}.")
        return value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


def _uniform(count: int, low: float, high: float) -> Tensor:
    """Draw on the CPU, so that a seed gives the same images on any device."""
    return torch.empty(count, dtype=torch.float32, device="cpu").uniform_(low, high)


def _example(**arguments: Any) -> dict[str, Any]:
    images = torch.rand(8, 3, 12, 10, generator=torch.Generator().manual_seed(0))
    return {"arguments": arguments, "inputs": (images,), "batched": True, "random": True}


class RandomAffine(_Augmentation):
    """Mirror, zoom, turn, shear and shift each image about its centre, in one bilinear resampling.

    Pixels from outside the image are 0. Use it as `transform(fn, key="input", batched=True, random=True)`.

    Args:
        degrees: The largest turn, either way.
        translate: The largest shift, either way, as a fraction of the width and of the height.
        scale: The least and the greatest zoom.
        shear: The largest horizontal shear, in degrees either way.
        flip: The probability of mirroring left and right.

    Example:
        >>> RandomAffine(degrees=10, flip=0.5)(torch.rand(8, 3, 16, 16)).shape
        torch.Size([8, 3, 16, 16])
    """

    def __init__(
        self,
        degrees: float = 0.0,
        translate: float = 0.0,
        scale: Sequence[float] = (1.0, 1.0),
        shear: float = 0.0,
        flip: float = 0.0,
    ) -> None:
        if not isinstance(scale, Sequence) or len(scale) != 2 or not 0 < scale[0] <= scale[1] < math.inf:
            raise ValueError(f"RandomAffine: `scale` is {scale}; give two factors, such as (0.9, 1.1).")
        self.degrees = self._within("degrees", degrees, 180)
        self.translate = self._within("translate", translate, 1)
        self.scale = tuple(scale)
        self.shear = self._within("shear", shear, 80)
        self.flip = self._within("flip", flip, 1)

    def _draw(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        sides = torch.tensor([width, height], dtype=torch.float32, device="cpu")
        shift = _uniform(2 * count, -self.translate, self.translate).view(count, 2) * sides
        zoom = _uniform(count, *self.scale)
        mirrored = torch.where(_uniform(count, 0, 1) < self.flip, -zoom, zoom)
        angle = _uniform(count, -self.degrees, self.degrees)
        shear = _uniform(count, -self.shear, self.shear).deg2rad()
        centre = ((sides - 1) / 2).expand(count, 2)
        return get_affine_matrix2d(shift, centre, torch.stack([mirrored, zoom], 1), angle, shear)[:, :2]

    def _change(self, images: Tensor, draws: Tensor) -> Tensor:
        return warp_affine(images, draws, (images.shape[2], images.shape[3]))

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments and inputs for `tn-lightning plugins check`."""
        return _example(degrees=20.0, translate=0.1, flip=0.5)


class RandomColor(_Augmentation):
    """Change each image's brightness, contrast, saturation and hue, in that order.

    Images are grey or RGB, from 0 to 1. Saturation and hue leave grey as it is.

    Args:
        brightness: Pixels are multiplied by 1, plus or minus at most this.
        contrast: The same for their distance from the image's mean grey.
        saturation: The same for their distance from their own grey.
        hue: The largest shift, either way, as a fraction of the colour circle; at most 0.5.

    Example:
        >>> RandomColor(brightness=0.2)(torch.rand(8, 3, 16, 16)).shape
        torch.Size([8, 3, 16, 16])
    """

    def __init__(
        self, brightness: float = 0.0, contrast: float = 0.0, saturation: float = 0.0, hue: float = 0.0
    ) -> None:
        self.brightness = self._within("brightness", brightness, 1)
        self.contrast = self._within("contrast", contrast, 1)
        self.saturation = self._within("saturation", saturation, 1)
        self.hue = self._within("hue", hue, 0.5)

    def _draw(self, images: Tensor) -> Tensor:
        count, channels = images.shape[:2]
        if channels not in (1, 3):
            raise ValueError(
                f"RandomColor: the images have {channels} channels; give 1 or 3, before the height."
            )
        low, high = map(float, images.detach().aminmax())
        if not -1e-3 <= low <= high <= 1 + 1e-3:
            raise ValueError(
                f"RandomColor: the pixels run from {low:.3g} to {high:.3g}, and would be clipped to 0 to 1; "
                "scale them to that range, and normalize afterwards."
            )
        return _uniform(4 * count, -1, 1).view(count, 4)

    def _change(self, images: Tensor, draws: Tensor) -> Tensor:
        steps = [
            (enhance.adjust_brightness_accumulative, 1, self.brightness),
            (enhance.adjust_contrast_with_mean_subtraction, 1, self.contrast),
        ]
        if images.shape[1] == 3:
            steps.append((enhance.adjust_saturation_with_gray_subtraction, 1, self.saturation))
            steps.append((enhance.adjust_hue, 0, self.hue * math.tau))
        for column, (adjust, neutral, reach) in enumerate(steps):
            if reach:
                images = adjust(images, neutral + reach * draws[:, column])
        return images

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments and inputs for `tn-lightning plugins check`."""
        return _example(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.1)
