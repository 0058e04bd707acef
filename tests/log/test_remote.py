import contextlib
import copy
import http.server
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from tests.log.helpers import TOKEN, Server, rows, until
from tn_lightning import JsonView, RemoteLog
from tn_lightning.log.remote.connection import Connection, UnavailableError
from tn_lightning.log.remote.protocol import MAX_REQUEST_BYTES, TOKEN_VARIABLE


def send(log, numbers):
    for n in numbers:
        log.set(n=n).flush()


def numbers(server):
    return [record["n"] for record in server.records()]


def unsent():
    return [row["record"]["n"] for path in Path("unsent-logs").rglob("*.jsonl") for row in rows(path)]


def forked(function, count=1):
    workers = [multiprocessing.get_context("fork").Process(target=function, args=(n,)) for n in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return [worker.exitcode for worker in workers]


@contextlib.contextmanager
def other_server(status, location=""):
    """Answer every POST with one status, and list the requests' Authorization headers."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(status)
            self.send_header("Location", location)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}", seen
        finally:
            running.shutdown()


def test_it_is_a_log_that_also_sends(server):
    with RemoteLog(["loss"], on_flush=JsonView("local"), name="run-1", url=server.url) as log:
        log.set(loss=torch.tensor([1, math.nan])).flush(3)
        log.status("two\nlines")
        with pytest.raises(KeyError):
            log.set(other=1)
    record, message = rows(server.folder / "run-1.jsonl")
    assert [record["record"]] == rows("local") == [{"step": 3, "loss": [1, "NaN"]}]
    assert message["status"] == "two\nlines"
    assert not [path for path in Path("unsent-logs").rglob("*") if path.is_file()]


def test_workers_that_never_close_share_one_log(server):
    with RemoteLog(url=server.url) as log:
        send(log, [-1])
        assert forked(lambda worker: send(log, range(500 * worker, 500 * worker + 500)), 4) == [0] * 4
    assert sorted(numbers(server)) == list(range(-1, 2000))


def test_an_outage_gives_one_warning_and_loses_nothing(server, monkeypatch):
    attempts, post = [], Connection.post
    monkeypatch.setattr(Connection, "post", lambda *arguments: (attempts.append(1), post(*arguments)))
    with RemoteLog(url=server.url) as log:
        send(log, range(3))
        assert log.wait()
        server.kill()
        assert numbers(server) == [0, 1, 2]
        with pytest.warns(UserWarning, match="cannot send .* kept in .*unsent-logs") as caught:
            attempts.clear()
            send(log, range(3, 6))
            until(lambda: len(attempts) >= 3)
            send(log, [6])
            assert not log.wait(0.05)
            assert unsent() == [3, 4, 5, 6]
            server.start()
            until(lambda: not list(Path("unsent-logs").rglob("*.jsonl")))
        assert len(caught) == 1
    assert numbers(server) == list(range(7))


def test_a_hanging_server_does_not_hold_up_the_sender(server):
    # A flush that waited for the server would outlast the test's time limit.
    with RemoteLog(url=server.url, timeout=3600) as log:
        server.process.send_signal(signal.SIGSTOP)
        send(log, [0])
        assert not log.wait(0.2)
        send(log, range(1, 30_000))
        assert len(unsent()) == 30_000
        server.process.send_signal(signal.SIGCONT)
    assert numbers(server) == list(range(30_000))


def test_requests_that_timed_out_are_not_stored_twice(server):
    with pytest.warns(UserWarning, match="timed out"), RemoteLog(url=server.url, timeout=0.2) as log:
        server.process.send_signal(signal.SIGSTOP)
        send(log, range(3))
        assert not log.wait(1)
        server.process.send_signal(signal.SIGCONT)
        assert log.wait()
    assert numbers(server) == [0, 1, 2]


def test_the_next_run_sends_what_a_killed_one_left(server):
    def killed(_):
        send(RemoteLog(url=server.url), range(3))
        os.kill(os.getpid(), signal.SIGKILL)

    server.kill()
    assert forked(killed) == [-signal.SIGKILL]
    (left,) = Path("unsent-logs").rglob("*.jsonl")
    left.write_bytes(left.read_bytes() + b'\n\0\0\0\n{"writer": "cut sh')
    server.start()
    with pytest.warns(UserWarning, match="malformed"), RemoteLog(url=server.url) as log:
        send(log, [3])
    assert numbers(server) == [0, 1, 2, 3]
    assert not left.exists()


def test_an_oversized_record_is_kept_aside_and_blocks_no_other(server):
    with pytest.warns(UserWarning, match="over the limit"), RemoteLog(url=server.url) as log:
        send(log, [0, "x" * MAX_REQUEST_BYTES, 1])
    assert numbers(server) == [0, 1]
    assert unsent() == ["x" * MAX_REQUEST_BYTES]


def test_a_wrong_token_is_named_but_not_shown_even_where_warnings_are_errors(server, caplog):
    with RemoteLog(url=server.url, token="not-the-token") as log:
        send(log, [0])
    assert "refuses the token" in caplog.text
    assert "not-the-token" not in caplog.text
    assert RemoteLog(url=server.url).wait()
    assert numbers(server) == [0]


def test_the_token_is_in_no_pickle(server):
    with RemoteLog(url=server.url, token=TOKEN) as log:
        send(log, [0])
        torch.save({"logger": log, "copy": copy.deepcopy(log)}, "checkpoint")
        assert TOKEN.encode() not in Path("checkpoint").read_bytes()
        assert TOKEN not in repr(log) + repr(vars(log))
        assert log.wait()
        with pickle.loads(pickle.dumps(log)) as restored:
            send(restored, [1])
    assert numbers(server) == [0, 1]


def test_neither_proxy_variables_nor_a_redirect_divert_the_token(server, monkeypatch):
    with other_server(200) as (elsewhere, seen), other_server(307, elsewhere) as (redirecting, _):
        for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"]:
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, "" if name == "no_proxy" else elsewhere)
        with RemoteLog(url=server.url) as log:
            send(log, [0])
        with pytest.raises(UnavailableError, match="307"):
            Connection(redirecting, "a", TOKEN, None, 5).post([b"{}"])
        assert (seen, numbers(server)) == ([], [0])
        with pytest.raises(UnavailableError, match="200"):  # Any other server's OK acknowledges nothing.
            Connection(elsewhere, "a", TOKEN, None, 5).post([b"{}"])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate(monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    server = Server("served", "--certificate", "cert", "--key", "key")
    with server, RemoteLog(url=server.url, token=TOKEN) as log:
        with pytest.warns(UserWarning, match="CERTIFICATE_VERIFY_FAILED") as caught:
            send(log, [0])
            until(lambda: len(caught))
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        assert log.wait()
    assert numbers(server) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": None}, TOKEN_VARIABLE),
        ({"token": "secret\r\nHost: x"}, "one word"),
        ({"name": "../out"}, "not a log's name"),
        ({"url": "ftp://127.0.0.1"}, "not a server's address"),
        ({"url": "http://me:secret@127.0.0.1"}, "no credentials"),
        ({"timeout": 0}, "positive"),
    ],
)
def test_bad_arguments_fail_at_once(options, message, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(ValueError, match=message) as caught:
        RemoteLog(**{"token": TOKEN, **options})
    assert "secret" not in str(caught.value).replace("secrets", "")
