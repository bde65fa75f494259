"""The compiled programs: one for each kind of layer, bucket, routing source and path, and casts to put round them.

A step's program takes the weights and the packed x, and returns the packed y. For each token shard, their tables hold:

    with x:  the count of real rows, then the bits of each routing array
    with y:  the count of bad rows, each slot's pairs, the sampled slots, then a flag for each row
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_cluster.layer import LayerWeights, TopK, abstract_weights
from moe_cluster.layer.entry import from_first_copy
from moe_cluster.layer.forward import step
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.packing import Packing
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.spec import Source
from moe_cluster.wire.rows import screen
from moe_cluster.wire.steps import ShardResult

# These programs are small: splitting one for parallel code generation costs more than it saves.
_CPU_COMPILER_OPTIONS: dict[str, str | bool | int] = {"xla_cpu_parallel_codegen_split_count": 1}
_SAMPLED_TOKENS = 64  # A step returns the routes of this many tokens, which show what experts fire together.


class StepProgram(NamedTuple):
    run: Callable[[LayerWeights[jax.Array], Any], jax.Array]
    x: Packing
    y: Packing
    columns: tuple[int, ...]  # the word of x's table at which each routing array begins
    slots: int

    def read_result(self, packed: np.ndarray, count: int) -> ShardResult:
        """Of a shard that had `count` real rows."""
        y = self.y
        table = np.frombuffer(packed, np.int32, y.words).copy()  # A view would keep the rows alive.
        bad_rows = np.flatnonzero(table[-y.rows :]).tolist() if table[0] else ()
        rows = packed[y.table_rows : y.table_rows + count].view(y.dtype)
        return ShardResult(rows, table[1 : 1 + self.slots], table[1 + self.slots : -y.rows], bad_rows)


class Programs:
    """Each is compiled on first use."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._steps: dict[tuple[int, int, Source, Path, np.dtype | None], StepProgram] = {}
        self._cast = functools.cache(self._compile_cast)

    def get(self, layer: int, bucket: int, source: Source, path: Path, dtype: np.dtype | None = None) -> StepProgram:
        """`dtype` is that of x and y. None is the layer's own."""
        key = self._sharding.leader[layer], bucket, source, path, dtype
        program = self._steps.get(key)
        if program is None:
            program = self._compile_step(*key[:-1]) if dtype is None else self._in_dtype(self.get(*key[:-1]), dtype)
            self._steps[key] = program
        return program

    def clear(self) -> None:
        self._steps.clear()

    def _compile_step(self, layer: int, bucket: int, source: Source, path: Path) -> StepProgram:
        sharding, shards = self._sharding, self._sharding.role.shards
        plan = replace(sharding.plans[layer], backend=path.backend, exchange=path.exchange)
        (hidden, dtype), *routing_layout = sharding.row_layout(layer, source)
        rows = bucket // shards
        *columns, words = np.cumsum([1, *(rows * width for width, _ in routing_layout)]).tolist()
        sampled_rows = min(rows, -(-_SAMPLED_TOKENS // shards))
        x_packing = Packing(words, rows, hidden, dtype)
        y_packing = Packing(1 + plan.num_slots + sampled_rows * plan.spec.routing.top_k + rows, rows, hidden, dtype)

        def unpack(packed: jax.Array) -> tuple[jax.Array, list[jax.Array], jax.Array]:
            table, *arrays = x_packing.unpack(packed)
            for start, (width, dtype) in zip(columns, routing_layout, strict=True):
                arrays.append(lax.bitcast_convert_type(table[start : start + rows * width], dtype).reshape(rows, width))
            arrays, bad = screen(jnp, arrays, source, plan.spec.router_outputs)
            return table[:1], arrays, bad & (jnp.arange(rows) < table[0])

        def pack(y: jax.Array, pairs: jax.Array, sampled_slots: jax.Array, bad: jax.Array) -> jax.Array:
            table = jnp.concatenate([bad.sum()[None], pairs[0], sampled_slots[0], bad], dtype=jnp.int32)
            assert len(table) == y_packing.words
            return y_packing.pack(table, y)

        def moe_step(weights: LayerWeights[jax.Array], packed: jax.Array) -> jax.Array:
            if sharding.shards_span_hosts:
                packed = from_first_copy(packed, plan)
            counts, (x, *given), bad = self._by_shard(unpack)(packed)
            routing = TopK(*given) if source == "topk" else next(iter(given), None)
            return self._by_shard(pack)(*step(x, weights, plan, routing, counts, sampled_rows), bad)

        run = self._compile(moe_step, abstract_weights(plan), self._abstract(x_packing))
        return StepProgram(run, x_packing, y_packing, tuple(columns), plan.num_slots)

    def _in_dtype(self, own: StepProgram, dtype: np.dtype) -> StepProgram:
        """Casts are programs of their own, or every step's would be compiled once for each dtype."""
        if dtype == own.x.dtype:
            return own
        x, y = own.x.with_dtype(dtype), own.y.with_dtype(dtype)
        inward, outward = self._cast(x, own.x), self._cast(own.y, y)
        return own._replace(run=lambda weights, packed: outward(own.run(weights, inward(packed))), x=x, y=y)

    def _compile_cast(self, source: Packing, target: Packing) -> jax.stages.Compiled:
        def cast(packed: jax.Array) -> jax.Array:
            return target.pack(*source.unpack(packed))

        return self._compile(self._by_shard(cast), self._abstract(source))

    def _by_shard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        spec = self._sharding.tokens.spec
        return jax.shard_map(function, mesh=self._sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)

    def _abstract(self, packing: Packing) -> jax.ShapeDtypeStruct:
        rows, width = packing.shape
        shape = self._sharding.role.shards * rows, width
        return jax.ShapeDtypeStruct(shape, packing.bits, sharding=self._sharding.tokens)

    def _compile(self, function: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
        lowered = jax.jit(function, out_shardings=self._sharding.tokens).lower(*arguments)
        return lowered.compile(_CPU_COMPILER_OPTIONS if self._sharding.plan.platform == "cpu" else None)  # type: ignore[arg-type]
