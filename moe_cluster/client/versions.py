"""Which weights a client expects, and what it does when others answer."""

import logging
from collections.abc import Mapping

from moe_cluster.calls import Description, digest_model

log = logging.getLogger(__name__)


class Versions:
    """Any thread may read it. Its mappings are replaced, and never changed."""

    def __init__(self, pinned: bool) -> None:
        self.pinned = pinned
        self.pinned_digest = ""  # of all the pinned layers
        self.agreed: Mapping[str, int] = {}  # by address: versions that have been seen to be of one model
        self._digests: Mapping[int, str] = {}  # by layer, if pinned

    def demanded(self, layer: int) -> str:
        return self._digests.get(layer, "")

    def note(self, whole: Description) -> None:
        """The first weights that a pinned client sees for a layer are the ones that it expects."""
        if self.pinned:
            self._pin({info.layer: info.weights_digest for info in whole.layers} | dict(self._digests))

    def move_to(self, whole: Description) -> None:
        self.pinned = True
        self._pin({**self._digests, **{info.layer: info.weights_digest for info in whole.layers}})

    def agree(self, versions: Mapping[str, int]) -> None:
        before, self.agreed = self.agreed, {**self.agreed, **versions}
        changed = [address for address in versions if before.get(address, versions[address]) != versions[address]]
        if changed and not self.pinned:
            change = ", ".join(changed), before[changed[0]], versions[changed[0]]
            log.warning("the model at %s has changed, from digest %08x to %08x; pin=True would refuse that", *change)

    def _pin(self, digests: Mapping[int, str]) -> None:
        self._digests = digests
        self.pinned_digest = digest_model(digests)
