"""The actor that owns one host. Its gang calls each stage on all hosts, and waits for all before the next.

The front-end imports this class in order to call it, so JAX is imported only inside the methods that hosts run.
"""

import functools
import logging
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import ray
import uvloop
from ray._private.accelerators.tpu import wait_for_tpu_vfio_ready
from ray._private.ray_constants import LOG_PREFIX_ACTOR_NAME

from moe_cluster.actors.duties import Duties
from moe_cluster.actors.gang_spec import Group
from moe_cluster.calls import Description
from moe_cluster.checkpoint import Model
from moe_cluster.checkpoint.digest import Hashes
from moe_cluster.monitoring.logs import LogLevel, start_logging
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.runtime import numa
from moe_cluster.runtime.memory import memory_in_use
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.runtime.warmup.host import Warmup
from moe_cluster.serving.host.engine import Devices
from moe_cluster.serving.host.server import HostServer
from moe_cluster.serving.host.spec import HostEndpoints, HostSpec, addresses_for
from moe_cluster.serving.process import tune_process
from moe_cluster.transport.capacity import raise_file_limit
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class Stored(NamedTuple):
    """A `Model` in Ray's store. Its headers can be tens of megabytes, so a host fetches it only once."""

    reference: Any


@functools.lru_cache(maxsize=2)
def _fetch(reference: Any) -> Model:
    return ray.get(reference)


class Progress(NamedTuple):
    """Of the stage that a host is running."""

    done: int = 0
    total: int = 0
    bytes_read: int = 0


class Host:
    def __init__(self, name: str, duties: Duties, log_level: LogLevel) -> None:
        from moe_cluster.actors.jax_group import CompileCounter

        start_logging(log_level)
        raise_file_limit()
        if log_level != "debug":  # Gloo reports each of its connections there. Logs and crashes go to standard error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        self._name, self._ip = name, ray.util.get_node_ip_address()
        self._duties = duties.describe()
        self._warmup: Warmup | None = None
        self._trace: Any = None
        self._counter = CompileCounter()

    def __repr__(self) -> str:
        return self._duties

    def introduce(self) -> pb.Host:
        # Ray would start each line of our log with the `repr`, which is the same for every rank.
        for stream in (sys.stdout, sys.stderr):
            print(f"{LOG_PREFIX_ACTOR_NAME}{self._name}", file=stream, flush=True)
        return pb.Host(pid=os.getpid(), node=ray.get_runtime_context().get_node_id(), address=self._ip)

    def free_address(self) -> str:
        with socket.socket(socket.AF_INET6 if ":" in self._ip else socket.AF_INET) as probe:
            probe.bind((self._ip, 0))
            return f"{f'[{self._ip}]' if ':' in self._ip else self._ip}:{probe.getsockname()[1]}"

    def join(self, group: Group, process_id: int) -> None:
        from moe_cluster.actors import jax_group

        if group.platform == "tpu":
            wait_for_tpu_vfio_ready()  # The kernel may still hold the chips for the last generation.
        jax_group.join(group, process_id, self._ip)

    def plan(
        self, stored: Stored, options: RuntimeOptions, seat: numa.Seat, placements: dict[int, np.ndarray]
    ) -> ServiceLayout:
        import jax

        from moe_cluster.runtime.host import Runtime

        model = _fetch(stored.reference)
        share = numa.settle(seat) if jax.default_backend() == "cpu" else None
        choices = replace(options.choices, cores=options.choices.cores or share)
        self._runtime = runtime = Runtime(model, replace(options, choices=choices, hosts_on_machine=seat.hosts))
        runtime.require_room(moves=True)
        self._devices = runtime.sharding.mesh.local_devices
        self._warmup = Warmup(runtime, placements)
        return runtime.sharding.service_layout()

    def warm_up(self, method: Callable[Concatenate[Warmup, P], T], *arguments: P.args, **keywords: P.kwargs) -> T:
        assert self._warmup
        return method(self._warmup, *arguments, **keywords)

    def progress(self) -> Progress:
        """A second thread answers this while a stage runs."""
        return Progress(*self._warmup.progress, self._runtime.model.bytes_read) if self._warmup else Progress()

    def hashes(self) -> dict[int, Hashes]:
        """Of what it has loaded, by layer."""
        assert self._warmup
        return self._warmup.hashes

    def describe(self) -> pb.Replica:
        """The status of its replica, as far as this host knows it, with itself as the only host."""
        own = pb.Host(
            process_index=self._devices[0].process_index,
            devices=sorted(device.id for device in self._devices),
            bytes_read=self._runtime.model.bytes_read,
            compiles=self._counter.compiles,
            cache_hits=self._counter.cache_hits,
        )
        log.debug("process %d has devices %s, and read %d bytes", own.process_index, own.devices, own.bytes_read)
        plan, size = self._runtime.sharding.plan, self._runtime.weights.bytes_per_device
        kernel = " and ".join(dict.fromkeys(one.kernel.name for one in self._runtime.sharding.plans.values()))
        return pb.Replica(hosts=[own], platform=plan.platform, mesh=str(plan.shape), kernel=kernel, weight_bytes=size)

    def listen(self, spec: HostSpec, rank: int, front_ip: str) -> HostEndpoints:
        devices = Devices(rank, self._runtime.sharding.role, self._runtime.start, lone=spec.mesh.devices == 1)
        self._server = HostServer(spec, devices, addresses_for(spec.options.listen, self._ip, front_ip), self._vitals)
        return self._server.endpoints

    def serve(self, parent: Endpoint | None) -> None:
        """Ends only by failing, or with its connections. That is how the supervisor hears of either."""
        tune_process()
        uvloop.run(self._server.serve(parent))

    def prepare(self, model: Stored, layer: int, placement: np.ndarray, version: int) -> None:
        """Builds a layer under another placement, beside the one that is served."""
        self._runtime.prepare(layer, placement, version, _fetch(model.reference))
        self._server.engine.prepared = {version: (layer, placement)}

    def stage(self, model: Stored, layer: int) -> tuple[Hashes, bool]:
        self._server.engine.prepared = {}
        return self._runtime.stage(_fetch(model.reference), layer)

    def discard(self) -> None:
        self._runtime.discard()

    def commit(self, layers: list[int], description: Description) -> None:
        self._runtime.commit(layers)
        self._server.describe_as(description)

    def start_trace(self) -> None:
        from moe_cluster.runtime.tracing import Trace

        self._trace = Trace(self._runtime)

    def stop_trace(self) -> bytes:
        """It may be called on a host whose trace did not start."""
        trace, self._trace = self._trace, None
        return trace.finish() if trace else b""

    def _vitals(self) -> pb.Host:
        used, limit = memory_in_use(self._devices)
        return pb.Host(compiles=self._counter.compiles, memory_used=used, memory_limit=limit)
