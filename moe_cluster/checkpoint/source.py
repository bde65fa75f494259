"""The files behind a model's layers, as they were when it was opened."""

import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from moe_cluster.checkpoint.adapter import WEIGHTS, Adapter
from moe_cluster.checkpoint.digest import Digests, digest_layer
from moe_cluster.checkpoint.layout import Finder
from moe_cluster.checkpoint.merging import Changes, MergedTensors
from moe_cluster.checkpoint.readers import CheckpointReader
from moe_cluster.checkpoint.seal import File, Seal, SealedReader, hash_small_files
from moe_cluster.spec import LayerSpec
from moe_cluster.weights import LayerReader

_SAMPLERS = 32
_SLOW_SECONDS = 0.02  # spent waiting for one layer's sample


class Source:
    def __init__(self, finder: Finder, specs: Mapping[int, LayerSpec], adapter: Adapter | None = None) -> None:
        self._finder, self._specs, self.adapter = finder, specs, adapter
        files = {layer: [File(finder.tensors, name) for name in finder.files([layer])] for layer in specs}
        hashes = hash_small_files(list({file for some in files.values() for file in some}))
        self._changes: dict[int, Changes] = {}  # of the layers that the adapter touches
        if adapter:
            hashes |= hash_small_files([own := File(adapter.tensors, WEIGHTS)])
            for layer, spec in specs.items():
                if changes := adapter.changes(finder.tensors, finder.names, layer, self._unsealed(layer).stored, spec):
                    self._changes[layer] = changes
                    files[layer].append(own)
        self._seals = {layer: Seal(files[layer], hashes, partial(self._digest, layer)) for layer in specs}
        # Now, so that every host is sent the samples to check its own copy of the files against.
        self.sample(layer for layer, seal in self._seals.items() if seal.needs_sample)

    def reader(self, layer: int) -> LayerReader:
        self._seals[layer].recheck_uncertain()
        return SealedReader(self._merged(layer), self._seals[layer])

    def digests(self, layer: int) -> Digests:
        return self._seals[layer].digests()

    def sample(self, layers: Iterable[int]) -> None:
        """Works out the layers' digests. Threads hide a slow store's waits, but triple the time on a quick one."""
        left = iter(layers)
        for layer in left:
            waited = time.perf_counter() - time.thread_time()
            self.digests(layer)
            if time.perf_counter() - time.thread_time() - waited > _SLOW_SECONDS:
                with ThreadPoolExecutor(_SAMPLERS) as pool:
                    list(pool.map(self.digests, left))

    def proves_same(self, other: "Source", layer: int) -> bool:
        if self._changes.get(layer) != other._changes.get(layer):
            return False
        ours, theirs = self._seals[layer].proofs(), other._seals[layer].proofs()
        if len(ours) != len(theirs) or not all(a & b for a, b in zip(ours, theirs, strict=True)):
            return False
        # The config says how to read the same bytes: which tensors, and what one scale covers.
        return self._unsealed(layer).stored == other._unsealed(layer).stored

    def _unsealed(self, layer: int) -> CheckpointReader:
        spec = self._specs[layer]
        return CheckpointReader(self._finder.tensors, self._finder.layer(layer, spec), spec)

    def _merged(self, layer: int) -> CheckpointReader:
        reader = self._unsealed(layer)
        if self.adapter is None or layer not in self._changes:
            return reader
        return replace(reader, tensors=MergedTensors(reader.tensors, self.adapter.tensors, self._changes[layer]))

    def _digest(self, layer: int) -> Digests:
        transposed = bool(self._finder.names.transposed)
        stored = digest_layer(self._unsealed(layer), transposed)
        if self.adapter is None or layer not in self._changes:
            return stored
        merged = digest_layer(self._merged(layer), transposed)
        return Digests(merged.weights, f"{stored.checkpoint}:{self.adapter.digest(layer)}")
