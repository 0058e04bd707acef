"""The command on two hosts: network namespaces of this machine, joined by a cable of their own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.support import SMALL_LSTM, assert_same_weights, finish, saved, start, wait_for, write_inputs

ADDRESSES = ("192.0.2.1", "192.0.2.2")
LINE = ("run", "char-lstm", *SMALL_LSTM, "--data.documents", "stream", "--trainer.max_steps", "150")
FLAGS = ("--checkpoint.every_steps", "7", "--trainer.enable_progress_bar", "false", "--resume")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"tnl-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        yield names


@contextlib.contextmanager
def torchrun(hosts, root):
    nodes = [
        start(
            *(
                "--nnodes=2",
                "--max-restarts=2",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={ADDRESSES[0]}:29400",
            ),
            *(
                f"--rdzv-conf=is_host={address == ADDRESSES[0]}",
                f"--local-addr={address}",
                "-m",
                "tn_lightning",
            ),
            *(*LINE, *FLAGS, "--trainer.default_root_dir", root),
            program=(
                shutil.which("ip"),
                "netns",
                "exec",
                name,
                sys.executable,
                "-m",
                "torch.distributed.run",
            ),
            GLOO_SOCKET_IFNAME="cable",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )
        for name, address in zip(hosts, ADDRESSES, strict=True)
    ]
    try:
        yield nodes
    finally:
        for node in nodes:
            if node.poll() is None:
                for process in psutil.Process(node.pid).children(recursive=True):
                    process.kill()
                node.kill()
                node.communicate()


@pytest.mark.slow
def test_a_node_that_is_killed_inside_a_sequence_is_restarted_and_ends_as_unbroken(hosts):
    write_inputs()
    whole, broken = (Path(root, "char-lstm/version_0/checkpoints/last.ckpt") for root in ("whole", "broken"))
    with torchrun(hosts, "whole") as nodes:
        outcomes = list(map(finish, nodes))
    assert [each.status for each in outcomes] == [0, 0], outcomes
    with torchrun(hosts, "broken") as nodes:
        wait_for(broken.exists, nodes[0])
        (worker,) = psutil.Process(nodes[1].pid).children()
        worker.send_signal(signal.SIGKILL)
        outcomes = list(map(finish, nodes))
    assert [each.status for each in outcomes] == [0, 0], outcomes
    assert "Resuming from" in outcomes[0].out + outcomes[1].out and saved(broken)["global_step"] == 150
    assert_same_weights(broken, whole)
