"""One address over gRPC.

Only threads of our own enter gRPC, and callers wait for them with a time limit. gRPC can hang in a forked child, and
an interrupt can leave its locks held; neither must outlast a caller's deadline.
"""

import asyncio
import itertools
import queue
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc

from moe_cluster.calls import Inputs
from moe_cluster.client.link import Deliver
from moe_cluster.client.settings import CLOSED, LOOPBACK, Dialing, is_dns_name
from moe_cluster.errors import CancelledError, Error, UnavailableError, error_for
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.direct import Envelope
from moe_cluster.wire.messages import Parsed, read_message, write_message
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub

_SERVICE = pb.DESCRIPTOR.services_by_name["MoeCluster"]
# A channel that could not connect fails every call until gRPC tries again, which after a failed look-up takes up to two
# minutes. So it is replaced, and the next call makes a fresh attempt.
_NO_CONNECTION = re.compile("resolving|resolution|failed to connect|backends failing|empty address list")


class GrpcChannel:
    """A DNS name may stand for several machines, which gRPC then takes in turn."""

    def __init__(self, address: str, dialing: Dialing) -> None:
        self.address, self.metadata, self._dialing = address, dialing.metadata, dialing
        self.stream: GrpcStream | None = None
        self._channel: Any = None
        self._calls: Counter[Any] = Counter()  # in progress, on that channel and on those that it has replaced
        self._lock, self._closed = threading.Lock(), False

    async def call(
        self, method: str, request: Any, timeout: float | None, on_message: Callable[[Any], object] = id
    ) -> Any:
        """Returns the reply. If the method streams its replies, each goes to `on_message` instead."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[tuple[bool, Any]] = asyncio.Queue()
        rpcs, abandoned = [], False

        def tell(last: bool, event: Any) -> None:
            with suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, (last, event))

        def run() -> None:
            try:
                with self.open() as channel:
                    stub = getattr(MoeClusterStub(channel), method)
                    streams = _SERVICE.methods_by_name[method].server_streaming
                    rpcs.append(rpc := (stub if streams else stub.future)(request, timeout, self.metadata))
                    if abandoned:
                        rpc.cancel()
                    for message in rpc if streams else ():
                        tell(False, message)
                    tell(True, None if streams else rpc.result())
            except Exception as error:
                tell(True, self.error(error))

        start_thread(run)
        try:
            while not (event := await events.get())[0]:
                on_message(event[1])
        except BaseException:
            abandoned = True
            start_thread(lambda: [rpc.cancel() for rpc in rpcs])
            raise
        if isinstance(event[1], Exception):
            raise event[1]
        return event[1]

    def link(self) -> "GrpcStream":
        if self.stream is None or self.stream.retired:
            self.stream = GrpcStream(self)
        return self.stream

    @contextmanager
    def open(self) -> Iterator[Any]:
        """gRPC's own channel, for one call. It connects when it is first used."""
        with self._lock:
            if self._closed:
                raise CancelledError(CLOSED)
            if self._channel is None:
                options = _options(self.address, self._dialing.server_name)
                if pems := self._dialing.pems:
                    credentials = grpc.ssl_channel_credentials(pems[0], pems[2], pems[1])
                    self._channel = grpc.secure_channel(self.address, credentials, options)
                else:
                    self._channel = grpc.insecure_channel(self.address, options)
            channel = self._channel
            self._calls[channel] += 1
        try:
            yield channel
        except grpc.RpcError as error:
            with self._lock:
                if self._channel is channel and _NO_CONNECTION.search(error.details() or ""):
                    self._channel = None
            raise
        finally:
            with self._lock:
                self._calls[channel] -= 1
                if not self._calls[channel] and channel is not self._channel:
                    del self._calls[channel]
                    channel.close()

    def error(self, error: Any) -> Error:
        """Ours, for gRPC's."""
        if self._closed:
            return CancelledError(CLOSED)
        if not isinstance(error, grpc.RpcError):
            return UnavailableError(f"{self.address}: {error!r}")
        code, details = error.code().name, error.details() or ""
        if code in ("UNAVAILABLE", "CANCELLED"):  # A server that is stopping cancels calls that it has not begun.
            return UnavailableError(f"{self.address}: {details}")
        return error_for(code, details)

    def close(self) -> threading.Thread:
        """Returns the thread that does it."""
        self._closed = True

        def close() -> None:
            with self._lock:
                channels = list(self._calls)
            for channel in channels:
                channel.close()

        return start_thread(close)


