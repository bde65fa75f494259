"""One generation of hosts: started together, and ended together."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moe_cluster.actors.gang_spec import GangSpec, Group, shares_cache
from moe_cluster.actors.host import Host
from moe_cluster.actors.remote import RemoteHost
from moe_cluster.actors.reservation import Reservation, reserve
from moe_cluster.actors.stages import Stages
from moe_cluster.errors import ClusterError, Error, UnavailableError
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.runtime.warmup.autotune import HostDied, PathChoices, warm_up
from moe_cluster.runtime.warmup.host import Warmup
from moe_cluster.serving.channel import FrontEnd
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.steps import Step, StepResult

P = ParamSpec("P")
T = TypeVar("T")

_HOST_ENVIRONMENT = {
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",  # an actor has its whole host
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_worker_niceness": "0",  # not Ray's 15: every client waits for these processes
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
_STAGES: dict[object, str] = {
    Warmup.load: "loading layers",
    Warmup.candidates: "planning",
    Warmup.compile: "compiling",
    Warmup.check: "checking",
    Warmup.time: "timing",
    Warmup.adopt: "warming up",
}


class Gang:
    def __init__(self, spec: GangSpec, name: str, on_failure: Callable[["Gang", str], None]) -> None:
        self.status = pb.Replica()  # what its hosts have said of themselves
        self.placements: dict[int, np.ndarray] = {}  # that its hosts hold, where not the default
        self.channel: FrontEnd | None = None
        self._spec, self._name, self._on_failure = spec, name, on_failure
        self._leader = spec.process_ids.index(0) if spec.process_ids else 0  # the rank of JAX's process 0
        self._version = 0  # of the resident layers
        self._reservation: Reservation | None = None
        self._hosts: list[RemoteHost] = []
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self, choices: PathChoices, placements: Mapping[int, np.ndarray]) -> ServiceLayout:
        spec = self._spec
        self._reservation = await reserve(spec.hosts, self._name, spec.start_timeout)
        self._hosts = [self._spawn(rank, self._reservation) for rank in range(len(self._reservation.environments))]
        self._stages = Stages(self._hosts, spec)
        for rank, host in enumerate(await self._all("starting", Host.introduce)):
            host.rank = rank
            self.status.hosts.append(host)
        await self._join()

        self.placements = dict(placements)
        neighbours = Counter(host.address for host in self.status.hosts)
        options = [replace(spec.runtime, hosts_on_machine=neighbours[host.address]) for host in self.status.hosts]
        model = ray.put(spec.model)
        plans = (host.call("planning", Host.plan, model, options[host.rank], self.placements) for host in self._hosts)
        layout, *_ = await self._stages.run("planning", plans)
        await warm_up(self, choices, spec.cache_dir)

        for known, told in zip(self.status.hosts, await self._all("reporting", Host.describe), strict=True):
            known.MergeFrom(told.hosts.pop())
            self.status.MergeFrom(told)
        key = secrets.token_hex(16).encode()
        endpoints = await self._all("connecting", Host.open_channel, key)
        for known, endpoint in zip(self.status.hosts, endpoints, strict=True):
            known.channel = endpoint.address
        self.channel = FrontEnd(endpoints, key)
        self._smallest_bucket = layout.buckets[0]
        watchers = (self._watch_steps(self.channel), *map(self._watch, self._hosts))
        self._watchers = [asyncio.create_task(watcher) for watcher in watchers]
        await self._run_empty_step()  # A gang is ready only once a step has made the round trip.
        return layout

    def run(self, step: Step, arrays: Sequence[np.ndarray]) -> asyncio.Future[StepResult]:
        assert self.channel
        return self.channel.run(step._replace(version=self._version), arrays)

    async def place(self, layer: int, placement: np.ndarray) -> None:
        """Hosts build the layer while they serve, and all swap it in at the same step."""
        await self._ask("moving experts", Host.prepare, layer, placement, self._version + 1)
        self._version += 1
        self.placements[layer] = placement
        await self._run_empty_step()

    async def trace(self, until: Callable[[], Awaitable[None]]) -> list[bytes]:
        await self._ask("starting a trace", Host.start_trace)
        await until()
        return await self._ask("finishing a trace", Host.stop_trace)

    async def each(self, method: Callable[Concatenate[Warmup, P], T], *arguments: P.args, **keys: P.kwargs) -> list[T]:
        stage, limit = _STAGES[method], self._spec.step_timeout

        def on(hosts: Iterable[RemoteHost]) -> Awaitable[list[T]]:
            return self._stages.run(stage, (h.call(stage, Host.warm_up, method, *arguments, **keys) for h in hosts))

        one_machine = len({host.address for host in self.status.hosts}) == 1
        if stage == "compiling" and one_machine and shares_cache(self._spec.platform):
            # On one machine the others would only compete with the host that fills the cache.
            await on([self._hosts[self._leader]])
        try:
            async with asyncio.timeout({"checking": limit, "timing": 3 * limit}.get(stage)):
                return await on(self._hosts)
        except TimeoutError:
            await self._stages.require_all_alive(stage)
            raise ClusterError(f"a step of the probe overran {limit:g} s") from None

    def end(self, reason: str) -> None:
        """Ends the hosts by force: JAX's own shutdown waits for peers that may be gone."""
        for watcher in self._watchers:
            watcher.cancel()
        if self.channel:
            self.channel.close(reason)
        for host in self._hosts:
            ray.kill(host.actor)
        self._hosts = []
        if self._reservation:
            self._reservation.release()
        self.channel = self._reservation = None

    def _spawn(self, rank: int, reservation: Reservation) -> RemoteHost:
        name, bundle = f"{self._name}-rank{rank}", reservation.group.bundle_specs[rank]
        environment = _HOST_ENVIRONMENT | reservation.environments[rank]
        choices = self._spec.runtime.choices
        if self._spec.platform == "cpu" and (choices.backend == "fused_ep" or choices.kernel == "pallas"):
            environment["PJRT_NPROC"] = str(2 * self._spec.cpu_devices)  # threads: with fewer, the interpreter hangs
        options = {
            "name": name,
            "max_restarts": 0,  # never alone
            "max_concurrency": 4,  # steps, moving experts, a trace, and being asked for progress
            "num_cpus": bundle["CPU"],
            "resources": {"TPU": bundle["TPU"]} if "TPU" in bundle else {},
            "runtime_env": {"env_vars": environment},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(reservation.group, rank),
        }
        return RemoteHost(rank, ray.remote(Host).options(**options).remote(name))

    async def _join(self) -> None:
        spec, size, leader = self._spec, len(self._hosts), self._hosts[self._leader]
        ids = spec.process_ids or tuple(range(size))
        (coordinator,) = await self._stages.run("finding a port", [leader.call("finding a port", Host.free_address)])
        group = Group(coordinator, size, spec.platform, spec.cpu_devices, spec.cache_dir, spec.start_timeout)
        stage = "joining the mesh"
        await self._stages.run(stage, (host.call(stage, Host.join, group, ids[host.rank]) for host in self._hosts))

    async def _all(
        self, stage: str, method: Callable[Concatenate[Host, P], T], *arguments: P.args, **keywords: P.kwargs
    ) -> list[T]:
        """Runs a stage of the start on every host."""
        return await self._stages.run(stage, (host.call(stage, method, *arguments, **keywords) for host in self._hosts))

    async def _ask(
        self, doing: str, method: Callable[Concatenate[Host, P], T], *arguments: P.args, **keywords: P.kwargs
    ) -> list[T]:
        """Calls every host while they serve, and waits for all of them even if one fails."""
        calls = [asyncio.create_task(host.call(doing, method, *arguments, **keywords)) for host in self._hosts]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        if self.channel is None or any(isinstance(outcome, HostDied) for outcome in outcomes):
            raise UnavailableError(f"the hosts were lost while {doing}")
        return [call.result() for call in calls]

    async def _watch(self, host: RemoteHost) -> None:
        try:
            await host.call("serving", Host.serve)
        except Error as error:
            self._on_failure(self, str(error))
        else:
            self._on_failure(self, f"host {host.rank} lost its step channel")

    async def _watch_steps(self, channel: FrontEnd) -> None:
        """A stuck host still answers Ray, so an idle gang is given empty steps, which pass through its collectives."""
        self._on_failure(self, await channel.watch(self._spec.step_timeout, self._run_empty_step))

    def _run_empty_step(self) -> asyncio.Future[StepResult]:
        layer, spec = next(iter(self._spec.model.specs.items()))
        result = self.run(Step(layer, "router", self._smallest_bucket), [np.zeros((0, spec.hidden), np.uint8)])
        result.add_done_callback(lambda _: result.cancelled() or result.exception())  # its loss is reported elsewhere
        return result
