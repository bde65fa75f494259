"""Rounds a float matrix to another weight format."""

import numpy as np

from moe_cluster.formats import MXFP4, STORAGE, Matrix, WeightFormat, round_up

# What `--quantize` means. Scales never span outputs, so the result is the same however the mesh splits them.
TARGETS = {"fp8": WeightFormat("fp8", 128), "int8": WeightFormat("int8"), "mxfp4": MXFP4}


def encode(values: np.ndarray, format: WeightFormat) -> Matrix:
    """`values[out, in]` in `format`, rounded to nearest with ties to even."""
    if not format.quantised:
        return Matrix(format, values.astype(STORAGE[format.element], copy=False))
    outputs, inputs = values.shape
    block = format.block or inputs
    padded = np.zeros((outputs, round_up(inputs, block)), np.float32)
    padded[:, :inputs] = values
    blocks = padded.reshape(outputs, -1, block)
    peak = np.abs(blocks).max(axis=-1)
    if format.element == "mxfp4":
        codes, exponents = _mx_codes(blocks, peak)
        codes = codes.reshape(outputs, -1)[:, : round_up(inputs, 2)]
        return Matrix(format, codes[:, 0::2] | codes[:, 1::2] << 4, exponents)
    largest = np.float32(448 if format.element == "fp8" else 127)
    scales = np.where(peak > 0, peak / largest, np.float32(1))
    scaled = np.clip(blocks / scales[..., None], -largest, largest).reshape(outputs, -1)[:, :inputs]
    rounded = np.rint(scaled) if format.element == "int8" else scaled
    return Matrix(format, rounded.astype(STORAGE[format.element]), scales)


def _mx_codes(blocks: np.ndarray, peak: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """OCP MX 1.0, section 6.3: the scale is 2^(floor(log2 peak) - 2), and values past 6 saturate."""
    exponent = np.where(peak > 0, np.frexp(peak)[1] - 1 - 2, -127).clip(-127, 127)
    size = np.ldexp(np.abs(blocks), -exponent[..., None])
    codes = np.signbit(blocks).astype(np.uint8) << 3
    # A midpoint belongs to whichever neighbour has the even code.
    for midpoint in (0.25, 1.25, 2.5, 5.0):
        codes += size > midpoint
    for midpoint in (0.75, 1.75, 3.5):
        codes += size >= midpoint
    return codes, (exponent + 127).astype(np.uint8)
