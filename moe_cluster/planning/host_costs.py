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
        serial=Cost(step=0.000411, request=0.000155, gigabyte=0.0184),
        total=Cost(step=0.000448, request=0.000245, gigabyte=0.484),
    ),
    fp8=RowCosts(
        serial=Cost(step=0.00055, request=0.000142, gigabyte=0.101),
        total=Cost(step=0.000654, request=0.000218, gigabyte=0.524),
    ),
    tls=RowCosts(
        serial=Cost(step=0.000426, request=0.0002, gigabyte=0.138),
        total=Cost(step=0.000388, request=0.000443, gigabyte=1.87),
    ),
    front_end=Cost(step=0, request=0.000476, gigabyte=1.02),
    sequencer={1: 0.0, 2: 0.00013, 4: 0.00024, 8: 0.0004, 16: 0.000647, 32: 0.000998, 64: 0.00174},
)
