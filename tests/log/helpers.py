"""Readers, a model and a real server for the tests of logs."""

import http.client
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

from tn_lightning.log.remote.protocol import TOKEN_VARIABLE

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-these-tests"
SERVE = "import sys; from tn_lightning.cli.log_server import main; sys.exit(main(sys.argv[1:]))"


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def rows(path):
    return [json.loads(line, parse_constant=_refuse) for line in Path(path).read_text().splitlines()]


def events(folder):
    return event_accumulator.EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()


def curve(folder, tag):
    """Give (step, value) pairs, on which both of TensorBoard's Python readers must agree."""
    points = [(event.step, event.value) for event in events(folder).Scalars(tag)]
    served = plugin_event_accumulator.EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    assert [(event.step, make_ndarray(event.tensor_proto).item()) for event in served.Tensors(tag)] == points
    return points


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class Server:
    """`tn-lightning log-server` in a process of its own, which comes back on the same loopback port."""

    def __init__(self, folder, *arguments, token=TOKEN):
        self.folder, self.arguments, self.token = Path(folder), arguments, token
        self.port, self.process, self.output = 0, None, ""

    def start(self):
        environment = {key: value for key, value in os.environ.items() if key != TOKEN_VARIABLE}
        self.process = subprocess.Popen(
            [sys.executable, "-c", SERVE, str(self.folder), "--port", str(self.port), *self.arguments],
            env=environment | ({TOKEN_VARIABLE: self.token} if self.token else {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        line = self.process.stdout.readline()
        assert line.startswith("Listening on "), line + self.process.communicate()[0]
        self.url = line.split()[-1]
        self.port = int(self.url.rsplit(":", 1)[1])
        self.output += line + self.process.stdout.readline()
        return self

    def kill(self):
        if self.process.returncode is None:
            self.process.kill()
            self.output += self.process.communicate()[0]

    def request(self, method, path, body=None, token=TOKEN, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            authorization = {"Authorization": f"Bearer {token}"} if token else {}
            connection.request(method, path, body, authorization | dict(headers))
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def post(self, name, entries):
        return self.request("POST", f"/logs/{name}", json.dumps(entries))[0]

    def records(self, name="default"):
        return [row["record"] for row in rows(self.folder / f"{name}.jsonl") if "record" in row]

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()
