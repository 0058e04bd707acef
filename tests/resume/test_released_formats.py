"""Files written by a release must open in every later one. Never write these fixtures again."""

from pathlib import Path

import pytest
import torch

import tn_lightning as tnl
from tests.resume.support import EXPERIMENTS
from tests.support import trainer, weights

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
SECOND = FIXTURES.with_name("format-2")


@pytest.mark.parametrize(
    "path",
    [*sorted(FIXTURES.glob("*.ckpt")), *sorted(SECOND.glob("*.ckpt"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_checkpoint_from_inside_an_accumulation_window_ends_as_it_did(path):
    engine, data = EXPERIMENTS[path.stem](dropout=0.0)
    fit = trainer(max_epochs=2, accumulate_grad_batches=3, val_check_interval=2)
    fit.fit(engine, data, ckpt_path=path, weights_only=True)
    ended = torch.load(path.with_name(f"{path.stem}-ended.pt"), weights_only=True)
    torch.testing.assert_close(
        {"weights": weights(engine), "figures": dict(fit.callback_metrics)}, ended, atol=1e-4, rtol=1e-4
    )


def test_an_archive_reads_whole():
    reader = tnl.IndexedDatasetReader(FIXTURES / "ragged.idx", FIXTURES / "ragged.bin")
    assert [each.tolist() for each in reader] == [[1, 2, 3], [[4, 5], [6, 7]], []]
    records = tnl.IndexedDatasetReader(FIXTURES / "records.idx", FIXTURES / "records.bin")
    assert list(records) == [{"name": "café", "sizes": [1, 2]}]


def test_saved_streams_go_on():
    saved = torch.load(SECOND / "streams.pt", weights_only=True)
    network = tnl.Recurrent(tnl.CausalConv(2, 3, 2), tnl.LSTM(3, 2))
    network.load_state_dict(saved["weights"])
    streams, step = tnl.Streams(network), torch.ones(1, 2)
    streams.load_state_dict(saved["streams"])
    assert set(streams) == {"a", ("b", 1), 7}
    for key, history in saved["histories"].items():
        alone = network(torch.cat([history, step])[:, None])[0]
        torch.testing.assert_close(streams.feed({key: step})[key], alone[-1:, 0])
