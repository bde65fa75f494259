"""Where a service's weights come from: its settings, an update, or an update that its `--group` has had."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from moe_cluster.checkpoint import Model
from moe_cluster.errors import CheckpointError, ClusterError, Error, one_line
from moe_cluster.service.checks import open_served
from moe_cluster.service.config import ServiceConfig
from moe_cluster.serving.frontend.updating import Updater
from moe_cluster.wire import moe_pb2 as pb

if TYPE_CHECKING:
    from moe_cluster.actors.group import FrontEndGroup

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_GONE_SECONDS = 10.0  # without a report, after which a front-end has ended
_RETRY_SECONDS = 60.0  # after failing to follow an update
_REMEDY = "put those files back, update another front-end of the group, or start with another MODEL"


class ServiceVersions:
    def __init__(self, config: ServiceConfig, group: "FrontEndGroup | None") -> None:
        self.choices = config.choices
        self._config = config
        self._group = group
        self._configured = [config.model, config.revision, config.adapter and str(config.adapter), config.load_format]
        rounding = config.layers, config.dtype, config.quantize, config.activations, config.fp8_dispatch
        self._settings = repr(rounding)  # Front-ends that differ in these have other digests for one checkpoint.
        self._started_from = ""  # the id of an update
        self._expected = ""  # the digest of the group's weights, at this front-end's start

    def first(self, configured: Model) -> Model:
        """The weights to start with: the group's latest, unless those were an update of another model than this."""
        if self._group is None:
            return configured
        kept = self._group.version()
        if kept and kept["configured"] == self._configured:
            log.info("starting from %r, as the group's last update left it", kept["request"])
            self._started_from = kept["id"]
            self._expected = kept["digest"] if kept["settings"] == self._settings else ""
            try:
                return self.open(pb.UpdateRequest(**kept["request"]))
            except Error as error:
                raise CheckpointError(f"the group's latest weights cannot be opened: {error}; {_REMEDY}") from None
        if kept:
            self._group.set_version({})  # Or a return to the earlier model would bring its update back.
        why = "its last update was of another model" if kept else "its Ray cluster knows of no update"
        log.warning("starting from the configured weights, %r, since %s", self._config.model, why)
        return configured

    def newer(self, version: Model) -> Model | None:
        """The group's weights, if it has been updated while this front-end was loading `version`."""
        kept = self._group.version() if self._group else None
        if not (kept and self._is_behind(self._state_of(version), kept)):
            return None
        return self.first(version) if kept["id"] != self._started_from else None

    def settle(self, by_replica: Sequence[Model]) -> Model:
        """The one version that all replicas have read."""
        digests = {version.model_digest for version in by_replica}
        if len(digests) > 1:
            raise CheckpointError("the replicas have read different weights; give every host the same files")
        if self._expected and digests != {self._expected}:
            raise CheckpointError(f"{by_replica[0].origin} has changed since the group was updated to it; {_REMEDY}")
        return by_replica[0]

    def open(self, request: pb.UpdateRequest) -> Model:
        """New weights are read as the first were, with the same layers, dtype and rounding."""
        source = {"model": request.model, "revision": request.revision or None, "adapter": request.adapter or None}
        model = open_served(replace(self._config, load_format="safetensors", **source))  # type: ignore[arg-type]
        if not self._config.ray_address:
            model.download()
        model.describe(())  # It reads the samples.
        return model

    def keep(self, version: Model) -> None:
        if self._group:
            self._group.set_version(self._state_of(version) | {"id": secrets.token_hex(8)})

    async def await_others(self, version: Model) -> None:
        """Those that the update's caller did not reach, as behind a load balancer, take it from the group."""
        heard: dict[str, tuple[Any, float]] = {}  # each one's last report, and when it was first seen
        while self._group:
            kept = await asyncio.to_thread(self._group.version)
            if not kept or self._is_behind(self._state_of(version), kept):  # A later update has overtaken this one.
                return
            behind = []
            for member, state in (await asyncio.to_thread(self._group.others)).items():
                if heard.get(member, (None,))[0] != state:
                    heard[member] = state, time.monotonic()
                if time.monotonic() - heard[member][1] > _GONE_SECONDS:
                    await asyncio.to_thread(self._group.remove, member)
                elif self._is_behind(state, kept):
                    behind.append(state)
            if errors := [state["error"] for state in behind if state["failed"] == kept["id"]]:
                raise ClusterError(f"this front-end has the new weights, but another of its group failed: {errors[0]}")
            if not behind:
                return
            await asyncio.sleep(_LOOK_SECONDS / 2)

    async def follow(self, updater: Updater) -> None:
        """Takes the group's updates that did not reach this front-end. In a group it runs until it is cancelled."""
        following: asyncio.Task[None] | None = None
        failure, retry_at = {"failed": "", "error": ""}, 0.0
        served = updater.version  # as of the last time that no update was running

        async def take(kept: dict[str, Any]) -> None:
            nonlocal failure, retry_at
            try:
                await updater.update(pb.UpdateRequest(**kept["request"]), _ignore, wanted=kept["digest"])
            except Exception as error:
                failure = {"failed": kept["id"], "error": one_line(error)}
                retry_at = time.monotonic() + _RETRY_SECONDS

        def is_idle() -> bool:
            return not updater.busy and (following is None or following.done())

        while self._group:
            served = updater.version if is_idle() else served
            state = self._state_of(served)
            await asyncio.to_thread(self._group.report, state | failure | {"at": time.time()})
            kept = await asyncio.to_thread(self._group.version)
            is_due = kept and (kept["id"] != failure["failed"] or time.monotonic() > retry_at)
            if kept and is_due and is_idle() and updater.version is served and self._is_behind(state, kept):
                following = asyncio.create_task(take(kept))
            await asyncio.sleep(_LOOK_SECONDS)

    def _state_of(self, version: Model) -> dict[str, Any]:
        origin = version.origin
        request = {"model": origin.source, "revision": origin.revision, "adapter": origin.adapter}
        ours = {"configured": self._configured, "settings": self._settings}
        return {"request": request, "digest": version.model_digest, **ours}

    def _is_behind(self, state: dict[str, Any], kept: dict[str, Any]) -> bool:
        """One with other settings is about to be replaced, or has replaced the others, and does not follow them."""
        is_alike = all(state[key] == kept[key] for key in ("configured", "settings"))
        return is_alike and any(state[key] != kept[key] for key in ("request", "digest"))


async def _ignore(_: pb.UpdateProgress) -> None:
    pass
