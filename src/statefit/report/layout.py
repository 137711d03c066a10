"""Placing a grid of panels from the lengths of their labels.

Matplotlib's layout engines measure every tick of every panel, and draw the figure twice: that is
most of the time that a plot takes. Lengths are in inches.
"""

from typing import Any

import numpy as np

_TITLE, _HEADING, _LEGEND_ROW = 0.36, 0.17, 0.22
_DIGIT, _TICK, _TICK_LABELS, _AXIS_LABEL, _SPACE = 0.071, 0.1, 0.23, 0.2, 0.1
_RIGHT = 0.28
"""Room for half of the last tick label."""


def lay_out(figure: Any, legend_rows: int) -> None:
    from matplotlib.transforms import offset_copy

    grid, (width, height) = figure.axes[0].get_gridspec(), figure.get_size_inches()
    before, above = np.zeros(grid.ncols), np.zeros(grid.nrows)
    places = [divmod(ax.get_subplotspec().num1, grid.ncols) for ax in figure.axes]
    for ax, (row, column) in zip(figure.axes, places, strict=True):
        ticks = _tick_width(ax)
        before[column] = max(before[column], ticks + _AXIS_LABEL * bool(ax.get_ylabel()))
        above[row] = max(above[row], _HEADING * bool(ax.get_title("left")))
        ax.xaxis.set_label_coords(0.5, 0, offset_copy(ax.transAxes, figure, y=-_TICK_LABELS - 0.03))
        ax.yaxis.set_label_coords(0, 0.5, offset_copy(ax.transAxes, figure, x=-ticks - 0.03))
    above[0] += _TITLE
    below = _TICK_LABELS + _AXIS_LABEL + 1.5 * _SPACE + _LEGEND_ROW * legend_rows
    lefts, widths = _shared(width, _SPACE + before, _RIGHT, grid.get_width_ratios())
    tops, heights = _shared(height, _SPACE + above, below, grid.get_height_ratios())
    for ax, (row, column) in zip(figure.axes, places, strict=True):
        ax.set_position([lefts[column], 1 - tops[row] - heights[row], widths[column], heights[row]])
        ax.set_in_layout(True)


def _tick_width(ax: Any) -> float:
    if not ax.axison or not ax.yaxis.get_tick_params().get("labelleft", True):
        return 0.0
    if ax.get_yscale() == "log":
        return _TICK + _DIGIT * len("2 x 10-5")
    labels = ax.yaxis.get_major_formatter().format_ticks(ax.yaxis.get_majorticklocs())
    return _TICK + _DIGIT * max(map(len, labels), default=0)


def _shared(length: float, gaps: Any, end: float, ratios: Any) -> tuple[Any, Any]:
    """Where each panel starts and how long it is, as shares of `length`, with a gap before each."""
    sizes = max(length - gaps.sum() - end, 0.1 * length) * np.array(ratios) / sum(ratios)
    return (np.cumsum(gaps + sizes) - sizes) / length, sizes / length
