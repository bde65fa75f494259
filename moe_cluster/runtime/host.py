"""One host's runtime. It holds the parts together, and picks the runner for each step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from moe_cluster.checkpoint import Model
from moe_cluster.checkpoint.digest import Hashes
from moe_cluster.kernels.cpu.whole_step import WholeStep
from moe_cluster.kernels.xla import XlaKernel
from moe_cluster.layer.weights import move_experts
from moe_cluster.planning.cost import Path
from moe_cluster.planning.sizing import buffer_bytes
from moe_cluster.runtime.memory import require_room
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.runtime.paths import rank_paths, unchecked_path
from moe_cluster.runtime.programs import Programs
from moe_cluster.runtime.resident import ResidentWeights
from moe_cluster.runtime.runners import Runner, WholeStepRunner, XlaRunner, whole_step, whole_step_sources
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.runtime.staging import Staging
from moe_cluster.runtime.swaps import Swaps
from moe_cluster.runtime.transfers import Transfers
from moe_cluster.runtime.warmup.fallback import settle_kernel
from moe_cluster.spec import SOURCES, Source
from moe_cluster.weights import LayerReader
from moe_cluster.wire.rows import ROW_DTYPES
from moe_cluster.wire.steps import Collect, ShardResult, Shards, Step


class Runtime:
    """Every host of a mesh must start the same steps in the same order."""

    def __init__(self, model: Model, options: RuntimeOptions, devices: Sequence[jax.Device] | None = None) -> None:
        self.model, self.options = model, options
        self.sharding = sharding = Sharding(model, options, jax.devices() if devices is None else devices)
        self.weights = ResidentWeights(sharding)
        self.programs = Programs(sharding)
        self._transfers = Transfers(sharding)
        # The path for each bucket. Warm-up replaces these with paths that it has checked and timed.
        self.paths = {bucket: unchecked_path(sharding.plan, options.choices, bucket) for bucket in sharding.buckets}
        self.tracing = False
        # By layer. The quickest runner comes first, and the last one is XLA's.
        self.runners: dict[int, list[Runner]] = {}
        self.whole_steps: dict[int, WholeStep] = {}  # for the layers that have one
        self._skips_exchange = options.choices.exchange == "auto"  # One that was asked for by name is used.
        self._swaps = Swaps(self.weights, options.move_seconds)
        self._staging: Staging | None = None

    def rank_paths(self, bucket: int) -> dict[Path, float]:
        """A path must suit every layer, and one that the xla kernel serves has the fewest."""
        plan = min(self.sharding.plans.values(), key=lambda plan: not isinstance(plan.kernel, XlaKernel))
        return rank_paths(plan, self.options.choices, bucket)

    def require_room(self, moves: bool) -> None:
        """For the weights and the largest step; and with `moves`, for one more layer, which a move builds."""
        sharding, bucket = self.sharding, self.sharding.buckets[-1]
        specs = {plan.spec for plan in sharding.plans.values()}
        buffers = max(buffer_bytes(spec, self.paths[bucket], sharding.shape, bucket) for spec in specs)
        spare = buffers + moves * max(self.weights.layer_bytes.values())
        devices = list(sharding.tokens.addressable_devices)
        require_room(self.weights.bytes_per_device, spare, devices, self.options.hosts_on_machine)

    def settle_kernel(self) -> None:
        """For a runtime that is not warmed up, before its first `load`. It may replace the plans' kernel."""
        if self.options.choices.allows_xla_kernel:
            settle_kernel(self.sharding, self.programs, self.paths)

    def load(self, layer: int, reader: LayerReader, placement: np.ndarray | None = None) -> None:
        self.weights.load(layer, reader, placement)
        self._make_runners(layer)

    def load_all(
        self, placements: Mapping[int, np.ndarray], through: Callable[[int, LayerReader], LayerReader] | None = None
    ) -> Iterator[tuple[int, Hashes]]:
        """Yields what was read of each layer. From a remote store, the next one's reads fill the link as one's end."""

        def load(layer: int) -> tuple[int, Hashes]:
            reader = self.model.reader(layer)
            self.load(layer, through(layer, reader) if through else reader, placements.get(layer))
            return layer, reader.hashes

        pool = ThreadPoolExecutor(2 if self.model.is_remote else 1)
        try:
            yield from pool.map(load, self.model.specs)
        finally:
            pool.shutdown(cancel_futures=True)

    def unload(self) -> None:
        for held in (self.whole_steps, self.runners, self.weights.layers):
            held.clear()

    def prepare(self, layer: int, placement: np.ndarray, version: int, model: Model | None = None) -> None:
        """Builds a layer under another placement, while steps run. The first step to name `version` swaps it in.

        `model` must have the weights that the layer has now. The default is the one that this runtime began with.
        """
        source, plan = model or self.model, self.sharding.plans[layer]
        self._swaps.prepare(layer, version, lambda old: move_experts(old, placement, source.reader(layer), plan))

    def stage(self, model: Model, layer: int) -> tuple[Hashes, bool]:
        """Reads a layer of new weights, while steps run. Returns its hashes, and whether all layers so far are kept."""
        staging = self._staging
        if staging is None or staging.model is not model:
            self._staging = staging = Staging(model, self.sharding, self.weights, self.options.hosts_on_machine)
        return self._swaps.in_time(layer, lambda: staging.read(layer)), staging.is_kept

    def discard(self) -> None:
        self._staging = None

    def commit(self, layers: Iterable[int]) -> None:
        """Swaps in these of the staged layers, one at a time, since a device has room for only one more."""
        staging, self._staging = self._staging, None
        for layer in layers:
            assert staging
            self.weights.layers[layer] = self.weights.layers[layer]._replace(weights=staging.layers.pop(layer)())
            self._make_runners(layer)

    def start(self, step: Step, shards: Shards) -> Collect:
        """Returns without waiting for the step. On several devices, XLA keeps the order of one thread's steps only."""
        if step.version > self._swaps.version:
            self._make_runners(self._swaps.swap(step.version))
        runners = self.runners[step.layer]
        is_quick = step.source in runners[0].sources and not self.tracing
        return runners[0 if is_quick else -1].start(step, shards)

    def run(self, step: Step, shards: Shards) -> dict[int, ShardResult]:
        return self.start(step, shards)()

    def compiled_dtypes(self, layer: int) -> Sequence[np.dtype | None]:
        """Of the rows for which a service compiles programs. A whole step casts its own."""
        is_whole = self.sharding.mesh.size == 1 and whole_step_sources(self.sharding.plans[layer]) == SOURCES
        return [None] if is_whole else ROW_DTYPES

    def runners_on(self, layer: int, source: Source, bucket: int, path: Path) -> list[Runner]:
        """The layer's runners as they would be if `path` served `bucket`."""
        weights = self.weights.layers[layer].weights
        quick = [runner for runner in self.runners[layer][:-1] if source in runner.sources]
        return [*quick, XlaRunner(weights, self._transfers, self.programs, {bucket: path})]

    def _make_runners(self, layer: int) -> None:
        weights, plan = self.weights.layers[layer].weights, self.sharding.plans[layer]
        runners: list[Runner] = [XlaRunner(weights, self._transfers, self.programs, self.paths)]
        if (plan.mesh.size == 1 or self._skips_exchange) and (native := whole_step(weights, plan)):
            self.whole_steps[layer] = native
            if plan.shape.data == 1:  # Load is counted for each copy of the experts, and a whole step uses only one.
                runners.insert(0, WholeStepRunner(native))
        self.runners[layer] = runners
