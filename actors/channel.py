"""The step channel: one ZeroMQ connection from the front-end to each host, carrying raw bytes.

    to a host:  header, then each array of each shard that it needs
    from it:    header, then y and the slot load of each shard that it answers for

The front-end names itself by its gang's random key. A host hears no one else, an earlier generation included.
"""

import asyncio
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zmq

from moe_cluster.errors import UnavailableError
from moe_cluster.spec import SOURCES, Source
from moe_cluster.steps import HostRole, ShardResult, Step, join_results

_STEP = struct.Struct("<QiBII")  # number, layer, source, bucket, tokens
_DONE = struct.Struct("<QI")  # number, programs compiled so far

RowLayouts = Mapping[Source, Sequence[tuple[int, np.dtype]]]


@dataclass(frozen=True)
class Endpoint:
    address: str
    role: HostRole


class HostEnd:
    def __init__(self, ip: str, key: bytes, role: HostRole, layouts: RowLayouts) -> None:
        self._key, self._layouts, self._number = key, layouts, 0
        self._socket = _socket(zmq.ROUTER)
        self._socket.ipv6 = ":" in ip
        self._socket.bind(f"tcp://[{ip}]:*" if ":" in ip else f"tcp://{ip}:*")
        self.endpoint = Endpoint(self._socket.getsockopt_string(zmq.LAST_ENDPOINT), role)

    def receive(self) -> tuple[Step, dict[int, list[np.ndarray]]]:
        while (frames := self._socket.recv_multipart(copy=False))[0].bytes != self._key:
            pass
        number, layer, source, bucket, tokens = _STEP.unpack(frames[1])
        self._number += 1
        if number != self._number:
            raise RuntimeError(f"step {number} arrived where {self._number} was due")
        step, rest = Step(layer, SOURCES[source], bucket, tokens), iter(frames[2:])
        layout = self._layouts[step.source]
        return step, {
            shard: [np.frombuffer(next(rest), dtype).reshape(-1, width) for width, dtype in layout]
            for shard in self.endpoint.role.needs
        }

    def answer(self, results: Mapping[int, ShardResult], compiles: int) -> None:
        arrays = [_raw(array) for shard in self.endpoint.role.answers for array in results[shard]]
        self._socket.send_multipart([self._key, _DONE.pack(self._number, compiles), *arrays], copy=False)


class FrontEnd:
    """Lives in the event loop, and runs one step at a time."""

    def __init__(
        self, endpoints: Sequence[Endpoint], key: bytes, timeout: float, on_stall: Callable[[str], None]
    ) -> None:
        self.compiles: dict[int, int] = {}  # by rank, as of the last step
        self._roles = [endpoint.role for endpoint in endpoints]
        self._timeout, self._on_stall = timeout, on_stall
        self._loop, self._number = asyncio.get_running_loop(), 0
        self._replies: dict[int, list[Any]] = {}
        self._done: asyncio.Future[None] | None = None
        self._sockets = [_socket(zmq.DEALER) for _ in endpoints]
        for rank, (socket, endpoint) in enumerate(zip(self._sockets, endpoints, strict=True)):
            socket.routing_id, socket.linger, socket.ipv6 = key, 0, "[" in endpoint.address
            socket.connect(endpoint.address)
            self._loop.add_reader(socket.FD, self._drain, rank)

    async def run(self, step: Step, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        self._number += 1
        self._replies, self._done = {}, self._loop.create_future()
        header = _STEP.pack(self._number, step.layer, SOURCES.index(step.source), step.bucket, step.tokens)
        for rank, role in enumerate(self._roles):
            rows = [_raw(array[step.rows(shard, role.shards)]) for shard in role.needs for array in arrays]
            self._sockets[rank].send_multipart([header, *rows], zmq.DONTWAIT, copy=False)
            self._drain(rank)  # a send can swallow the edge that would wake the reader
        watchdog = self._loop.call_later(self._timeout, self._stalled)
        try:
            await self._done
        finally:
            watchdog.cancel()
        x, results = arrays[0], {}
        for rank, role in enumerate(self._roles):
            frames = iter(self._replies[rank])
            for shard in role.answers:
                y = np.frombuffer(next(frames), x.dtype).reshape(-1, x.shape[1])
                results[shard] = ShardResult(y, np.frombuffer(next(frames), np.int32))
        return join_results(results)

    def close(self, reason: str) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(UnavailableError(reason))
        while self._sockets:
            self._loop.remove_reader((socket := self._sockets.pop()).FD)
            socket.close()

    def _drain(self, rank: int) -> None:
        socket = self._sockets[rank]
        while socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
            header, *frames = socket.recv_multipart(zmq.DONTWAIT, copy=False)
            number, self.compiles[rank] = _DONE.unpack(header)
            if number == self._number:
                self._replies[rank] = frames
        if len(self._replies) == len(self._roles) and self._done and not self._done.done():
            self._done.set_result(None)

    def _stalled(self) -> None:
        late = [rank for rank in range(len(self._roles)) if rank not in self._replies]
        self._on_stall(f"step {self._number} overran {self._timeout:g} s, waiting for hosts {late}")


def _socket(kind: int) -> Any:
    return zmq.Context.instance().socket(kind)


def _raw(array: np.ndarray) -> np.ndarray:
    """bfloat16 does not offer the buffer protocol."""
    return array.reshape(-1).view(np.uint8)
