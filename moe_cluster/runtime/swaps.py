"""Moves a layer's experts while steps run. It is built beside the old one, and all hosts swap it in at one step."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from moe_cluster.errors import ClusterError, InternalError
from moe_cluster.layer.weights import Placed
from moe_cluster.runtime.resident import ResidentWeights

T = TypeVar("T")


class Swaps:
    def __init__(self, weights: ResidentWeights, seconds: float | None) -> None:
        self.version = 0  # of the resident layers; each swap raises it
        self._weights, self._seconds = weights, seconds
        self._prepared: dict[int, tuple[int, Placed]] = {}  # by version; it never holds more than one
        self._preparing = threading.Lock()
        self._worker: threading.Thread | None = None

    def prepare(self, layer: int, version: int, build: Callable[[Placed], Placed]) -> None:
        """`build` makes the new layer from the old one."""
        self._prepared[version] = layer, self.in_time(layer, lambda: build(self._weights.layers[layer]))

    def in_time(self, layer: int, read: Callable[[], T]) -> T:
        """Reads one layer. Whatever was prepared before is freed first.

        A read that hangs cannot be interrupted, so it has a thread of its own. What that builds too late is dropped.
        """
        built: Future[T] = Future()

        def work() -> None:
            try:
                built.set_result(read())
            except Exception as error:
                built.set_exception(error)

        with self._preparing:
            self._prepared.clear()
            if self._worker and self._worker.is_alive():  # There is room for only one more layer.
                raise ClusterError(
                    "a host is still reading a layer for an earlier move or update; try again once its store answers"
                )
            self._worker = threading.Thread(target=work, daemon=True)
            self._worker.start()
            self._worker.join(self._seconds)
            if not built.done():
                remedy = "it is served as it was. Check the weights' store, or raise --start-timeout"
                raise ClusterError(f"a host did not read layer {layer} within {self._seconds:g} s, so {remedy}")
            return built.result()

    def swap(self, version: int) -> int:
        """Makes the prepared layer the resident one, and returns its number."""
        if (prepared := self._prepared.pop(version, None)) is None:
            # Running on would send rows to slots where this host's peers expect other experts.
            raise InternalError(f"a step names version {version}, which this host has not prepared")
        layer, self._weights.layers[prepared[0]] = prepared
        self.version = version
        return layer
