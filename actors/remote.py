"""Typed calls to a host's actor, with Ray's failures turned into our errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

from moe_cluster.actors.host import Host
from moe_cluster.errors import ClusterError, Error, one_line
from moe_cluster.runtime.warmup.autotune import HostDied

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class RemoteHost:
    rank: int
    actor: Any

    async def call(
        self, doing: str, method: Callable[Concatenate[Host, P], T], *arguments: P.args, **keywords: P.kwargs
    ) -> T:
        """Runs a method of `Host` there. `doing` names the work, for errors."""
        try:
            return await getattr(self.actor, method.__name__).remote(*arguments, **keywords)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, Error):
                raise error.cause from None
            cause = f"{type(error.cause).__name__}: {one_line(error.cause)}"
            raise ClusterError(f"host {self.rank} failed while {doing}: {cause}") from error
        except ray.exceptions.RayError as error:
            message = f"host {self.rank} died while {doing}; its last words, if any, are in the log"
            raise HostDied(message) from error


def own_ip() -> str:
    """The address by which Ray knows this machine."""
    return str(ray.util.get_node_ip_address())
