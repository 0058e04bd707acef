"""Training jobs that give the same result on any number of processes. `python -m` runs them all."""

import os
import sys
from functools import partial
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.wrappers import ClasswiseWrapper

import tn_lightning as tnl
from tests.recurrent.zoo import same_padded
from tests.resume.support import EXPERIMENTS, PLATEAU, Diary, SaveEverywhere, outcome
from tests.support import PlainTagger, Tagger, documents, points, trainer, weights

WIDTH = 4
DETAILS = ("lr", "train/grad_norm", "train/epoch_loss", "train/lane_fill", "train/state_norm")
"""The keys that only a run with a logger has."""


def three_samples(width, count=3):
    """One of three is right."""
    engine = tnl.SGDEngine(
        nn.Linear(2, 2),
        nn.CrossEntropyLoss(torch.tensor([1.0, 3])),
        lr=0,
        meters={"accuracy": tnl.ClassErrorMeter(accuracy=True)},
    )
    nn.init.eye_(engine.network.weight), nn.init.zeros_(engine.network.bias)
    dataset = tnl.TensorDataset(
        {"input": torch.eye(2)[[0, 0, 1]][:count], "target": torch.tensor([0, 1, 0])[:count]}
    )
    return engine, tnl.DataModule(dataset, dataset, predict=dataset, batch_size=width // 2)


def two_and_six(width, lengths=(2, 6)):
    engine = tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss(), meters={"counts": tnl.ConfusionMeter(7)})
    samples = documents(lengths)
    return engine, tnl.SequenceDataModule(samples, samples, predict=samples, lanes=width // 2, chunk=2)


def line_search(width):
    optimizer = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    engine = tnl.OptimEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(label_smoothing=0.3), optimizer)
    dataset = tnl.TensorDataset(points(13))
    return engine, tnl.DataModule(dataset, dataset, predict=dataset, batch_size=3 * width)


def iterated(width):
    dataset = tnl.TensorDataset(points(13))
    iterators = [tnl.DatasetIterator(dataset, filter=keep) for keep in (lambda _: True, None, None)]
    engine = tnl.SGDEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(), lr=0.1)
    return engine, tnl.DataModule(*iterators[:2], predict=iterators[2], batch_size=width)


def parts(width):
    """The loss is a mean over some rows only, and two optimizers step on it."""

    def criterion(output, target):
        losses = nn.functional.cross_entropy(output, target, reduction="none")[target > 0]
        return tnl.Loss(losses.mean(), len(losses), {"half": losses.mean() / 2})

    def optimizers(parameters):
        return [torch.optim.Adam(parameters[:1]), torch.optim.SGD(parameters[1:], 0.1)]

    engine = tnl.OptimEngine(nn.Linear(4, 3), criterion, optimizers)
    dataset = tnl.TensorDataset(points(13))
    return engine, tnl.DataModule(dataset, dataset, predict=dataset, batch_size=width)


def classwise(width):
    meters = {"each": ClasswiseWrapper(MulticlassAccuracy(3, average=None))}
    engine = tnl.SGDEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(), 0.1, meters=meters)
    return engine, parts(width)[1]


ACCUMULATING = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "val_check_interval": 2}
JOBS = {
    **{name: (partial(build, dropout=0.0), ACCUMULATING) for name, build in EXPERIMENTS.items()},
    "plateau": (partial(EXPERIMENTS["classifier"], dropout=0.0, scheduler=PLATEAU), {}),
    "three samples": (three_samples, {}),
    "one sample": (partial(three_samples, count=1), {}),
    "two and six": (two_and_six, {}),
    "one sequence": (partial(two_and_six, lengths=[5]), {}),
    "line search": (line_search, {}),
    "iterated": (iterated, {}),
    "parts": (parts, ACCUMULATING),
    "classwise": (classwise, {}),
}
MOVED = ("classifier", "tagger", "horizon")
"""The jobs that are also resumed on another number of processes."""


def read_on_one_process(state):
    for meter in [*state.meters.values(), *state.val_meters.values()]:
        if state.trainer.is_global_zero and isinstance(meter, tnl.Meter):
            meter.value()


def run(name, processes=1, path=None, callbacks=(), **options):
    lightning.seed_everything(0, verbose=False)
    build, settings = JOBS[name]
    engine, data = build(width=WIDTH // processes)
    counts = []
    engine.hooks.on_end_epoch(lambda state: counts.append([each.compute() for each in state.meters.values()]))
    engine.hooks.on_end_epoch(read_on_one_process)
    fit = trainer(max_epochs=2, callbacks=list(callbacks), **settings | options)
    fit.fit(engine, data, ckpt_path=path)
    figures = {key: value for key, value in fit.callback_metrics.items() if not key.startswith(DETAILS)}
    result = {"weights": weights(engine), "figures": figures, "meters": counts[-1:]}
    return result | {"predictions": torch.cat(fit.predict(engine, data))}


def resumes_exactly(name, **options):
    """With dropout, which differs between the processes."""

    def attempt(seed, path=None, *callbacks):
        lightning.seed_everything(
            seed + int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))), verbose=False
        )
        diary = Diary()
        fit = trainer(
            max_epochs=2, callbacks=[diary, *callbacks], **ACCUMULATING, **{**options, "strategy": ddp()}
        )
        fit.fit(*EXPERIMENTS[name](width=2), ckpt_path=path)
        return outcome(fit), diary.entries[-3:]

    saver = SaveEverywhere(f"exact-{name}")
    whole, entries = attempt(0, None, saver)
    for path in saver.paths[1:-6:2]:
        resumed, resumed_entries = attempt(10, path)
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
        assert resumed_entries == entries
    return len(saver.paths)


