"""The blocking client. It is safe to share between threads."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import grpc

from moe_cluster.arrays import like
from moe_cluster.calls import Description, Inputs, Limits
from moe_cluster.client.calling import DEFAULT_TIMEOUT, Attempts, Outgoing, for_the_wire, is_small, joined, requests_for
from moe_cluster.client.servers import CLOSED, Servers
from moe_cluster.client.submissions import Submissions
from moe_cluster.errors import CancelledError, UnavailableError
from moe_cluster.transport.credentials import Tls
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import read_description, to_dict
from moe_cluster.wire.moe_pb2_dicts import ProfileReplyDict, RebalanceReplyDict, StatusReplyDict


class Client:
    def __init__(
        self,
        address: str | Sequence[str],
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        token: str | None = None,
        tls: Tls | None = None,
        retries: bool = True,
        fp8: bool = False,
    ) -> None:
        """`address` is `HOST:PORT`, or several servers of one model, in a list or with commas between them.

        `timeout` is the seconds that a call may take, unless it has its own. Within them, a call that finds its
        server unavailable is tried again, unless `retries` is off. With `fp8`, rows travel both ways rounded to it.
        """
        self._servers = Servers(address, token, tls)
        self._servers.open(grpc)
        self.address, self.timeout, self.retries = ",".join(self._servers.addresses), timeout, retries
        self.fp8 = fp8
        self._submissions = Submissions(self._servers)
        self._limits: Limits | None = None
        self._closed = threading.Event()

    def describe(self) -> Description:
        """The layers, their shapes and routing, and the service's limits."""
        return read_description(self._call("Describe", pb.DescribeRequest(), self._attempts()))

    def status(self) -> StatusReplyDict:
        """What `moe-cluster status --json` prints."""
        return to_dict(self._call("Status", pb.StatusRequest(), self._attempts()))

    def profile(self, steps: int, *, max_seconds: float = 10, timeout: float | None = None) -> ProfileReplyDict:
        """Traces the next `steps` on every host: `steps` as seen, and `traces[].{replica, rank, zip}`."""
        request = pb.ProfileRequest(steps=steps, max_seconds=max_seconds)
        return to_dict(self._call("Profile", request, self._attempts(timeout)))

    def rebalance(self, *, dry_run: bool = False, timeout: float | None = None) -> RebalanceReplyDict:
        """Moves one server's experts to even out its recent load. Returns what `rebalance --json` prints."""
        return to_dict(self._call("Rebalance", pb.RebalanceRequest(dry_run=dry_run), self._attempts(timeout)))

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
        attempts, inputs = self._attempts(timeout), Inputs.of(x, router_logits, topk_ids, topk_weights)
        replies = [
            self._call("Forward", request, request.attempts) for request in self._requests(layer, inputs, attempts)
        ]
        return like(x, joined(replies, inputs.x.dtype))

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
        attempts, inputs = self._attempts(timeout), Inputs.of(x, router_logits, topk_ids, topk_weights)
        requests, dtype = list(self._requests(layer, inputs, attempts)), inputs.x.dtype
        parts, whole = [self._submissions.send(request) for request in requests], Future[Any]()

        def gather(_: object) -> None:
            if whole.done() or not all(part.done() for part in parts):
                return
            with suppress(InvalidStateError):
                try:
                    whole.set_result(like(x, joined([part.result() for part in parts], dtype)))
                except Exception as error:
                    whole.set_exception(error)

        whole.add_done_callback(lambda _: [part.cancel() for part in parts])
        for part in parts:
            part.add_done_callback(gather)
        return whole

    def close(self) -> None:
        self._submissions.close()
        self._closed.set()
        for server in self._servers.opened:
            server.channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attempts(self, timeout: float | None = None) -> Attempts:
        if self._servers.closed:
            raise CancelledError(CLOSED)
        return Attempts(self.timeout if timeout is None else timeout, self._servers, self.retries)

    def _call(self, method: str, request: Any, attempts: Attempts) -> Any:
        while True:
            server = self._servers.pick()
            message = request.encode() if isinstance(request, Outgoing) else request
            try:
                with server.our_errors():
                    return getattr(server.stub, method)(message, timeout=attempts.left(), metadata=server.metadata)
            except UnavailableError as error:
                self._closed.wait(attempts.pause_after(error))
            except ValueError:
                self._servers.pick()  # gRPC's word for a channel that another thread has just closed
                raise

    def _requests(self, layer: int, inputs: Inputs, attempts: Attempts) -> Iterator[Outgoing]:
        inputs = for_the_wire(inputs, self.fp8)
        if self._limits is None and not is_small(inputs):
            self._limits = read_description(self._call("Describe", pb.DescribeRequest(), attempts.afresh())).limits
        return requests_for(layer, inputs, self._limits, attempts)
