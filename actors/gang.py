"""One generation of hosts: started together, and ended together."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moe_cluster.actors.duties import Duties
from moe_cluster.actors.gang_spec import GangSpec, Group, shares_cache
from moe_cluster.actors.host import Host, Stored
from moe_cluster.actors.remote import RemoteHost, own_ip
from moe_cluster.actors.reservation import Reservation, reserve
from moe_cluster.actors.stages import Stages
from moe_cluster.calls import Limits
from moe_cluster.checkpoint import Model
from moe_cluster.checkpoint.digest import Hashes, merge_hashes
from moe_cluster.errors import ClusterError, Error, UnavailableError
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.runtime.numa import Seat
from moe_cluster.runtime.warmup.autotune import HostDied, PathChoices, warm_up
from moe_cluster.runtime.warmup.host import Warmup
from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.serving.host.spec import HostSpec, IngressOptions
from moe_cluster.serving.host.tree import parent_of
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.transport.handshake import new_key
from moe_cluster.wire import moe_pb2 as pb

P = ParamSpec("P")
T = TypeVar("T")

_HOST_ENVIRONMENT = {
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",  # an actor has its whole host
    "RAY_worker_niceness": "0",  # not Ray's 15: every client waits for these processes
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
_IDLE_SECONDS = 5.0
_BLAME_SECONDS = 2.0
_STAGES: dict[object, str] = {
    Warmup.load: "loading layers",
    Warmup.candidates: "planning",
    Warmup.compile: "compiling",
    Warmup.check: "checking",
    Warmup.time: "timing",
    Warmup.adopt: "warming up",
}


class Gang:
    def __init__(self, spec: GangSpec, model: Model, name: str, on_failure: Callable[["Gang", str], None]) -> None:
        self.status = pb.Replica()  # what its hosts have said of themselves
        self.placements: dict[int, np.ndarray] = {}  # that its hosts hold, where not the default
        self.model = model  # that they hold. It has its digests once they have read it.
        self.link: GangLink | None = None
        self._stored: dict[Model, Stored] = {}
        self._staged: list[int] = []  # the layers of new weights that every host is keeping
        self._spec, self._name, self._on_failure = spec, name, on_failure
        self._leader = spec.process_ids.index(0) if spec.process_ids else 0  # the rank of JAX's process 0
        self._version = 0  # of the experts' placements
        self._reservation: Reservation | None = None
        self._hosts: list[RemoteHost] = []
        self._serving: list[asyncio.Task[Error | None]] = []
        self._watcher: asyncio.Task[None] | None = None

    async def start(self, choices: PathChoices, placements: Mapping[int, np.ndarray]) -> ServiceLayout:
        spec = self._spec
        self._reservation = await reserve(spec.hosts, self._name, spec.start_timeout, spec.reserves_gpus)
        self._hosts = [self._spawn(rank, self._reservation) for rank in range(len(self._reservation.environments))]
        self._stages = Stages(self._name, self._hosts, spec)
        for rank, host in enumerate(await self._all("starting", Host.introduce)):
            host.rank = rank
            self._hosts[rank].node = host.node
            self.status.hosts.append(host)
        await self._join()

        self.placements = dict(placements)
        machines = [host.address for host in self.status.hosts]
        seats = [Seat(machines[:rank].count(own), machines.count(own)) for rank, own in enumerate(machines)]
        model = self._store(self.model)
        plans = (
            h.call("planning", Host.plan, model, spec.runtime, seats[h.rank], self.placements) for h in self._hosts
        )
        self._layout, *_ = await self._stages.run("planning", plans)
        await warm_up(self, choices, spec.cache_dir)
        by_host = await self._all("reporting", Host.hashes)
        hashes = {layer: merge_hashes(layer, (own[layer] for own in by_host)) for layer in self.model.specs}
        self.model = self.model.as_read(hashes, spec.runtime.choices)

        for known, told in zip(self.status.hosts, await self._all("reporting", Host.describe), strict=True):
            known.MergeFrom(told.hosts.pop())
            self.status.MergeFrom(told)
        return self._layout

    async def open(self, options: IngressOptions, limits: Limits) -> None:
        """Has the hosts take requests. They are ready only once a step has passed through all of them."""
        spec, layout, key = self._spec, self._layout, new_key()
        self._limits = limits
        description = self.model.describe(layout.buckets, limits)
        placements, idle = {**layout.placements, **self.placements}, min(_IDLE_SECONDS, spec.step_timeout / 4)
        host_spec = HostSpec(options, description, layout.mesh, placements, len(self._hosts), key, idle)
        stage, here = "connecting", own_ip()
        endpoints = await self._stages.run(
            stage, (h.call(stage, Host.listen, host_spec, h.rank, here) for h in self._hosts)
        )
        for known, (own, route) in zip(self.status.hosts, endpoints, strict=True):
            known.channel = own.address
            known.ingress = Endpoint(route.ip or options.listen, route.port).address if route.port else ""
        parents = [endpoints[parent_of(host.rank)].own if host.rank else None for host in self._hosts]
        self._serving = [asyncio.create_task(self._serve(h, p)) for h, p in zip(self._hosts, parents, strict=True)]
        (self.link,) = await self._stages.run(stage, [GangLink.open(self._name, endpoints, key)])
        self._watcher = asyncio.create_task(self._watch(self.link))
        await self.link.swap_in(self._version)

    async def place(self, layer: int, placement: np.ndarray) -> None:
        """Hosts build the layer while they serve, and all swap it in at the same step."""
        version = self._version + 1
        await self._ask("moving experts", Host.prepare, self._store(self.model), layer, placement, version)
        assert self.link
        self._version = version
        await self.link.swap_in(version)
        self.placements[layer] = placement

    async def stage(self, model: Model, layer: int) -> list[Hashes]:
        by_host = await self._ask("reading new weights", Host.stage, self._store(model), layer)
        if all(is_kept for _, is_kept in by_host):
            self._staged.append(layer)
        return [hashes for hashes, _ in by_host]

    async def discard(self) -> None:
        self._staged = []
        await self._ask("freeing new weights", Host.discard)

    def can_commit(self, version: Model) -> bool:
        return self._staged == list(version.specs) or version.model_digest == self.model.model_digest

    async def commit(self, version: Model) -> None:
        """Even unchanged layers are read from the new files from now on, since the old ones may be deleted."""
        changed, description = version.changed_layers(self.model), version.describe(self._layout.buckets, self._limits)
        self.model = version
        await self._ask("swapping new weights in", Host.commit, changed, description)

    async def trace(self, until: Callable[[], Awaitable[None]]) -> list[bytes]:
        try:
            await self._ask("starting a trace", Host.start_trace)
            await until()
        finally:  # Some hosts may have started, and would run slowly for good.
            zips = await self._ask("finishing a trace", Host.stop_trace)
        return zips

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
        for task in filter(None, (self._watcher, *self._serving)):
            task.cancel()
        if self.link:
            self.link.close(reason)
        for host in self._hosts:
            ray.kill(host.actor)
        self._hosts = []
        if self._reservation:
            self._reservation.release()
        self.link = self._reservation = None

    def _store(self, model: Model) -> Stored:
        self._stored = {one: self._stored[one] for one in (model, self.model) if one in self._stored}
        if model not in self._stored:
            self._stored[model] = Stored(ray.put(model))
        return self._stored[model]

    def _spawn(self, rank: int, reservation: Reservation) -> RemoteHost:
        name, bundle = f"{self._name}-rank{rank}", reservation.group.bundle_specs[rank]
        environment = _HOST_ENVIRONMENT | reservation.environments[rank]
        if "GPU" not in bundle:  # Otherwise Ray shows a host just those that it has reserved.
            environment["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        choices = self._spec.runtime.choices
        if self._spec.platform == "cpu" and (choices.backend == "fused_ep" or choices.kernel == "pallas"):
            environment["PJRT_NPROC"] = str(2 * self._spec.cpu_devices)  # threads: with fewer, the interpreter hangs
        options = {
            "name": name,
            "max_restarts": 0,  # never alone
            "max_concurrency": 4,  # steps, moving experts, a trace, and being asked for progress
            "num_cpus": bundle["CPU"],
            "num_gpus": bundle.get("GPU", 0),
            "resources": {"TPU": bundle["TPU"]} if "TPU" in bundle else {},
            "runtime_env": {"env_vars": environment},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(reservation.group, rank),
        }
        duties = Duties.of(self._spec, self.model, bundle)
        return RemoteHost(rank, ray.remote(Host).options(**options).remote(name, duties, self._spec.log_level))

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
        if self.link is None or any(isinstance(outcome, HostDied) for outcome in outcomes):
            raise UnavailableError(f"the hosts were lost while {doing}")
        return [call.result() for call in calls]

    async def _serve(self, host: RemoteHost, parent: Endpoint | None) -> Error | None:
        """Returns why the host has stopped serving, if the fault was its own."""
        try:
            await host.call("serving", Host.serve, parent)
        except Error as error:
            return error
        finally:
            if self.link:
                self.link.close(f"host {host.rank} lost a connection")
        return None

    async def _watch(self, link: GangLink) -> None:
        """Requests move on as soon as the link is lost. Ray takes a moment longer to say which host was at fault."""
        reason = await link.watch(self._spec.step_timeout)
        if not link.overran:
            await asyncio.wait(self._serving, timeout=_BLAME_SECONDS)
            errors = [error for task in self._serving if task.done() and (error := task.result())]
            reason = str(max(errors, key=lambda error: isinstance(error, HostDied), default=reason))
        self._on_failure(self, reason)
