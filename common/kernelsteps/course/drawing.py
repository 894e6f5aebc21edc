"""The strokes that the lessons' diagrams share."""

from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from kernelsteps.bench.report.picture import Picture as Picture  # for the notebooks

INK, PALE, MARK = "#1f78b4", "#d6e6f2", "#d95f02"


def pastel(index: int) -> Any:
    """One of twelve colours on which black text can be read."""
    return matplotlib.colormaps["Set3"](index % 12)


def box(
    axes: Axes,
    x: float,
    y: float,
    width: float,
    height: float,
    colour: Any,
    text: str = "",
    **style: Any,
) -> None:
    """A rectangle with text in its middle. `style` is the text's."""
    rectangle = Rectangle((x, y), width, height, facecolor=colour, edgecolor="white")
    axes.add_artist(rectangle).set_in_layout(False)
    if text:
        style = {"ha": "center", "va": "center", "fontsize": 8, "in_layout": False, **style}
        axes.text(x + width / 2, y + height / 2, text, **style)


def bare(axes: Axes, title: str, code: str = "") -> None:
    """No frame, a title on the left, and under it perhaps a line of the reader's code."""
    axes.set_title(title, loc="left", fontsize=11, pad=18 if code else 6, parse_math=False)
    if code:
        # The fonts have few characters beyond ASCII, and matplotlib warns of each missing one.
        shown = code.encode("ascii", "replace").decode().expandtabs(1)
        shown = shown if len(shown) <= 110 else f"{shown[:109]}…"
        place = {"xycoords": "axes fraction", "textcoords": "offset points"}
        font = {"family": "monospace", "fontsize": 8.5, "color": "#444444", "parse_math": False}
        axes.annotate(shown, (0, 1), (0, 5), **place, **font)  # type: ignore[arg-type]
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=8)
