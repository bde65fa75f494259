"""The blocking client. It is safe to share between threads, and to use in a forked child."""

import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from moe_cluster.arrays import is_torchax, is_traced, through_torchax
from moe_cluster.calls import Call, Description, Inputs
from moe_cluster.client.attempts import Attempts, Meanwhile
from moe_cluster.client.background import Submission, background
from moe_cluster.client.core import Core, OnProgress, OnReply
from moe_cluster.client.settings import CLOSED, DEFAULT_TIMEOUT, Dialing, Transport
from moe_cluster.client.versions import Versions
from moe_cluster.errors import CancelledError
from moe_cluster.transport.credentials import Tls
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.moe_pb2_dicts import ProfileReplyDict, RebalanceReplyDict, StatusReplyDict, UpdateProgressDict

T = TypeVar("T")

_CLOSE_SECONDS = 5.0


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
        transport: Transport = "auto",
        pin: bool = False,
    ) -> None:
        """`address` is `HOST:PORT`, or several services of one model, in a list or with commas between them.

        `timeout` is the seconds that a call may take, unless it has its own. Within them, a call that finds its
        server unavailable is tried again, unless `retries` is off. With `fp8`, rows travel both ways rounded to it.
        `transport` is `grpc`, `direct`, or `auto` for the direct one if it can be reached. With `pin`, only the weights
        that the client saw first may answer it.
        """
        dialing = Dialing.of(address, token, tls, transport)
        self.address, self.timeout, self.retries, self.fp8 = ",".join(dialing.addresses), timeout, retries, fp8
        self._first_core = Core(dialing, Versions(pin))
        self._cores = {os.getpid(): self._first_core}
        weakref.finalize(self, _close_soon, self._cores).atexit = False

    def describe(self) -> Description:
        """The layers, their shapes, routing and weights, and the service's limits."""
        return self._run(Core.describe)

    def status(self) -> StatusReplyDict:
        """What `moe-cluster status --json` prints."""
        return self._call("Status", pb.StatusRequest())

    def profile(self, steps: int, *, max_seconds: float = 10, timeout: float | None = None) -> ProfileReplyDict:
        """Traces the next `steps` on every host: `steps` as seen, and `traces[].{replica, rank, zip}`."""
        return self._call("Profile", pb.ProfileRequest(steps=steps, max_seconds=max_seconds), timeout)

    def rebalance(self, *, dry_run: bool = False, timeout: float | None = None) -> RebalanceReplyDict:
        """Moves one server's experts to even out its recent load. Returns what `rebalance --json` prints."""
        return self._call("Rebalance", pb.RebalanceRequest(dry_run=dry_run), timeout)

    def update(
        self,
        model: str | os.PathLike[str],
        *,
        adapter: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        timeout: float | None = float("inf"),
        on_progress: OnProgress = None,
    ) -> list[UpdateProgressDict]:
        """Has every front-end serve `model`'s weights, which they read themselves, or raises and changes none."""
        request = pb.UpdateRequest(model=os.fspath(model), adapter=os.fspath(adapter or ""), revision=revision)
        return self._run(lambda core, attempts: core.update(request, attempts, on_progress), timeout)

    @property
    def pinned(self) -> bool:
        return self._first_core.versions.pinned

    @property
    def pinned_digest(self) -> str:
        """The `model_digest` that it accepts, once it is pinned and has seen one. It asks no service."""
        return self._first_core.versions.pinned_digest

    def pin(self) -> Description:
        """From now on, accepts the weights that are served at this moment, and no others. Returns what those are."""
        return self._run(Core.pin)

    def forward(
        self,
        layer: int,
        x: Any,
        *,
        router_logits: Any = None,
        topk_ids: Any = None,
        topk_weights: Any = None,
        timeout: float | None = None,
        on_reply: OnReply = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> Any:
        """One MoE layer on `x[..., hidden]`. The answer has `x`'s kind (NumPy, torch or JAX), shape and dtype.

        With `x` alone it is the whole block. With `router_logits`, or with `topk_ids` and `topk_weights`, it is the
        routed experts alone: by the model's rule, or with the weights as given (an id of -1 is skipped).
        `on_reply` is given the answer's `Receipt`. `meanwhile` is called once, on this thread, while the rows are away.
        Inside `jax.jit` the call becomes a callback to the host, and `layer` may be traced too.
        """
        if is_torchax(x):
            routing = {"router_logits": router_logits, "topk_ids": topk_ids, "topk_weights": topk_weights}
            forward = partial(self.forward, timeout=timeout, on_reply=on_reply, meanwhile=meanwhile)
            return through_torchax(forward, layer, x, **routing)
        if is_traced(layer, x, router_logits, topk_ids, topk_weights):
            if meanwhile:
                meanwhile()
            return self._trace(layer, x, (router_logits, topk_ids, topk_weights), timeout, on_reply)
        core, attempts = self._begin(timeout)
        attempts.meanwhile = None if meanwhile is None else Meanwhile(meanwhile)
        call = core.enter(
            threading.current_thread(), layer, x, (router_logits, topk_ids, topk_weights), self.fp8, on_reply
        )
        reply = None
        try:
            reply = core.forward_here(call, attempts)
            reply = reply or background().run(lambda: core.forward(call, attempts), attempts)
        finally:
            core.leave(call, reply)
        if attempts.meanwhile:
            attempts.meanwhile.raise_if_failed()
        return call.answer(reply)

    def submit(
        self,
        layer: int,
        x: Any,
        *,
        router_logits: Any = None,
        topk_ids: Any = None,
        topk_weights: Any = None,
        timeout: float | None = None,
        on_reply: OnReply = None,
    ) -> Future[Any]:
        """`forward` without waiting. The arrays may be changed at once, and the future can be cancelled."""
        core, attempts = self._begin(timeout)
        call = core.enter(
            threading.current_thread(), layer, x, (router_logits, topk_ids, topk_weights), self.fp8, on_reply
        )
        call = call._replace(inputs=Inputs._make(None if array is None else array.copy() for array in call.inputs))

        async def forward(_: Client = self) -> Any:  # A client that is dropped stays open until its futures are done.
            reply = None
            try:
                reply = await core.forward(call, attempts)
            finally:
                core.leave(call, reply, taken=reply is None)
            return call.answer(reply)

        return Submission(background(), forward, call.place)

    def close(self) -> None:
        self._first_core.closed = True
        if core := self._cores.get(os.getpid()):
            core.closed = True
            background().run(core.close, Attempts(_CLOSE_SECONDS, 1, retries=False))

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _trace(self, layer: Any, x: Any, routing: tuple[Any, ...], timeout: float | None, on_reply: OnReply) -> Any:
        from moe_cluster.client.callback import call_back
        from moe_cluster.traced.call import TracedCall

        def send(call: Call) -> Any:
            return self.forward(call.layer, **call.inputs()._asdict(), timeout=timeout, on_reply=on_reply)

        return call_back(send, TracedCall.of(self._run(Core.describe, timeout), layer, x, *routing))

    def _begin(self, timeout: float | None) -> tuple[Core, Attempts]:
        if self._first_core.closed:
            raise CancelledError(CLOSED)
        core = self._cores.get(pid := os.getpid()) or self._cores.setdefault(pid, self._first_core.successor())
        return core, Attempts(self.timeout if timeout is None else timeout, len(core.dialing.addresses), self.retries)

    def _run(self, work: Callable[[Core, Attempts], Awaitable[T]], timeout: float | None = None) -> T:
        core, attempts = self._begin(timeout)
        return background().run(lambda: work(core, attempts), attempts)

    def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        return self._run(lambda core, attempts: core.call(method, request, attempts), timeout)


def _close_soon(cores: dict[int, Core]) -> None:
    """For a client that was dropped without being closed. Cores of other processes stay as they are."""
    if (core := cores.pop(os.getpid(), None)) and not core.closed:
        background().start(core.close, id)
    _OF_PARENTS.extend(cores.values())


_OF_PARENTS: list[Core] = []  # Freeing these in a child would disturb connections that are still the parent's.
