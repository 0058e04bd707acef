import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tnl_vision import ImageReader

RED, WHITE = [1, 0, 0], [1, 1, 1]


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("RGB", (4, 4), "red"), "rgb.bmp", {}, RED),
        (Image.new("RGB", (4, 4), "red"), "a-png-called.jpg", {"format": "PNG"}, RED),
        (Image.new("RGB", (4, 4), "red"), "rgb.webp", {"lossless": True}, RED),
        (Image.new("L", (4, 4), 51), "grey.jpg", {}, [0.2] * 3),
        (Image.new("1", (4, 4), 1), "bits.png", {}, WHITE),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "cmyk.jpg", {"quality": 100}, RED),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "cmyk.tif", {}, RED),
        (palette(), "palette.png", {}, RED),
        (palette(), "palette.gif", {}, RED),
        (palette(), "clear-palette.png", {"transparency": b"\xff\x00"}, WHITE),
        (Image.new("RGBA", (4, 4), (0, 255, 0, 0)), "clear.png", {}, WHITE),
        (Image.new("LA", (4, 4), (0, 204)), "half-clear.png", {}, [0.2] * 3),
        (Image.new("I;16", (4, 4), 13107), "deep.png", {}, [0.2] * 3),
        (Image.new("I;16", (4, 4), 13107), "deep.pgm", {}, [0.2] * 3),
        (Image.frombytes("I;16B", (4, 4), b"\x33\x00" * 16), "big-endian.tif", {}, [0.2] * 3),
        (Image.new("F", (4, 4), 0.2), "floats.tif", {}, [0.2] * 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("size", [None, 2])
def test_every_mode_gives_the_colour_that_a_viewer_shows(image, name, options, colour, size):
    image.save(name, **options)
    side, colour = size or 4, torch.tensor(colour, dtype=torch.float32)
    expected = colour[:, None, None].expand(3, side, side)
    torch.testing.assert_close(ImageReader(size)(name), expected, atol=0.005, rtol=0)
    grey = (colour @ torch.tensor([0.299, 0.587, 0.114])).expand(1, side, side)
    torch.testing.assert_close(ImageReader(size, channels=1)(name), grey, atol=0.005, rtol=0)


def test_sixteen_bits_keep_their_precision():
    Image.fromarray(np.array([[0, 1, 256, 65535]], np.uint16)).save("deep.png")
    assert (ImageReader(channels=1)("deep.png") * 65535).round().flatten().tolist() == [0, 1, 256, 65535]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, suffix):
    upright = np.array([[0, 50, 100], [150, 200, 250]], np.uint8).repeat(16, 0).repeat(16, 1)
    turned = upright.T if orientation > 4 else upright
    stored = np.flip(turned, [(), (1,), (0, 1), (0,), (), (0,), (0, 1), (1,)][orientation - 1])
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.ascontiguousarray(stored)).save(f"photo.{suffix}", exif=exif)
    image = ImageReader(channels=1)(f"photo.{suffix}")[0] * 255
    torch.testing.assert_close(image, torch.tensor(upright).float(), atol=2, rtol=0)
    assert ImageReader((4, 6), channels=1)(f"photo.{suffix}")[0, 0, -1] * 255 == pytest.approx(100, abs=2)


def test_crop_keeps_the_centre_and_stretch_keeps_everything():
    Image.fromarray(np.array([[0, 128, 255]], np.uint8).repeat(30, 0).repeat(30, 1)).save("wide.png")
    cropped, stretched = (ImageReader(30, 1, crop)("wide.png")[0, 0] * 255 for crop in (True, False))
    assert cropped.round().unique().tolist() == [128]
    assert stretched[[0, 15, 29]].round().tolist() == [0, 128, 255]


def test_a_large_jpeg_shrinks_as_if_decoded_whole():
    Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).save("large.jpg")
    with Image.open("large.jpg") as whole:
        expected = torch.tensor(np.array(whole.resize((32, 32), Image.Resampling.BILINEAR))) / 255
    assert (ImageReader(32, 1, crop=False)("large.jpg")[0] - expected).abs().max() < 0.02


@pytest.mark.parametrize("fault", ["empty", "text", "cut", "gone", "postscript", "no scale", "too large"])
def test_an_unreadable_image_is_named(fault, monkeypatch):
    file = Path("photo.jpg")
    Image.effect_noise((64, 64), 50).save(file)
    if fault == "gone":
        file.unlink()
    elif fault == "postscript":
        Image.new("L", (4, 4)).save(file, "EPS")
    elif fault == "no scale":
        Image.new("F", (4, 4), 1000).save(file, "TIFF")
    elif fault == "too large":
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    else:
        file.write_bytes({"empty": b"", "text": b"<html>", "cut": file.read_bytes()[:900]}[fault])
    cause = "it is in no supported format" if fault == "postscript" else ""
    with pytest.raises(OSError, match=rf"Cannot read the image photo.jpg \({cause}"):
        ImageReader(8)(file)


@pytest.mark.parametrize("arguments", [{"size": 0}, {"size": (1, 2, 3)}, {"size": 2.5}, {"channels": 4}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` is"):
        ImageReader(**arguments)


def exif_block(*entries):
    """Write entries (tag, type, count, value) as the only directory of an EXIF block."""
    directory = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "turned"),
    [
        (b"Exif\0\0not a TIFF header", False),
        (b"Exif\0\0II*\0\x08", False),
        (exif_block((0x0112, 3, 1, 6))[:-10], False),
        (exif_block((0x0112, 2, 3, 0x6261)), False),  # The orientation is text.
        (exif_block((0x0112, 3, 1, 6), (0x011A, 2, 3, 0x6261)), True),  # The resolution is text.
        (exif_block((0x0112, 3, 1, 6), (0x8769, 4, 1, 1 << 30)), True),  # A directory is missing.
    ],
)
def test_a_faulty_exif_block_is_passed_over(exif, turned, suffix):
    stored = np.array([[0, 50, 100], [150, 200, 250]], np.uint8).repeat(16, 0).repeat(16, 1)
    Image.fromarray(stored).save(f"photo.{suffix}", exif=exif, lossless=True)
    expected = torch.tensor((np.rot90(stored, -1) if turned else stored) / 255).float()
    torch.testing.assert_close(ImageReader(channels=1)(f"photo.{suffix}")[0], expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("bits", "photometric", "kind", "data"),
    [
        (12, 1, 1, bytes.fromhex("333fff")),
        (16, 0, 1, struct.pack("<2H", 52428, 0)),
        (8, 0, 1, bytes([204, 0])),
        (32, 0, 3, struct.pack("<2f", 0.8, 0)),
    ],
)
def test_a_tiff_is_read_on_the_scale_of_its_tags(bits, photometric, kind, data):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 279: len(data), 339: kind}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 16) + data.ljust(8, b"\0") + struct.pack("<H", len(tags))
    Path("scan.tif").write_bytes(header + directory + bytes(4))
    assert ImageReader(channels=1)("scan.tif").flatten().tolist() == pytest.approx([0.2, 1])
