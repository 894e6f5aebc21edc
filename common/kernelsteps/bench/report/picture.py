"""A figure as a notebook and a page show it, and the look that all plots share."""

import io
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PEER_LINE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
SIDE_LEGEND: dict[str, Any] = {"loc": "outside right center", "frameon": False, "fontsize": 9}


def chart(width: float, height: float, **grid: Any) -> tuple[Figure, list[Axes]]:
    """A figure of so many inches, and its panels row by row. `grid` goes to `subplots`."""
    figure = Figure((width, height), layout="constrained")
    figure.subplots(**grid)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


@dataclass(frozen=True, repr=False)
class Picture:
    """A figure that a notebook shows as a PNG. It needs no display, and leaves pyplot alone."""

    figure: Figure

    def png(self) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, dpi=100, format="png", bbox_inches="tight")
        return file.getvalue()

    _repr_png_ = png

    def __repr__(self) -> str:
        return "<picture>"
