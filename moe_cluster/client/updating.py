"""Updates every front-end behind a client's addresses, all together or none."""

import asyncio
import queue
import socket
from collections.abc import Callable
from dataclasses import replace

from moe_cluster.client.attempts import Attempts
from moe_cluster.client.grpc_link import GrpcChannel
from moe_cluster.client.settings import Dialing, host_of, is_dns_name
from moe_cluster.errors import CancelledError, DeadlineExceededError, Error, UnavailableError
from moe_cluster.wire import commits
from moe_cluster.wire import moe_pb2 as pb

Tell = Callable[[pb.UpdateProgress], object]

_REACH_SECONDS = 10.0


async def update_all(dialing: Dialing, request: pb.UpdateRequest, attempts: Attempts, tell: Tell) -> None:
    """Nothing is tried again: an address that is down would hold the others' new weights in memory meanwhile."""
    dialings = await asyncio.gather(*(_front_ends(address, dialing) for address in dialing.addresses))
    channels = [GrpcChannel(*one) for one in {a: d for found in dialings for a, d in found.items()}.items()]
    members: list[_Member] = []
    try:
        await asyncio.gather(*map(_require_reachable, channels))
        if len(channels) == 1:
            await channels[0].call("Update", request, attempts.left(), tell)
            return
        members += [_Member(channel, attempts.left(), tell) for channel in channels]
        await asyncio.gather(*(member.step(pb.UpdateStep(stage=request)) for member in members))
        await commits.commit(members)
        await asyncio.gather(*(member.end() for member in members))
    finally:
        for member in members:
            member.abandon()
        for channel in channels:
            channel.close()


class _Member:
    """One front-end, on a stream of its own."""

    def __init__(self, channel: GrpcChannel, timeout: float, tell: Tell) -> None:
        self._address = channel.address
        self._tell = tell
        self._steps: queue.SimpleQueue[pb.UpdateStep | None] = queue.SimpleQueue()
        self._replies: asyncio.Queue[pb.UpdateStepReply | None] = asyncio.Queue()
        self._is_decided = False
        steps = iter(self._steps.get, None)
        self._call = asyncio.create_task(channel.call("UpdateJointly", steps, timeout, self._receive))
        self._call.add_done_callback(lambda _: self._replies.put_nowait(None))

    async def hold(self) -> pb.Passes:
        return (await self.step(pb.UpdateStep(hold=True))).passes

    async def swap(self) -> None:
        self._is_decided = True
        await self.step(pb.UpdateStep(swap=True))

    async def release(self) -> None:
        await self.step(pb.UpdateStep(release=True))

    async def step(self, step: pb.UpdateStep) -> pb.UpdateStepReply:
        self._steps.put(step)
        reply = await self._replies.get()
        if reply is None:
            await self.end()
            raise CancelledError(f"{self._address} ended the update early")
        return reply

    async def end(self) -> None:
        self._steps.put(None)
        try:
            await self._call
        except Error as error:
            others = "the others have the new weights: run it again" if self._is_decided else "no other was changed"
            where = "" if str(error).startswith(self._address) else f"{self._address}: "
            error.args = (f"{where}{error}; {others}",)
            raise

    def abandon(self) -> None:
        self._steps.put(None)
        self._call.cancel()
        self._call.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _receive(self, reply: pb.UpdateStepReply) -> None:
        if reply.HasField("progress"):
            self._tell(reply.progress)
        else:
            self._replies.put_nowait(reply)


async def _front_ends(address: str, dialing: Dialing) -> dict[str, Dialing]:
    """A DNS name may stand for several. Their certificates are still checked against that name."""
    if not is_dns_name(address):
        return {address: dialing}
    host, port = host_of(address), address.rpartition(":")[2]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:  # gRPC says what is wrong, unless it is a proxy that knows the name.
        return {address: dialing}
    ips = {ip for family, *_, (ip, *_) in found if family == socket.AF_INET} or {f"[{ip}]" for *_, (ip, *_) in found}
    if len(ips) == 1:
        return {address: dialing}
    by_name = replace(dialing, server_name=dialing.server_name or (host if dialing.pems else None))
    return {f"{ip}:{port}": by_name for ip in sorted(ips, key=str)}


async def _require_reachable(channel: GrpcChannel) -> None:
    try:
        await channel.call("Describe", pb.DescribeRequest(), _REACH_SECONDS)
    except (UnavailableError, DeadlineExceededError) as error:
        where = "" if str(error).startswith(channel.address) else f"{channel.address}: "
        raise UnavailableError(f"{where}{error}; an update needs every front-end, so none was changed") from None
