"""Rows in FP8 on a device, with a scale for each token. It rounds exactly as `wire/fp8.py` does."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8, UInt32

from moe_cluster.arrays import SCALE_BYTES
from moe_cluster.formats import round_up
from moe_cluster.spec import LayerSpec


def pack(x: Float[Array, "rows H"]) -> UInt32[Array, "rows H/4+1"]:
    """As rows are dispatched. A word holds a value from each quarter of the row, and the last word is the scale."""
    wide = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, round_up(x.shape[1], 4) - x.shape[1])))
    codes, scale = _round(wide)
    a, b, c, d = jnp.split(codes.astype(jnp.uint32), 4, axis=1)
    return jnp.concatenate([a | b << 8 | c << 16 | d << 24, scale], axis=1)


def unpack(words: UInt32[Array, "rows H/4+1"], spec: LayerSpec) -> Float[Array, "rows H"]:
    codes = jnp.concatenate([(words[:, :-1] >> shift).astype(jnp.uint8) for shift in (0, 8, 16, 24)], axis=1)
    values = _widen(codes[:, : spec.hidden])
    return (values * lax.bitcast_convert_type(words[:, -1:], jnp.float32)).astype(spec.dtype)


def to_wire(x: Float[Array, "rows H"]) -> UInt8[Array, "rows H+4"]:
    """As rows cross the network."""
    codes, scale = _round(x.astype(jnp.float32))
    return jnp.concatenate([codes, lax.bitcast_convert_type(scale[:, 0], jnp.uint8)], axis=1)


def from_wire(rows: UInt8[Array, "rows H+4"]) -> Float32[Array, "rows H"]:
    scale = lax.bitcast_convert_type(rows[:, -SCALE_BYTES:], jnp.float32)
    return _widen(rows[:, :-SCALE_BYTES]) * scale[:, None]


def _round(wide: Float32[Array, "rows H"]) -> tuple[UInt8[Array, "rows H"], UInt32[Array, "rows 1"]]:
    """The bits of the values, and of their scale."""
    exponent = lax.bitcast_convert_type(jnp.abs(wide).max(axis=1, keepdims=True), jnp.uint32) >> 23
    scale = (jnp.maximum(exponent, 8) - 7) << 23
    values = (wide / lax.bitcast_convert_type(scale, jnp.float32)).astype(jnp.float8_e4m3fn)
    return lax.bitcast_convert_type(values, jnp.uint8), scale


def _widen(codes: UInt8[Array, "rows H"]) -> Float32[Array, "rows H"]:
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
