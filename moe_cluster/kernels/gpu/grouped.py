"""The GPU kernel: a grouped matrix product in Triton for each projection, with XLA's operations between them.

    sort pairs into tiles ▶ gate and up, of the gathered rows ▶ activation ▶ down ▶ gather and sum each row's pairs

A tile holds rows of one expert, and reads only that expert's weights, which it decodes as it multiplies. The grid is
sized for the worst routing; a tile that this step does not need returns at once, and nobody reads its results.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.errors import ConfigError
from moe_cluster.formats import STORAGE, Matrix, WeightFormat, unpack_nibbles
from moe_cluster.kernels.activations import activate
from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, Projection, Routes, pack_expert
from moe_cluster.kernels.gpu.launch import Launch, import_product, in_interpreter, on_gpu
from moe_cluster.spec import ExpertSpec
from moe_cluster.weights import Expert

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

    def __post_init__(self) -> None:
        import_product(self.interpreted)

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
        num_slots, hidden = len(weights.up.values), weights.down.values.shape[2]
        tile = next((rows for rows in (16, 32) if rows * num_slots >= routes.slots.size), 64)
        tiles, places = _make_tiles(routes, num_slots, tile)
        gates = tiles.gates[:, None]

        def project(
            x: Array, rows: Array, projection: Projection[Array], format: WeightFormat, scale: Array | int
        ) -> Array:
            launch, arrays = prepare_product(x, rows, tiles.slots, projection, format)
            y = (in_interpreter if self.interpreted else on_gpu)(launch, arrays) * scale
            return y if projection.bias is None else y + projection.bias[tiles.slots].repeat(tile, axis=0)

        padded = jnp.pad(x, ((0, 0), (0, hidden - x.shape[1])))
        formats = (spec.formats.gate, spec.formats.up)[-len(weights.inward) :]
        inward = [
            project(padded, tiles.rows, projection, format, gates if spec.gates_on == "input" else 1)
            for projection, format in zip(weights.inward, formats, strict=True)
        ]
        activated = activate(inward[0], inward[1] if spec.gated else 1.0, spec.activation).astype(x.dtype)
        pairs = project(activated, jnp.arange(len(activated), dtype=jnp.int32), weights.down, spec.formats.down, 1)
        pairs = pairs * gates if spec.gates_on == "output" else pairs
        return pairs.at[places].get(mode="fill", fill_value=0).sum(axis=1)[:, : x.shape[1]].astype(x.dtype)


def prepare_product(
    x: Array, rows: Array, slots: Array, weights: Projection[Array], format: WeightFormat
) -> tuple[Launch, list[Array]]:
    """For `product.grouped_product`."""
    _, stored, outputs = weights.values.shape
    in_float32 = x.dtype == jnp.float32 or not (format.quantised or weights.values.dtype == x.dtype)
    constants = {
        "INPUTS": x.shape[1],
        "OUTPUTS": outputs,
        "ELEMENT": format.element,
        "PER_BYTE": format.per_item,
        "BLOCK": format.block or x.shape[1],
        "BLOCKS": 0 if weights.scales is None else weights.scales.shape[1],
        "HAS_ZERO_POINTS": weights.zero_points is not None,
        "IN_FLOAT32": bool(in_float32),
        "TILE": len(rows) // len(slots),
        "PANEL": _PANEL,
        "DEPTH": math.gcd(format.block or _PANEL, _PANEL, stored),
    }
    out = jax.ShapeDtypeStruct((len(rows), outputs), jnp.float32)
    launch = Launch(len(slots) * (outputs // _PANEL), out, constants, num_stages=2 if in_float32 else 3)
    optional = weights.scales, weights.zero_points, weights.factors  # Any array can stand for one that is never read.
    return launch, [x, rows, slots, weights.values, *(slots if array is None else array for array in optional)]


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
