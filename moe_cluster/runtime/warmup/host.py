"""One host's side of warm-up: loading, compiling, checking programs against the probe, and timing them.

The front-end names these methods when it calls its hosts, so this module imports no JAX.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moe_cluster.errors import one_line
from moe_cluster.planning.cost import Path
from moe_cluster.planning.layout import usable_cores
from moe_cluster.runtime.warmup import probe
from moe_cluster.spec import SOURCES, Source
from moe_cluster.weights import LayerReader
from moe_cluster.wire.steps import Step, shard_rows

if TYPE_CHECKING:
    from moe_cluster.checkpoint.digest import Hashes
    from moe_cluster.layer import Plan
    from moe_cluster.runtime.host import Runtime


class Program(NamedTuple):
    bucket: int
    source: Source
    path: Path


@dataclass(frozen=True)
class Candidates:
    """What there is to choose from. Every host finds the same."""

    paths: dict[int, dict[Path, float]]  # by bucket: each path's estimated time over the best one's, best first
    tolerances: dict[int, float]  # of a row's error, for each layer that is probed
    key: str  # It names everything that a timing depends on, and so the file that keeps the timings.
    replaceable_kernel: str  # one for which the xla kernel may stand in, or ""


class Warmup:
    """Every host must make the same calls in the same order."""

    def __init__(self, runtime: Runtime, placements: Mapping[int, np.ndarray]) -> None:
        self.hashes: dict[int, Hashes] = {}  # of what this host has read, by layer
        self.progress = (0, 0)  # how much of the running stage is done, and its total
        self._runtime, self._sharding, self._placements = runtime, runtime.sharding, placements
        self._probes: dict[int, probe.Probe] = {}
        plans = self._sharding.plans
        self._timed_layers = itertools.cycle([layer for layer in plans if plans[layer] is self._sharding.plan])

    def candidates(self) -> Candidates:
        sharding, plan = self._sharding, self._sharding.plan
        devices = [(d.device_kind, d.process_index, getattr(d, "coords", None)) for d in plan.mesh.devices.flat]
        versions = version("moe-cluster"), version("jax"), plan.mesh.devices.flat[0].client.platform_version
        paths = {bucket: self._runtime.rank_paths(bucket) for bucket in sharding.buckets}
        key = repr((versions, devices, sharding.shape, plan.spec, plan.kernel, [list(p) for p in paths.values()]))
        key += f" with {plan.num_slots} slots" if plan.has_copies else ""
        key += " in FP8" if plan.fp8_dispatch else ""
        tolerances = {layer: _tolerance(sharding.plans[layer]) for layer in sharding.distinct_layers}
        kernels = [one.kernel.name for one in sharding.plans.values() if one.kernel.name != "xla"]
        is_replaceable = kernels and self._runtime.options.choices.allows_xla_kernel
        return Candidates(paths, tolerances, key, kernels[0] if is_replaceable else "")

    def load(self, with_probe: bool) -> dict[int, probe.Contributions]:
        """Returns this host's parts of the probe's answer, for one layer of each kind."""
        model = self._runtime.model

        def through(layer: int, reader: LayerReader) -> LayerReader:
            if with_probe and layer in self._sharding.distinct_layers:
                reader = self._probes[layer] = probe.Probe(reader, model.specs[layer], self._sharding.plan.fp8_dispatch)
            return reader

        self.progress = 0, len(model.specs)
        for done, (layer, hashes) in enumerate(self._runtime.load_all(self._placements, through), start=1):
            self.hashes[layer] = hashes
            self.progress = done, len(model.specs)
        self.progress = (0, 0)
        return {layer: found.parts for layer, found in self._probes.items()}

    def compile(self, programs: Sequence[Program]) -> str | None:
        """Returns the compiler's complaint, if it has one. That harms no host, and needs no weights."""
        runtime = self._runtime
        work = [(layer, program) for layer in self._sharding.distinct_layers for program in programs]

        def compile_one(layer: int, program: Program) -> None:
            for dtype in runtime.compiled_dtypes(layer):
                runtime.programs.get(layer, *program, dtype)

        try:
            with ThreadPoolExecutor(min(8, usable_cores())) as pool:
                for done, _ in enumerate(pool.map(lambda job: compile_one(*job), work), start=1):
                    self.progress = done, len(work)
        except Exception as error:  # Lowering, Mosaic and XLA each raise kinds of their own.
            return f"{type(error).__name__}: {one_line(error)[:400]}"
        finally:
            self.progress = (0, 0)
        return None

    def check(self, program: Program, expected: Mapping[int, probe.Expected]) -> dict[int, float]:
        """Returns each layer's worst row error on this host, with the probe's tokens repeated to fill the bucket."""
        (bucket, source, path), role = program, self._sharding.role
        worst = dict.fromkeys(expected, 0.0)
        # Repeats skew the routing, so the exchange's extra rounds run too. The interpreter could not afford them.
        count = min(bucket, probe.TOKENS) if self._sharding.plan.interpreted else bucket
        tokens = {s: np.arange(bucket)[shard_rows(count, bucket // role.shards, s)] % probe.TOKENS for s in role.needs}
        for layer, answer in expected.items():
            if source not in self._probes[layer].inputs:
                continue
            inputs = self._probes[layer].inputs[source]
            shards = {shard: [[array[rows] for array in inputs]] for shard, rows in tokens.items()}
            for runner in self._runtime.runners_on(layer, source, bucket, path):
                results = runner.start(Step(layer, source, bucket), shards)()
                errors = [answer.error(source, tokens[shard], own.y) for shard, own in results.items()]
                worst[layer] = max([worst[layer], *errors])
        return worst

    def time(self, bucket: int, path: Path) -> float:
        """Returns the median seconds of a full step. It moves through the layers, as traffic does."""
        role, spec, seconds = self._sharding.role, self._sharding.plan.spec, []
        shape = bucket // role.shards, spec.hidden
        shards = {s: [np.random.default_rng(s).standard_normal(shape).astype(spec.dtype)] for s in role.needs}
        source: Source = "topk" if spec.routing.by_client else "router"
        for shard, arrays in shards.items() if source == "topk" else ():
            keys = np.random.default_rng(shard).random((shape[0], spec.num_experts), np.float32)
            arrays += np.argsort(keys)[:, : spec.routing.top_k].astype(np.int32), keys[:, : spec.routing.top_k].copy()
        for layer in itertools.islice(self._timed_layers, 3):
            started, xla = time.perf_counter(), self._runtime.runners_on(layer, source, bucket, path)[-1]
            xla.start(Step(layer, source, bucket), {shard: [arrays] for shard, arrays in shards.items()})()
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds)

    def adopt(self, paths: Mapping[int, Path]) -> None:
        """Serves with these paths from now on. Each program runs once, so that no request pays for a first run."""
        sharding = self._sharding
        self._runtime.paths.update(paths)
        for layer, source, bucket in itertools.product(sharding.distinct_layers, SOURCES, paths):
            for dtype in self._runtime.compiled_dtypes(layer) if source == "topk" else [None]:
                self._runtime.runners[layer][-1].start(Step(layer, source, bucket, dtype=dtype), {})()


def _tolerance(plan: Plan) -> float:
    """`--activations` leaves out the layers whose weights do not allow it, and those get the strict check."""
    return probe.TOLERANCE[getattr(plan.kernel, "activations", None) or plan.spec.dtype]
