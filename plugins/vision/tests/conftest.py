import pytest
from PIL import Image


@pytest.fixture
def paint():
    """Write an image of one grey, by which a test knows it again."""

    def write(path, grey=0, size=(6, 4)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, grey).save(path, "PNG")

    return write


@pytest.fixture
def opened(monkeypatch):
    """The files that Pillow is asked to open."""
    paths, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path, **options: paths.append(path) or real(path, **options))
    return paths
