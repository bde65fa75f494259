"""Each layer's load by expert, drawn to fit a terminal."""

import math
from collections.abc import Sequence

import numpy as np

from moe_cluster.cli.figures import over_mean
from moe_cluster.monitoring.windows import RecentLoad

# A cell's level is the number of these that its load over the layer's mean exceeds; level 0 is no load at all.
_RATIOS = (0, 0.5, 0.8, 1.25, 2, 4, 8)
_COLOURS = (234, 17, 25, 31, 178, 208, 196, 231)  # of xterm's 256
_SHADES = " .:-+*#@"
_MARGINS = len("000-000 ") + len("  expert 000 at 000.00  device 000.00")
_WIDEST_CELL = 2


def heat_map(loads: Sequence[RecentLoad], columns: int, lines: int, colour: bool) -> list[str]:
    """Where there is no room for each layer or expert, a cell shows the busiest of its neighbours."""
    experts, room = max(len(load.experts) for load in loads), max(8, columns - _MARGINS)
    per_cell, per_line = math.ceil(experts / room), math.ceil(len(loads) / max(1, lines - 2))
    cell_width = min(_WIDEST_CELL, max(1, room // experts))
    drawn = [f"layer   experts 0 to {experts - 1}" + (f", the busiest of each {per_cell}" if per_cell > 1 else "")]
    for first in range(0, len(loads), per_line):
        group = loads[first : first + per_line]
        ratios = np.array([np.pad(_ratios(load.experts), (0, experts - len(load.experts))) for load in group])
        hottest = ratios.max(axis=0)
        levels = np.searchsorted(_RATIOS, np.maximum.reduceat(hottest, np.arange(0, experts, per_cell)))
        name = "-".join(map(str, dict.fromkeys((group[0].layer, group[-1].layer))))
        line = f"{name:>7} " + "".join(_cell(level, cell_width, colour) for level in levels)
        if hottest.any():
            devices = max((load.devices for load in group), key=lambda load: _ratios(load).max(initial=0))
            line += f"  expert {hottest.argmax():3} at {hottest.max():6.2f}  device {over_mean(devices):>6}"
        drawn.append(line)
    legend = " ".join(f"{_cell(level, 2, colour)} {ratio:g}" for level, ratio in enumerate(_RATIOS, 1))
    return [*drawn, f"load over the layer's mean, above: {legend}"]


def _ratios(load: np.ndarray) -> np.ndarray:
    return load / load.mean() if load.any() else load


def _cell(level: int, width: int, colour: bool) -> str:
    return f"\x1b[48;5;{_COLOURS[level]}m{' ' * width}\x1b[0m" if colour else _SHADES[level] * width
