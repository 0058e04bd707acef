"""The library leaves the process, and what the user has made, as it found them."""

import logging
import signal
import subprocess
import sys
import warnings

from lightning.pytorch.callbacks import TQDMProgressBar

from tests.engine.support import classifier, data
from tests.support import trainer


def test_a_fit_changes_nothing_of_the_process_the_bar_or_the_strategy():
    def state():
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        return list(warnings.filters), handlers, list(sys.path), logging.getLogger("lightning.pytorch").level

    trainer().fit(classifier(), data())  # Libraries set filters of their own when they are first used.
    before, given = state(), [TQDMProgressBar()]
    (fit := trainer(enable_progress_bar=True, callbacks=given)).fit(classifier(), data())
    assert state() == before and [type(each) for each in given] == [TQDMProgressBar]
    assert "process_dataloader" not in vars(fit.strategy)


def test_subpackages_are_there_after_a_bare_import():
    code = "import sys, tn_lightning as t; t.data.as_dataset([1]); assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
