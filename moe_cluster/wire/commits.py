"""The order of a commit. A client follows it for several front-ends, and a front-end for itself alone."""

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol

from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.passes import LONGEST_WAIT_SECONDS, any_under_way


class Staged(Protocol):
    """A front-end whose hosts have read and checked the new weights."""

    async def hold(self) -> pb.Passes:
        """Makes new passes wait, and says which are under way."""

    async def swap(self) -> None:
        """Makes all calls wait, and replaces the weights."""

    async def release(self) -> None: ...


async def commit(members: Sequence[Staged]) -> None:
    """None is released until all have swapped, since a pass may go from one to another."""
    began = time.monotonic()
    while any_under_way(await asyncio.gather(*(member.hold() for member in members))):
        waited = time.monotonic() - began
        if waited > LONGEST_WAIT_SECONDS:
            break
        await asyncio.sleep(min(waited / 10, 0.05))
    await asyncio.gather(*(member.swap() for member in members))
    await asyncio.gather(*(member.release() for member in members))
