"""Rounds a float matrix to another weight format."""

import numpy as np

from moe_cluster.formats import MXFP4, NVFP4, STORAGE, Matrix, WeightFormat, pack_nibbles, round_up

# What `--quantize` means. Scales never span outputs, so the result is the same however the mesh splits them.
TARGETS = {
    "fp8": WeightFormat("fp8", 128),
    "int8": WeightFormat("int8"),
    "mxfp4": MXFP4,
    "int4": WeightFormat("int4", 32, "bfloat16", zero_point=True),
    "nvfp4": NVFP4,
}
_LARGEST = {"fp8": 448, "int8": 127, "int4": 7}


def needs_whole_rows(format: WeightFormat) -> bool:
    """Whether `encode` gives a part of a row other values than it has within the whole row."""
    return format == NVFP4 or (format.quantised and not format.block)


def encode(values: np.ndarray, format: WeightFormat) -> Matrix:
    """`values[out, in]` in `format`, rounded to nearest with ties to even."""
    if not format.quantised:
        return Matrix(format, values.astype(STORAGE[format.element], copy=False))
    outputs, inputs = values.shape
    block = format.block or inputs
    padded = np.zeros((outputs, round_up(inputs, block)), np.float32)
    padded[:, :inputs] = values
    rounding = {"mxfp4": _mxfp4, "nvfp4": _nvfp4}.get(format.element, _asymmetric if format.zero_point else _symmetric)
    codes, arrays = rounding(padded.reshape(outputs, -1, block), format)
    codes = codes.reshape(outputs, -1)[:, :inputs]
    if format.reordered:
        arrays["order"] = np.arange(round_up(inputs, format.per_item), dtype=np.int32)
    return Matrix(format, pack_nibbles(codes) if format.per_item == 2 else codes, **arrays)


# Each takes `[out, blocks, block]`, and returns codes of that shape and the `Matrix`'s other arrays.
Rounded = tuple[np.ndarray, dict[str, np.ndarray]]


def _scales(sizes: np.ndarray, format: WeightFormat) -> tuple[np.ndarray, np.ndarray]:
    """As they are stored, and as divisors that are never zero."""
    stored = sizes.astype(format.scale_dtype)
    wide = stored.astype(np.float32)
    return stored, np.where(wide > 0, wide, np.float32(1))[..., None]


def _symmetric(blocks: np.ndarray, format: WeightFormat) -> Rounded:
    largest, peak = np.float32(_LARGEST[format.element]), np.abs(blocks).max(axis=-1)
    scales, divisors = _scales(np.where(peak > 0, peak / largest, np.float32(1)), format)
    scaled = np.clip(blocks / divisors, -largest, largest)
    codes = scaled.astype(STORAGE["fp8"]) if format.element == "fp8" else np.rint(scaled).astype(np.int8)
    return codes, {"scales": scales}


def _asymmetric(blocks: np.ndarray, format: WeightFormat) -> Rounded:
    """The codes span each block's least and greatest value, and zero."""
    top = _LARGEST[format.element]
    least, greatest = np.minimum(blocks.min(axis=-1), 0), np.maximum(blocks.max(axis=-1), 0)
    scales, divisors = _scales((greatest - least) / (2 * top + 1), format)
    zero_points = np.clip(np.rint(-least[..., None] / divisors) - top - 1, -top - 1, top)
    codes = np.clip(np.rint(blocks / divisors) + zero_points, -top - 1, top)
    return codes.astype(np.int8), {"scales": scales, "zero_points": zero_points[..., 0].astype(np.int8)}


def _mxfp4(blocks: np.ndarray, format: WeightFormat) -> Rounded:
    """OCP MX 1.0, section 6.3: the scale is 2^(floor(log2 peak) - 2), and values past 6 saturate."""
    peak = np.abs(blocks).max(axis=-1)
    exponent = np.where(peak > 0, np.frexp(peak)[1] - 1 - 2, -127).clip(-127, 127)
    return _e2m1(np.ldexp(blocks, -exponent[..., None])), {"scales": (exponent + 127).astype(np.uint8)}


def _nvfp4(blocks: np.ndarray, format: WeightFormat) -> Rounded:
    """A block's peak becomes 6, and the factor is the least power of two that keeps a row's scales within 448."""
    peak = np.abs(blocks).max(axis=-1)
    of_row = peak.max(axis=1, keepdims=True)
    factors = np.ldexp(np.float32(1), np.frexp(np.maximum(of_row / np.float32(6 * 448), np.float32(2**-100)))[1])
    scales, divisors = _scales(np.minimum(peak / (6 * factors), 448), format)
    return _e2m1(blocks / (divisors * factors[..., None])), {"scales": scales, "factors": factors}


def _e2m1(values: np.ndarray) -> np.ndarray:
    size, codes = np.abs(values), np.signbit(values).astype(np.uint8) << 3
    # A midpoint belongs to whichever neighbour has the even code.
    for midpoint in (0.25, 1.25, 2.5, 5.0):
        codes += size > midpoint
    for midpoint in (0.75, 1.75, 3.5):
        codes += size >= midpoint
    return codes
