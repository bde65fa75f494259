"""What the front-end needs of the hosts."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

import numpy as np

from moe_cluster.balancing.rebalancer import Movable
from moe_cluster.errors import UnavailableError
from moe_cluster.monitoring.profiling import Traceable
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.steps import Step, StepResult


class StepLost(UnavailableError):
    """Its hosts have gone. It is a `suspect` if they were running it then."""

    def __init__(self, reason: str, suspect: bool = True) -> None:
        super().__init__(reason)
        self.suspect = suspect


class Replica(Movable, Traceable, Protocol):
    def run(self, step: Step, arrays: Sequence[np.ndarray]) -> Awaitable[StepResult]:
        """Computes a step's real rows, or raises `StepLost`. Call it only while the replica is ready."""

    def status(self) -> pb.Replica:
        """The fields that come from its hosts are missing while these start."""
