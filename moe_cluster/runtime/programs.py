"""The compiled programs: one for each kind of layer, bucket, routing source and path, and casts to put round them.

A step's program takes the weights, x, and a table. It returns y and a report. Each transfer costs the host more than
its bytes do, so everything but the rows shares those two arrays, of int32. For each token shard:

    table:   the count of real rows, then the bits of each routing array
    report:  the count of bad rows, each slot's pairs, the sampled slots, then a flag for each row
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_cluster.arrays import FP8, SCALE_BYTES
from moe_cluster.calls import RowLayout
from moe_cluster.layer import LayerWeights, TopK, abstract_weights, fp8
from moe_cluster.layer.entry import from_first_copy
from moe_cluster.layer.forward import step
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.spec import Source
from moe_cluster.wire.rows import screen
from moe_cluster.wire.steps import ShardResult

# These programs are small: splitting one for parallel code generation costs more than it saves.
_CPU_COMPILER_OPTIONS: dict[str, str | bool | int] = {"xla_cpu_parallel_codegen_split_count": 1}
_SAMPLED_TOKENS = 64  # A step returns the routes of this many tokens, which show what experts fire together.


class StepProgram(NamedTuple):
    run: jax.stages.Compiled
    layout: RowLayout
    rows: int  # in a token shard
    slots: int

    def read_result(self, y: np.ndarray, report: np.ndarray) -> ShardResult:
        bad_rows = np.flatnonzero(report[-self.rows :]).tolist() if report[0] else ()
        return ShardResult(y, report[1 : 1 + self.slots], report[1 + self.slots : -self.rows], bad_rows)


class Casts(NamedTuple):
    """From the dtype that rows travel in to the layer's, and back. FP8 rows are bytes here."""

    inward: jax.stages.Compiled
    outward: jax.stages.Compiled


class Programs:
    """Each is compiled on first use."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._steps: dict[tuple[int, int, Source, Path], StepProgram] = {}
        self._casts: dict[tuple[tuple[int, int, np.dtype], np.dtype], Casts] = {}

    def get(self, layer: int, bucket: int, source: Source, path: Path) -> StepProgram:
        key = self._sharding.leader[layer], bucket, source, path
        if key not in self._steps:
            self._steps[key] = self._compile_step(*key)
        return self._steps[key]

    def form(self, layer: int, bucket: int, source: Source) -> tuple[int, int, np.dtype]:
        """The rows, width and dtype of a step's x."""
        return bucket, *self._sharding.row_layout(layer, source)[0]

    def casts(self, form: tuple[int, int, np.dtype], dtype: np.dtype) -> Casts | None:
        """They are programs of their own, or every step's would be compiled once for each dtype."""
        if dtype != form[2] and (form, dtype) not in self._casts:
            self._casts[form, dtype] = self._compile_casts(*form, dtype)
        return self._casts.get((form, dtype))

    def clear(self) -> None:
        self._steps.clear()

    def _compile_step(self, layer: int, bucket: int, source: Source, path: Path) -> StepProgram:
        sharding, shards = self._sharding, self._sharding.role.shards
        plan = replace(sharding.plans[layer], backend=path.backend, exchange=path.exchange)
        layout, rows = sharding.row_layout(layer, source), bucket // shards

        def read_table(x: jax.Array, table: jax.Array) -> tuple[jax.Array, list[jax.Array], jax.Array]:
            arrays, start = [x], 1
            for width, dtype in layout[1:]:
                arrays.append(lax.bitcast_convert_type(table[start : start + rows * width], dtype).reshape(rows, width))
                start += rows * width
            arrays, bad = screen(jnp, arrays, source, plan.spec.router_outputs)
            return table[:1], arrays, bad & (jnp.arange(rows) < table[0])

        def write_report(pairs: jax.Array, sampled_slots: jax.Array, bad: jax.Array) -> jax.Array:
            return jnp.concatenate([bad.sum()[None], pairs[0], sampled_slots[0], bad], dtype=jnp.int32)

        def moe_step(weights: LayerWeights[jax.Array], x: jax.Array, table: jax.Array) -> tuple[jax.Array, jax.Array]:
            if sharding.shards_span_hosts:
                x, table = from_first_copy([x, table], plan)
            counts, (x, *given), bad = self._by_shard(read_table)(x, table)
            routing = TopK(*given) if source == "topk" else next(iter(given), None)
            y, pairs, sampled_slots = step(x, weights, plan, routing, counts, -(-_SAMPLED_TOKENS // shards))
            return y, self._by_shard(write_report)(pairs, sampled_slots, bad)

        x = self._abstract((bucket, layout[0][0]), layout[0][1])
        words = 1 + rows * sum(width for width, _ in layout[1:])
        table = self._abstract((shards * words,), np.dtype(np.int32))
        return StepProgram(self._compile(moe_step, abstract_weights(plan), x, table), layout, rows, plan.num_slots)

    def _compile_casts(self, bucket: int, width: int, own: np.dtype, dtype: np.dtype) -> Casts:
        inward: Callable[[jax.Array], jax.Array]
        outward: Callable[[jax.Array], jax.Array]
        if dtype == FP8:
            outside = self._abstract((bucket, width + SCALE_BYTES), np.dtype(np.uint8))
            inward, outward = (lambda rows: fp8.from_wire(rows).astype(own)), fp8.to_wire
        else:
            outside = self._abstract((bucket, width), dtype)
            inward, outward = (lambda rows: rows.astype(own)), (lambda rows: rows.astype(dtype))
        inside = self._abstract((bucket, width), own)
        return Casts(self._compile(self._by_shard(inward), outside), self._compile(self._by_shard(outward), inside))

    def _by_shard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        spec = self._sharding.tokens.spec
        return jax.shard_map(function, mesh=self._sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)

    def _abstract(self, shape: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding.tokens)

    def _compile(self, function: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
        lowered = jax.jit(function, out_shardings=self._sharding.tokens).lower(*arguments)
        return lowered.compile(_CPU_COMPILER_OPTIONS if self._sharding.plan.platform == "cpu" else None)  # type: ignore[arg-type]
