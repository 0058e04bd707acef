import numpy as np
import pytest

import tn_lightning as tnl
from tests.meters.cases import CASES, feed
from tn_lightning.meters.plotting import confusion_figure

pyplot = pytest.importorskip("matplotlib.pyplot")
pyplot.switch_backend("Agg")


@pytest.fixture
def ax():
    yield pyplot.subplots()[1]
    pyplot.close("all")


@pytest.mark.parametrize("name", ["auc", "ap", "map", "confusion", "multi-label confusion", "top-k", "mse"])
def test_a_plot_can_be_saved_with_or_without_samples(name, ax, tmp_path):
    meter = CASES[name].make()
    assert meter.plot(ax=ax)[1] is ax
    figure, _ = feed(meter, CASES[name].inputs()).plot()
    figure.savefig("plot.png", dpi=20)
    assert (tmp_path / "plot.png").stat().st_size > 100


def test_a_plot_shows_the_curve(ax):
    meter = feed(tnl.AUCMeter(), CASES["auc"].inputs())
    meter.plot(ax=ax)
    _, tpr, fpr = meter.value()
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [fpr.numpy(), tpr.numpy()])


def test_a_plot_shows_the_matrix_and_its_names_as_text(ax):
    meter = tnl.ConfusionMeter(2, class_names=[r"$\oops$", "b"])
    meter.add([[0.0, 1.0]], [0])
    meter.plot(ax=ax)[0].canvas.draw()
    assert ax.images[0].get_array().tolist() == [[0, 1], [0, 0]]
    assert [label.get_text() for label in ax.get_yticklabels()] == meter.class_names == [r"$\oops$", "b"]


@pytest.mark.parametrize("classes", [2, 30, 1000])
def test_a_confusion_figure_leaves_pyplot_alone_and_gives_each_class_a_pixel(classes):
    names = [rf"$\oops{index}$" for index in range(classes)]
    figure = confusion_figure(np.eye(classes), names)
    figure.savefig("plot.png")
    assert not pyplot.get_fignums()
    assert figure.axes[0].get_window_extent().width >= classes
    if classes < 1000:
        assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == names
