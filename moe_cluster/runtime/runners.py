"""The three ways to compute a step, behind one interface. A runner belongs to one layer's resident weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from moe_cluster.kernels.cpu.native import NativeKernel
from moe_cluster.kernels.cpu.torch_step import try_forward
from moe_cluster.kernels.cpu.whole_step import WholeStep
from moe_cluster.layer import LayerWeights, Plan
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.programs import Programs
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.wire.steps import Collect, ShardResult, Step

Shards = Mapping[int, Sequence[Any]]  # The real rows of each token shard on this host, as a `Call` holds them.

_NO_SAMPLE = np.zeros(0, np.int32)


class Runner(Protocol):
    def start(self, step: Step, shards: Shards) -> Collect | None:
        """Begins a step. Returns None, having done nothing, if these rows are for another runner."""


class XlaRunner:
    """Runs a compiled program. It serves any mesh, and is the only runner that the profiler can see."""

    def __init__(
        self, weights: LayerWeights[jax.Array], sharding: Sharding, programs: Programs, paths: Mapping[int, Path]
    ) -> None:
        self._weights, self._sharding, self._programs, self._paths = weights, sharding, programs, paths
        self._alone = sharding.shape.devices == 1
        # A CPU may run two programs at once, and Gloo would then take one step's messages for the other's.
        self._in_turn = not self._alone and sharding.plan.platform == "cpu"

    def start(self, step: Step, shards: Shards) -> Collect:
        size = step.bucket // self._sharding.role.shards
        padded = {
            shard: [np.array([len(arrays[0])], np.int32), *(_pad(rows, size) for rows in arrays)]
            for shard, arrays in shards.items()
        }
        program = self._programs.get(step.layer, step.bucket, step.source, self._paths[step.bucket])
        # On one device, the program's own transfer is the quickest.
        output = program(self._weights, *(padded[0] if self._alone else self._on_mesh(padded)))
        if self._in_turn:
            jax.block_until_ready(output)
        pieces = {0: list(output)} if self._alone else self._answering(output)
        for arrays in pieces.values():  # All devices copy to the host at once, as soon as each has finished.
            for array in arrays:
                array.copy_to_host_async()
        return functools.partial(_collect, output.y, pieces, {shard: len(rows[0]) for shard, rows in shards.items()})

    def _on_mesh(self, shards: Shards) -> list[jax.Array]:
        def whole(which: int, like: np.ndarray) -> jax.Array:
            shape = (len(like) * self._sharding.role.shards, *like.shape[1:])
            by_first_row = {shard * len(like): arrays[which] for shard, arrays in shards.items()}
            return jax.make_array_from_callback(
                shape, self._sharding.tokens, lambda index: by_first_row[(index[0].start if index else 0) or 0]
            )

        return [whole(*numbered) for numbered in enumerate(next(iter(shards.values())))]

    def _answering(self, output: Sequence[jax.Array]) -> dict[int, list[jax.Array]]:
        """The output on each device that answers for a shard."""
        by_device, answering = zip(*(a.addressable_shards for a in output), strict=True), self._sharding.answering
        return {answering[p[0].device]: [s.data for s in p] for p in by_device if p[0].device in answering}


class WholeStepRunner:
    """Makes one native call, on a lone CPU device. XLA's dispatch would take as long as a token's work."""

    def __init__(self, native: WholeStep) -> None:
        self._native = native

    def start(self, step: Step, shards: Shards) -> Collect | None:
        if (done := self._native.run(step.source, shards[0])) is None:
            return None
        return {0: ShardResult(*done, _NO_SAMPLE)}.copy


class TorchRunner:
    """Makes the same call on torch tensors and torch's threads. It checks the tensors itself, and counts no load."""

    def __init__(self, native: WholeStep) -> None:
        self._native = native

    def start(self, step: Step, shards: Shards) -> Collect | None:
        if (y := try_forward(self._native, step.bucket, *shards[0])) is None:
            return None
        return {0: ShardResult(y, _NO_SAMPLE, _NO_SAMPLE)}.copy


def whole_step(weights: LayerWeights[jax.Array], plan: Plan) -> WholeStep | None:
    """None unless the layer is on one CPU device. A deterministic plan also gets none: it must compute in one way."""
    if not isinstance(plan.kernel, NativeKernel) or plan.mesh.size > 1 or plan.deterministic:
        return None
    return WholeStep(plan.spec, plan.kernel, jax.block_until_ready(weights)) if WholeStep.covers(plan.spec) else None


def _collect(y: jax.Array, pieces: Shards, counts: Mapping[int, int]) -> dict[int, ShardResult]:
    y.block_until_ready()  # A host with nothing to answer must still fail, or stall, with its peers.
    return {
        shard: ShardResult(np.asarray(rows)[: counts[shard]], np.asarray(pairs)[0], np.asarray(sample)[0])
        for shard, (rows, pairs, sample) in pieces.items()
    }


def _pad(rows: np.ndarray, size: int) -> np.ndarray:
    if len(rows) == size:
        return rows
    padded = np.zeros((size, rows.shape[1]), rows.dtype)
    padded[: len(rows)] = rows
    return padded
