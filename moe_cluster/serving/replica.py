"""What the front-end needs of the hosts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from moe_cluster.spec import MeshShape
from moe_cluster.steps import Step


@dataclass(frozen=True, eq=False)
class Geometry:
    """Fixed for the life of a service, whichever gang runs it."""

    mesh: MeshShape
    buckets: tuple[int, ...]
    expert_shards: int  # 1 if every device holds every expert
    slot_of_expert: np.ndarray


class Replica(Protocol):
    async def run(self, step: Step, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """From the step's real rows to `y[tokens, hidden]` and `load[shards, slots]`, or `UnavailableError`."""

    def status(self) -> dict[str, Any]:
        """The fields of a `Replica` message."""
