"""Weight matrices on a TPU: how each format lies in HBM, and how a block of it is multiplied in VMEM.

A matrix is `[in, out]`, both padded to 128, so that a block is a run of columns. No weight is ever rounded:
a scale that would not fit in bfloat16 beside its values is applied to their float32 product instead.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, UInt8, UInt16, UInt32

from moe_cluster.formats import MX_BLOCK, Matrix, WeightFormat, round_up
from moe_cluster.kernels.contract import Projection

_DOT_INPUTS = 1024  # of one product, so that decoded weights need not wait in VMEM for their turn

# E2M1 magnitudes are stored as three bits `eem` that mean 2^ee * (1 + m/2) / 2, which has no subnormal case.
# That gives 0.5, 0.75, 1, 1.5, 2, 3, 4, 6: the first two codes swap, and 0.75 stands for zero.
_RECODE = np.array([1, 0, 2, 3, 4, 5, 6, 7, 9, 8, 10, 11, 12, 13, 14, 15], np.uint8)
_RECODE_BYTE = (_RECODE[None, :] | _RECODE[:, None] << 4).reshape(-1)
_BOTH_HALVES = 0x10001


def pack(matrix: Matrix, bias: np.ndarray | None) -> Projection[np.ndarray]:
    values = matrix.values
    if matrix.format.element == "mxfp4":
        values = _mx_words(values)
    elif matrix.format.element == "float16":  # which a TPU cannot load
        values = values.view(np.uint16)
    scales = None if matrix.scales is None else _whole_tiles(matrix.scales.T)
    return Projection(values.T, scales, None if bias is None else bias[None])


def _whole_tiles(scales: np.ndarray) -> np.ndarray:
    """XLA would store any other number of rows in an order of its own, and reorder them for the kernel every step."""
    rows = len(scales) if len(scales) <= 2 else round_up(len(scales), 4 if len(scales) <= 4 else 8)
    return np.pad(scales, ((0, rows - len(scales)), (0, 0)))


def _mx_words(pairs: np.ndarray) -> np.ndarray:
    """Nibble `q` of a word's two halves holds a pair of neighbours from quarter `q` of the inputs."""
    quarters = _RECODE_BYTE[pairs].reshape(len(pairs), 4, -1)
    words = np.zeros(quarters[:, 0].shape, np.uint32)
    for quarter in range(4):
        pair = quarters[:, quarter].astype(np.uint32)
        words |= (pair & 15 | pair >> 4 << 16) << 4 * quarter
    return words


def multiply(x: Float[Array, "rows in"], block: Projection[Array], format: WeightFormat) -> Float32[Array, "rows out"]:
    """`x @ block`, without the bias. The order of the sum depends on the format and `in` alone."""
    values, scales = block.values, block.scales
    if format.element == "mxfp4" and scales is not None:
        values, scales = _decode_mx(values, scales), None
    elif format.element == "float16":
        values = _decode_float16(values)

    def product(start: int, stop: int) -> Array:
        cuts = [slice(at, min(at + _DOT_INPUTS, stop)) for at in range(start, stop, _DOT_INPUTS)]
        return _total([_dot(x[:, cut], values[cut]) for cut in cuts])

    inputs = x.shape[1]
    if scales is None:
        return product(0, inputs)
    size = format.block or inputs
    blocks = range(format.blocks(inputs))
    return _total([product(n * size, min((n + 1) * size, inputs)) * scales[n : n + 1] for n in blocks])


def _total(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


def _dot(x: Array, values: Array) -> Array:
    precision = lax.Precision.DEFAULT
    if jnp.float32 in (x.dtype, values.dtype):
        x, values, precision = x.astype(jnp.float32), values.astype(jnp.float32), lax.Precision.HIGHEST
    elif values.dtype == jnp.int8:  # fp8 goes in as it is, which is cheaper than a cast
        values = values.astype(x.dtype)
    return lax.dot_general(x, values, (((1,), (0,)), ((), ())), precision, preferred_element_type=jnp.float32)


def _decode_mx(words: UInt32[Array, "in/8 out"], exponents: UInt8[Array, "blocks out"]) -> Float[Array, "in out"]:
    """Builds bfloat16 values two at a time with integer operations, so it needs no FP4 type."""

    def move(quarter: int, bit: int, to: int, mask: int) -> Array:
        shift = to - 4 * quarter - bit
        return (words << shift if shift >= 0 else words >> -shift) & np.uint32((mask << to) * _BOTH_HALVES)

    def decode(quarter: int) -> Array:
        size = pltpu.bitcast(move(quarter, 0, 6, 0b111) + np.uint32(0x3F00 * _BOTH_HALVES), jnp.bfloat16)
        size = pltpu.bitcast(jnp.where(size == 0.75, jnp.zeros_like(size), size), jnp.uint32)
        blocks = 2 * len(words) // MX_BLOCK
        scale = jnp.repeat(scales[quarter * blocks : (quarter + 1) * blocks], MX_BLOCK // 2, axis=0)
        return pltpu.bitcast(size | move(quarter, 3, 15, 1), jnp.bfloat16) * pltpu.bitcast(scale, jnp.bfloat16)

    scales = exponents.astype(jnp.uint32)
    scales = scales << 7 | scales << 23
    return jnp.concatenate([decode(quarter) for quarter in range(4)])


def _decode_float16(halves: UInt16[Array, "in out"]) -> Float32[Array, "in out"]:
    bits = halves.astype(jnp.int32)
    size = bits & 0x7FFF
    bias = jnp.where(size >= 0x7C00, 255 - 31, 127 - 15)  # infinities and NaNs stay what they are
    normal = lax.bitcast_convert_type((size << 13) + (bias << 23), jnp.float32)
    value = jnp.where(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits >= 0x8000, -value, value)
