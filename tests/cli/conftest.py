import os
import sys
from pathlib import Path

import pytest
import torch

import tn_lightning as tnl
from tests.cli.support import Outcome, write_inputs
from tn_lightning import cli


@pytest.fixture
def command(capsys, tmp_path):
    """Runs a command line in this process, in a folder with classifier.yaml, points.npz and text.txt."""
    write_inputs()

    def run(*arguments):
        return Outcome(cli.main(list(map(str, arguments))), *capsys.readouterr())

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def requeued(monkeypatch):
    """Pretends to be a task of a SLURM job, and returns the calls of `scontrol`."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> calls.txt\n')
    Path("bin/scontrol").chmod(0o755)
    Path("calls.txt").touch()
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    job = {"JOB_ID": "77", "JOB_NAME": "job", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    return lambda: Path("calls.txt").read_text().splitlines()


@pytest.fixture(scope="session", autouse=True)
def _compiled_backend():
    """An LSTM plugin says so when it first compiles, and these tests expect nothing on standard error."""
    tnl.LSTM(2, 2)(torch.zeros(2, 2, 2))[0].sum().backward()