class GrpcStream:
    """A `Link` on `ForwardStream`. Any thread may use it, and it delivers on a thread of its own."""

    def __init__(self, channel: GrpcChannel) -> None:
        self.retired = False  # It takes no more requests, though replies may still come.
        self._channel = channel
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._waiting: dict[int, Deliver] = {}
        self._failure: Error | None = None  # Once this is set, the stream is over.
        start_thread(self._read)

    def request(self, envelope: Envelope, inputs: Inputs, deliver: Deliver) -> int:
        layer, timeout, impatient, digest, *_ = envelope
        id = next(self._ids)
        head = pb.ForwardRequest(id=id, layer=layer, timeout_seconds=timeout, impatient=impatient)
        head.weights_digest = digest
        head.part_of.id, head.part_of.continues, head.part_of.ends = envelope.mark
        data = write_message(head, {field: a for field, a in zip(Inputs._fields, inputs, strict=True) if a is not None})
        self._waiting[id] = deliver
        self._outbox.put(data)
        if self._failure:  # It ended meanwhile, perhaps without seeing this request.
            self._end(self._failure)
        return id

    def cancel(self, id: int) -> None:
        if self._waiting.pop(id, None):
            self._outbox.put(pb.ForwardRequest(id=id, cancel=True).SerializeToString())

    def _read(self) -> None:
        path, parse = f"/{_SERVICE.full_name}/ForwardStream", partial(read_message, pb.ForwardReply)
        try:
            with self._channel.open() as channel:
                method = channel.stream_stream(path, response_deserializer=parse)
                for parsed in method(iter(self._outbox.get, None), metadata=self._channel.metadata):
                    self._deliver(parsed)
                    del parsed
        except Exception as error:
            self._end(self._channel.error(error))
        else:
            self._end(UnavailableError(f"{self._channel.address}: the server ended the stream"))

    def _deliver(self, parsed: Parsed) -> None:
        outcome = parsed.outcome()
        if isinstance(outcome, UnavailableError):
            self._retire()  # Behind a DNS name, the next stream goes to another machine.
        if deliver := self._waiting.pop(parsed.message.id, None):
            deliver(outcome)

    def _retire(self) -> None:
        self.retired = True
        self._outbox.put(None)

    def _end(self, failure: Error) -> None:
        self._failure = failure
        self._retire()
        for id in list(self._waiting):
            if deliver := self._waiting.pop(id, None):
                deliver(failure)


def start_thread(work: Callable[[], object]) -> threading.Thread:
    (thread := threading.Thread(target=work, name="moe-cluster-grpc", daemon=True)).start()
    return thread


def _options(address: str, server_name: str | None) -> list[tuple[str, Any]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.lb_policy_name", "round_robin" if is_dns_name(address) else "pick_first"),
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),  # A replaced pod has a new address.
        ("grpc.keepalive_time_ms", 20_000),  # A server that vanishes without a word fails its calls too,
        ("grpc.http2.max_pings_without_data", 0),  # even while they wait for a restart.
        ("grpc.client_idle_timeout_ms", 8_000),  # Before the server closes an idle connection, which gRPC would log.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 2_000),
        ("grpc.use_local_subchannel_pool", 1),  # A new client does not inherit an old one's back-off.
        ("grpc.enable_retries", 0),  # We do it, and gRPC's would keep a copy of what a stream has sent.
        ("grpc.enable_http_proxy", int(not address.startswith(LOOPBACK))),
        *([("grpc.ssl_target_name_override", server_name)] if server_name else []),
    ]
