"""Image files of any mode, read as a viewer shows them."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

Size = int | Sequence[int]

# Pillow's other formats include PostScript, which it hands to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")

# How to turn an image upright, by its EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageReader:
    """A function from an image file to a float32 tensor (channels, height, width), from 0 to 1.

    The EXIF orientation is applied, transparent pixels lie on white, and deep grey keeps its precision.

    Args:
        size: The side of a square, or (height, width). By default each image keeps its own.
        channels: 3 for RGB, or 1 for grey.
        crop: Keep the proportions, and cut what overhangs from both ends. Otherwise the image is stretched.

    Example:
        >>> Image.new("RGB", (60, 40), "red").save("red.png")
        >>> ImageReader(size=8)("red.png").mean((1, 2))
        tensor([1., 0., 0.])
    """

    def __init__(self, size: Size | None = None, channels: int = 3, crop: bool = True) -> None:
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if size is not None and (len(sides) != 2 or not all(type(n) is int and n > 0 for n in sides)):
            raise ValueError(f"`size` is {size!r}; give a number of pixels, or (height, width).")
        if channels not in (1, 3):
            raise ValueError(f"`channels` is {channels!r}; give 3 for RGB or 1 for grey.")
        self.size: tuple[int, int] | None = None if size is None else sides  # type: ignore[assignment]
        self.channels, self.crop = channels, crop
        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]

    def __call__(self, path: str | os.PathLike) -> Tensor:
        """Read a file.

        Args:
            path: The image.

        Returns:
            Its pixels.

        Raises:
            OSError: If it cannot be read, with its path.
        """
        try:
            # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is rotated.
            with open(path, "rb") as file, Image.open(file, formats=self._formats) as image:
                if self.size:
                    # A JPEG decodes faster at a fraction of its size. Twice the result's keeps it sharp.
                    image.draft(None, (2 * max(self.size),) * 2)
                pixels = self.pixels(image)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
            unknown = isinstance(error, Image.UnidentifiedImageError)
            cause = "it is in no supported format" if unknown else getattr(error, "strerror", None) or error
            raise OSError(f"Cannot read the image {path} ({cause}); replace or remove it.") from error
        if pixels.dtype == np.uint8:
            return torch.from_numpy(np.divide(pixels, 255, dtype=np.float32, order="C"))
        return torch.from_numpy(np.ascontiguousarray(pixels.clip(0, 1)))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Return an open image as (channels, height, width): uint8, or float32 if it has more bits."""
        image.load()
        turn = _turn(image)
        image = _deep_grey(image) if image.mode[0] in "IF" else self._plain(image)
        if turn is not None:
            image = image.transpose(turn)
        if self.size and image.size != (size := self.size[::-1]):
            method = Image.Resampling.BILINEAR
            image = ImageOps.fit(image, size, method) if self.crop else image.resize(size, method)
        array = np.asarray(image)
        return array.transpose(2, 0, 1) if array.ndim == 3 else array[None].repeat(self.channels, 0)

    def _plain(self, image: Image.Image) -> Image.Image:
        """Return 8-bit grey or RGB."""
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
        return image.convert("L") if self.channels == 1 and image.mode != "L" else image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Return how to turn a loaded image upright. As in a viewer, a faulty EXIF block is passed over.

    Pillow's `exif_transpose` also writes the block anew, which fails on any tag of the wrong type.
    """
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises many kinds.
        return None


def _deep_grey(image: Image.Image) -> Image.Image:
    """Return floats from 0 to 1. Pillow's own conversion would turn everything above 255 white."""
    values = np.asarray(image, np.float32)
    # Pillow leaves a deep TIFF's values as they are stored, whatever its tags say of them.
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        values = values / np.float32(2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    elif not (image.mode == "F" and values.min() >= 0 and values.max() <= 1):
        raise ValueError(
            f"its pixels run from {values.min():g} to {values.max():g}, on a scale other than 8, 12 or 16 "
            "bits or floats from 0 to 1"
        )
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(1 - values if white_is_zero else values)
