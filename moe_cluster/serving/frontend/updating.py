"""An update is whole, or does not happen.

1. Stage: the hosts read, check and hash the new weights while the old ones serve. A failure ends it here.
2. Commit: new passes wait, those under way finish, every layer is swapped, and all go on. See `commit.py`.

A pass's calls go to different hosts and services, so no one of them sees it whole. Clients give each pass an id, and
the relay does that for plain gRPC. Hosts remember the last second's ids, and the commit's conductor joins them: the
client, or the front-end if it is alone.

Weights are swapped while no call is in a step, so a step knows nothing of updates. A slice that has not staged the new
weights restarts: that one path serves for a lack of memory, a host that is lost in either phase, and another float
type.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NamedTuple, Protocol

from moe_cluster.checkpoint import Model
from moe_cluster.checkpoint.digest import Hashes, merge_hashes
from moe_cluster.errors import (
    CancelledError,
    CheckpointError,
    ClusterError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    one_line,
)
from moe_cluster.serving.frontend.commit import Commit
from moe_cluster.serving.frontend.fleet import Fleet
from moe_cluster.serving.frontend.replica import Replica
from moe_cluster.serving.ingress import Ingress
from moe_cluster.spec import Choices
from moe_cluster.wire import commits
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

Tell = Callable[[pb.UpdateProgress], Awaitable[object]]
Conduct = Callable[[commits.Staged], Awaitable[object]]  # It takes a staged front-end through its commit.

_REMEMBERED = 16  # updates
_RESTART_SECONDS = 3600.0  # for which hosts are awaited, while none is ready
_STAGE_TRIES = 3


class VersionStore(Protocol):
    """Where a service's weights come from."""

    choices: Choices

    def open(self, request: pb.UpdateRequest) -> Model:
        """Checks every header, and takes the samples."""

    def keep(self, version: Model) -> None:
        """For a front-end that restarts. It may block."""

    async def await_others(self, version: Model) -> None:
        """Returns once the front-ends that follow this one serve it too."""


class _Order(NamedTuple):
    request: pb.UpdateRequest
    tell: Tell
    conduct: Conduct
    wanted: str