def refusal(**options):
    """The second process has no sequence to check the network on."""
    data = tnl.SequenceDataModule(
        [{"input": torch.randn(5, 4), "target": torch.randn(5, 4)}], lanes=1, chunk=4
    )
    try:
        trainer(strategy=ddp(), **options).fit(tnl.TBPTTEngine(same_padded(), nn.MSELoss()), data)
    except ValueError as error:
        return str(error)


def split_apart(**options):
    """Each process draws its own split."""
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    parts = random_split(tnl.TensorDataset(points(20)), [10, 10], generator)
    try:
        trainer(strategy=ddp(), **options).fit(EXPERIMENTS["classifier"]()[0], *map(DataLoader, parts))
    except ValueError as error:
        return str(error)


def plain_loader_resumes(**options):
    def attempt(path=None, *callbacks):
        lightning.seed_everything(0, verbose=False)
        engine, loader = EXPERIMENTS["classifier"]()[0], DataLoader(tnl.TensorDataset(points(12)), 2)
        fit = trainer(max_epochs=2, callbacks=list(callbacks), strategy=ddp(), **options)
        fit.fit(engine, loader, ckpt_path=path)
        return weights(engine)

    whole = attempt(None, SaveEverywhere("plain"))
    return [torch.equal(attempt(f"plain/{number}.ckpt"), whole) for number in (1, 7)]


def written_indices(**options):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.seen = torch.cat(predictions).tolist(), [i for batch in batch_indices[0] for i in batch]

    data, writer = tnl.DataModule(predict=torch.arange(5) * 10, batch_size=2), Writer("epoch")
    trainer(strategy=ddp(), callbacks=[writer], **options).predict(tnl.Engine(nn.Identity()), data)
    return writer.seen


def ddp():
    return DDPStrategy(process_group_backend="gloo")


def everything(**options):
    results = {}
    for name in JOBS:
        saver = [SaveEverywhere(f"two-{name}")] if name in MOVED else []
        log = tnl.Log(["val/loss"], on_flush=[tnl.JsonView(f"{name}.jsonl")])
        results[name] = run(name, 2, None, saver, strategy=ddp(), logger=log, **options)
    for name in MOVED:
        results[f"moved {name}"] = run(name, 2, f"one-{name}/2.ckpt", strategy=ddp(), **options)
        results[f"exact {name}"] = resumes_exactly(name, **options)
    engine, data = three_samples(2)
    loader = DataLoader(data.val)
    results["plain resume"], results["indices"] = plain_loader_resumes(**options), written_indices(**options)
    results["plain loader"] = trainer(strategy=ddp(), **options).validate(engine, loader, verbose=False)
    results["refusal"], results["split apart"] = refusal(**options), split_apart(**options)
    torch.save(results, f"rank-{torch.distributed.get_rank()}.pt")


def graphed(processes, **options):
    lightning.seed_everything(0, verbose=False)
    engine = tnl.TBPTTEngine(PlainTagger(), nn.CrossEntropyLoss(), torch.optim.SGD, lr=0.3, cuda_graph=True)
    trainer(**options).fit(
        engine, tnl.SequenceDataModule(documents(range(30)), lanes=4 // processes, chunk=6)
    )
    return weights(engine)


def sharing_a_gpu():
    def options():
        strategy = DDPStrategy(parallel_devices=[torch.device("cuda", 0)] * 2, process_group_backend="gloo")
        return {"strategy": strategy, "accelerator": "cuda", "devices": "auto"}

    results = {name: run(name, 2, None, [SaveEverywhere(f"two-{name}")], **options()) for name in JOBS}
    network = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    data = tnl.DataModule(tnl.TensorDataset(points(5)), batch_size=2)
    trainer(max_epochs=2, sync_batchnorm=True, **options()).fit(
        tnl.SGDEngine(network, nn.CrossEntropyLoss(), 0.1), data
    )
    results["normalised batches"] = network[1].num_batches_tracked
    results["graphed"] = graphed(2, **options())
    torch.save(results, f"rank-{torch.distributed.get_rank()}.pt")


def spawned():
    """Everything is a closure here, and the weights come back to this process."""
    lightning.seed_everything(0, verbose=False)
    _, data = EXPERIMENTS["tagger"](width=2)
    network = Tagger()
    engine = tnl.TBPTTEngine(
        network, lambda o, t: nn.functional.cross_entropy(o, t), lambda p: torch.optim.Adam(p)
    )
    engine.hooks.on_end(lambda state: torch.save(weights(network), f"spawned-{state.trainer.global_rank}.pt"))
    fit = trainer(max_epochs=2, devices=2, strategy="ddp_spawn")
    fit.fit(engine, data)
    torch.save({"weights": weights(engine), "loss": fit.callback_metrics["val/loss"]}, "parent.pt")


def two_nodes():
    result = run("tagger", 2, num_nodes=2, strategy=ddp())
    torch.save(result, f"node-{os.environ['RANK']}.pt")
    engine, data = EXPERIMENTS["classifier"]()
    engine.hooks.on_update(lambda state: state.t == 2 and state.trainer.global_rank == 1 and os._exit(9))
    trainer(max_epochs=10**6, num_nodes=2, strategy=ddp()).fit(engine, data)
    Path("survived").touch()


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    jobs = {"ddp": partial(everything, devices=2), "gpu": sharing_a_gpu, "spawn": spawned, "nodes": two_nodes}
    jobs[sys.argv[1]]()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
