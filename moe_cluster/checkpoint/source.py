"""The files behind a model's layers, as they were when it was opened."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from moe_cluster.calls import Origin, TensorSample, router_fingerprint
from moe_cluster.checkpoint.adapter import WEIGHTS, Adapter
from moe_cluster.checkpoint.layout import Finder
from moe_cluster.checkpoint.merging import Changes, MergedTensors
from moe_cluster.checkpoint.origin import sample_router, sample_tensors
from moe_cluster.checkpoint.readers import CheckpointReader
from moe_cluster.checkpoint.sample import sample_experts
from moe_cluster.checkpoint.seal import File, Seal, SealedReader, names
from moe_cluster.checkpoint.survival import surviving_share
from moe_cluster.spec import LayerSpec
from moe_cluster.weights import LayerReader

log = logging.getLogger(__name__)

_SAMPLERS = 32
_SLOW_SECONDS = 0.02  # spent waiting for one layer's sample
_LITTLE = 0.9  # of an adapter, that survives its rounding


class LayerSample(NamedTuple):
    experts: str  # as `LayerInfo.checkpoint_digest`
    router_fingerprint: str  # with the adapter
    router: TensorSample  # without it


class Source:
    def __init__(
        self, finder: Finder, specs: Mapping[int, LayerSpec], adapter: Adapter | None, changes: Mapping[int, Changes]
    ) -> None:
        self.adapter = adapter
        self._finder = finder
        self._specs = specs
        self._changes = {layer: own for layer, own in changes.items() if own}
        self._origin: Origin | None = None
        self._adapter_seal = Seal([File(adapter.tensors, WEIGHTS)], adapter.digest) if adapter else None
        self._adapter_digest = self._adapter_seal.sample() if self._adapter_seal else ""
        files = {layer: [File(finder.tensors, name) for name in finder.files([layer])] for layer in specs}
        self._seals = {layer: Seal(files[layer], partial(self._take_sample, layer)) for layer in specs}
        # Now, so that every host is sent the samples to check its own copy of the files against.
        self.sample_all(layer for layer, seal in self._seals.items() if seal.needs_sample)

    def reader(self, layer: int) -> CheckpointReader:
        """Of the files as they are now."""
        reader = self._without_adapter(layer)
        if self.adapter is None or layer not in self._changes:
            return reader
        return replace(reader, tensors=MergedTensors(reader.tensors, self.adapter.tensors, self._changes[layer]))

    def sealed_reader(self, layer: int) -> LayerReader:
        reader: LayerReader = self.reader(layer)
        for seal in self._seals_of(layer):
            seal.recheck_uncertain()
            reader = SealedReader(reader, seal)
        return reader

    def where(self, layer: int) -> str:
        return names([file for seal in self._seals_of(layer) for file in seal.files])

    def sample(self, layer: int) -> LayerSample:
        return self._seals[layer].sample()

    def sample_all(self, layers: Iterable[int]) -> None:
        """Threads hide a slow store's waits, but triple the time on a quick one."""
        left = iter(layers)
        for layer in left:
            waited = time.perf_counter() - time.thread_time()
            self.sample(layer)
            if time.perf_counter() - time.thread_time() - waited > _SLOW_SECONDS:
                with ThreadPoolExecutor(_SAMPLERS) as pool:
                    list(pool.map(self.sample, left))

    def origin(self, moe_layers: Sequence[int]) -> Origin:
        if self._origin is None:
            self.sample_all(self._specs)
            tensors, adapter = self._finder.tensors, self.adapter
            self._origin = Origin(
                *tensors.store.pinned,
                adapter=adapter.tensors.store.pinned[0] if adapter else "",
                adapter_digest=self._adapter_digest,
                engine_needs_adapter=bool(adapter and adapter.is_for_engines_too),
                samples=(*sample_tensors(tensors, moe_layers), *(self.sample(layer).router for layer in self._specs)),
            )
        return self._origin

    def report_adapter(self) -> None:
        """Says how much of the adapter is left in the experts as they are served."""
        changed = ((self._without_adapter(layer), self.reader(layer), own) for layer, own in self._changes.items())
        share = surviving_share(changed)
        if share is None:
            return
        is_little = share < _LITTLE
        remedy = "; --dtype float32, without --quantize, keeps all of it" if is_little else ""
        level = logging.WARNING if is_little else logging.INFO
        log.log(level, "%.0f%% of the adapter's change to the experts survives their rounding%s", 100 * share, remedy)

    def _seals_of(self, layer: int) -> list[Seal]:
        seals: list[Seal | None] = [self._seals[layer], self._adapter_seal if layer in self._changes else None]
        return [seal for seal in seals if seal]

    def _without_adapter(self, layer: int) -> CheckpointReader:
        spec = self._specs[layer]
        return CheckpointReader(self._finder.tensors, self._finder.layer(layer, spec), spec)

    def _take_sample(self, layer: int) -> LayerSample:
        plain = self._without_adapter(layer)
        experts = sample_experts(plain, bool(self._finder.names.transposed))
        router = served = plain.router().weight.T
        if layer in self._changes:
            experts += f":{self._adapter_digest}"
            served = self.reader(layer).router().weight.T
        # Where the client routes, by weights of another kind, the router here is all zeros.
        is_absent = plain.spec.routing.by_client and not served.any()
        return LayerSample(experts, "" if is_absent else router_fingerprint(served), sample_router(layer, router))
