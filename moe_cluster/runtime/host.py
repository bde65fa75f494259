"""One host's runtime. It holds the parts together, and picks the runner for each step."""

from collections.abc import Sequence

import jax
import numpy as np

from moe_cluster.checkpoint import Model
from moe_cluster.layer.weights import Placed, move_experts, shard_weights
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.runtime.paths import rank_paths, unchecked_path
from moe_cluster.runtime.programs import Programs
from moe_cluster.runtime.resident import ResidentWeights
from moe_cluster.runtime.runners import Runner, Shards, TorchRunner, WholeStepRunner, XlaRunner, whole_step
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.runtime.swaps import Swaps
from moe_cluster.runtime.warmup.fallback import settle_kernel
from moe_cluster.weights import LayerReader
from moe_cluster.wire.steps import Collect, ShardResult, Step


class Runtime:
    """Every host of a mesh must start the same steps in the same order."""

    def __init__(self, model: Model, options: RuntimeOptions, devices: Sequence[jax.Device] | None = None) -> None:
        self.model, self.options = model, options
        self.sharding = sharding = Sharding(model, options, jax.devices() if devices is None else devices)
        self.weights = ResidentWeights(sharding)
        self.programs = Programs(sharding)
        # The path for each bucket. Warm-up replaces these with paths that it has checked and timed.
        self.paths = {bucket: unchecked_path(sharding.plan, options.choices, bucket) for bucket in sharding.buckets}
        self.tracing = False
        # By layer. The quickest runner comes first, and the last one is XLA's, which takes any rows.
        self.runners: dict[int, list[Runner]] = {}
        self.torch_runners: dict[int, Runner] = {}
        self._swaps = Swaps(self.weights)

    def rank_paths(self, bucket: int) -> dict[Path, float]:
        return rank_paths(self.sharding.plan, self.options.choices, bucket)

    def settle_kernel(self) -> None:
        """Comes before the first `load`. It may replace the plans' kernel, if that was left to `auto`."""
        if self.options.choices.kernel == "auto":
            settle_kernel(self.sharding, self.programs, self.paths)

    def load(self, layer: int, reader: LayerReader, placement: np.ndarray | None = None) -> None:
        self.weights.load(layer, reader, placement)
        self._make_runners(layer)

    def unload(self) -> None:
        for held in (self.torch_runners, self.runners, self.weights.layers):
            held.clear()

    def prepare(self, layer: int, placement: np.ndarray, version: int, reader: LayerReader | None = None) -> None:
        """Builds a layer under another placement, while steps run. The first step to name `version` swaps it in.

        `reader` must give the weights that the layer has now. The default is the model that this runtime began with.
        """
        source, plan = reader or self.model.reader(layer), self.sharding.plans[layer]
        self._swaps.prepare(layer, version, lambda old: move_experts(old, placement, source, plan))

    def prepare_weights(self, layer: int, reader: LayerReader, version: int) -> None:
        """The same with other weights, under the placement that the layer has."""
        plan = self.sharding.plans[layer]

        def build(old: Placed) -> Placed:
            return Placed(jax.block_until_ready(shard_weights(reader, plan, old.placement)), old.placement)

        self._swaps.prepare(layer, version, build)

    def start(self, step: Step, shards: Shards) -> Collect:
        """Takes the real rows of each shard on this host. The result gives the answers, once they are ready."""
        if step.version > self._swaps.version:
            self._make_runners(self._swaps.swap(step.version))
        for runner in self.runners[step.layer][-1 if self.tracing else 0 :]:
            if collect := runner.start(step, shards):
                return collect
        raise AssertionError("XLA's runner takes any rows")

    def run(self, step: Step, shards: Shards) -> dict[int, ShardResult]:
        return self.start(step, shards)()

    def runners_on(self, layer: int, bucket: int, path: Path) -> list[Runner]:
        """The layer's runners as they would be if `path` served `bucket`."""
        weights = self.weights.layers[layer].weights
        return [*self.runners[layer][:-1], XlaRunner(weights, self.sharding, self.programs, {bucket: path})]

    def _make_runners(self, layer: int) -> None:
        weights = self.weights.layers[layer].weights
        runners: list[Runner] = [XlaRunner(weights, self.sharding, self.programs, self.paths)]
        if native := whole_step(weights, self.sharding.plans[layer]):
            runners.insert(0, WholeStepRunner(native))
            self.torch_runners[layer] = TorchRunner(native)
        self.runners[layer] = runners
