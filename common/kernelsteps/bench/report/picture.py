"""A figure as a notebook and a page show it."""

import io
from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Picture:
    """A figure that a notebook shows as a PNG. It needs no display, and leaves pyplot alone."""

    figure: Figure

    def png(self) -> bytes:
        """The picture's file."""
        file = io.BytesIO()
        self.figure.savefig(file, dpi=100, format="png", bbox_inches="tight")
        return file.getvalue()

    _repr_png_ = png

    def __repr__(self) -> str:
        return "<picture>"