class Updater:
    def __init__(self, fleet: Fleet, ingress: Ingress, version: Model, versions: VersionStore) -> None:
        self.version = version
        self._fleet = fleet
        self._ingress = ingress
        self._versions = versions
        self._records: deque[pb.UpdateRecord] = deque(maxlen=_REMEMBERED)
        self._outcomes: Counter[str] = Counter()
        self._running: asyncio.Task[None] | None = None
        self._commit: Commit | None = None
        self._is_clearing_up = False  # It must not be cancelled then, or the hosts would go on holding calls.
        self._is_abandoned = False  # The running update's caller has left.

    @property
    def busy(self) -> bool:
        return self._running is not None and not self._running.done()

    def status(self) -> pb.StatusReply:
        origin = self.version.origin
        return pb.StatusReply(
            model_digest=self.version.model_digest,
            source=origin.label,
            adapter=origin.adapter,
            updates=self._records,
            committed_updates=self._outcomes["committed"],
            failed_updates=self._outcomes["failed"],
        )

    async def update(
        self, request: pb.UpdateRequest, tell: Tell, conduct: Conduct | None = None, wanted: str = ""
    ) -> None:
        """If its caller leaves before the swap, nothing changes. After that it is finished without the caller.

        `wanted` is the digest that the weights must have, where this front-end follows another's update.
        """
        if not request.model:
            raise InvalidArgumentError("model: expected a Hugging Face name, a folder or a URL, got none")
        if self._running and self._is_abandoned:
            await asyncio.wait([self._running], timeout=10)  # It is clearing up.
        if self.busy:
            raise ResourceExhaustedError("an update is running; wait for it, or stop its caller")
        self._commit = None
        self._is_abandoned = self._is_clearing_up = False
        self._running = running = asyncio.create_task(self._record(_Order(request, tell, conduct or _alone, wanted)))
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            self._is_abandoned = True
            if not (self._is_clearing_up or (self._commit and self._commit.is_decided)):
                running.cancel()
            raise

    async def await_followers(self) -> None:
        await self._versions.await_others(self.version)

    async def _record(self, order: _Order) -> None:
        request = order.request
        source = f"{request.model}@{request.revision}" if request.revision else request.model
        record = pb.UpdateRecord(source=source, adapter=request.adapter, state="staging", started_at=time.time())
        self._records.append(record)
        log.info("updating to %r%s", source, request.adapter and f" with the adapter {request.adapter!r}")
        try:
            await self._update(order, record)
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)
            record.state, record.error = "failed", "its caller left" if is_cancelled else one_line(error)
            log.error("the update failed: %s; still serving %s", record.error, named(self.version))
            if isinstance(error, Error):
                raise type(error)(f"{error}. The update failed, and {named(self.version)} is still served") from None
            raise
        else:
            record.state = "committed"
            log.info("now serving %s; new passes waited for %.3f s", named(self.version), record.pause_seconds)
        finally:
            self._outcomes[record.state] += 1

    async def _update(self, order: _Order, record: pb.UpdateRecord) -> None:
        old, replicas = self.version, self._fleet.replicas
        model = await asyncio.to_thread(self._versions.open, order.request)
        old.require_same_shapes(model)
        async with AsyncExitStack() as stack:
            for replica in replicas:
                await stack.enter_async_context(replica.changing)
                stack.push_async_callback(replica.discard)
            stack.callback(self._clear_up)
            new = await self._stage(model, order.tell)
            if order.wanted not in ("", new.model_digest):
                raise CheckpointError(f"{new.origin} has changed since another front-end was updated to it")
            record.state, record.model_digest = "committing", new.model_digest
            self._commit = commit = Commit(self._fleet, self._ingress, new, self._adopt)
            try:
                await order.conduct(commit)
            except Exception as error:
                if not commit.is_decided:
                    raise CancelledError(f"its caller was lost before the commit ({one_line(error)})") from None
            finally:
                self._clear_up()
                await commit.release()
                record.pause_seconds = commit.pause_seconds
        if not commit.is_decided:
            raise CancelledError("its caller left before the commit")
        record.state = "reloading"
        try:
            await self._await_ready()
        except ClusterError:
            self._adopt(old)
            await asyncio.gather(*(replica.commit(old) for replica in replicas))
            raise
        if not order.wanted:
            await asyncio.to_thread(self._versions.keep, new)

    async def _stage(self, model: Model, tell: Tell) -> Model:
        new = model
        for layer in model.specs:
            new = new.as_read({layer: await self._stage_layer(model, layer)}, self._versions.choices)
            await tell(pb.UpdateProgress(**new.progress(layer, self.version)))
        return new

    async def _stage_layer(self, model: Model, layer: int) -> Hashes:
        """One replica's reading is enough. Any that has missed a layer restarts at the commit."""
        for _ in range(_STAGE_TRIES):
            try:
                ready = await self._await_ready()
            except ClusterError:  # No host can start with the old files, so this update may be the remedy.
                return await asyncio.to_thread(model.read_hashes, layer)
            outcomes = await asyncio.gather(*(one.stage(model, layer) for one in ready), return_exceptions=True)
            for outcome in outcomes:
                if isinstance(outcome, BaseException) and not isinstance(outcome, UnavailableError):
                    raise outcome
            if by_host := [hashes for outcome in outcomes if isinstance(outcome, Sequence) for hashes in outcome]:
                return merge_hashes(layer, by_host)
        raise ClusterError(f"the hosts were lost {_STAGE_TRIES} times while they read layer {layer}")

    async def _await_ready(self) -> list[Replica]:
        """Those that are, once one is. Raises `ClusterError` if none can read its weights."""
        replicas, until = self._fleet.replicas, time.monotonic() + _RESTART_SECONDS
        while not (ready := [replica for replica in replicas if replica.link and not replica.link.failure]):
            if self._fleet.draining:
                raise UnavailableError("the service is stopping")
            if all(replica.load_error for replica in replicas):
                raise ClusterError(f"the hosts could not load the weights: {replicas[0].load_error}")
            if time.monotonic() > until:
                raise ClusterError(f"no hosts have started for an hour: {replicas[0].status().last_error}")
            await asyncio.sleep(0.05)
        return ready

    def _clear_up(self) -> None:
        self._is_clearing_up = True

    def _adopt(self, version: Model) -> None:
        served = self._ingress.description
        assert served
        self.version = version
        self._ingress.serve(replace(version.describe(served.buckets, served.limits), updating=served.updating))


def named(version: Model) -> str:
    """For a log. The names are a user's, and cannot begin a new line there."""
    return one_line(f"{version.origin} (digest {version.model_digest})")


async def _alone(staged: commits.Staged) -> None:
    await commits.commit([staged])
