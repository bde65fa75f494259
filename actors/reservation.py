"""Reserves all of a gang's hosts at once: a whole TPU slice, or a number of plain hosts."""

import asyncio
import logging
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray._private.accelerators.tpu import infer_tpu_pod_type_from_topology
from ray.util.tpu import slice_placement_group

from moe_cluster.errors import ClusterError
from moe_cluster.planning.chips import Slice

log = logging.getLogger(__name__)

_RAY_NAMES = {"v5e": "v5litepod"}
_SLICE_NAME = "ray.io/tpu-slice-name"
_HEAD_SECONDS, _HOSTS_SECONDS = 1, 5  # for Ray to grant what is free


@dataclass(frozen=True)
class Reservation:
    group: Any  # a placement group with one bundle for each host, in rank order
    environments: list[dict[str, str]]
    release: Callable[[], None]


async def reserve(wanted: Slice | int, name: str, timeout: float, with_gpus: bool = False) -> Reservation:
    """Waits `timeout` seconds at most. Ray's calls block, so they get a thread that cannot hold up an exit."""
    result: Future[Reservation] = Future()

    def work() -> None:
        try:
            reservation = (
                _reserve_slice(wanted, name, timeout)
                if isinstance(wanted, Slice)
                else _reserve_hosts(wanted, name, timeout, with_gpus)
            )
        except Exception as error:
            if result.set_running_or_notify_cancel():
                result.set_exception(error)
        else:
            result.set_result(reservation) if result.set_running_or_notify_cancel() else reservation.release()

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)


def _reserve_hosts(hosts: int, name: str, timeout: float, with_gpus: bool) -> Reservation:
    deadline, bundle, needs = time.monotonic() + timeout, {"CPU": 1}, "one free CPU"
    if with_gpus:
        bundle["GPU"] = _gpus_on_a_node(hosts, deadline)
        needs += f", and the {bundle['GPU']} GPUs of a node"
    group = ray.util.placement_group([bundle] * hosts, strategy="STRICT_SPREAD" if with_gpus else "SPREAD", name=name)
    if not group.wait(max(1, deadline - time.monotonic())):
        ray.util.remove_placement_group(group)
        raise ClusterError(f"Ray had no room for {hosts} hosts within {timeout:g} s: each needs {needs}")
    return Reservation(group, [{}] * hosts, lambda: ray.util.remove_placement_group(group))


def _gpus_on_a_node(hosts: int, deadline: float) -> int:
    """The most that each of `hosts` nodes has. Nodes may join after us."""
    while True:
        counts = sorted((int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]), reverse=True)
        with_gpus = [count for count in counts if count]
        if len(with_gpus) >= hosts:
            return with_gpus[hosts - 1]
        if time.monotonic() > deadline:
            found = f"the Ray cluster has {len(with_gpus)} nodes with GPUs, and {hosts} hosts need one each"
            raise ClusterError(f"{found}; check `ray start --num-gpus`, or raise --start-timeout")
        time.sleep(0.5)


def _reserve_slice(wanted: Slice, name: str, timeout: float) -> Reservation:
    log.info("waiting for a %s slice, for up to %g s", wanted, timeout)
    version, deadline = _RAY_NAMES.get(wanted.chip.name, wanted.chip.name), time.monotonic() + timeout
    kind = {"ray.io/accelerator-type": f"TPU-{version.upper()}", "ray.io/tpu-topology": wanted.topology}
    chips_per_host = _chips_on_a_node(kind, deadline) if wanted.topology == "2x4" else None
    request = _SliceRequest(wanted, version, chips_per_host or wanted.chips_per_host, kind, name)
    if reservation := request.reserve(deadline):
        return reservation
    total, free = (int(found.get("TPU", 0)) for found in (ray.cluster_resources(), ray.available_resources()))
    raise ClusterError(
        f"no whole {wanted} slice came free within {timeout:g} s (the Ray cluster has {total} TPU chips, {free} free); "
        "check the node pool's type and topology, or raise --start-timeout"
    )


@dataclass(frozen=True)
class _SliceRequest:
    """Ray marks a slice as taken by a claim on its first host, its head.

    Left to itself, Ray claims any head, even of a slice that lacks hosts, and moves the claim to another slice if that
    head dies. One replica can then hold the head of the slice that another needs. So a claim here names its slice.
    """

    wanted: Slice
    version: str
    chips_per_host: int
    kind: dict[str, str]  # labels of its nodes
    name: str

    def reserve(self, deadline: float) -> Reservation | None:
        if self.chips_per_host == self.wanted.chips:  # A lone host has no head, and Ray would take any TPU for it.
            return self._hosts(self.kind, max(1, deadline - time.monotonic()))
        while time.monotonic() < deadline:
            for slice_name in self._whole_slices():
                head, hosts = self._claim_head(labels := {_SLICE_NAME: slice_name}), None
                try:
                    if head.wait(_HEAD_SECONDS) and (hosts := self._hosts(labels, _HOSTS_SECONDS)):
                        return replace(hosts, release=partial(_release, hosts, head))
                finally:
                    if hosts is None:
                        ray.util.remove_placement_group(head)
            # This shows an autoscaler what is wanted, and ends the wait when a head comes free.
            if (anywhere := self._claim_head({})).wait(min(_HOSTS_SECONDS, max(0.1, deadline - time.monotonic()))):
                time.sleep(random.uniform(0.1, 0.5))
            ray.util.remove_placement_group(anywhere)
        return None

    def _whole_slices(self) -> list[str]:
        workers = defaultdict(set)
        for labels in (node["Labels"] for node in ray.nodes() if node["Alive"]):
            if self.kind.items() <= labels.items() and _SLICE_NAME in labels:
                workers[labels[_SLICE_NAME]].add(labels.get("ray.io/tpu-worker-id"))
        whole = [name for name, ids in workers.items() if len(ids) >= self.wanted.chips // self.chips_per_host]
        return random.sample(whole, len(whole))

    def _claim_head(self, labels: dict[str, str]) -> Any:
        pod_type = infer_tpu_pod_type_from_topology(self.wanted.topology, f"TPU-{self.version.upper()}")
        return ray.util.placement_group([{f"TPU-{pod_type}-head": 1}], bundle_label_selector=[self.kind | labels])

    def _hosts(self, labels: dict[str, str], seconds: float) -> Reservation | None:
        selectors = [labels] * (self.wanted.chips // self.chips_per_host)
        held = slice_placement_group(
            self.wanted.topology,
            self.version,
            chips_per_vm=self.chips_per_host,
            name=self.name,
            bundle_label_selector=selectors,
        )
        if held.placement_group.wait(seconds):
            return Reservation(
                held.placement_group, [*map(held.get_jax_env_vars, range(held.num_hosts))], held.shutdown
            )
        held.shutdown()
        return None


def _release(hosts: Reservation, head: Any) -> None:
    hosts.release()
    ray.util.remove_placement_group(head)


def _chips_on_a_node(labels: dict[str, str], deadline: float) -> int | None:
    """A 2x4 is one host of eight chips or two of four. Only the nodes know which, and they may join after us."""
    while time.monotonic() < deadline:
        for node in ray.nodes():
            if node["Alive"] and labels.items() <= node["Labels"].items():
                return int(node["Resources"].get("TPU", 0))
        time.sleep(0.5)
    return None
