import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pooch
import pytest
import torch

from tn_lightning.config import Experiment, merge, read
from tnl_vision import Download, ImageDataModule, MnistFiles, examples, mnist
from tnl_vision.recipes import Mnist

NAME = "train-images-idx3-ubyte.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.asked.append(name)
        body, fault = self.server.files[name], self.server.fault if name == NAME else None
        self.send_response(404 if fault == "absent" else 200)
        if fault != "cut off, without a length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault:
            body = body[::-1] if fault == "altered" else body[: len(body) // 2]
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("pooch.os_cache", lambda name: Path("cache", name).absolute())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {file.name: file.read_bytes() for file in examples.write_mnist("served").iterdir()}
        server.asked, server.fault = [], None
        checksums = {name: hashlib.sha256(body).hexdigest() for name, body in server.files.items()}
        server.source = Download(f"http://127.0.0.1:{server.server_port}/", checksums)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_each_file_is_fetched_once(server):
    for split in ("train", "test"):
        fetched = MnistFiles("data", split, download=server.source)
        assert torch.equal(fetched[:]["input"], MnistFiles("served", split)[:]["input"])
    assert sorted(server.asked) == sorted(server.files)


def test_opening_a_set_hashes_each_file_once(server, monkeypatch):
    server.source.fetch(Path("data"))
    hashed, real = [], pooch.file_hash
    monkeypatch.setattr(pooch, "file_hash", lambda file: hashed.append(Path(file).name) or real(file))
    assert len(ImageDataModule("data", download=server.source).datasets["test"]) == 48
    assert sorted(hashed) == sorted(server.files)


@pytest.mark.parametrize("fault", ["altered", "cut off", "cut off, without a length", "absent"])
def test_a_failed_download_leaves_nothing_half_written_and_can_be_repeated(server, fault):
    server.fault = fault
    with pytest.raises(OSError, match=f"Cannot download http://127.0.0.1:.*/{NAME}"):
        MnistFiles("data", download=server.source)
    left = {file.name: file.read_bytes() for file in Path("data").iterdir()}
    assert NAME not in left and left.items() <= server.files.items()
    server.fault = None
    assert len(MnistFiles("data", download=server.source)) == 48
    assert len(server.asked) == 5


def test_a_file_that_is_there_is_never_replaced_or_trusted(server):
    Path(NAME).write_bytes(b"my own data")
    with pytest.raises(OSError, match=f"{NAME} differs from the published file"):
        MnistFiles(".", download=server.source)
    assert Path(NAME).read_bytes() == b"my own data" and not server.asked


def test_sets_with_the_same_file_names_have_their_own_caches(server):
    first = server.source.fetch()
    server.files[NAME] = b"another set"
    checksums = server.source.sha256 | {NAME: hashlib.sha256(b"another set").hexdigest()}
    second = Download(server.source.url, checksums).fetch()
    assert first[0].parent != second[0].parent and Path("cache").absolute() in first[0].parents


def test_mnist_is_fetched_only_when_no_path_is_given(server):
    mnist.PUBLISHED["mnist"] = server.source
    Path("empty").mkdir()
    with pytest.raises(FileNotFoundError, match="empty has no train-images"):
        ImageDataModule("empty", format="mnist")
    assert not server.asked
    assert len(ImageDataModule().datasets["test"]) == 48


def test_a_config_describes_a_download(server):
    download = {"class_path": "tnl_vision.Download", "url": server.source.url, "sha256": server.source.sha256}
    experiment = Experiment(merge(read(Mnist.config_path()), {"data": {"download": download}}))
    assert len(experiment.build()[1].datasets["train"]) == 48
    assert experiment.dump()["data"]["download"] == download


@pytest.mark.parametrize(
    ("files", "message"), [({"../x": "0" * 64}, "without a path"), ({"x": ""}, "64 hex")]
)
def test_names_and_checksums_are_checked(server, files, message):
    with pytest.raises(ValueError, match=message):
        Download(server.source.url, files)
