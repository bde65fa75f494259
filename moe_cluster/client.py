"""The blocking client. It is safe to share between threads."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import grpc

from moe_cluster.arrays import like
from moe_cluster.calls import Description, Inputs, Limits
from moe_cluster.errors import CancelledError
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.calling import (
    DEFAULT_TIMEOUT,
    Deadline,
    channel_options,
    is_small,
    joined,
    our_errors,
    requests_for,
)
from moe_cluster.wire.codec import read_description, to_dict
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from moe_cluster.wire.streams import ThreadStream


class Client:
    def __init__(self, address: str, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """`address` is `HOST:PORT`. `timeout` is the seconds that a call may take, unless it has its own."""
        self.address, self.timeout = address, timeout
        self._channel = grpc.insecure_channel(address, channel_options(address))
        self._stub = MoeClusterStub(self._channel)
        self._limits: Limits | None = None
        self._stream: ThreadStream | None = None
        self._opening = threading.Lock()
        self._closed = False

    def describe(self) -> Description:
        """The layers, their shapes and routing, and the service's limits."""
        return read_description(self._call("Describe", pb.DescribeRequest(), self.timeout))

    def status(self) -> dict[str, Any]:
        """What `moe-cluster status --json` prints."""
        return to_dict(self._call("Status", pb.StatusRequest(), self.timeout))

    def forward(
        self,
        layer: int,
        x: Any,
        *,
        router_logits: Any = None,
        topk_ids: Any = None,
        topk_weights: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """One MoE layer on `x[..., hidden]`. The answer has `x`'s kind (NumPy, torch or JAX), shape and dtype.

        With `x` alone it is the whole block. With `router_logits`, or with `topk_ids` and `topk_weights`, it is the
        routed experts alone: by the model's rule, or with the weights as given (an id of -1 is skipped).
        """
        deadline = Deadline(self.timeout if timeout is None else timeout)
        inputs = Inputs.of(x, router_logits, topk_ids, topk_weights).flat()
        requests = requests_for(layer, inputs, self._limits_for(inputs, deadline))
        return like(x, joined([self._call("Forward", request, deadline.left()) for request in requests]))

    def submit(
        self,
        layer: int,
        x: Any,
        *,
        router_logits: Any = None,
        topk_ids: Any = None,
        topk_weights: Any = None,
        timeout: float | None = None,
    ) -> Future[Any]:
        """`forward` without waiting: any number of these share one stream. The future can be cancelled."""
        deadline = Deadline(self.timeout if timeout is None else timeout)
        inputs = Inputs.of(x, router_logits, topk_ids, topk_weights).flat()
        requests = list(requests_for(layer, inputs, self._limits_for(inputs, deadline)))
        for request in requests:
            request.timeout_seconds = deadline.left()
        stream = self._open_stream()
        parts, whole = [stream.send(request, deadline) for request in requests], Future[Any]()

        def gather(_: object) -> None:
            if whole.done() or not all(part.done() for part in parts):
                return
            with suppress(InvalidStateError):
                try:
                    whole.set_result(like(x, joined([part.result() for part in parts])))
                except Exception as error:
                    whole.set_exception(error)

        whole.add_done_callback(lambda _: [part.cancel() for part in parts])
        for part in parts:
            part.add_done_callback(gather)
        return whole

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: Any, timeout: float | None) -> Any:
        self._require_open()
        with our_errors(self.address):
            return getattr(self._stub, method)(request, timeout=timeout)

    def _limits_for(self, inputs: Inputs, deadline: Deadline) -> Limits | None:
        if self._limits is None and not is_small(inputs):
            self._limits = read_description(self._call("Describe", pb.DescribeRequest(), deadline.left())).limits
        return self._limits

    def _open_stream(self) -> ThreadStream:
        with self._opening:
            self._require_open()
            if self._stream is None or self._stream.failure:
                self._stream = ThreadStream(self._stub, self.address)
            return self._stream

    def _require_open(self) -> None:
        if self._closed:
            raise CancelledError("the client was closed")
