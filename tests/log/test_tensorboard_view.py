import math
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from tests.log.helpers import curve, events
from tn_lightning import Log, TensorBoardView


def run(points, **options):
    with Log(on_flush=TensorBoardView("tb", **options)) as log:
        for step, values in points:
            log.set(values).flush(step)


def test_each_kind_of_value_is_readable_straight_after_the_flush():
    log = Log(on_flush=TensorBoardView("tb"))
    matrix = torch.tensor([[1, 2], [3, math.nan]])
    log.set(loss=torch.tensor(0.5), error={1: 20, 5: 2}, pair=(1, 2), matrix=matrix, none=None, nan=math.nan)
    log.flush(7)
    read = events("tb")
    scalars = {tag: read.Scalars(tag)[0].value for tag in read.Tags()["scalars"]}
    assert math.isnan(scalars.pop("nan"))
    assert scalars == {"loss": 0.5, "error/1": 20, "error/5": 2, "pair/0": 1, "pair/1": 2}
    (histogram,) = read.Histograms("matrix")
    assert (histogram.step, histogram.histogram_value.num, histogram.histogram_value.sum) == (7, 3, 6)
    log.close()


@pytest.mark.filterwarnings("ignore:html5lib's sanitizer")
def test_text_is_not_rendered_and_messages_are_all_kept():
    from tensorboard.plugin_util import markdown_to_safe_html

    with Log(on_flush=TensorBoardView("tb")) as log:
        for _ in range(2):
            log.status("a\r\n\n![x](y) <b>*bold*</b>")
    texts = events("tb").Tensors("status/text_summary")
    assert [text.step for text in texts] == [0, 1]
    html = markdown_to_safe_html(texts[0].tensor_proto.string_val[0])
    assert html == "<pre><code>a\n\n![x](y) &lt;b&gt;*bold*&lt;/b&gt;\n</code></pre>"


def test_records_without_a_step_are_counted():
    run([(None, {"loss": value}) for value in range(3)])
    run([(None, {"loss": value}) for value in range(3, 5)], purge_step=3)
    assert curve("tb", "loss") == [(step, step) for step in range(5)]


def test_a_new_run_in_a_used_folder_hides_nothing():
    run([(step, {"loss": 0}) for step in range(4)])
    run([(step, {"loss": 1 + fold}) for fold in range(2) for step in (1, 2)])
    assert curve("tb", "loss") == [(step, 0) for step in range(4)]
    assert curve("tb/run_1", "loss") == [(1, 1), (2, 1)]
    assert curve("tb/run_2", "loss") == [(1, 2), (2, 2)]


def test_repeated_steps_replace_the_earlier_ones_even_after_a_kill():
    run([(step, {"loss": 1, "rare": 1} if step % 4 == 0 else {"loss": 1}) for step in range(6)])
    (file,) = Path("tb").iterdir()
    file.write_bytes(file.read_bytes()[:-3])
    run([(step, {"loss": 2}) for step in (3, 4)], purge_step=3)
    run([(4, {"loss": 3})], purge_step=4)
    assert curve("tb", "loss") == [(0, 1), (1, 1), (2, 1), (3, 2), (4, 3)]
    assert curve("tb", "rare") == [(0, 1)]


def test_a_new_tag_at_an_early_step_drops_nothing():
    run([(step, {"loss": 1}) for step in range(3)])
    run([(0, {"score": 5})])
    assert len(curve("tb", "loss")) == 3


def test_experiment_is_a_summary_writer_that_users_may_close():
    assert Log().experiment is None
    with Log(on_flush=TensorBoardView("tb")) as log:
        assert isinstance(log.experiment, SummaryWriter)
        log.experiment.add_image("picture", torch.rand(3, 2, 2), 1)
        log.experiment.close()
        log.set(loss=1).flush(1)
        assert pickle.loads(pickle.dumps(log)).save_dir == str(Path("tb").absolute())
    assert events("tb").Images("picture")[0].step == 1
    assert curve("tb", "loss") == [(1, 1)]
