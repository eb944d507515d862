"""A figure as image files, with its texts reworded and a font that has Chinese."""

import contextlib
import functools
import io
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dsv4lab.base.language import phrase, translate
from dsv4lab.base.publishing import Scrubber
from dsv4lab.conclusion import Sentence
from dsv4lab.errors import BadInput

FONT = "Noto Sans CJK SC"
DPI = 130
FIRST_CJK = "\u2e80"
Reword = Callable[[str], str]


@functools.cache
def _font() -> str:
    from matplotlib.font_manager import fontManager
    from noto_cjk_sans_otc import FONT_PATH

    fontManager.addfont(str(FONT_PATH))
    return FONT


def offer_font() -> None:
    """Let matplotlib fall back on our font, if it is loaded. The user's fonts come first."""
    mpl = sys.modules.get("matplotlib")
    if mpl and _font() not in mpl.rcParams["font.family"]:
        mpl.rcParams["font.family"] = [*mpl.rcParams["font.family"], FONT]


def _is_wide(text: str) -> bool:
    """Whether the text has Chinese, or other characters of double width."""
    return max(text, default="") >= FIRST_CJK


@contextlib.contextmanager
def _reworded(figure: Any, reword: Reword) -> Iterator[None]:
    """Change every text of the figure while the block lasts."""
    from matplotlib.axis import Axis
    from matplotlib.text import Text
    from matplotlib.ticker import FixedFormatter

    with contextlib.ExitStack() as undo:
        ticks = set()
        for axis in figure.findobj(Axis):  # it writes its labels anew at each drawing
            labels = axis.get_majorticklabels()
            ticks.update(labels)
            old = axis.major.formatter
            given = old.format_ticks(axis.get_majorticklocs())
            changed = [reword(label) for label in given]
            if changed != given:
                undo.callback(setattr, axis.major, "formatter", old)
                axis.major.formatter = FixedFormatter(changed)
                axis.get_majorticklabels()
        for text in figure.findobj(Text):
            if text not in ticks:
                old_text = text.get_text()
                undo.callback(text.set_text, old_text)
                text.set_text(reword(old_text))
            if _is_wide(text.get_text()) and _font() not in text.get_fontfamily():
                text.set_fontfamily([*text.get_fontfamily(), FONT])
        yield


def captioned(drawn: Any, source: Sentence, code: str, scrub: Scrubber) -> dict[str, bytes]:
    """A figure's PNG and SVG in a language, scrubbed, with its source under it."""
    reword = scrub if code == "en" else lambda text: phrase(scrub(text))
    return save(drawn, scrub(translate(code, source)), ("png", "svg"), reword)


def save(
    drawn: Any, caption: str = "", kinds: Sequence[str] = ("png",), reword: Reword = str
) -> dict[str, bytes]:
    """A Figure, Axes or seaborn grid as image files, with a caption under it."""
    from matplotlib.figure import Figure

    first = drawn.flat[0] if hasattr(drawn, "flat") else drawn  # of an array of Axes
    figure = getattr(first, "figure", None)
    if not isinstance(figure, Figure):
        raise BadInput(f"A figure is a Figure, an Axes or a seaborn grid, not {repr(drawn)[:80]}.")
    wide = _is_wide(caption)
    buffers = {kind: io.BytesIO() for kind in kinds}
    lines = textwrap.fill(caption, int(figure.get_figwidth() * (13 if wide else 17)))
    look: dict[str, Any] = {"size": 7.5, "color": "#555555", "va": "top", "parse_math": False}
    look["family"] = ["DejaVu Sans", _font()] if wide else ["DejaVu Sans"]
    with _reworded(figure, reword), contextlib.ExitStack() as undo:
        undo.callback(figure.set_dpi, figure.dpi)
        figure.set_dpi(DPI)  # the width of a text depends on it
        figure.draw_without_rendering()  # it is laid out once, for every kind of file
        undo.callback(figure.set_layout_engine, figure.get_layout_engine() or "none")
        figure.set_layout_engine(None)
        foot = min(figure.get_tightbbox().y0 / figure.get_figheight(), 0) - 0.01
        undo.callback(figure.text(0.01, foot, lines, **look).remove)
        box = figure.get_tightbbox().padded(0.1)
        for kind, buffer in buffers.items():
            figure.savefig(buffer, format=kind, dpi=DPI, bbox_inches=box, facecolor="white")
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)  # or it would be shown twice, and the next plot drawn over it
    return {kind: buffer.getvalue() for kind, buffer in buffers.items()}
