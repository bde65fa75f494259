"""Weight matrices on a TPU: how each format lies in HBM, and how a block of it is multiplied in VMEM.

A matrix is `[in, out]`, both padded to 128, so that a block is a run of columns. No weight is ever rounded:
a scale that would not fit in bfloat16 beside its values is applied to their float32 product instead.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, UInt16, UInt32

from moe_cluster.formats import MX_BLOCK, NV_BLOCK, Matrix, WeightFormat, round_up, zero_padded
from moe_cluster.kernels.contract import Projection
from moe_cluster.spec import Activations

Product = Callable[[Array, Projection[Array], WeightFormat], Array]

_DOT_INPUTS = 1024  # of one product, so that decoded weights need not wait in VMEM for their turn
_SCALED_INPUTS = 256  # likewise, where the weights pass through float32
_NARROW_BLOCKS = (8, 16, 32, 64)
_ROUNDED_INPUTS = 512  # that share a scale when a row is rounded, at the most
_ROUNDED = {"int8": (jnp.int8, jnp.int32, 127.0), "fp8": (jnp.float8_e4m3fn, jnp.float32, 448.0)}  # values, sums, peak
_LEAST_PEAK = 2.0**-100  # A smaller one's inverse could overflow.

# E2M1 magnitudes are stored as three bits `eem` that mean 2^ee * (1 + m/2) / 2, which has no subnormal case.
# That gives 0.5, 0.75, 1, 1.5, 2, 3, 4, 6: the first two codes swap, and 0.75 stands for zero.
_RECODE = np.array([1, 0, 2, 3, 4, 5, 6, 7, 9, 8, 10, 11, 12, 13, 14, 15], np.uint8)
_RECODE_BYTE = (_RECODE[None, :] | _RECODE[:, None] << 4).reshape(-1)
_BOTH_HALVES = 0x10001


def pack(matrix: Matrix, bias: np.ndarray | None) -> Projection[np.ndarray]:
    values, scales, element = matrix.values, matrix.scales, matrix.format.element
    if matrix.format.per_item == 2:
        values = _words(
            values ^ 0x88 if element == "int4" else values.__array_namespace__().asarray(_RECODE_BYTE)[values]
        )
    elif element == "float16":  # which a TPU cannot load
        values = values.view(np.uint16)
    if scales is not None and scales.dtype == np.float16:
        scales = scales.view(np.uint16)
    scales, zero_points, factors = (
        None if grid is None else _whole_tiles(grid.T) for grid in (scales, matrix.zero_points, matrix.factors)
    )
    return Projection(values.T, scales, None if bias is None else bias[None], zero_points, factors)


def _whole_tiles(scales: np.ndarray) -> np.ndarray:
    """XLA would store any other number of rows in an order of its own, and reorder them for the kernel every step."""
    rows = len(scales) if len(scales) <= 2 else round_up(len(scales), 4 if len(scales) <= 4 else 8)
    return zero_padded(scales, (rows, scales.shape[1]))


def _words(pairs: np.ndarray) -> np.ndarray:
    """Nibble `q` of a word's two halves holds a pair of neighbours from quarter `q` of the inputs."""
    quarters = pairs.reshape(len(pairs), 4, -1)
    words: np.ndarray = np.zeros(quarters[:, 0].shape, np.uint32)
    for quarter in range(4):
        pair = quarters[:, quarter].astype(np.uint32)
        words = words | (pair & 15 | pair >> 4 << 16) << 4 * quarter
    return words


