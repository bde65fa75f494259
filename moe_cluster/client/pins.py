"""Which weights a client expects, and what it does when others answer."""

import logging
import math
import time

from moe_cluster.calls import Description

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0  # after a warning, since an update changes many layers in a row


class Pins:
    def __init__(self, pinned: bool) -> None:
        self.pinned = pinned
        self._digests: dict[int, str] = {}  # by layer: what is pinned, or else what answered last
        self._seen: set[tuple[int, str]] = set()
        self._warned_at = -math.inf

    def note(self, description: Description) -> None:
        """The first weights that are seen for a layer are the ones expected."""
        for info in description.layers:
            self._digests.setdefault(info.layer, info.weights_digest)

    def move_to(self, description: Description) -> None:
        self.pinned = True
        self._digests = self._digests | {info.layer: info.weights_digest for info in description.layers}

    def demanded(self, layer: int) -> str:
        return self._digests.get(layer, "") if self.pinned else ""

    def check(self, layer: int, digest: str) -> None:
        """Of a reply. The service itself refuses a pinned request that meets other weights."""
        expected = self._digests.setdefault(layer, digest)
        if digest != expected and not self.pinned:
            self._digests[layer] = digest
            is_new = (layer, digest) not in self._seen  # Two addresses may answer in turn.
            self._seen |= {(layer, expected), (layer, digest)}
            if is_new and (now := time.monotonic()) > self._warned_at + _QUIET_SECONDS:
                self._warned_at = now
                change = layer, expected, digest
                log.warning("the weights of layer %d have changed from %s to %s; pin=True would refuse them", *change)
