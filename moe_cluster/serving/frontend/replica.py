"""What the front-end needs of whoever keeps a gang of hosts running."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from moe_cluster.balancing.rebalancer import Movable
from moe_cluster.checkpoint import Model
from moe_cluster.checkpoint.digest import Hashes
from moe_cluster.monitoring.profiling import Traceable
from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.wire import moe_pb2 as pb


class Replica(Movable, Traceable, Protocol):
    changing: asyncio.Lock  # No expert moves while this is held.
    load_error: str  # why its last hosts could not read their weights; empty if they could

    @property
    def link(self) -> GangLink | None:
        """To its hosts, while they are ready."""

    async def stage(self, model: Model, layer: int) -> Sequence[Hashes]:
        """What each host has read of the layer. Raises `UnavailableError` if they are lost, or are not ready."""

    async def discard(self) -> None:
        """Frees what has been staged."""

    async def commit(self, version: Model) -> None:
        """From this call on, it serves no other version. Hosts that have staged it swap it in, and others restart.

        No call may be in a step meanwhile.
        """

    def restart(self, reason: str) -> None:
        """Ends its hosts, and starts others."""

    def status(self) -> pb.Replica:
        """The fields that come from its hosts are missing while these start."""
