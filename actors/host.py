"""The actor that owns one host. Its gang calls each stage on all hosts, and waits for all before the next.

The front-end imports this class in order to call it, so JAX is imported only inside the methods that hosts run.
"""

import functools
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import ray
from ray._private.accelerators.tpu import wait_for_tpu_vfio_ready

from moe_cluster.actors.gang_spec import Group
from moe_cluster.checkpoint import Model
from moe_cluster.planning.layout import ServiceLayout, usable_cores
from moe_cluster.runtime.memory import memory_in_use
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.runtime.warmup.host import Warmup
from moe_cluster.serving.channel import Endpoint, HostEnd, Vitals
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class Progress(NamedTuple):
    """Of the stage that a host is running."""

    done: int = 0
    total: int = 0
    bytes_read: int = 0


class Host:
    def __init__(self, name: str) -> None:
        from moe_cluster.actors.jax_group import CompileCounter

        logging.basicConfig(format="%(levelname)s %(message)s")
        log.setLevel(logging.INFO)
        self._name, self._ip = name, ray.util.get_node_ip_address()
        self._warmup: Warmup | None = None
        self._counter = CompileCounter()

    def __repr__(self) -> str:
        return self._name

    def introduce(self) -> pb.Host:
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

    def plan(self, model: Model, options: RuntimeOptions, placements: dict[int, np.ndarray]) -> ServiceLayout:
        from moe_cluster.runtime.host import Runtime

        cores = max(1, usable_cores() // options.hosts_on_machine)
        self._runtime = runtime = Runtime(model, replace(options, choices=replace(options.choices, cores=cores)))
        runtime.weights.require_room(options.hosts_on_machine)
        self._devices = runtime.sharding.mesh.local_devices
        self._warmup = Warmup(runtime, placements)
        return runtime.sharding.service_layout()

    def warm_up(self, method: Callable[Concatenate[Warmup, P], T], *arguments: P.args, **keywords: P.kwargs) -> T:
        assert self._warmup
        return method(self._warmup, *arguments, **keywords)

    def progress(self) -> Progress:
        """A second thread answers this while a stage runs."""
        return Progress(*self._warmup.progress, self._runtime.model.bytes_read) if self._warmup else Progress()

    def describe(self) -> pb.Replica:
        """The status of its replica, as far as this host knows it, with itself as the only host."""
        own = pb.Host(
            process_index=self._devices[0].process_index,
            devices=sorted(device.id for device in self._devices),
            bytes_read=self._runtime.model.bytes_read,
            compiles=self._counter.compiles,
            cache_hits=self._counter.cache_hits,
        )
        log.info("process %d has devices %s, and read %d bytes", own.process_index, own.devices, own.bytes_read)
        plan, size = self._runtime.sharding.plan, self._runtime.weights.bytes_per_device
        return pb.Replica(
            hosts=[own], platform=plan.platform, mesh=str(plan.shape), kernel=plan.kernel.name, weight_bytes=size
        )

    def open_channel(self, key: bytes) -> Endpoint:
        sharding = self._runtime.sharding
        self._channel = HostEnd(self._ip, key, sharding.role, functools.cache(sharding.row_layout))
        return self._channel.endpoint

    def serve(self) -> None:
        """Ends only by failing, or with the channel. That is how the supervisor hears of either."""
        with suppress(ConnectionError):
            self._run_steps()

    def _run_steps(self) -> None:
        steps, seconds, sampled = 0, 0.0, -math.inf
        while True:
            step, tokens, shards = self._channel.receive()
            started = time.monotonic()
            results = self._runtime.run(step, shards)
            if tokens:
                steps, seconds = steps + 1, seconds + time.monotonic() - started
            if started - sampled > 1:
                sampled, memory = started, memory_in_use(self._devices)
            self._channel.answer(results, Vitals(self._counter.compiles, steps, seconds, *memory))

    def prepare(self, layer: int, placement: np.ndarray, version: int) -> None:
        self._runtime.prepare(layer, placement, version)

    def start_trace(self) -> None:
        from moe_cluster.runtime.tracing import Trace

        self._trace = Trace(self._runtime)

    def stop_trace(self) -> bytes:
        return self._trace.finish()
