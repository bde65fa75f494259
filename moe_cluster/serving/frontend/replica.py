"""What the front-end needs of whoever keeps a gang of hosts running."""

from typing import NamedTuple, Protocol

from moe_cluster.balancing.rebalancer import Movable
from moe_cluster.calls import LayerInfo
from moe_cluster.checkpoint import Model
from moe_cluster.monitoring.profiling import Traceable
from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.wire import moe_pb2 as pb


class Origin(NamedTuple):
    """Where a layer's weights come from. During an update, layers differ in this."""

    model: Model
    info: LayerInfo


class Replica(Movable, Traceable, Protocol):
    origins: dict[int, Origin]  # by layer

    @property
    def link(self) -> GangLink | None:
        """To its hosts, while they are ready."""

    async def replace(self, origin: Origin, unchanged: bool) -> None:
        """Returns once it serves these weights or, if its hosts are down, once the next ones will."""

    def status(self) -> pb.Replica:
        """The fields that come from its hosts are missing while these start."""
