"""What it costs a host to move rows. `MEASURED` is the one place where the planner learns that."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Cost(NamedTuple):
    """Processor seconds for each."""

    step: float
    request: float
    gigabyte: float  # of rows that are taken in, while as many are sent back

    def of(self, requests: float, size: float) -> float:
        """One step, with `size` bytes."""
        return self.step + requests * self.request + size / 1e9 * self.gigabyte


class RowCosts(NamedTuple):
    serial: Cost  # what happens one at a time: on the busiest thread or under the GIL, whichever is more
    total: Cost  # on all Python threads


class HostCosts(NamedTuple):
    plain: RowCosts
    fp8: RowCosts
    tls: RowCosts
    front_end: Cost  # to relay the rows of plain gRPC
    sequencer: Mapping[int, float]  # by the number of hosts: what ordering a step adds to rank 0's serial time

    def sequencer_seconds(self, hosts: int) -> float:
        """Rank 0 speaks with four other hosts at most, so the largest gang that was measured stands for any larger."""
        return float(np.interp(hosts, list(self.sequencer), list(self.sequencer.values())))


# As `python -m benchmarks.feeding --record` prints it.
MEASURED = HostCosts(
    plain=RowCosts(
        serial=Cost(step=0.000393, request=0.000111, gigabyte=0.103),
        total=Cost(step=0.000399, request=0.000186, gigabyte=0.527),
    ),
    fp8=RowCosts(
        serial=Cost(step=0.00044, request=0.000133, gigabyte=0.0841),
        total=Cost(step=0.000526, request=0.000181, gigabyte=0.569),
    ),
    tls=RowCosts(
        serial=Cost(step=0.000396, request=0.000194, gigabyte=0.163),
        total=Cost(step=0.000351, request=0.000443, gigabyte=1.77),
    ),
    front_end=Cost(step=0, request=0.000387, gigabyte=1.15),
    sequencer={1: 0.0, 2: 6.89e-05, 4: 0.000205, 8: 0.000343, 16: 0.000595, 32: 0.000899, 64: 0.00174},
)
