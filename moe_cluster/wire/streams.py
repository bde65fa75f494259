"""The client's end of `ForwardStream`: each request gets a future of its reply. One for threads, one for asyncio."""

import asyncio
import itertools
import queue
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import grpc

from moe_cluster.errors import CancelledError, Error, UnavailableError
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.calling import Deadline, from_rpc

_EXPIRY_SECONDS = 0.1  # how late a client may notice a deadline by itself


class _Stream:
    def __init__(self, address: str, outbox: Any) -> None:
        self.failure: Error | None = None  # once set, the stream is over
        self._address, self._outbox = address, outbox
        self._ids = itertools.count(1)
        self._waiting: dict[int, Any] = {}

    def _send(self, request: pb.ForwardRequest, future: Any) -> None:
        id = request.id = next(self._ids)
        self._waiting[id] = future
        future.add_done_callback(lambda _: self._withdraw(id) if future.cancelled() else None)
        self._outbox.put_nowait(request)
        if self.failure:  # it ended meanwhile, perhaps without seeing this request
            self._end(self.failure)

    def _withdraw(self, id: int) -> None:
        self._outbox.put_nowait(pb.ForwardRequest(id=id, cancel=True))

    def _deliver(self, reply: pb.ForwardReply) -> None:
        with suppress(KeyError, InvalidStateError, asyncio.InvalidStateError):
            self._waiting.pop(reply.id).set_result(reply)

    def _end(self, failure: Error | None = None) -> None:
        self.failure = failure or UnavailableError(f"{self._address}: the server ended the stream")
        self._outbox.put_nowait(None)
        for id in list(self._waiting):
            with suppress(KeyError, InvalidStateError, asyncio.InvalidStateError):
                self._waiting.pop(id).set_exception(self.failure)


class ThreadStream(_Stream):
    def __init__(self, stub: Any, address: str) -> None:
        super().__init__(address, queue.SimpleQueue())
        self._deadlines: dict[Future[pb.ForwardReply], Deadline] = {}
        self._stirred = threading.Event()
        replies = stub.ForwardStream(iter(self._outbox.get, None))
        threading.Thread(target=self._read, args=(replies,), name="moe-cluster-stream", daemon=True).start()
        threading.Thread(target=self._expire, name="moe-cluster-deadlines", daemon=True).start()

    def send(self, request: pb.ForwardRequest, deadline: Deadline) -> Future[pb.ForwardReply]:
        future: Future[pb.ForwardReply] = Future()
        self._deadlines[future] = deadline
        future.add_done_callback(self._deadlines.pop)
        self._stirred.set()
        self._send(request, future)
        return future

    def _end(self, failure: Error | None = None) -> None:
        super()._end(failure)
        self._stirred.set()

    def _expire(self) -> None:
        """The server keeps the deadlines too, but not while it is frozen or out of reach."""
        while not self.failure:
            self._stirred.wait()
            time.sleep(_EXPIRY_SECONDS)
            self._stirred.clear()
            for future, deadline in self._deadlines.copy().items():
                self._stirred.set()
                if deadline.passed:
                    with suppress(InvalidStateError):
                        future.set_exception(deadline.error())

    def _read(self, replies: Any) -> None:
        try:
            for reply in replies:
                self._deliver(reply)
        except grpc.RpcError as error:
            self._end(from_rpc(error, self._address))
        else:
            self._end()


class AsyncStream(_Stream):
    def __init__(self, stub: Any, address: str) -> None:
        super().__init__(address, asyncio.Queue())
        self._call = stub.ForwardStream()
        self._tasks = asyncio.create_task(self._write()), asyncio.create_task(self._read())

    def send(self, request: pb.ForwardRequest) -> asyncio.Future[pb.ForwardReply]:
        future = asyncio.get_running_loop().create_future()
        self._send(request, future)
        return future

    async def close(self) -> None:
        self._call.cancel()
        self._end(CancelledError("the client was closed"))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _write(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader reports why
            await self._call.wait_for_connection()
            while (request := await self._outbox.get()) is not None:
                await self._call.write(request)

    async def _read(self) -> None:
        try:
            async for reply in self._call:
                self._deliver(reply)
        except grpc.RpcError as error:
            self._end(from_rpc(error, self._address))
        else:
            self._end()
