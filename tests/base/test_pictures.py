"""A figure as an image file."""

import io

from matplotlib.figure import Figure
from matplotlib.image import imread

from dsv4lab.base import pictures


def test_a_caption_that_is_wider_than_the_axes_is_not_cut_off():
    figure = Figure()
    figure.subplots().plot([1, 2])
    dpi = figure.dpi
    caption = "Emulated: canary-small / canary-deep, a stand-in for DeepSeek-V4-Flash, " * 2
    pixels = imread(io.BytesIO(pictures.save(figure, caption)["png"]))
    assert pixels[:, -6:].min() == 1 and figure.dpi == dpi
