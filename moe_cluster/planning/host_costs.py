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
        serial=Cost(step=0.00041, request=0.000112, gigabyte=0.0429),
        total=Cost(step=0.000461, request=0.00017, gigabyte=0.49),
    ),
    fp8=RowCosts(
        serial=Cost(step=0.000512, request=0.000139, gigabyte=0.0908),
        total=Cost(step=0.000552, request=0.000209, gigabyte=0.485),
    ),
    tls=RowCosts(
        serial=Cost(step=0.000409, request=0.00018, gigabyte=0.179),
        total=Cost(step=0.000399, request=0.000431, gigabyte=1.82),
    ),
    front_end=Cost(step=0, request=0.000347, gigabyte=1.09),
    sequencer={1: 0.0, 2: 7.62e-05, 4: 0.000203, 8: 0.000328, 16: 0.000659, 32: 0.000891, 64: 0.00164},
)