def multiply(x: Float[Array, "rows in"], block: Projection[Array], format: WeightFormat) -> Float32[Array, "rows out"]:
    """`x @ block`, without the bias. The order of the sum depends on the format and `in` alone."""
    values, scales, inputs = block.values, block.scales, x.shape[1]
    if format.element in ("mxfp4", "nvfp4") and scales is not None:
        values, scales = _decode_fp4(values, scales, format), None
    elif format.element == "int4":
        values = _decode_int4(values)
    elif format.element == "float16":
        values = _decode_float16(values)

    def product(start: int, stop: int, zero_point: Array | None = None) -> Array:
        def centred(codes: Array) -> Array:  # whole numbers within 255 of zero, which bfloat16 holds
            return codes if zero_point is None else (codes.astype(jnp.float32) - zero_point).astype(x.dtype)

        cuts = [slice(at, min(at + _DOT_INPUTS, stop)) for at in range(start, stop, _DOT_INPUTS)]
        return _total([_dot(x[:, cut], centred(values[cut])) for cut in cuts])

    if scales is None:
        return product(0, inputs) if block.factors is None else product(0, inputs) * block.factors
    scales = _decode_scales(scales, format)
    zero_points = None if block.zero_points is None else block.zero_points.astype(jnp.float32)
    size = format.block or inputs
    if format.scale != "float32" and size in _NARROW_BLOCKS:
        return _multiply_narrow_blocks(x, Projection(values, scales, zero_points=zero_points), size)

    def scaled(n: int) -> Array:
        zero_point = None if zero_points is None else zero_points[n : n + 1]
        return product(n * size, min((n + 1) * size, inputs), zero_point) * scales[n : n + 1]

    return _total([scaled(n) for n in range(format.blocks(inputs))])


def multiply_rounded(
    x: Float[Array, "rows in"], block: Projection[Array], format: WeightFormat, activations: Activations
) -> Float32[Array, "rows out"]:
    """The same on the MXU's 8-bit path. Each run of a row's inputs is rounded with a scale of its own."""
    assert block.scales is not None
    (narrow, wide, largest), inputs = _ROUNDED[activations], x.shape[1]
    values = _decode_int4(block.values) if format.element == "int4" else block.values
    scales, size = _decode_scales(block.scales, format), format.block or inputs

    def to_narrow(whole: Array) -> Array:  # A cast to an integer truncates.
        return (jnp.round(whole).astype(jnp.int32) if activations == "int8" else whole).astype(narrow)

    def product(n: int, cut: slice) -> Array:
        rows, weights = x[:, cut].astype(jnp.float32), values[cut]
        if format.element == "int4":
            zero_point = 0 if block.zero_points is None else block.zero_points.astype(jnp.float32)[n : n + 1]
            weights = to_narrow(weights.astype(jnp.float32) - zero_point)
        peak = jnp.maximum(jnp.abs(rows).max(axis=1, keepdims=True), _LEAST_PEAK)  # A NaN stays in it.
        rounded = to_narrow(rows * (largest / peak))
        sums = lax.dot_general(rounded, weights, (((1,), (0,)), ((), ())), preferred_element_type=wide)
        return sums.astype(jnp.float32) * (peak * (1 / largest))

    def scaled(n: int) -> Array:
        stop = min((n + 1) * size, inputs)
        cuts = (slice(at, min(at + _ROUNDED_INPUTS, stop)) for at in range(n * size, stop, _ROUNDED_INPUTS))
        return _total([product(n, cut) for cut in cuts]) * scales[n : n + 1]

    return _total([scaled(n) for n in range(format.blocks(inputs))])


def _decode_scales(scales: Array, format: WeightFormat) -> Array:
    return _decode_float16(scales) if format.scale == "float16" else scales.astype(jnp.float32)


