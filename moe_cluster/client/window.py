"""Holds a client's requests back, so that those in flight stay within what a service allows one client."""

import asyncio
import math
import time
from collections import OrderedDict

from moe_cluster.calls import Limits
from moe_cluster.wire.direct import OVERLOAD_SECONDS


class SendWindow:
    """Lives in one event loop. Two keep well under the limits, since a reply still counts just after it is read."""

    def __init__(self) -> None:
        self.limits = Limits()
        self._requests = 0
        self._bytes = 0
        self._waiting: OrderedDict[asyncio.Future[None], tuple[int, float]] = OrderedDict()  # size and deadline
        self._overloaded_until = -math.inf

    async def enter(self, size: int, deadline: float) -> None:
        """Once this has returned, `leave` must follow."""
        if not self._waiting and self._fits(size):
            return self._count(size)
        admitted = asyncio.get_running_loop().create_future()
        self._waiting[admitted] = size, deadline
        try:
            return await admitted
        except asyncio.CancelledError:
            if time.monotonic() > deadline - 0.01:
                self._overloaded_until = time.monotonic() + OVERLOAD_SECONDS
            if admitted.cancelled():
                self._waiting.pop(admitted, None)
                self._admit()
            else:
                self.leave(size)
            raise

    def leave(self, size: int) -> None:
        self._requests -= 1
        self._bytes -= size
        self._admit()

    def _admit(self) -> None:
        """In order of arrival, unless the client is overloaded."""
        while self._waiting and self._fits(0):
            if time.monotonic() < self._overloaded_until:
                admitted, (size, _) = max(self._waiting.items(), key=lambda item: item[1][1])
            else:
                admitted, (size, _) = next(iter(self._waiting.items()))
            if not self._fits(size):
                return
            del self._waiting[admitted]
            if not admitted.cancelled():
                self._count(size)
                admitted.set_result(None)

    def _fits(self, size: int) -> bool:
        has_room = self._bytes + size <= self.limits.max_queued_bytes // 6
        return not self._requests or (has_room and self._requests < self.limits.max_client_requests // 4)

    def _count(self, size: int) -> None:
        self._requests += 1
        self._bytes += size
