"""A grouped matrix product, for every weight format. Each program multiplies one tile of rows by one panel of outputs.

A stack of experts, or of rows, can hold more than 2**31 values. So an offset into one has 64 bits, and only those
within a single expert's matrix have 32.

JAX has nothing that would do. Pallas's Triton backend is gone from 0.12.2. `lax.ragged_dot` takes no scales, and is by
default a masked product over all experts. `ragged_dot_mgpu` is for Hopper only, in one dtype.
"""

import triton
import triton.language as tl


@triton.jit
def grouped_product(
    x: tl.tensor,  # [rows, INPUTS]
    rows: tl.tensor,  # [tiles * TILE]: the row of x for each place
    slots: tl.tensor,  # [tiles]: whose weights each tile needs, or -1 if the tile is not needed
    values: tl.tensor,  # [slots, INPUTS / PER_BYTE, OUTPUTS]
    scales: tl.tensor,  # [slots, BLOCKS, OUTPUTS], if BLOCKS is not 0
    zero_points: tl.tensor,  # likewise, with HAS_ZERO_POINTS
    factors: tl.tensor,  # [slots, 1, OUTPUTS], for NVFP4
    out: tl.tensor,  # [tiles * TILE, OUTPUTS], in float32
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    PER_BYTE: tl.constexpr,  # 2 if a byte holds inputs `i` and `i + INPUTS / 2`
    BLOCK: tl.constexpr,  # inputs under one scale
    BLOCKS: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    IN_FLOAT32: tl.constexpr,  # Otherwise it multiplies in x's dtype, in which quantised values are exact.
    TILE: tl.constexpr,
    PANEL: tl.constexpr,
    DEPTH: tl.constexpr,  # inputs in one product. They lie under one scale.
) -> None:
    tile = tl.program_id(0) // (OUTPUTS // PANEL)
    slot = tl.load(slots + tile).to(tl.int64)
    if slot >= 0:
        places = tile.to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
        outputs = tl.program_id(0) % (OUTPUTS // PANEL) * PANEL + tl.arange(0, PANEL)[None, :]
        depths = tl.arange(0, DEPTH)
        own_rows = x + tl.load(rows + places).to(tl.int64) * INPUTS + depths[None, :]
        own_values = values + slot * (INPUTS // PER_BYTE * OUTPUTS) + depths[:, None] * OUTPUTS + outputs
        first_scales = slot * (BLOCKS * OUTPUTS) + outputs

        total = tl.full((TILE, PANEL), 0, tl.float32)
        for start in range(0, INPUTS // PER_BYTE, DEPTH):
            stored = tl.load(own_values + start * OUTPUTS)
            for half in tl.static_range(PER_BYTE):
                first = start + half * (INPUTS // PER_BYTE)
                own_scales = first_scales + first // BLOCK * OUTPUTS
                left, right = tl.load(own_rows + first), _decode(stored, half, ELEMENT)
                if HAS_ZERO_POINTS:
                    right -= tl.load(zero_points + own_scales).to(tl.float32)
                if BLOCKS > 1:
                    product = _multiply(left, right, tl.full((TILE, PANEL), 0, tl.float32), IN_FLOAT32)
                    total += product * _decode_scales(tl.load(scales + own_scales), ELEMENT)
                else:
                    total = _multiply(left, right, total, IN_FLOAT32)

        if BLOCKS == 1:
            total *= _decode_scales(tl.load(scales + first_scales), ELEMENT)
        if ELEMENT == "nvfp4":
            total *= tl.load(factors + slot * OUTPUTS + outputs)
        tl.store(out + places * OUTPUTS + outputs, total)


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor, total: tl.tensor, IN_FLOAT32: tl.constexpr) -> tl.tensor:
    if IN_FLOAT32:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(left, right.to(left.dtype), total)
    return total


@triton.jit
def _decode(stored: tl.tensor, half: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    """Without their scales. Only a float format stays as it is, and the others become float32."""
    if ELEMENT == "int4":
        decoded = (((stored.to(tl.int32) >> 4 * half & 15) ^ 8) - 8).to(tl.float32)
    elif ELEMENT == "mxfp4" or ELEMENT == "nvfp4":
        decoded = _widen(stored.to(tl.int32) >> 4 * half & 15, 4, 2)
    elif ELEMENT == "fp8":
        decoded = _widen(stored.to(tl.int32), 8, 4)
    elif ELEMENT == "int8":
        decoded = stored.to(tl.float32)
    else:
        decoded = stored
    return decoded


@triton.jit
def _decode_scales(stored: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT == "mxfp4":
        decoded = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif ELEMENT == "nvfp4":
        decoded = _widen(stored.to(tl.int32), 8, 4)
    else:
        decoded = stored.to(tl.float32)
    return decoded


@triton.jit
def _widen(codes: tl.tensor, BITS: tl.constexpr, EXPONENT_BITS: tl.constexpr) -> tl.tensor:
    """Small floats become float16 by moving their bits, which GPUs without FP8 can do too."""
    sign = codes >> (BITS - 1)
    size = codes & ((1 << (BITS - 1)) - 1)
    half = (sign << 15 | size << (11 - BITS + EXPONENT_BITS)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * (1 << (16 - (1 << (EXPONENT_BITS - 1))))
