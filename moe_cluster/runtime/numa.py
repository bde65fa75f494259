"""Shares a machine's cores among its hosts, so that each host's threads and weights stay on one NUMA node.

Linux puts a page on the node of the thread that first writes it, so pinning the threads places the weights too.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from moe_cluster.planning.layout import usable_cores, visible_cores

log = logging.getLogger(__name__)

_NODES = Path("/sys/devices/system/node")


class Seat(NamedTuple):
    """A host's place among those on its machine."""

    number: int = 0
    hosts: int = 1


class CoreShare(NamedTuple):
    cpus: frozenset[int]  # that its threads may run on
    cores: int  # how many of those are its own, since other hosts may have the same


def read_nodes(folder: Path, allowed: set[int]) -> list[frozenset[int]]:
    """The allowed CPUs of each node that has any."""
    nodes = ({int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & allowed for node in folder.glob("node[0-9]*"))
    return sorted(map(frozenset, filter(None, nodes)), key=min)


def share_of(seat: Seat, nodes: Sequence[frozenset[int]]) -> CoreShare:
    """Hosts take nodes in turn. With fewer hosts than nodes, each takes several, so that no core is left idle."""
    own = nodes[seat.number % len(nodes) :: seat.hosts]
    cpus, neighbours = frozenset().union(*own), len(range(seat.number % len(nodes), seat.hosts, len(nodes)))
    return CoreShare(cpus, max(1, len(cpus) // neighbours))


def settle(seat: Seat, folder: Path = _NODES) -> int:
    """Pins this process, if the machine has several nodes. Returns how many cores it should use."""
    nodes = read_nodes(folder, os.sched_getaffinity(0)) if folder.exists() else []
    quota = max(1, usable_cores() // seat.hosts)
    if len(nodes) < 2:
        return quota
    if seat.hosts < len(nodes) and not seat.number:
        log.warning("this machine has %d NUMA nodes: with as many hosts, each would read only its own", len(nodes))
    share = share_of(seat, nodes)
    cores = min(share.cores, quota) if usable_cores() < visible_cores() else share.cores
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # It has ended meanwhile.
            os.sched_setaffinity(int(thread), share.cpus)
    return cores
