"""The blocking client. It is safe to share between threads, and to use in a forked child."""

import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from moe_cluster.arrays import is_torchax, is_traced, through_torchax
from moe_cluster.calls import Call, Description, Inputs
from moe_cluster.client.attempts import Attempts, Meanwhile
from moe_cluster.client.background import Submission, background
from moe_cluster.client.base import BaseClient
from moe_cluster.client.core import Core, OnProgress, OnReply
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.moe_pb2_dicts import ProfileReplyDict, RebalanceReplyDict, StatusReplyDict, UpdateProgressDict

T = TypeVar("T")

_CLOSE_SECONDS = 5.0


class Client(BaseClient):
    def describe(self) -> Description:
        """The layers, their shapes, routing and weights, and the service's limits."""
        return self._run(Core.describe, None)

    def status(self) -> StatusReplyDict:
        """What `moe-cluster status --json` prints."""
        return self._run(Core.call, None, "Status", pb.StatusRequest())

    def profile(self, steps: int, *, max_seconds: float = 10, timeout: float | None = None) -> ProfileReplyDict:
        """Traces the next `steps` on every host: `steps` as seen, and `traces[].{replica, rank, zip}`."""
        return self._run(Core.call, timeout, "Profile", pb.ProfileRequest(steps=steps, max_seconds=max_seconds))

    def rebalance(self, *, dry_run: bool = False, timeout: float | None = None) -> RebalanceReplyDict:
        """Moves one server's experts to even out its recent load. Returns what `rebalance --json` prints."""
        return self._run(Core.call, timeout, "Rebalance", pb.RebalanceRequest(dry_run=dry_run))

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
        return self._run(Core.update, timeout, request, on_progress)

    def pin(self) -> Description:
        """From now on, accepts the weights that are served at this moment, and no others. Returns what those are."""
        return self._run(Core.pin, None)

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
        routing = router_logits, topk_ids, topk_weights
        if is_torchax(x):
            forward = partial(self.forward, timeout=timeout, on_reply=on_reply, meanwhile=meanwhile)
            return through_torchax(forward, layer, x, **dict(zip(Inputs._fields[1:], routing, strict=True)))
        if is_traced(layer, x, *routing):
            if meanwhile:
                meanwhile()
            return self._trace(layer, x, routing, timeout, on_reply)
        core, attempts = self._begin(timeout)
        attempts.meanwhile = None if meanwhile is None else Meanwhile(meanwhile)
        call = core.enter(threading.current_thread(), layer, x, routing, self.fp8, on_reply)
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
        routing = router_logits, topk_ids, topk_weights
        call = core.enter(threading.current_thread(), layer, x, routing, self.fp8, on_reply)
        call = call._replace(inputs=Inputs._make(None if array is None else array.copy() for array in call.inputs))

        async def answer(_: Client = self) -> Any:  # A client that is dropped stays open until its futures are done.
            return await core.answer(call, attempts, taken=False)

        return Submission(background(), answer, call.place)

    def close(self) -> None:
        self._closed = True
        if core := self._cores.get(os.getpid()):
            core.closed = True
            background().run(core.close, Attempts(_CLOSE_SECONDS, 1, retries=False))

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _trace(self, layer: Any, x: Any, routing: tuple[Any, ...], timeout: float | None, on_reply: OnReply) -> Any:
        from moe_cluster.traced.call import TracedCall
        from moe_cluster.traced.callback import call_back

        def send(call: Call) -> Any:
            return self.forward(call.layer, **call.inputs()._asdict(), timeout=timeout, on_reply=on_reply)

        return call_back(send, TracedCall.of(self._run(Core.describe, timeout), layer, x, *routing))

    def _run(self, work: Callable[..., Awaitable[T]], timeout: float | None, *arguments: object) -> T:
        """`work` is a method of `Core`."""
        core, attempts = self._begin(timeout)
        return background().run(lambda: work(core, attempts, *arguments), attempts)

    @staticmethod
    def _on_drop(cores: dict[int, Core]) -> None:
        BaseClient._on_drop(cores)
        if (core := cores.get(os.getpid())) and not core.closed:
            background().start(core.close, id)
