"""The portable kernel: a loop over tiles of routed rows, each with one expert's weights."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.formats import STORAGE, Matrix, WeightFormat
from moe_cluster.kernels.activations import activate
from moe_cluster.kernels.contract import ExpertWeights, Projection, Routes, pack_expert
from moe_cluster.spec import ExpertSpec
from moe_cluster.weights import Expert


@dataclass(frozen=True)
class XlaKernel:
    name: str = "xla"
    tile_rows: int | None = None  # None: to suit the step. A product's order of sums may depend on its shape

    def decodes(self, format: WeightFormat) -> bool:
        return True

    def pack(self, expert: Expert) -> ExpertWeights[np.ndarray]:
        return pack_expert(expert, _pack)

    def experts(
        self, x: Float[Array, "rows H"], routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec
    ) -> Float[Array, "rows H"]:
        rows, top_k = routes.slots.shape
        num_slots = weights.up.values.shape[0]
        tile = self.tile_rows or _tile_rows(rows * top_k / num_slots)
        slots = jnp.where(routes.slots < 0, num_slots, routes.slots).reshape(-1)
        by_slot = jnp.pad(jnp.argsort(slots), (0, tile))
        sizes = jnp.bincount(slots, length=num_slots + 1)[:num_slots]
        tiles = -(-sizes // tile)
        first_pair, last_tile = jnp.cumsum(sizes) - sizes, jnp.cumsum(tiles)

        def add_tile(index: Int32[Array, ""], y: Float32[Array, "rows H"]) -> Float32[Array, "rows H"]:
            slot = jnp.sum(last_tile <= index)
            done = (index - last_tile[slot] + tiles[slot]) * tile
            pairs = lax.dynamic_slice(by_slot, (first_pair[slot] + done,), (tile,))
            expert = jax.tree.map(lambda stack: stack[slot], weights)
            out = _expert(x[pairs // top_k], routes.gates.reshape(-1)[pairs, None], expert, spec)
            targets = jnp.where(done + jnp.arange(tile) < sizes[slot], pairs // top_k, rows)
            return y.at[targets].add(out, mode="drop")

        return lax.fori_loop(0, last_tile[-1], add_tile, jnp.zeros_like(x, jnp.float32)).astype(x.dtype)


def _pack(matrix: Matrix, bias: np.ndarray | None) -> Projection[np.ndarray]:
    """Small floats become integers: XLA's CPU backend would widen their whole stack before it took one expert out."""
    arrays = matrix.arrays | {"values": matrix.values.view(f"uint{8 * matrix.values.itemsize}")}
    if matrix.scales is not None and matrix.scales.itemsize < 4:
        arrays["scales"] = matrix.scales.view(f"uint{8 * matrix.scales.itemsize}")
    return Projection(bias=bias, **arrays)


def _tile_rows(rows_per_slot: float) -> int:
    return next((tile for tile in (8, 16, 32, 64, 128) if tile >= rows_per_slot), 256)


def _expert(
    x: Float[Array, "tile H"], gates: Float32[Array, "tile 1"], weights: ExpertWeights[Array], spec: ExpertSpec
) -> Float32[Array, "tile H"]:
    def project(rows: Array, projection: Projection[Array], format: WeightFormat, factor: Array | float) -> Array:
        product = _multiply(rows, projection, format) * factor
        return product if projection.bias is None else product + projection.bias

    before, after = (gates, 1.0) if spec.gates_on == "input" else (1.0, gates)
    gate = None if weights.gate is None else project(x, weights.gate, spec.formats.gate, before)
    up = project(x, weights.up, spec.formats.up, before)
    hidden = activate(up, 1.0, spec.activation) if gate is None else activate(gate, up, spec.activation)
    return project(hidden.astype(x.dtype), weights.down, spec.formats.down, 1.0) * after


def _multiply(
    x: Float[Array, "tile in"], weights: Projection[Array], format: WeightFormat
) -> Float32[Array, "tile out"]:
    if weights.order is not None:
        x = x[:, weights.order]
    matrix = _decode(weights, format)[:, : x.shape[1]]
    if matrix.dtype != x.dtype:
        x, matrix = x.astype(jnp.float32), matrix.astype(jnp.float32)
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, matrix, precision=precision, preferred_element_type=jnp.float32)


def _decode(weights: Projection[Array], format: WeightFormat) -> Float[Array, "out in"]:
    values, scales = lax.bitcast_convert_type(weights.values, STORAGE[format.element]), weights.scales
    if scales is None:
        return values

    def spread(grid: Array) -> Array:
        return jnp.repeat(grid, format.block, axis=1)[:, : values.shape[1]] if format.block else grid

    if format.per_item == 2:
        codes = jnp.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1).astype(jnp.int32)
        values = (codes ^ 8) - 8 if format.element == "int4" else _decode_e2m1(codes)
    if format.element == "mxfp4":
        scales = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    else:
        scales = lax.bitcast_convert_type(scales, format.scale_dtype).astype(jnp.float32)
    if weights.factors is not None:
        scales = scales * weights.factors
    values = values.astype(jnp.float32)
    if weights.zero_points is not None:
        values = values - spread(weights.zero_points.astype(jnp.float32))
    return values * spread(scales)


def _decode_e2m1(codes: Int32[Array, "out in"]) -> Float[Array, "out in"]:
    exponent, mantissa = codes >> 1 & 3, codes & 1
    twice = jnp.where(exponent == 0, mantissa, (2 + mantissa) << jnp.maximum(exponent - 1, 0))
    return jnp.where(codes >= 8, -twice, twice) * 0.5
