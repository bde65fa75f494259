"""Rows in FP8 on the wire: each token's e4m3 values, and then the four bytes of its float32 scale."""

import math
from collections.abc import Callable

import numpy as np

from moe_cluster.arrays import FLOATS, FP8, SCALE_BYTES
from moe_cluster.errors import InvalidArgumentError

_VALUES = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32)
_BFLOAT16 = FLOATS["bfloat16"]
_BLOCK_VALUES = 1 << 18  # that are converted at a time, so that the steps in between stay in the cache
_FEW_VALUES = (
    1 << 12
)  # NumPy casts and looks up one value at a time. For more, a dozen passes over integers are quicker.


def pack(x: np.ndarray) -> np.ndarray:
    """The scale is a power of two, so that the values are exact in bfloat16, and are not rounded anew in a dispatch."""
    if x.dtype not in FLOATS.values():
        raise InvalidArgumentError(f"x: expected float32, float16 or bfloat16, got {x.dtype}")
    return _by_blocks(_pack, x, x.shape[-1] + SCALE_BYTES, FP8)


def unpack(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return _by_blocks(_unpack, rows, rows.shape[-1] - SCALE_BYTES, dtype)


def _pack(x: np.ndarray, out: np.ndarray) -> None:
    bits = _upper_halves(x)
    sizes = bits & 0x7FFF
    peak_exponents = sizes.max(axis=1, keepdims=True, initial=0) >> 7
    exponents = np.maximum(peak_exponents - 7, 1)  # The peak lands from 128 to 256.
    scales = (exponents.astype(np.int32) << 23).view(np.float32)
    out[:, -SCALE_BYTES:] = scales.view(FP8)
    if x.size <= _FEW_VALUES or peak_exponents.max() == 255:  # or some value is not finite
        out[:, :-SCALE_BYTES] = x.astype(np.float32) / scales
        return
    least = (exponents - 6) << 7  # the size that becomes e4m3's least normal one
    is_normal = sizes >= np.maximum(least, 1 << 7)
    subnormal = _places((sizes != 0) ^ is_normal)
    sizes += (sizes >> 4) & 1  # Ties go to even.
    sizes -= least - (1 << 7) - 7
    sizes >>= 4
    codes = sizes.astype(np.uint8)
    codes *= is_normal.view(np.uint8)
    codes |= (bits < 0).view(np.uint8) * 0x80
    out[:, :-SCALE_BYTES] = codes.view(FP8)
    out[subnormal] = x[subnormal].astype(np.float32) / scales[subnormal[0], 0]


def _upper_halves(x: np.ndarray) -> np.ndarray:
    """Of its float32 bits. The last is set if any lower one is, so that they round as the whole value does."""
    if x.dtype == _BFLOAT16:
        return x.view(np.int16)
    words = x.astype(np.float32, copy=False).view(np.int32)
    return (words >> 16).astype(np.int16) | (words.astype(np.int16) != 0)


def _unpack(rows: np.ndarray, out: np.ndarray) -> None:
    codes = rows[:, :-SCALE_BYTES].view(np.uint8)
    scales = np.ascontiguousarray(rows[:, -SCALE_BYTES:]).view(np.float32)
    if out.dtype != _BFLOAT16 or out.size <= _FEW_VALUES or not _only_move_exponents(scales):
        out[:] = _VALUES.take(codes, mode="wrap") * scales
        return
    sizes = codes & 0x7F
    is_zero = sizes == 0
    unusual = _places(((sizes + 1) & 0x7F < 9) ^ is_zero)  # subnormal, or NaN
    bits = out.view(np.int16)
    np.multiply(codes.view(np.int8).astype(np.int16), 16, out=bits)
    bits &= ~0x7800  # The sign has spread over these.
    bits += (((scales.view(np.int32) >> 23) - 7) << 7).astype(np.int16)
    bits &= (is_zero.view(np.int8) - 1).astype(np.int16) | -0x8000
    out[unusual] = _VALUES[codes[unusual]] * scales[unusual[0], 0]


def _only_move_exponents(scales: np.ndarray) -> bool:
    """As ours do, unless a row is close to the ends of float32's range."""
    return bool(((np.frexp(scales)[0] == 0.5) & (scales > 2.0**-120) & (scales < 2.0**119)).all())


def _places(is_chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.nonzero`, which is slow in two dimensions."""
    return np.divmod(np.flatnonzero(is_chosen), is_chosen.shape[1])


def _by_blocks(
    convert: Callable[[np.ndarray, np.ndarray], None], x: np.ndarray, width: int, dtype: np.dtype
) -> np.ndarray:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out, block = np.empty((len(rows), width), dtype), 1 + _BLOCK_VALUES // max(1, width)
    with np.errstate(over="ignore", invalid="ignore"):  # A bad value spoils its own row alone.
        for start in range(0, len(rows), block):
            convert(rows[start : start + block], out[start : start + block])
    return out.reshape(*x.shape[:-1], width)
