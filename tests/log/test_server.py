import gzip
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.log.helpers import ROOT, TOKEN, Server, rows
from tn_lightning import RemoteLog
from tn_lightning.cli.log_server import main
from tn_lightning.log.remote.protocol import MAX_REQUEST_BYTES, TOKEN_VARIABLE


def entry(seq, writer="w"):
    return {"writer": writer, "seq": seq, "record": {"n": seq}}


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file() and path.name != ".lock")


def test_by_default_it_binds_loopback_and_makes_a_private_token():
    with Server("logs", token=None) as server:
        process = psutil.Process(server.process.pid)
        assert [bound.laddr.ip for bound in process.net_connections()] == ["127.0.0.1"]
        token = Path("logs/.token").read_text().strip()
        assert len(token) >= 32
        assert Path("logs/.token").stat().st_mode & 0o077 == 0
        assert token not in " ".join(process.cmdline())
        for wrong in [None, TOKEN, token[:-1], token + "x", "é"]:
            for method, path in [("GET", "/logs"), ("GET", "/logs/a"), ("POST", "/logs/a"), ("GET", "/")]:
                assert server.request(method, path, json.dumps([entry(1)]), wrong)[0] == 401
        assert files() == ["logs/.token"]
        with socket.create_connection(("127.0.0.1", server.port)) as malformed:
            malformed.sendall(f"GET /logs HTTP/1.1\r\nAuthorization: Bearer {token}\0\r\n\r\n".encode())
            assert b" 400 " in malformed.recv(100)
        server.kill()
        assert server.start().request("GET", "/logs", token=token) == (200, b"[]")
        server.process.terminate()
        server.output += server.process.communicate()[0]
        assert server.process.returncode == 0
    assert token not in server.output


def test_names_do_not_leave_the_folder(server):
    for name in ["..", "../out", "..%2Fout", "%2e%2e%5cout", "a/b", ".token", "a%00", "a%0A", "x" * 129]:
        assert server.post(name, [entry(1)]) in (400, 404)
        assert server.request("GET", f"/logs/{name}")[0] in (400, 404)
    assert files() == []
    Path("outside").write_text("mine\n")
    (server.folder / "link.jsonl").symlink_to(Path("outside").absolute())
    assert server.post("link", [entry(1)]) == 507
    assert server.request("GET", "/logs/link")[0] == 404
    assert Path("outside").read_text() == "mine\n"


def test_oversized_and_malformed_requests_store_nothing(server):
    big = json.dumps([{"status": "x" * MAX_REQUEST_BYTES}]).encode()
    assert server.request("POST", "/logs/a", big)[0] == 413
    assert server.request("POST", "/logs/a", iter([big]))[0] == 413
    assert server.request("POST", "/logs/a", b"", headers={"Content-Length": str(2**40)})[0] == 413
    assert (
        server.request("POST", "/logs/a", gzip.compress(big), headers={"Content-Encoding": "gzip"})[0] == 400
    )
    for body in [
        b"",
        b"{}",
        b"\xff",
        b"[" * 100_000,
        b'[{"record": {"a": NaN}}]',
        b'[{"record": {"a": 1e999}}]',
    ]:
        assert server.request("POST", "/logs/a", body)[0] == 400
    for bad in [
        1,
        {},
        {"loss": 1},
        {"record": 1},
        entry(0),
        entry("1"),
        entry(True),
        {"seq": 1, "status": ""},
    ]:
        assert server.post("a", [entry(1), bad]) == 400
    assert files() == []


def test_many_writers_share_named_logs(server):
    def write(writer):
        return [server.post(f"log{writer % 2}", [entry(seq, str(writer))]) for seq in range(1, 11)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write, range(8))) == [[200] * 10] * 8
    assert json.loads(server.request("GET", "/logs")[1]) == ["log0", "log1"]
    for writer in range(8):
        stored = rows(server.folder / f"log{writer % 2}.jsonl")
        assert [row["seq"] for row in stored if row["writer"] == str(writer)] == list(range(1, 11))
    assert server.request("GET", "/logs/log0") == (200, (server.folder / "log0.jsonl").read_bytes())


@pytest.mark.parametrize("kept", [20, None])
def test_a_retry_is_stored_once_even_across_a_kill_in_the_middle_of_a_line(server, kept):
    for _ in range(2):
        assert server.post("a", [entry(1), entry(2)]) == 200
    server.kill()
    with (server.folder / "a.jsonl").open("a") as file:
        file.write(json.dumps(entry(3))[:kept])
    assert server.start().request("GET", "/logs/a")[1].count(b"seq") == 2
    assert server.post("a", [entry(2), entry(3), entry(4), {"record": {"n": 5}}]) == 200
    assert server.records("a") == [{"n": n} for n in range(1, 6)]


def test_the_files_of_format_1_open_whole():
    stored = ROOT / "tests/fixtures/format-1/log-server"
    shutil.copytree(stored / "served", "served")
    with Server("served") as server:
        assert json.loads(server.request("GET", "/logs")[1]) == ["default", "sweep-3"]
        for file in (stored / "served").iterdir():
            assert server.post(file.stem, rows(file)) == 200  # All of them are repeats.
            assert server.request("GET", f"/logs/{file.stem}") == (200, file.read_bytes())
        shutil.copytree(stored / "unsent", f"unsent-logs/127.0.0.1_{server.port}")
        assert RemoteLog(name="sweep-3", url=server.url, token=TOKEN).wait()
    assert [record["loss"] for record in server.records("sweep-3")] == [0.5, 0.25, 0.125]


def test_a_token_file_may_come_from_a_windows_editor():
    Path("token").write_bytes(b"\xef\xbb\xbffrom-a-file \r\n\r\n")
    with Server("logs", "--token-file", "token") as server:
        assert server.request("GET", "/logs", token="from-a-file")[0] == 200
        assert server.request("GET", "/logs")[0] == 401


def test_mistakes_at_the_start_get_one_line(server, capsys, monkeypatch):
    Path("empty").touch()
    for arguments, message in [
        ([str(server.folder), "--port", "0"], "another server uses"),
        (["--port", str(server.port)], "in use"),
        (["--token-file", "empty"], "the token in empty"),
        (["--token-file", "missing"], "missing"),
        (["--certificate", "empty"], "cannot load the certificate"),
    ]:
        assert main(arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    with pytest.raises(SystemExit):
        main(["--token", "secret"])
    assert "secret" not in capsys.readouterr().err
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    monkeypatch.setattr("tn_lightning.cli.log_server._LOOPBACK", ())
    assert main(["--port", "0"]) == 1
    assert "16 characters" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    assert main([]) == 1
    assert "pip install aiohttp" in capsys.readouterr().err


def test_the_server_needs_no_torch_and_the_sender_no_aiohttp():
    for module, absent in [
        ("remote.server, tn_lightning.cli.log_server", "torch lightning"),
        ("remote.sender", "aiohttp"),
    ]:
        code = f"import sys, tn_lightning.log.{module}; print(*set({absent.split()}) & set(sys.modules))"
        assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
