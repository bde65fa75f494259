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
        serial=Cost(step=0.000355, request=0.000136, gigabyte=0.0643),
        total=Cost(step=0.000413, request=0.00019, gigabyte=0.507),
    ),
    fp8=RowCosts(
        serial=Cost(step=0.00043, request=0.000121, gigabyte=0.131),
        total=Cost(step=0.000509, request=0.000176, gigabyte=0.587),
    ),
    tls=RowCosts(
        serial=Cost(step=0.000348, request=0.000175, gigabyte=0.175),
        total=Cost(step=0.000328, request=0.00036, gigabyte=1.87),
    ),
    front_end=Cost(step=0, request=0.000338, gigabyte=1.11),
    sequencer={1: 0.0, 2: 8.46e-05, 4: 0.000219, 8: 0.000372, 16: 0.000527, 32: 0.00101, 64: 0.00162},
)
