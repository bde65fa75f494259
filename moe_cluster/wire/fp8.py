"""Rows in FP8 on the wire: each token's e4m3 values, and then the four bytes of its float32 scale."""

import math
from collections.abc import Callable

import numpy as np

from moe_cluster.arrays import FLOATS, FP8, SCALE_BYTES
from moe_cluster.errors import InvalidArgumentError

_VALUES = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32)
with np.errstate(invalid="ignore"):
    _FROM_BFLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(FLOATS["bfloat16"]).astype(np.float32).astype(FP8)
_BLOCK_VALUES = 1 << 15  # that are converted at a time, so that the steps in between stay in the cache


def pack(x: np.ndarray) -> np.ndarray:
    """The scale is a power of two, so that the values are exact in bfloat16, and are not rounded anew in a dispatch."""
    if x.dtype not in FLOATS.values():
        raise InvalidArgumentError(f"x: expected float32, float16 or bfloat16, got {x.dtype}")
    return _by_blocks(_pack, x, x.shape[-1] + SCALE_BYTES, FP8)


def unpack(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return _by_blocks(_unpack, rows, rows.shape[-1] - SCALE_BYTES, dtype)


def _pack(x: np.ndarray, out: np.ndarray) -> None:
    wide = x.astype(np.float32)
    peak = np.abs(wide).max(axis=-1, keepdims=True, initial=0)
    scales = np.ldexp(np.float32(1), np.maximum(np.frexp(peak)[1] - 8, -126))  # The peak lands from 128 to 256.
    wide /= scales
    # The quotient of a bfloat16 is one too, and looking it up is several times quicker than rounding it.
    is_bfloat16 = x.dtype == FLOATS["bfloat16"]
    out[:, :-SCALE_BYTES] = _FROM_BFLOAT16.take(wide.view(np.uint32) >> 16, mode="wrap") if is_bfloat16 else wide
    out[:, -SCALE_BYTES:] = scales.view(FP8)


def _unpack(rows: np.ndarray, out: np.ndarray) -> None:
    wide = _VALUES.take(rows[:, :-SCALE_BYTES].view(np.uint8), mode="wrap")
    wide *= np.ascontiguousarray(rows[:, -SCALE_BYTES:]).view(np.float32)
    out[:] = wide


def _by_blocks(
    convert: Callable[[np.ndarray, np.ndarray], None], x: np.ndarray, width: int, dtype: np.dtype
) -> np.ndarray:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out, block = np.empty((len(rows), width), dtype), 1 + _BLOCK_VALUES // max(1, width)
    with np.errstate(over="ignore", invalid="ignore"):  # A bad value spoils its own row alone.
        for start in range(0, len(rows), block):
            convert(rows[start : start + block], out[start : start + block])
    return out.reshape(*x.shape[:-1], width)
