"""What a host's server is started with, and where it then listens."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moe_cluster.calls import Description
from moe_cluster.spec import MeshShape
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.wire import moe_pb2 as pb

ROWS, ORDERS, CHILD = range(3)  # the holders of a gang's tickets: the front-end's two connections, and a child's
PORTS = 16  # that are tried from `--ingress-port` up, since a machine may have several hosts


@dataclass(frozen=True)
class IngressOptions:
    """What a service asks of all its hosts."""

    key: bytes = field(repr=False)  # It signs the clients' tickets.
    tls: bool = False
    listen: str = "127.0.0.1"  # the front-end's
    port: int = 0
    batching: bool = True
    convoys: bool = True
    tls_between_machines: bool = False  # for relayed rows, even if clients reach the front-end on loopback


@dataclass(frozen=True, eq=False)
class HostSpec:
    options: IngressOptions
    description: Description
    mesh: MeshShape
    placements: Mapping[int, np.ndarray]  # of every layer
    hosts: int
    gang_key: bytes = field(repr=False)
    idle_seconds: float = 5  # after which an empty step is run, to see that the collectives still work


class Addresses(NamedTuple):
    """Where one host listens."""

    own: str  # for its front-end and its peers
    public: str | None  # for clients, if they may reach it
    advertised: str = ""  # what clients are told. Empty: the address at which they reach the front-end.


def addresses_for(listen: str, own: str, front: str) -> Addresses:
    """A host listens no more widely than the front-end. `own` and `front` are the addresses of their machines."""
    wanted = ipaddress.ip_address("127.0.0.1" if listen == "localhost" else listen)
    if own == front:
        return Addresses(own, str(wanted))
    return Addresses(own, None if wanted.is_loopback else own, own)


class HostEndpoints(NamedTuple):
    own: Endpoint
    route: pb.Route  # It has no port if the host takes no rows from clients.
