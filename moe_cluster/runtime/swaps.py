"""Replaces a layer while steps run. It is built beside the old one, and every host swaps it in at the same step."""

import threading
from collections.abc import Callable

from moe_cluster.errors import InternalError
from moe_cluster.layer.weights import Placed
from moe_cluster.runtime.resident import ResidentWeights


class Swaps:
    def __init__(self, weights: ResidentWeights) -> None:
        self.version = 0  # of the resident layers; each swap raises it
        self._weights = weights
        self._prepared: dict[int, tuple[int, Placed]] = {}  # by version; it never holds more than one
        self._preparing = threading.Lock()

    def prepare(self, layer: int, version: int, build: Callable[[Placed], Placed]) -> None:
        """`build` makes the new layer from the old one. Whatever was prepared before is freed first."""
        with self._preparing:
            self._prepared.clear()
            self._prepared[version] = layer, build(self._weights.layers[layer])

    def swap(self, version: int) -> int:
        """Makes the prepared layer the resident one, and returns its number."""
        if (prepared := self._prepared.pop(version, None)) is None:
            # Running on would send rows to slots where this host's peers expect other experts.
            raise InternalError(f"a step names version {version}, which this host has not prepared")
        layer, self._weights.layers[prepared[0]] = prepared
        self.version = version
        return layer
