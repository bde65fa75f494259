"""Owns a gang from outside its JAX group. When any host dies or stalls, all are ended and a new generation starts."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import numpy as np

from moe_cluster.actors.accelerators import DeviceBusy
from moe_cluster.actors.gang import Gang
from moe_cluster.actors.gang_spec import GangSpec
from moe_cluster.calls import Limits
from moe_cluster.checkpoint import Model
from moe_cluster.checkpoint.digest import Hashes
from moe_cluster.errors import CheckpointError, ClusterError, ConfigError, Error, UnavailableError, one_line
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.runtime.warmup.autotune import HostDied, PathChoices, PathFailed
from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.serving.host.spec import IngressOptions
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

_PAUSES = (0, 1, 2, 4, 8, 15, 30)  # seconds before each try in a row; the last repeats
_SETTLED_SECONDS = 10  # a gang that is lost sooner, having answered nothing, counts as a failed try
_FIRST_TRIES = 3
_BUSY_PAUSE = 2


class Supervisor:
    """Keeps one replica running. The front-end knows it as a `Replica`."""

    def __init__(self, spec: GangSpec, name: str, options: IngressOptions, limits: Limits) -> None:
        self.placements: dict[int, np.ndarray] = {}
        self.model = spec.model  # that its hosts hold, or will
        self.load_error = ""
        self.changing = asyncio.Lock()
        self._spec, self._name, self._ingress = spec, name, (options, limits)
        self._state, self._generation, self._last_error = "starting", 0, ""
        self._last_error_at = 0.0
        self._restarts = self._earlier_steps = 0
        self._gang: Gang | None = None
        self._choices = PathChoices()
        self._failed = asyncio.Event()
        self._has_new_model = asyncio.Event()  # since the last start began
        self._starting: asyncio.Task[ServiceLayout] | None = None

    @property
    def ready(self) -> bool:
        return self._state == "ready"

    @property
    def link(self) -> GangLink | None:
        return self._gang.link if self._gang and self.ready else None

    @property
    def _steps(self) -> int:
        return self._earlier_steps + (self.link.steps if self.link else 0)

    async def start(self) -> ServiceLayout:
        """Only lost hosts and busy devices are tried again: any other failure is a mistake, to be seen at once."""
        losses, busy_until = 0, math.inf
        while True:
            generation = self._generation
            try:
                return await self._start_gang()
            except DeviceBusy as error:
                patience = self._spec.start_timeout
                if busy_until == math.inf or self._generation > generation + 1:  # Else no gang has had them since.
                    busy_until = time.monotonic() + patience
                if time.monotonic() >= busy_until:
                    raise ClusterError(
                        f"{error}; it was still busy after {patience:g} s, see --start-timeout"
                    ) from None
                self._note(error, "is waiting for its devices")
                await asyncio.sleep(_BUSY_PAUSE)
            except (HostDied, UnavailableError) as error:
                losses += 1
                if losses == _FIRST_TRIES:
                    raise ClusterError(f"the hosts were lost in {losses} starts in a row; lastly, {error}") from None
                self._note(error, "could not start")
                await asyncio.sleep(_PAUSES[losses])

    async def keep_running(self, on_change: Callable[[], Awaitable[None]]) -> None:
        tries = 0
        while True:
            since, steps = time.monotonic(), self._steps
            await self._failed.wait()
            await on_change()
            if self._steps > steps or time.monotonic() - since > _SETTLED_SECONDS:
                tries = 0
            while not self.ready:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_new_model.wait(), _PAUSES[min(tries, len(_PAUSES) - 1)])
                tries += 1
                try:
                    await self._start_gang()
                except Exception as error:  # Ray's own too: the next try may well work
                    self._note(error, "could not start")
            await on_change()

    async def place(self, layer: int, placement: np.ndarray) -> None:
        """If the hosts are down, the next ones start with it, or catch up with it."""
        async with self.changing:
            while (gang := self._gang) and self.ready:
                try:
                    return await gang.place(layer, placement)
                except UnavailableError as error:
                    self._fail(gang, str(error))
            self.placements = self.placements | {layer: placement}
        return None

    async def stage(self, model: Model, layer: int) -> list[Hashes]:
        gang = self._gang
        if not (gang and self.ready):
            raise UnavailableError("the hosts are restarting")
        try:
            return await gang.stage(model, layer)
        except UnavailableError as error:
            self._fail(gang, str(error))
            raise

    async def discard(self) -> None:
        if self._gang and self.ready:
            with suppress(Error):  # Lost hosts hold nothing.
                await self._gang.discard()

    async def commit(self, version: Model) -> None:
        gang, self.model, self.load_error = self._gang, version, ""
        if not (gang and self.ready):
            self._has_new_model.set()
            if self._starting:
                self._starting.cancel()
            return
        if not gang.can_commit(version):
            log.warning("%s has not kept the new weights, so its successor loads them", self._gang_name)
            self._has_new_model.set()
            self._end(gang, "the hosts are loading new weights")
            return
        swapping = asyncio.create_task(gang.commit(version))
        while not swapping.done():
            await asyncio.wait([swapping], timeout=0.1)
            if gang.link and gang.link.silent:  # Every other replica's calls are waiting for this one.
                self._fail(gang, "a host fell silent while new weights were swapped in")
        if error := swapping.exception():  # Some of its hosts may hold a part of each version.
            self._fail(gang, one_line(error))

    async def reload(self, model: Model) -> None:
        """Before the service opens. Returns once new hosts have read `model`."""
        await self.commit(model)
        while not self.ready:
            if self.load_error:
                raise CheckpointError(self.load_error)
            await asyncio.sleep(0.1)

    def restart(self, reason: str) -> None:
        self._fail(self._gang, reason)

    async def trace(self, until: Callable[[], Awaitable[None]]) -> list[bytes]:
        assert self._gang
        return await self._gang.trace(until)

    def status(self) -> pb.Replica:
        status = pb.Replica(
            name=self._gang_name,
            state=self._state,
            generation=self._generation,
            last_error=self._last_error,
            restarts=self._restarts,
            steps=self._steps,
            excluded=self._choices.report(),
            last_error_at=self._last_error_at,
        )
        for bucket, (path, reason) in self._choices.chosen.items():
            status.paths.add(bucket=bucket, backend=path.backend, exchange=path.exchange, reason=reason)
        if self._gang:
            status.MergeFrom(self._gang.status)
            for known, host in zip(status.hosts, self.link.hosts, strict=True) if self.link else ():
                known.MergeFromString(host.report.vitals)
        return status

    def stop(self) -> None:
        self._state = "stopped"
        if self._gang:
            self._gang.end("the service is stopping")

    @property
    def _gang_name(self) -> str:
        return f"{self._name}-generation{self._generation}"

    async def _start_gang(self) -> ServiceLayout:
        """A start that a commit has overtaken is given up for one with the new weights."""
        task = asyncio.current_task()
        while True:
            self._generation += 1
            self._has_new_model.clear()
            spec = self._spec.with_xla_kernel() if self._choices.rejected_kernel else self._spec
            self._gang = gang = Gang(spec, self.model, self._gang_name, self._fail)
            self._starting = asyncio.create_task(self._open(gang))
            try:
                return await self._starting
            except BaseException as error:
                gang.end("the hosts could not start")
                if self._has_new_model.is_set() and not (task and task.cancelling()):
                    continue
                if isinstance(error, CheckpointError | ConfigError):
                    self.load_error = one_line(error)
                if not isinstance(error, PathFailed):
                    raise
                self._note(error, "could not start")  # and the next generation may do without that path, or that kernel

    async def _open(self, gang: Gang) -> ServiceLayout:
        layout = await gang.start(self._choices, self.placements)
        await gang.open(*self._ingress)
        # Experts may have been moved while it was starting.
        while behind := [n for n, wanted in self.placements.items() if gang.placements.get(n) is not wanted]:
            await gang.place(behind[0], self.placements[behind[0]])
        if gang.link is None or gang.link.failure:
            raise HostDied("a host died as the gang became ready")
        self._failed.clear()
        self._state, self.load_error = "ready", ""
        self.placements, self.model = gang.placements, gang.model
        log.info("%s is ready, with kernel %s", self._gang_name, gang.status.kernel)
        return layout

    def _fail(self, gang: Gang | None, reason: str) -> None:
        """News of an earlier generation is ignored."""
        if gang is None or gang is not self._gang or gang.link is None:
            return
        if self.ready:
            self._restarts += 1
            self._note(reason, "has failed")
        self._end(gang, reason)

    def _end(self, gang: Gang, reason: str) -> None:
        if self.ready:
            self._earlier_steps = self._steps
            self._state = "restarting"
            self._failed.set()
        gang.end(reason)

    def _note(self, error: object, what: str) -> None:
        self._last_error = one_line(error)
        self._last_error_at = time.time()
        log.error("%s %s: %s", self._gang_name, what, self._last_error)
