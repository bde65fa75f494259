"""The GPU kernel: two grouped matrix products in Pallas, for the Triton compiler that JAX ships.

    sort pairs into tiles ▶ gather rows, gate, up, activation ▶ down ▶ gather and sum each row's pairs

A tile holds rows of one expert, and reads only that expert's weights, which it decodes as it multiplies. The grid is
sized for the worst routing; a tile that this step does not need returns at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.errors import ConfigError
from moe_cluster.formats import STORAGE, Matrix, WeightFormat, unpack_nibbles
from moe_cluster.kernels.activations import activate
from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, Projection, Routes, pack_expert
from moe_cluster.spec import Activation, ExpertSpec
from moe_cluster.weights import Expert

Ref = Any

_PANEL = 64  # outputs of one program; both sides of a matrix are padded to this
_LEAST_DEPTH = 16  # of a product on the tensor cores


class TritonTiles(NamedTuple):
    """Token-expert pairs, sorted by slot, with each slot's pairs padded to whole tiles."""

    slots: Int32[Array, " tiles"]  # -1: not needed
    rows: Int32[Array, " places"]  # of x; padding repeats row 0, and nobody reads its results
    gates: Float32[Array, " places"]


@dataclass(frozen=True)
class TritonKernel:
    interpreted: bool = False

    @property
    def name(self) -> str:
        return "triton (interpreted)" if self.interpreted else "triton"

    def decodes(self, format: WeightFormat) -> bool:
        return not format.reordered and (format.block or 0) % _LEAST_DEPTH == 0

    def pack(self, expert: Expert) -> ExpertWeights[np.ndarray]:
        return pack_expert(expert, _pack, _PANEL)

    def experts(
        self, x: Float[Array, "rows H"], routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec
    ) -> Float[Array, "rows H"]:
        num_slots, _, width = weights.up.values.shape
        hidden = weights.down.values.shape[2]
        tile = next((rows for rows in (16, 32) if rows * num_slots >= routes.slots.size), 64)
        tiles, places = _make_tiles(routes, num_slots, tile)

        def grouped(body: Callable[..., None], outputs: int, dtype: Any, *operands: Any) -> Array:
            return pl.pallas_call(
                partial(body, spec=spec),
                jax.ShapeDtypeStruct((len(tiles.rows), outputs), dtype),
                grid=(outputs // _PANEL, len(tiles.slots)),
                out_specs=pl.BlockSpec((tile, _PANEL), lambda panel, index: (index, panel)),
                compiler_params=triton.CompilerParams(num_warps=4, num_stages=2 if x.dtype == jnp.float32 else 3),
                interpret=self.interpreted,
                name=body.__name__.strip("_"),
            )(tiles, *operands)

        padded = jnp.pad(x, ((0, 0), (0, hidden - x.shape[1])))
        activated = grouped(_gate_and_up, width, x.dtype, padded, weights.inward)
        pairs = grouped(_down, hidden, jnp.float32, activated, weights.down)
        return pairs.at[places].get(mode="fill", fill_value=0).sum(axis=1)[:, : x.shape[1]].astype(x.dtype)


def _pack(matrix: Matrix, bias: np.ndarray | None) -> Projection[np.ndarray]:
    """As `[in, out]`, with scales `[blocks, out]`. A byte of 4-bit values holds inputs `i` and `i + in / 2`."""
    format, arrays = matrix.format, {name: array.T for name, array in matrix.arrays.items()}
    if format.block and format.block % _LEAST_DEPTH:
        raise ConfigError(f"the triton kernel needs scale blocks in multiples of {_LEAST_DEPTH}, not {format}: use xla")
    if format.per_item == 2:
        low, high = unpack_nibbles(matrix.values).T.reshape(2, -1, len(matrix.values))
        arrays["values"] = low | high << 4
    bytes_of_fp8 = {name: array.view(np.uint8) for name, array in arrays.items() if array.dtype == STORAGE["fp8"]}
    return Projection(bias=bias, **arrays | bytes_of_fp8)


def _make_tiles(routes: Routes, num_slots: int, tile: int) -> tuple[TritonTiles, Int32[Array, "rows K"]]:
    """Also each pair's place among the tiles' rows: past their end if it has no slot."""
    pairs, top_k = routes.slots.size, routes.slots.shape[1]
    most_tiles = min(pairs, (pairs + num_slots * (tile - 1)) // tile)
    slots = jnp.where(routes.slots < 0, num_slots, routes.slots).reshape(-1)
    sizes = jnp.bincount(slots, length=num_slots + 1)
    counts = -(-sizes // tile)
    first_pair, end_tile = jnp.cumsum(sizes) - sizes, jnp.cumsum(counts)
    rank = jnp.zeros(pairs, jnp.int32).at[jnp.argsort(slots)].set(jnp.arange(pairs), unique_indices=True)
    places = jnp.where(slots < num_slots, ((end_tile - counts) * tile - first_pair)[slots] + rank, most_tiles * tile)

    def placed(values: Array) -> Array:
        return jnp.zeros(most_tiles * tile, values.dtype).at[places].set(values, mode="drop")

    owners = (end_tile[:num_slots] <= jnp.arange(most_tiles)[:, None]).sum(axis=1, dtype=jnp.int32)
    owners = jnp.where(owners < num_slots, owners, NOT_HERE)
    tiles = TritonTiles(owners, placed(jnp.arange(pairs) // top_k), placed(routes.gates.reshape(-1)))
    return tiles, places.reshape(-1, top_k)


class Block(NamedTuple):
    """What one program computes."""

    slot: Int32[Array, ""]
    places: pl.Slice
    outputs: pl.Slice

    @classmethod
    def here(cls, tiles: TritonTiles, out: Ref) -> "Block":
        panel, index, tile = pl.program_id(0), pl.program_id(1), out.shape[0]
        return cls(tiles.slots[index], pl.Slice(index * tile, tile), pl.Slice(panel * _PANEL, _PANEL))


def _gate_and_up(tiles: TritonTiles, x: Ref, inward: tuple[Projection[Ref], ...], out: Ref, spec: ExpertSpec) -> None:
    block = Block.here(tiles, out)

    @pl.when(block.slot != NOT_HERE)
    def _() -> None:
        rows = tiles.rows[block.places]
        factor = tiles.gates[block.places][:, None] if spec.gates_on == "input" else 1.0
        formats = (spec.formats.gate, spec.formats.up)[-len(inward) :]
        products = [
            _multiply(x, rows, weights, format, block) * factor + _bias(weights, block)
            for weights, format in zip(inward, formats, strict=True)
        ]
        out[...] = _activate(products[0], products[1] if spec.gated else 1.0, spec.activation).astype(out.dtype)


def _down(tiles: TritonTiles, activated: Ref, down: Projection[Ref], out: Ref, spec: ExpertSpec) -> None:
    block = Block.here(tiles, out)

    @pl.when(block.slot != NOT_HERE)
    def _() -> None:
        y = _multiply(activated, block.places, down, spec.formats.down, block) + _bias(down, block)
        out[...] = y * tiles.gates[block.places][:, None] if spec.gates_on == "output" else y


def _activate(gate: Array, up: Array | float, activation: Activation) -> Array:
    if activation.name != "gelu":
        return activate(gate, up, activation)
    # Pallas has no erf for Triton. This is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
    t, series = 1 / (1 + 0.3275911 * 0.5**0.5 * jnp.abs(gate)), jnp.zeros_like(gate)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    tail = 0.5 * series * jnp.exp(-0.5 * gate * gate)
    return gate * jnp.where(gate > 0, 1 - tail, tail) * up


def _bias(weights: Projection[Ref], block: Block) -> Array | float:
    return 0.0 if weights.bias is None else weights.bias[block.slot, block.outputs][None]


def _multiply(
    x: Ref, rows: Array | pl.Slice, weights: Projection[Ref], format: WeightFormat, block: Block
) -> Float32[Array, "tile panel"]:
    """Quantised values are exact in bfloat16, so they are multiplied as they are, and the product is scaled."""
    stored = weights.values.shape[1]
    depth = math.gcd(format.block or _PANEL, _PANEL, stored)
    dtype = x.dtype if format.quantised or weights.values.dtype == x.dtype else jnp.float32
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None

    def scale(index: Array | int) -> Float32[Array, "1 panel"]:
        assert weights.scales is not None
        scales = weights.scales[block.slot, index, block.outputs][None]
        if format.element == "mxfp4":
            return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
        return _widen(scales.astype(jnp.int32), 8, 4) if format.element == "nvfp4" else scales.astype(jnp.float32)

    def add_step(index: Array, total: Array) -> Array:
        start = index * depth
        for part, values in enumerate(_decode(weights.values[block.slot, pl.ds(start, depth), block.outputs], format)):
            first = start + part * stored
            if weights.zero_points is not None:
                group = lax.div(first, format.block) if format.block else 0
                zero_points = weights.zero_points[block.slot, group, block.outputs][None]
                values = values.astype(jnp.int32) - zero_points.astype(jnp.int32)
            left, right = x[rows, pl.ds(first, depth)].astype(dtype), values.astype(dtype)
            product = jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
            total += product * scale(lax.div(first, format.block)) if format.block else product
        return total

    total = lax.fori_loop(0, stored // depth, add_step, jnp.zeros((block.places.size, _PANEL), jnp.float32))
    if weights.factors is not None:
        total *= weights.factors[block.slot, 0, block.outputs][None]
    return total * scale(0) if format.quantised and not format.block else total


def _decode(stored: Array, format: WeightFormat) -> tuple[Array, ...]:
    if format.per_item == 2:
        codes = stored.astype(jnp.int32)
        halves = codes & 15, codes >> 4
        return tuple((half ^ 8) - 8 if format.element == "int4" else _widen(half, 4, 2) for half in halves)
    return (_widen(stored.astype(jnp.int32), 8, 4) if format.element == "fp8" else stored,)


def _widen(codes: Array, bits: int, exponent_bits: int) -> Array:
    """Small floats become float16 by moving their bits, which GPUs without FP8 can do too."""
    sign, size = codes >> (bits - 1), codes & (2 ** (bits - 1) - 1)
    half = (sign << 15 | size << (11 - bits + exponent_bits)).astype(jnp.uint16)
    return lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * 2.0 ** (16 - 2 ** (exponent_bits - 1))
