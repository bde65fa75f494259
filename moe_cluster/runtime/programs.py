"""The compiled programs: one for each kind of layer, bucket, routing source and path."""

from dataclasses import replace

import jax
import numpy as np

from moe_cluster.layer import LayerWeights, TopK, abstract_weights
from moe_cluster.layer.entry import from_first_copy
from moe_cluster.layer.forward import StepOutput, step
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.spec import Source

# These programs are small: splitting one for parallel code generation costs more than it saves.
_CPU_COMPILER_OPTIONS: dict[str, str | bool | int] = {"xla_cpu_parallel_codegen_split_count": 1}
_SAMPLED_TOKENS = 64  # A step returns the routes of this many tokens, which show what experts fire together.


class Programs:
    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._compiled: dict[tuple[int, int, Source, Path], jax.stages.Compiled] = {}

    def get(self, layer: int, bucket: int, source: Source, path: Path) -> jax.stages.Compiled:
        """Compiles it on first use. It takes the layer's weights, each shard's count of real rows, and the rows."""
        key = self._sharding.leader[layer], bucket, source, path
        if key not in self._compiled:
            self._compiled[key] = self._compile(*key)
        return self._compiled[key]

    def clear(self) -> None:
        self._compiled.clear()

    def _compile(self, layer: int, bucket: int, source: Source, path: Path) -> jax.stages.Compiled:
        sharding, shards = self._sharding, self._sharding.role.shards
        plan = replace(sharding.plans[layer], backend=path.backend, exchange=path.exchange)

        def moe_step(
            weights: LayerWeights[jax.Array], counts: jax.Array, x: jax.Array, *given: jax.Array
        ) -> StepOutput:
            if sharding.shards_span_hosts:
                counts, x, *rest = from_first_copy([counts, x, *given], plan)
                given = tuple(rest)
            routing = TopK(*given) if source == "topk" else next(iter(given), None)
            return step(x, weights, plan, routing, counts, -(-_SAMPLED_TOKENS // shards))

        counts = jax.ShapeDtypeStruct((shards,), np.int32, sharding=sharding.tokens)
        rows = [
            jax.ShapeDtypeStruct((bucket, width), dtype, sharding=sharding.tokens)
            for width, dtype in sharding.row_layout(layer, source)
        ]
        lowered = jax.jit(moe_step, out_shardings=sharding.tokens).lower(abstract_weights(plan), counts, *rows)
        return lowered.compile(_CPU_COMPILER_OPTIONS if plan.platform == "cpu" else None)  # type: ignore[arg-type]
