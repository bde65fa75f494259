"""Every size inside the kernels, as a formula over the layer's shape and the chip's memory.

An expert's weights are read once for each tile of rows, which holds up to 1,024: for DeepSeek-V3 in bfloat16 on a 64
MiB chip it holds 384.
"""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_cluster.errors import ConfigError
from moe_cluster.formats import round_up
from moe_cluster.kernels.contract import ExpertWeights, Projection
from moe_cluster.planning.traffic import LANES, padded_hidden

MIB = 2**20
MIN_ROWS = 16  # one bfloat16 register is this tall
_MXU_COLUMNS = 256
_MXU_ROWS = 128  # with fewer, the MXU waits for its weights, and more rows come free
_MAX_DEPTH = 8


@dataclass(frozen=True)
class TileLimits:
    """What bounds the sizes. Tests shrink these, so that small inputs take every path that large ones do."""

    vmem_bytes: int = 128 * MIB  # of the smallest chip that is meant; a real chip's own is used if it is less
    block_weights: int = 2**21  # in one step of the weight stream: enough to hide the MXU's fill and drain
    tile_rows: int = 1024  # several times what makes any chip compute-bound, so more would save nothing
    call_rows: int = 2**15  # SMEM holds 2^18 words, and a kernel keeps up to five for each row
    wave_rows: int = 256  # the fewest that are worth a semaphore of their own
    buffer_rows: int = 1024  # an exchange buffer is cheap up to here, and spares small steps a second round


@dataclass(frozen=True)
class Blocks:
    """How matrices with `columns` outputs stream through VMEM."""

    columns: int
    width: int  # of a block; the last overlaps its neighbour if this does not divide
    depth: int  # blocks in VMEM at once

    @property
    def count(self) -> int:
        return math.ceil(self.columns / self.width)


@dataclass(frozen=True)
class Tiles:
    rows: int  # of one expert, that share one reading of its weights
    step_rows: int  # in one product
    inner: Blocks  # gate and up
    outer: Blocks  # down


def choose_tiles(weights: ExpertWeights[Array], dtype: DTypeLike, rows: int, usual: float, limits: TileLimits) -> Tiles:
    """For experts that get `usual` rows each under uniform routing, and `rows` at the most."""
    width, hidden = weights.up.values.shape[-1], weights.down.values.shape[-1]
    itemsize = np.dtype(dtype).itemsize
    # Rows arrive, lie flat, become activations, then float32 results, and leave. Two tiles' gates are held.
    row_bytes = itemsize * (2 * padded_hidden(hidden) + hidden + width) + 4 * hidden + 2 * 4 * LANES
    projections = *weights.inward, weights.down
    four_bits = any(p.values.dtype == np.uint32 for p in projections)
    full_precision = itemsize == 4 or any(p.values.dtype in (np.float32, np.uint16) for p in projections)
    step_rows = min(_step_rows(usual, four_bits), _power_of_two(max(rows, MIN_ROWS)), limits.tile_rows)
    if full_precision:  # six passes, so a long step only lengthens the program
        step_rows = min(step_rows, _MXU_ROWS)

    for narrowest in (_MXU_COLUMNS, LANES):
        inner = _block_width(width, limits.block_weights // (2 * hidden), narrowest)
        outer = _block_width(hidden, limits.block_weights // width, narrowest)
        level = sum(_block_bytes(p, inner) for p in weights.inward) + _block_bytes(weights.down, outer)
        # The compiler's own: a decoded block, and for a float32 product three bfloat16 parts of both its sides.
        spills = 2 * MIB + (6 if full_precision else 2) * max(2 * hidden * inner, width * outer)
        spills += full_precision * 6 * step_rows * max(hidden, width)
        room = limits.vmem_bytes - spills - 2 * level
        if room >= step_rows * row_bytes:
            break
    while step_rows > MIN_ROWS and step_rows * row_bytes > room:
        step_rows //= 2
    if step_rows * row_bytes > room:
        raise ConfigError(f"experts of {hidden} by {width} do not fit {limits.vmem_bytes // MIB} MiB of VMEM")

    # The room goes first to the rows that an expert is likely to get, since they decide how often weights are read;
    # then to a deeper prefetch; then to the rows that it could get; then to the prefetch again.
    most_rows = round_up(min(rows, limits.tile_rows), step_rows)
    depth = 2
    for wanted_rows, wanted_depth in ((round_up(math.ceil(2 * usual), step_rows), 4), (most_rows, _MAX_DEPTH)):
        fitting = (room - (depth - 2) * level) // row_bytes // step_rows * step_rows
        tile_rows = min(wanted_rows, most_rows, fitting)
        depth = min(2 + (room - tile_rows * row_bytes) // level, wanted_depth)
    return Tiles(tile_rows, step_rows, Blocks(width, inner, depth), Blocks(hidden, outer, depth))


def _step_rows(usual: float, four_bits: bool) -> int:
    """An expert's last step is part empty, so steps are as short as keeps the MXU fed."""
    # Every step decodes its block anew, which for 4-bit values takes longer than a product with 256 rows.
    longest = 2 * _MXU_ROWS if four_bits or usual >= 4 * _MXU_ROWS else _MXU_ROWS
    return min(_power_of_two(max(4 * usual, MIN_ROWS)), longest)


def _power_of_two(least: float) -> int:
    return 1 << math.ceil(math.log2(least))


def _block_width(columns: int, widest: int, multiple: int) -> int:
    """The widest block, among those that overlap least."""
    widths = range(multiple, max(min(widest, columns), multiple) + 1, multiple)
    return min(columns, min(widths, key=lambda width: (round_up(columns, width), -width)))


def _block_bytes(projection: Projection[Array], width: int) -> int:
    return sum(round_up(leaf.shape[-2] * leaf.dtype.itemsize, 32) * width for leaf in jax.tree.leaves(projection))
