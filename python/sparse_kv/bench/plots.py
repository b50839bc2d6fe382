"""Plots, where matplotlib is installed."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


@contextlib.contextmanager
def figure(path: Path, panels: int = 1, width: float = 5.5, height: float = 4) -> Iterator[list[Any]]:
    """Gives a row of axes, and saves the figure afterwards."""
    from matplotlib.figure import Figure

    canvas = Figure((width * panels, height), dpi=110, layout="constrained")
    yield list(canvas.subplots(1, panels, squeeze=False)[0])
    canvas.savefig(path)
