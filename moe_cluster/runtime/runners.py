"""The two ways to compute a step, behind one interface. A runner belongs to one layer's resident weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

import jax
import numpy as np

from moe_cluster.arrays import FLOATS
from moe_cluster.kernels.cpu.native import NativeKernel
from moe_cluster.kernels.cpu.whole_step import WholeStep
from moe_cluster.layer import LayerWeights, Plan
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.programs import Programs
from moe_cluster.runtime.transfers import Transfers, fetched
from moe_cluster.spec import SOURCES, Source
from moe_cluster.wire.rows import cast, screen
from moe_cluster.wire.steps import Collect, ShardResult, Shards, Step

_NO_SAMPLE = np.zeros(0, np.int32)


class Runner(Protocol):
    sources: tuple[Source, ...]  # of the steps that it can take

    def start(self, step: Step, shards: Shards) -> Collect: ...


class XlaRunner:
    """Runs a compiled program. It serves any mesh, and is the only runner that the profiler can see."""

    sources = SOURCES

    def __init__(
        self, weights: LayerWeights[jax.Array], transfers: Transfers, programs: Programs, paths: Mapping[int, Path]
    ) -> None:
        self._weights = weights
        self._transfers = transfers
        self._programs = programs
        self._paths = paths

    def start(self, step: Step, shards: Shards) -> Collect:
        program = self._programs.get(step.layer, step.bucket, step.source, self._paths[step.bucket], step.dtype)
        x, counts = self._transfers.gather(program, shards)
        y = program.run(self._weights, x)
        pieces = self._transfers.start_fetch(y, counts)

        def collect() -> dict[int, ShardResult]:
            if not pieces:  # A host with nothing to answer must still fail, or stall, with its peers.
                y.block_until_ready()
            return {shard: program.read_result(fetched(piece), counts[shard]) for shard, piece in pieces.items()}

        return collect


class WholeStepRunner:
    """Makes one native call for all of a lone host's CPU devices. XLA's dispatch takes as long as a token's work."""

    def __init__(self, native: WholeStep) -> None:
        self.sources = native.sources
        self._native = native
        self._dtype = FLOATS[native.spec.dtype]

    def start(self, step: Step, shards: Shards) -> Collect:
        return partial(self._compute, step, shards)

    def _compute(self, step: Step, shards: Shards) -> dict[int, ShardResult]:
        if not (pieces := [piece for own in shards.values() for piece in own]):
            return {}
        x, *routing = pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces, strict=True))
        arrays = [cast(x, self._dtype), *routing]
        bad_rows = []
        done = self._native.run(step.source, arrays)
        if done is None:
            arrays, bad = screen(np, arrays, step.source, self._native.spec.router_outputs)
            bad_rows = np.flatnonzero(bad).tolist()
            done = self._native.run(step.source, arrays)
            assert done
        y, pairs = done
        whole = ShardResult(cast(y, x.dtype), pairs, _NO_SAMPLE, bad_rows)
        return dict.fromkeys(shards, whole) if len(shards) == 1 else _by_shard(whole, shards)


def _by_shard(whole: ShardResult, shards: Shards) -> dict[int, ShardResult]:
    """The first shard reports the pairs of all."""
    results, start = {}, 0
    for shard, pieces in shards.items():
        stop = start + sum(len(piece[0]) for piece in pieces)
        bad_rows = [row - start for row in whole.bad_rows if start <= row < stop]
        if stop > start:
            results[shard] = ShardResult(whole.y[start:stop], whole.pairs * (not start), _NO_SAMPLE, bad_rows)
        start = stop
    return results


def whole_step_sources(plan: Plan) -> tuple[Source, ...]:
    """For which one native call can stand in for the program. It rounds nothing between devices, and uses no copies."""
    needs_exchange = plan.deterministic or plan.fp8_dispatch or plan.has_copies or plan.mesh.is_multi_process
    is_able = isinstance(plan.kernel, NativeKernel) and (plan.mesh.size == 1 or not needs_exchange)
    return WholeStep.sources_for(plan.spec) if is_able else ()


def whole_step(weights: LayerWeights[jax.Array], plan: Plan) -> WholeStep | None:
    if not whole_step_sources(plan):
        return None
    assert isinstance(plan.kernel, NativeKernel)
    kernel = replace(plan.kernel, threads=plan.cores or plan.kernel.threads)
    return WholeStep(plan.spec, kernel, jax.block_until_ready(weights))