def _multiply_narrow_blocks(x: Float[Array, "rows in"], block: Projection[Array], size: int) -> Array:
    """A product for each block would leave most of the MXU idle, so the weights are scaled first.

    An int4 value times a 16-bit scale has at most 15 bits, so it is exactly the sum of two bfloat16 numbers.
    """
    assert block.scales is not None
    terms = []
    for start in range(0, x.shape[1], _SCALED_INPUTS):
        cut = slice(start, min(start + _SCALED_INPUTS, x.shape[1]))
        blocks, weights = slice(cut.start // size, cut.stop // size), block.values[cut].astype(jnp.float32)
        if block.zero_points is not None:
            weights = weights - jnp.repeat(block.zero_points[blocks], size, axis=0)
        weights = weights * jnp.repeat(block.scales[blocks], size, axis=0)
        if x.dtype == jnp.float32:
            terms.append(_dot(x[:, cut], weights))
        else:
            high = lax.bitcast_convert_type(lax.bitcast_convert_type(weights, jnp.int32) & -0x10000, jnp.float32)
            terms += [_dot(x[:, cut], part.astype(x.dtype)) for part in (high, weights - high)]
    return _total(terms)


def _total(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


def _dot(x: Array, values: Array) -> Array:
    precision = lax.Precision.DEFAULT
    if jnp.float32 in (x.dtype, values.dtype):
        x, values, precision = x.astype(jnp.float32), values.astype(jnp.float32), lax.Precision.HIGHEST
    elif values.dtype == jnp.int8:  # fp8 goes in as it is, which is cheaper than a cast
        values = values.astype(x.dtype)
    return lax.dot_general(x, values, (((1,), (0,)), ((), ())), precision, preferred_element_type=jnp.float32)


def _decode_fp4(words: UInt32[Array, "in/8 out"], scales: Array, format: WeightFormat) -> Float[Array, "in out"]:
    """Builds bfloat16 values two at a time with integer operations, so it needs no FP4 type.

    Both kinds of scale are folded in: a value has 2 significant bits, an E4M3 scale 4, and bfloat16 holds 8.
    """
    block = MX_BLOCK if format.element == "mxfp4" else NV_BLOCK

    def move(quarter: int, bit: int, to: int, mask: int) -> Array:
        shift = to - 4 * quarter - bit
        return (words << shift if shift >= 0 else words >> -shift) & np.uint32((mask << to) * _BOTH_HALVES)

    def decode(quarter: int) -> Array:
        size = pltpu.bitcast(move(quarter, 0, 6, 0b111) + np.uint32(0x3F00 * _BOTH_HALVES), jnp.bfloat16)
        size = pltpu.bitcast(jnp.where(size == 0.75, jnp.zeros_like(size), size), jnp.uint32)
        blocks = 2 * len(words) // block
        scale = jnp.repeat(scales[quarter * blocks : (quarter + 1) * blocks], block // 2, axis=0)
        return pltpu.bitcast(size | move(quarter, 3, 15, 1), jnp.bfloat16) * pltpu.bitcast(scale, jnp.bfloat16)

    if format.element == "mxfp4":
        scales = scales.astype(jnp.uint32)
        scales = scales << 7 | scales << 23
    else:
        scales = lax.bitcast_convert_type(scales.astype(jnp.float32), jnp.uint32)
        scales = scales | scales >> 16
    return jnp.concatenate([decode(quarter) for quarter in range(4)])


def _decode_int4(words: UInt32[Array, "in/8 out"]) -> Float[Array, "in out"]:
    """A nibble holds its value plus 8. As the last bits of bfloat16's 128, it reads as its value plus 136."""

    def decode(quarter: int) -> Array:
        nibbles = words >> 4 * quarter & np.uint32(15 * _BOTH_HALVES)
        return pltpu.bitcast(nibbles | np.uint32(0x4300 * _BOTH_HALVES), jnp.bfloat16) - 136

    return jnp.concatenate([decode(quarter) for quarter in range(4)])


def _decode_float16(halves: UInt16[Array, "in out"]) -> Float32[Array, "in out"]:
    bits = halves.astype(jnp.int32)
    size = bits & 0x7FFF
    bias = jnp.where(size >= 0x7C00, 255 - 31, 127 - 15)  # infinities and NaNs stay what they are
    normal = lax.bitcast_convert_type((size << 13) + (bias << 23), jnp.float32)
    value = jnp.where(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits >= 0x8000, -value, value)
