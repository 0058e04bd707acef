"""Two real processes, which run many checks each, since starting them is slow."""

import datetime
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import ClasswiseWrapper, Running

import tn_lightning as tnl
from tests.meters.cases import CASES, Latest, assert_same, feed
from tests.meters.foreign import FOREIGN, batches, run
from tn_lightning.meters.report import scalars
from tn_lightning.meters.state import pooled, snapshot


def check_every_meter(rank, device):
    for name, case in CASES.items():
        inputs = case.inputs(48 if case.order_free else 10)
        expected = case.expected(inputs)
        for cut in (0, 7, len(inputs[0])):
            meter = case.make().to(device)
            if len((mine := [(x[cut:] if rank else x[:cut]).to(device) for x in inputs])[0]):
                feed(meter, mine, 5)
            with torch.inference_mode():
                meter.compute()
            assert_same(meter.value(), expected, case.tolerance)
        assert_same(case.make().value(), case.empty)
        if name in ("auc", "ap binned"):
            alone = feed(case.make(sync_on_compute=False), inputs)
            assert_same(tuple(meter.pr_counts()), tuple(alone.pr_counts()), 1e-12)


def check_other_metrics(rank):
    for make in FOREIGN.values():
        data, alone = batches(), make()
        for member in alone.modules():
            member.distributed_available_fn = lambda: False
        expected = scalars("x", run(alone, data))
        for cut in (0, 1):
            metric = run(make(), data[cut:] if rank else data[:cut])
            for _ in range(2):
                assert scalars("x", metric) == pytest.approx(expected, rel=1e-5)

    scores, classes = CASES["top-1"].inputs()
    whole = MulticlassAccuracy(6, average=None, sync_on_compute=False)
    whole.update(scores, classes)
    metric = ClasswiseWrapper(MulticlassAccuracy(6, average=None))
    metric.update(*(each.tensor_split([7])[rank] for each in (scores, classes)))
    assert list(scalars("x", metric).values()) == whole.compute().tolist()
    counts = Running(tnl.ConfusionMeter(6), window=2)
    counts.update(scores, classes)
    with pooled(counts):
        assert counts.compute().sum() == 96
    assert counts.compute().sum() == 96


def check_options(rank):
    groups = [dist.new_group([each]) for each in range(2)]
    for options, expected in (
        ({"process_group": groups[rank]}, 4 * rank),
        ({"dist_sync_fn": gather_all_tensors}, 2),
    ):
        meter = tnl.MSEMeter(**options)
        meter.add(2 * rank, 0)
        assert meter.value() == expected
    with meter.sync_context():
        assert meter.count == 2
    assert meter.count == 1
    meter = Latest()
    meter.add(rank + 1.0)
    assert {key: value.tolist() for key, value in meter.compute().items()} == {"each": [1, 2], "mean": 1.5}


def check_reading(rank):
    meter = tnl.ClassErrorMeter(accuracy=True)
    meter.add([[0, 1]] * (2 - rank), [0] * (2 - rank) if rank == 0 else [1])
    assert meter.value(1) == 100 / 3
    if rank:  # The other process has nothing new, and must still take part.
        meter.add([0, 1], 1)
    assert meter.value(1) == 50
    meter.sync()
    if rank == 0:
        assert meter.value(1) == 50
        assert snapshot(meter)[""]["state"]["count"] == 2
    assert meter([0, 1], rank) == 100 * rank
    assert meter.value(1) == 50
    assert tnl.MSEMeter(dist_sync_on_step=True)(2 * rank, 0) == 2

    checkpoint = [meter.state_dict()]
    dist.broadcast_object_list(checkpoint)
    meter.load_state_dict(checkpoint[0])
    assert meter.update_count == (0 if rank else 2)

    clock = tnl.TimeMeter(unit=True)
    clock.add(rank)
    assert 0 < clock.value() < 60

    meter = tnl.APMeter()
    meter.add(np.ones((1, 2 + rank)), np.ones((1, 2 + rank)))
    with pytest.raises(ValueError, match="3 classes, but earlier input had 2"):
        meter.value()


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank)
    warnings.simplefilter("error")
    check_every_meter(rank, "cpu")
    check_other_metrics(rank)
    check_options(rank)
    check_reading(rank)
    dist.destroy_process_group()


def test_two_processes(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)


@pytest.mark.cuda
def test_states_travel_over_nccl(tmp_path):
    dist.init_process_group(
        "nccl", f"file://{tmp_path}/store", world_size=1, rank=0, device_id=torch.device("cuda:0")
    )
    try:
        for case in CASES.values():
            inputs = case.inputs()
            for home in ("cpu", "cuda"):
                meter = feed(case.make().to(home), [each.cuda() for each in inputs], 7)
                assert_same(meter.value(), case.expected(inputs), case.tolerance)
    finally:
        dist.destroy_process_group()
