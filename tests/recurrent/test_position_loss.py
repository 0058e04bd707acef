"""The curve of the loss by position, against each sequence run alone."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.functional import cross_entropy

import tn_lightning as tnl
from tests.support import PlainTagger, Tagger, documents, events, trainer


def weighted(output, target):
    return tnl.Loss(cross_entropy(output, target), weight=(target != -100).sum())


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(), weighted])
@pytest.mark.parametrize(("kind", "lanes", "chunk"), [(Tagger, 2, 3), (Tagger, 3, 50), (PlainTagger, 3, 4)])
def test_the_curve_is_that_of_each_sequence_alone(criterion, kind, lanes, chunk):
    network, samples = kind().eval(), documents([1, 21, 5, 9, 2, 12, 3])
    samples[1]["target"][3:9] = -100
    losses = defaultdict(list)
    for sample in samples:
        for position, row in enumerate(network(sample["input"][:, None])[0][:, 0]):
            if (target := sample["target"][position]) != -100:
                losses[1 << position.bit_length()].append(cross_entropy(row, target).item())

    engine, curves = tnl.TBPTTEngine(network, criterion), []
    engine.hooks.on_end(lambda state: curves.append(state.position_loss.curve(1)))
    running = trainer(logger=TensorBoardLogger(".", "run", ""))
    running.validate(engine, tnl.SequenceDataModule(val=samples, lanes=lanes, chunk=chunk), verbose=False)

    expected = {last: sum(each) / len(each) for last, each in losses.items()}
    assert curves == [pytest.approx(expected, rel=1e-5)]
    (image,) = events(Path("run")).Images("val/loss_by_position")
    assert (image.width, image.height) == (500, 340)


def test_a_criterion_that_draws_leaves_the_generators_as_without_a_logger():
    def noisy(output, target):
        return cross_entropy(output + torch.randn_like(output), target)

    draws = []
    for logger in (False, TensorBoardLogger(".")):
        torch.manual_seed(0)
        data = tnl.SequenceDataModule(val=documents([9, 4]), lanes=2, chunk=4)
        trainer(logger=logger).validate(tnl.TBPTTEngine(Tagger(), noisy), data, verbose=False)
        draws.append(torch.rand(1))
    assert draws[0] == draws[1]
