"""The kernel contract in Pallas: one call gathers each expert's rows, runs the expert, and sums into the result."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from moe_cluster.formats import WeightFormat, brief_repr, quiet
from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, Routes, pack_expert
from moe_cluster.kernels.tpu import matrices
from moe_cluster.kernels.tpu.pipeline import Recipe, run_experts
from moe_cluster.kernels.tpu.rows import fold, unfold
from moe_cluster.kernels.tpu.tiles import MIB, TileLimits, choose_tiles
from moe_cluster.kernels.tpu.worklist import IN_HBM, Ref, Worklist, make_worklist
from moe_cluster.planning.rounding import why_not_on_tpu
from moe_cluster.planning.traffic import LANES
from moe_cluster.spec import Activations, ExpertSpec
from moe_cluster.weights import Expert

_LEFT_TO_XLA = 4 * MIB


@dataclass(frozen=True)
class PallasKernel:
    interpreted: bool = False  # on any device, slowly, with races detected and unwritten memory as NaN
    limits: TileLimits = TileLimits()
    activations: Activations | None = quiet(None)

    __repr__ = brief_repr

    @property
    def name(self) -> str:
        name = "pallas (interpreted)" if self.interpreted else "pallas"
        return f"{name} with {self.activations} activations" if self.activations else name

    def product(self, spec: ExpertSpec) -> matrices.Product:
        """How rows meet these experts' weights. A float shared expert stays exact."""
        if self.activations is None or why_not_on_tpu(self.activations, spec.used_formats):
            return matrices.multiply
        return functools.partial(matrices.multiply_rounded, activations=self.activations)

    def decodes(self, format: WeightFormat) -> bool:
        return not format.reordered  # It would need a gather across lanes, for every expert.

    def pack(self, expert: Expert) -> ExpertWeights[np.ndarray]:
        return pack_expert(expert, matrices.pack, LANES)

    def experts(
        self, x: Float[Array, "rows H"], routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec
    ) -> Float[Array, "rows H"]:
        return in_pieces(lambda x, routes: self._experts(x, routes, weights, spec), x, routes, self.limits.call_rows)

    def _experts(self, x: Array, routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec) -> Array:
        num_slots, (rows, top_k) = len(weights.up.values), routes.slots.shape
        # The contract does not say how many routes point elsewhere; a row has one slot here, or up to all of them.
        usual = rows * (top_k if num_slots >= 4 * top_k else 1) / num_slots
        tiles = choose_tiles(weights, x.dtype, rows, usual, self.chip_limits())
        work = make_worklist(routes.slots.T, routes.gates.T, num_slots, spec, tiles.rows)
        folded = fold(x)

        def kernel(_zeros: Ref, x: Ref, work: Worklist, weights: ExpertWeights[Ref], y: Ref) -> None:
            run_experts(work, weights, _LocalTransfers(x, y), Recipe(spec, tiles, self.product(spec)))

        y = pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(folded.shape, folded.dtype),
            in_specs=(IN_HBM, IN_HBM, Worklist.memory(), jax.tree.map(lambda _: IN_HBM, weights)),
            out_specs=IN_HBM,
            input_output_aliases={0: 0},  # a row without a slot is never written
            **self.call_options("moe_experts"),
        )(jnp.zeros_like(folded), folded, work, weights)
        return unfold(y, x.shape[1])

    def chip_limits(self) -> TileLimits:
        """While tracing: `limits`, within the VMEM of the chip that the program is for."""
        if self.interpreted:
            return self.limits
        capacity = pltpu.get_tpu_info().vmem_capacity_bytes - _LEFT_TO_XLA
        return replace(self.limits, vmem_bytes=min(self.limits.vmem_bytes, capacity))

    def call_options(self, name: str, collective_id: int | None = None) -> dict[str, Any]:
        checking = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")
        # Bounds checks would double the cost of a row's DMA. Every index comes from tables that we build, and the
        # interpreter checks them all.
        params = pltpu.CompilerParams(
            vmem_limit_bytes=self.chip_limits().vmem_bytes, collective_id=collective_id, disable_bounds_checks=True
        )
        return {"name": name, "interpret": checking if self.interpreted else False, "compiler_params": params}


@dataclass(frozen=True)
class _LocalTransfers:
    """A row's running sum lives in its row of the result."""

    x: Ref
    y: Ref

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.x.shape[1:], self.x.dtype)

    def open(self) -> None:
        pass

    def await_slot(self, slot: Array) -> None:
        pass

    def source(self, row: Array) -> Ref:
        return self.x.at[row]

    def running_sum(self, row: Array) -> Ref:
        return self.y.at[row]

    def deliver(self, row: Array, total: Ref, semaphore: Ref) -> None:
        pltpu.make_async_copy(total, self.y.at[row], semaphore).start()


def in_pieces(call: Callable[[Array, Routes], Array], x: Array, routes: Routes, most_rows: int) -> Array:
    """`call(x, routes)`, on equal pieces if there are more rows than one call's tables can hold."""
    rows = len(x)
    if rows <= most_rows:
        return call(x, routes)
    pieces = math.ceil(rows / most_rows)

    def cut(array: Array, fill: int) -> Array:
        return jnp.pad(array, ((0, -rows % pieces), (0, 0)), constant_values=fill).reshape(pieces, -1, array.shape[1])

    y = lax.map(lambda piece: call(*piece), (cut(x, 0), Routes(cut(routes.slots, NOT_HERE), cut(routes.gates, 0))))
    return y.reshape(-1, x.shape[1])[:rows]
