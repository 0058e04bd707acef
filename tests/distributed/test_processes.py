import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn

import tn_lightning as tnl
from tests.distributed import jobs
from tests.resume.support import SaveEverywhere, tagger
from tests.support import Tagger, trainer, weights

LIMIT = 200


@contextlib.contextmanager
def started(*arguments):
    """Run Python in a process group of its own, which is gone afterwards."""
    settings = {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
    }
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | settings,
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(job):
    with started("-m", "tests.distributed.jobs", job) as process:
        errors = process.communicate(timeout=LIMIT)[1]
    assert process.returncode == 0, "\n".join(
        line for line in errors.splitlines() if "site-packages" not in line
    )[-4000:]


def assert_alike(one, two):
    torch.testing.assert_close(one, two, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """The folder of one ddp launch that has run every job, and both ranks' results."""
    folder = tmp_path_factory.mktemp("ddp")
    with contextlib.chdir(folder):
        for name in jobs.MOVED:
            jobs.run(name, callbacks=[SaveEverywhere(f"one-{name}")])
        finish("ddp")
    return folder, [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", jobs.JOBS)
def test_two_processes_give_the_result_of_one(two, name):
    folder, ranks = two
    log = tnl.Log(["val/loss"], on_flush=[tnl.JsonView("one.jsonl")])
    assert_alike(ranks[0][name], jobs.run(name, logger=log))
    torch.testing.assert_close(ranks[0][name], ranks[1][name], atol=0, rtol=0)
    lines = [
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in (Path("one.jsonl"), folder / f"{name}.jsonl")
    ]
    assert_alike(*lines)


def test_all_processes_refuse_a_network_that_one_has_checked(two):
    assert two[1][0]["refusal"] == two[1][1]["refusal"] and "looks ahead" in two[1][1]["refusal"]


def test_plain_loaders_over_splits_that_differ_between_processes_are_refused(two):
    assert all("another split than the first process's" in rank["split apart"] for rank in two[1])


def test_a_plain_loader_resumes_inside_an_epoch(two):
    assert [rank["plain resume"] for rank in two[1]] == [[True, True]] * 2


def test_a_prediction_writer_gets_the_indices_of_its_predictions(two):
    assert [rank["indices"] for rank in two[1]] == [([0, 10, 20, 30, 40], [0, 1, 2, 3, 4])] * 2


def test_no_sample_is_counted_twice(two):
    results = two[1][0]
    assert results["three samples"]["figures"]["val/accuracy"].item() == pytest.approx(100 / 3)
    assert results["plain loader"][0]["val/accuracy"] == pytest.approx(100 / 3)
    assert results["one sample"]["figures"]["val/accuracy"] == 100
    assert results["two and six"]["meters"][0][0].sum() == 8


@pytest.mark.parametrize("name", jobs.MOVED)
def test_a_checkpoint_resumes_on_another_number_of_processes(two, name):
    folder, ranks = two
    whole = jobs.run(name)
    assert_alike(ranks[0][f"moved {name}"], whole)
    for number in (1, 2, 4, 6):
        assert_alike(jobs.run(name, path=folder / f"two-{name}/{number}.ckpt"), whole)


@pytest.mark.parametrize("name", jobs.MOVED)
def test_two_processes_resume_to_the_same_bits(two, name):
    assert two[1][0][f"exact {name}"] > 10, "the job compares the bits, and counts its checkpoints"


@pytest.mark.cuda
def test_two_processes_on_a_gpu_give_the_result_of_one_on_the_cpu():
    finish("gpu")
    results = torch.load("rank-1.pt", map_location="cpu")
    for name in jobs.JOBS:
        torch.testing.assert_close(results[name], jobs.run(name), atol=2e-3, rtol=2e-3)
    assert results["normalised batches"] == 4, "a process with a filler takes part in SyncBatchNorm"
    resumed = jobs.run("tagger", path="two-tagger/4.ckpt")
    torch.testing.assert_close(resumed, results["tagger"], atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(results["graphed"], jobs.graphed(1), atol=2e-3, rtol=2e-3)


@pytest.mark.slow
def test_ddp_spawn_takes_closures():
    finish("spawn")
    lightning.seed_everything(0, verbose=False)
    _, data = tagger(width=4)
    engine, fit = tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss()), trainer(max_epochs=2)
    fit.fit(engine, data)
    assert_alike(
        torch.load("parent.pt"), {"weights": weights(engine), "loss": fit.callback_metrics["val/loss"]}
    )
    assert_alike([torch.load(f"spawned-{rank}.pt") for rank in range(2)], [weights(engine)] * 2)


def test_two_torchrun_nodes_agree_with_one_process_and_die_together():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--local-addr=127.0.0.1",
    ]
    job = ["-m", "tests.distributed.jobs", "nodes"]
    with started(*launch, "--node-rank=0", *job) as first, started(*launch, "--node-rank=1", *job) as second:
        errors = [node.communicate(timeout=LIMIT)[1] for node in (second, first)]
    assert Path("node-1.pt").exists(), errors
    assert_alike([torch.load(f"node-{rank}.pt") for rank in range(2)], [jobs.run("tagger")] * 2)
    assert first.returncode != 0 and second.returncode != 0 and not Path("survived").exists()
